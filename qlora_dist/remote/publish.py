"""The plain copies at the top of a run's URL, where people and other tools read its results."""

import logging
from collections.abc import Callable, Collection

from qlora_dist.remote.snapshots import Snapshot
from qlora_dist.remote.store import Store
from qlora_dist.result import METRICS_FILE

logger = logging.getLogger(__name__)

RESULT_KEY = "result.json"
"""It is deleted first and copied last, so while it is there, the files beside it belong to it."""


def published_names(snapshot: Snapshot) -> set[str]:
    """All but the checkpoint, the hidden best weights and, until there is a result, the completions."""
    return {
        name
        for name in snapshot.files
        if not name.startswith((f"{snapshot.checkpoint}/", ".best-"))
        and (RESULT_KEY in snapshot.files or name != "completions.jsonl")
    }


class Publisher:
    """Makes the top of the URL show one snapshot. It overwrites and deletes only what some snapshot holds too."""

    def __init__(self, store: Store, on_progress: Callable[[], None]) -> None:
        self._store = store
        self._on_progress = on_progress
        self._shown: dict[str, str | None] = {}
        """The digest of each name that this job has put right; None for one that it has cleared."""

    def publish(self, snapshot: Snapshot, known: Collection[Snapshot]) -> None:
        wanted: dict[str, str | None] = {name: None for it in known for name in published_names(it)}
        wanted |= {name: snapshot.files[name].sha256 for name in published_names(snapshot)}
        if METRICS_FILE not in snapshot.files:
            wanted.pop(METRICS_FILE, None)  # It goes up as it grows.
        names = sorted(name for name in wanted if self._shown.get(name, "") != wanted[name])
        if RESULT_KEY in names:
            names = [*(it for it in names if it != RESULT_KEY), RESULT_KEY]
            self._clear(RESULT_KEY, wanted[RESULT_KEY], snapshot.job, known)
        for name in names:
            if not self._clear(name, wanted[name], snapshot.job, known) and wanted[name]:
                self._store.copy(snapshot.key_of(name), name)
            self._shown[name] = wanted[name]
            self._on_progress()

    def _clear(self, name: str, wanted: str | None, job: str, known: Collection[Snapshot]) -> bool:
        """Returns whether `name` is as wanted already. If not, makes way, and keeps aside a file that isn't ours."""
        store = self._store
        if store.info(name) is None:
            return False
        if (found := store.digest(name, self._on_progress)) == wanted:
            return True
        is_ours = name == METRICS_FILE or any(it.digests.get(name) == found for it in known)
        if wanted and not is_ours:
            aside = f"replaced-{job}/{name}"
            store.copy(name, aside)
            logger.warning(f"{store.url_of(name)} is in no snapshot, so it is kept as {store.url_of(aside)}.")
        if is_ours or wanted:
            store.delete(name)
        return False
