"""The thread that uploads a run's snapshots beside training, and retries for as long as the job lives."""

import hashlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from qlora_dist.remote.lease import Lease
from qlora_dist.remote.snapshots import Catalog, Snapshot, StoredFile, marker_for
from qlora_dist.remote.store import Store, StoreError
from qlora_dist.result import METRICS_FILE
from qlora_dist.runtime import launch
from qlora_dist.runtime.files import file_digest

logger = logging.getLogger(__name__)

LIVE_SECONDS = 30.0
"""How often the metrics and logs go up between snapshots."""
FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 30.0
_WARN_AGAIN_SECONDS = 600.0


RESULT_KEY = "result.json"
"""It is deleted first and copied last, so while it is there, the files beside it belong to it."""


@dataclass(frozen=True)
class LocalFile:
    """A file to upload, which is read only when its turn comes."""

    places: tuple[Path, ...]
    """It is at the first of these that exists. The trainer renames the best weights when it finds better ones."""
    sha256: str | None = None
    may_change: bool = False
    """Then it is read into memory once, so that its digest is that of what goes up."""

    def locate(self) -> Path:
        return next((it for it in self.places if it.exists()), self.places[-1])


@dataclass(kw_only=True)
class Upload:
    """A snapshot that waits for its turn."""

    step: int
    checkpoint: str | None
    has_ended: bool
    files: Mapping[str, LocalFile]
    name: str = ""
    snapshot: Snapshot | None = None
    is_whole: bool = False
    contents: dict[str, bytes] = field(default_factory=dict)
    stored_keys: set[str] = field(default_factory=set)
    """So that a retry goes on where the last attempt failed."""


def upload_small_files(url: str, paths: Iterable[Path]) -> None:
    """Writes files that belong to no snapshot, such as a sweep's table. The caller has just reached the store."""
    store = Store(url)
    for path in paths:
        store.write(path.name, path.read_bytes())


