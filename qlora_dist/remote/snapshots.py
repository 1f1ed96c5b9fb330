"""Snapshots: the format in which a store holds a run, and how they are found, downloaded and pruned.

A snapshot's index is written first, then its files, and last a marker with the index's digest. No key is
written twice or by two jobs, so whoever finds the marker finds all that the index lists.
"""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from qlora_dist.errors import InputError
from qlora_dist.remote.store import Store, is_safe_key
from qlora_dist.runtime.files import file_digest, json_bytes

SNAPSHOT_FORMAT_VERSION = 1
SNAPSHOTS_FOLDER = "snapshots"
_JOB_PATTERN = r"\d{6}-[0-9a-f]{8}"
"""A job's name: how many jobs have held the URL, and a random part. Later jobs sort after earlier ones."""
_NAME_PATTERN = rf"{_JOB_PATTERN}-\d{{6}}"


@dataclass(frozen=True)
class StoredFile:
    """One file of a snapshot."""

    holder: str
    """The snapshot in whose folder it lies: this one, or an earlier one of the same job."""
    sha256: str
    size: int


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """What an output folder needs for its run to go on, or to be read as finished."""

    name: str
    lineage: str
    """The job that began the run or last set it back. Snapshots of other lineages are kept, and never resumed."""
    launch_id: str
    step: int
    checkpoint: str | None
    """The folder among the files that is a checkpoint."""
    result_digest: str | None
    """Of result.json, if the run has ended for good."""
    files: Mapping[str, StoredFile]

    @property
    def job(self) -> str:
        return self.name.rpartition("-")[0]

    @property
    def has_progress(self) -> bool:
        return bool(self.checkpoint or self.result_digest)

    @property
    def digests(self) -> dict[str, str]:
        return {name: file.sha256 for name, file in self.files.items()}

    @property
    def index_key(self) -> str:
        return f"{SNAPSHOTS_FOLDER}/{self.name}.json"

    @property
    def marker_key(self) -> str:
        return f"{SNAPSHOTS_FOLDER}/{self.name}.whole"

    def key_of(self, name: str) -> str:
        return f"{SNAPSHOTS_FOLDER}/{self.files[name].holder}/{name}"

    def index(self) -> bytes:
        return json_bytes({"format_version": SNAPSHOT_FORMAT_VERSION, **dataclasses.asdict(self)})


def list_jobs(store: Store, folder: str) -> list[str]:
    """The jobs that have left something in `folder`, oldest first."""
    return sorted(match[0] for name in store.names_in(folder) if (match := re.match(_JOB_PATTERN, name)))


def marker_for(index: bytes) -> bytes:
    return hashlib.sha256(index).hexdigest().encode()


@dataclass
class Catalog:
    """The snapshots under a URL."""

    whole: list[Snapshot]
    """Newest first."""
    partial: list[Snapshot]
    """Those whose upload or deletion was cut short."""
    unreadable: list[str]
    """The names of those that were whole, and whose index has been damaged since."""
    verified: set[str] = field(default_factory=set)
    """The names of those that this job has written or downloaded. Only they spare an upload."""

    @classmethod
    def read(cls, store: Store) -> "Catalog":
        """The listing only suggests names. Each is then read by its own key."""
        matches = (re.fullmatch(rf"({_NAME_PATTERN})\.json", it) for it in store.names_in(SNAPSHOTS_FOLDER))
        catalog = cls([], [], [])
        for name in sorted((match[1] for match in matches if match), reverse=True):
            if (index := store.read(f"{SNAPSHOTS_FOLDER}/{name}.json")) is None:
                continue
            marker = store.read(f"{SNAPSHOTS_FOLDER}/{name}.whole") or b""
            snapshot, expected = _parse_index(index, name, store), marker_for(index)
            if snapshot and marker == expected:
                catalog.whole.append(snapshot)
            elif len(marker) == len(expected):
                catalog.unreadable.append(name)
            elif snapshot:
                catalog.partial.append(snapshot)
        return catalog

    @property
    def current(self) -> list[Snapshot]:
        """The whole snapshots of the newest lineage, newest first."""
        return [it for it in self.whole if it.lineage == self.whole[0].lineage]

    def add(self, snapshot: Snapshot) -> None:
        self.verified.add(snapshot.name)
        self.whole = sorted([snapshot, *self.whole], key=lambda it: it.name, reverse=True)

    def prune(self, store: Store, lineage: str, keep: int) -> None:
        """Deletes the partial snapshots, and those of `lineage` that newer ones have made needless."""
        needless = _needless([it for it in self.whole if it.lineage == lineage], keep)
        for snapshot in needless:
            store.delete(snapshot.marker_key)
            self.whole.remove(snapshot)
            self.partial.append(snapshot)
        used = {it.key_of(name) for it in self.whole for name in it.files}
        for snapshot in list(self.partial):
            for key in sorted({snapshot.key_of(name) for name in snapshot.files} - used):
                store.delete(key)
            store.delete(snapshot.index_key)
            self.partial.remove(snapshot)


def _needless(newest_first: Sequence[Snapshot], keep: int) -> list[Snapshot]:
    """All but the newest, the newest of each of `keep` checkpoints (0 is all), and the newest of each result."""
    checkpoints = list(dict.fromkeys(it.checkpoint for it in newest_first if it.checkpoint))[: keep or None]
    results = {it.result_digest for it in newest_first if it.result_digest}
    kept = [
        *newest_first[:1],
        *(next(it for it in newest_first if it.checkpoint == name) for name in checkpoints),
        *(next(it for it in newest_first if it.result_digest == digest) for digest in results),
    ]
    return [it for it in newest_first if it not in kept]


def _parse_index(index: bytes, name: str, store: Store) -> Snapshot | None:
    try:
        fields = json.loads(index)
        if (version := fields.pop("format_version")) > SNAPSHOT_FORMAT_VERSION:
            raise InputError(
                f"{store.url} has format version {version}, and this release reads up to {SNAPSHOT_FORMAT_VERSION}.",
                "Upgrade qlora-dist.",
            )
        files = {path: StoredFile(**file) for path, file in fields.pop("files").items()}
        snapshot = Snapshot(**fields, files=files)
        # Its paths are written to and its keys deleted, so none may lead elsewhere.
        holders = (re.fullmatch(rf"{name.rpartition('-')[0]}-\d{{6}}", it.holder) for it in files.values())
        return snapshot if snapshot.name == name and all(map(is_safe_key, files)) and all(holders) else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def download_snapshot(store: Store, snapshot: Snapshot, names: Iterable[str], target: Path) -> str | None:
    """Downloads these of a snapshot's files, and describes the first that is missing or fails its digest."""
    for name in names:
        if not store.download(snapshot.key_of(name), target / name):
            return f"{name} is missing"
        if file_digest(target / name) != snapshot.files[name].sha256:
            return f"{name} fails its checksum"
    return None
