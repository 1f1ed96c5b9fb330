"""The plain copies at the top of a run's URL, where people and other tools read its results."""

import hashlib
import logging
from collections.abc import Callable, Collection

from qlora_dist.remote.snapshots import Snapshot, StoredFile, known_files
from qlora_dist.remote.store import Store

logger = logging.getLogger(__name__)

RESULT_KEY = "result.json"
"""It is deleted first and copied last, so while it is there, the files beside it belong to it."""
METRICS_KEY = "metrics.jsonl"
_LARGEST_COMPARED_BYTES = 2**26


def published_names(snapshot: Snapshot) -> set[str]:
    """All but the checkpoint and, until the run has ended, the best weights so far."""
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
        if METRICS_KEY not in snapshot.files:
            wanted.pop(METRICS_KEY, None)  # It goes up as it grows.
        names = sorted(name for name in wanted if self._shown.get(name, "") != wanted[name])
        is_complete = False
        if RESULT_KEY in names:
            names = [*(it for it in names if it != RESULT_KEY), RESULT_KEY]
            is_complete = self._clear(RESULT_KEY, wanted[RESULT_KEY], snapshot, known, trusts_size=False)
        for name in names:
            if not self._clear(name, wanted[name], snapshot, known, trusts_size=is_complete) and wanted[name]:
                self._store.copy(snapshot.key_of(name), name)
            self._shown[name] = wanted[name]
            self._on_progress()

    def _clear(
        self,
        name: str,
        wanted: str | None,
        snapshot: Snapshot,
        known: Collection[Snapshot],
        *,
        trusts_size: bool,
    ) -> bool:
        """Returns whether `name` is as wanted already. If not, makes way, and keeps aside a file that isn't ours."""
        store = self._store
        if (size := store.size(name)) is None:
            return False
        candidates = [it for it in known_files(known, name) if it.size == size]
        is_large = size > _LARGEST_COMPARED_BYTES
        same = candidates if is_large or not candidates else self._with_same_digest(name, candidates)
        if {it.sha256 for it in same} == {wanted} and (trusts_size or not is_large):
            return True
        is_ours = bool(same) or name == METRICS_KEY
        if wanted and not is_ours:
            aside = f"replaced-{snapshot.job}/{name}"
            store.copy(name, aside)
            logger.warning(
                f"{store.url_of(name)} was no file of this run's. It is now {store.url_of(aside)}."
            )
        if is_ours or wanted:
            store.delete(name)
        return False

    def _with_same_digest(self, name: str, candidates: list[StoredFile]) -> list[StoredFile]:
        digest = hashlib.sha256(self._store.read(name) or b"").hexdigest()
        return [it for it in candidates if it.sha256 == digest]