class Uploader:
    """Uploads snapshots one at a time, the newest first. A store that falls behind skips those it would prune."""

    def __init__(
        self,
        store: Store,
        lease: Lease,
        catalog: Catalog,
        *,
        lineage: str,
        live_files: Callable[[], Mapping[str, Path]],
    ) -> None:
        """`live_files` gives those that grow, by key. They are overwritten in place, outside any snapshot."""
        self._store, self._lease, self._catalog = store, lease, catalog
        self._lineage, self._live_files = lineage, live_files
        self._keep = 0
        self._publisher = _Publisher(store, self._note_progress)
        self._numbers = itertools.count(1)
        self._changed = threading.Condition()
        self._waiting: list[Upload] = []
        self._current: Upload | None = None
        self._is_closed = False
        self._live_sizes: dict[str, int] = {}
        self._last_progress = self._last_warning = time.monotonic()
        self._failing_since: float | None = None
        self.last_error: StoreError | None = None
        self.fatal_error: Exception | None = None
        self.longest_seconds = 0.0
        """Of an upload that needed no retry."""
        self._thread = threading.Thread(target=self._work, name="uploader", daemon=True)

    def submit(self, upload: Upload, keep: int) -> None:
        """From now on the store keeps `keep` checkpoints; 0 is all."""
        with self._changed:
            self._keep = keep
            upload.name = f"{self._lease.job}-{next(self._numbers):06d}"
            older = [it for it in self._waiting if it.checkpoint not in (None, upload.checkpoint)]
            self._waiting = [*older, upload][-self._keep :]
            self._last_progress = time.monotonic()
            self._changed.notify_all()
        if self._thread.ident is None:
            self._thread.start()

    @property
    def checkpoints_in_use(self) -> set[str]:
        """The local checkpoints that must not be rotated away yet."""
        with self._changed:
            return {it.checkpoint for it in (self._current, *self._waiting) if it and it.checkpoint}

    @property
    def has_result(self) -> bool:
        return any(it.result_digest for it in self._catalog.current[:1])

    @property
    def seconds_failing(self) -> float:
        return 0.0 if (since := self._failing_since) is None else time.monotonic() - since

    @property
    def seconds_without_progress(self) -> float:
        return time.monotonic() - self._last_progress

    def restart_clocks(self) -> None:
        """Gives an outage that is under way the whole of a wait, and retries at once."""
        with self._changed:
            self._failing_since = self._failing_since and time.monotonic()
            self._last_progress = time.monotonic()
            self._changed.notify_all()

    def wait(self, seconds: float, only: Upload | None = None) -> bool:
        """Returns whether all uploads, or `only` that one, have arrived."""

        def has_arrived() -> bool:
            pending = [it for it in (self._current, *self._waiting) if it]
            return not (any(it is only for it in pending) if only else pending)

        with self._changed:
            return self._changed.wait_for(has_arrived, seconds)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        pause = FIRST_RETRY_SECONDS
        while not self._is_closed:
            try:
                self._take_turn()
                pause = FIRST_RETRY_SECONDS
            except StoreError as error:
                self._note_failure(error)
                with self._changed:
                    self._changed.wait(pause)
                pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
            except Exception as error:
                self.fatal_error = error
                return

    def _take_turn(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._current or self._waiting or self._is_closed, LIVE_SECONDS)
            # After an outage, one that has not begun gives way to a newer one.
            if self._current and self._waiting and not self._current.stored_keys:
                queue = sorted([self._current, *self._waiting], key=lambda it: it.name)
                self._current.snapshot = None  # The files that it would share may be pruned meanwhile.
                self._current, self._waiting = None, queue[-self._keep :]
            upload = self._current = self._current or (self._waiting.pop() if self._waiting else None)
        if self._is_closed:
            return
        self._lease.confirm(self._store)
        if upload:
            try:
                self._send(upload)
            except FileNotFoundError as error:
                if RESULT_KEY in upload.files:
                    raise
                logger.warning(f"{error.filename} is gone, so its checkpoint isn't uploaded.")
        self._send_live_files()
        with self._changed:
            self._current = None
            self._changed.notify_all()
        if self.last_error:
            logger.info(f"{self._store.url} takes uploads again.")
        self.last_error = self._failing_since = None

    def _send(self, upload: Upload) -> None:
        store, catalog, started = self._store, self._catalog, time.monotonic()
        catalog.prune(store, self._lineage, self._keep)  # What a killed job left may be what fills the store.
        self._lease.delete_earlier(store)
        snapshot = upload.snapshot = upload.snapshot or self._describe(upload)
        newest = next((it for it in catalog.whole if it.lineage == self._lineage), None)
        is_there = newest and newest.name in catalog.verified and newest.digests == snapshot.digests
        if not (upload.is_whole or is_there):
            self._write_snapshot(upload, snapshot)
            catalog.add(snapshot)
            upload.is_whole = True
            if snapshot.checkpoint and RESULT_KEY not in snapshot.files:
                logger.debug(f"{snapshot.checkpoint} is whole in {store.url}")
            if not self.last_error:
                self.longest_seconds = max(self.longest_seconds, time.monotonic() - started)
        # After the marker: a job that takes over later sees this snapshot, and needs none that is pruned now.
        self._lease.confirm(store)
        self._publisher.publish(
            next(it for it in catalog.whole if it.lineage == self._lineage), catalog.whole
        )
        catalog.prune(store, self._lineage, self._keep)

    def _describe(self, upload: Upload) -> Snapshot:
        own = [it for it in self._catalog.whole if it.job == self._lease.job]
        files = {}
        for name, file in upload.files.items():
            if file.may_change:
                content = upload.contents[name] = file.locate().read_bytes()
                digest, size = hashlib.sha256(content).hexdigest(), len(content)
            else:
                path = file.locate()
                digest, size = file.sha256 or file_digest(path), path.stat().st_size
            # The small files are in each snapshot, so that damage to one spoils no other.
            held = (it.files[name] for it in own if it.digests.get(name) == digest and not file.may_change)
            files[name] = next(held, StoredFile(upload.name, digest, size))
        return Snapshot(
            name=upload.name,
            lineage=self._lineage,
            launch_id=launch.launch_id(),
            step=upload.step,
            checkpoint=upload.checkpoint,
            result_digest=files[RESULT_KEY].sha256 if upload.has_ended else None,
            files=files,
        )

    def _write_snapshot(self, upload: Upload, snapshot: Snapshot) -> None:
        store, index = self._store, snapshot.index()
        if snapshot.index_key not in upload.stored_keys:
            store.write(snapshot.index_key, index)
            upload.stored_keys.add(snapshot.index_key)
        for name, stored in snapshot.files.items():
            key = snapshot.key_of(name)
            if stored.holder == snapshot.name and key not in upload.stored_keys:
                self._write_file(upload, name, stored, key)
                if (size := store.size(key)) != stored.size:
                    raise StoreError(f"{store.url_of(key)} has {size or 0:,} of its {stored.size:,} bytes.")
                upload.stored_keys.add(key)
                self._failing_since = None
                self._note_progress()
        store.write(snapshot.marker_key, marker_for(index))

    def _write_file(self, upload: Upload, name: str, stored: StoredFile, key: str) -> None:
        store, file = self._store, upload.files[name]
        if name in upload.contents:
            store.write(key, upload.contents[name])
            return
        # An earlier job's file is copied, not shared: that job may yet wake up and prune it.
        verified = (it for it in self._catalog.whole if it.name in self._catalog.verified)
        twin = next((it for it in verified if it.digests.get(name) == stored.sha256), None)
        if twin and store.size(twin.key_of(name)) == stored.size:
            store.copy(twin.key_of(name), key)
            return
        path = None
        while path != file.locate():
            path = file.locate()
            path.stat()  # A file that is gone is no fault of the store's.
            store.upload(path, key, self._note_progress)

    def _send_live_files(self) -> None:
        for key, path in self._live_files().items():
            if self._live_sizes.get(key) != path.stat().st_size:
                content = path.read_bytes()
                self._store.write(key, content)
                self._live_sizes[key] = len(content)

    def _note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def _note_failure(self, error: StoreError) -> None:
        now = time.monotonic()
        if not self.last_error or now - self._last_warning > _WARN_AGAIN_SECONDS:
            logger.warning(f"{error.cause} The upload is retried, and the run goes on.")
            self._last_warning = now
        self.last_error = error
        self._failing_since = self._failing_since or now


def _published_names(snapshot: Snapshot) -> set[str]:
    """All but the checkpoint, the hidden best weights and, until there is a result, the completions."""
    return {
        name
        for name in snapshot.files
        if not name.startswith((f"{snapshot.checkpoint}/", ".best-"))
        and (RESULT_KEY in snapshot.files or name != "completions.jsonl")
    }


class _Publisher:
    """Keeps plain copies of one snapshot at the top of the URL, where people and other tools read the results.

    It overwrites and deletes only what some snapshot holds too.
    """

    def __init__(self, store: Store, on_progress: Callable[[], None]) -> None:
        self._store = store
        self._on_progress = on_progress
        self._shown: dict[str, str | None] = {}
        """The digest of each name that this job has put right; None for one that it has cleared."""

    def publish(self, snapshot: Snapshot, known: Collection[Snapshot]) -> None:
        wanted: dict[str, str | None] = {name: None for it in known for name in _published_names(it)}
        wanted |= {name: snapshot.files[name].sha256 for name in _published_names(snapshot)}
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
