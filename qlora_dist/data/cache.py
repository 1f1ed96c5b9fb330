"""The cache of tokenised examples: entries named by a hash of their inputs, and memory-mapped."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from qlora_dist.errors import InputError
from qlora_dist.runtime.files import fsync_path, replace_durably
from qlora_dist.vision.files import ImageStore

logger = logging.getLogger(__name__)

IN_MEMORY_FOLDER = "in-memory"
"""In the cache: the files of rows that were given as Python objects."""
_CHECKSUMS_FILE = "checksums.json"

IGNORE_LABEL = -100
IDS_FILE, MASK_FILE = "ids.uint32", "mask.bool"

# One record for each example. A mix repeats records, never tokens.
EXAMPLE_INDEX_DTYPE = np.dtype(
    [
        ("start", np.int64),
        ("length", np.int64),
        ("supervised", np.int64),
        ("row", np.int64),  # counted within its source; the pieces of a split row share it
        ("digest", np.uint64),  # of the ids and the mask
        ("continues", bool),  # it is of the same conversation or pair as the example before it
        ("is_bad", bool),  # in preference data: the rejected answer of a pair, or one labelled bad
        ("source", np.int32),  # the training sources come first, then the held-out ones
        # Digests of what its row asks: the text before the row's first answer, and before its last.
        ("first_prompt", np.uint64),
        ("last_prompt", np.uint64),
    ]
)


def cache_root(given: str | None) -> Path:
    """Returns the folder that holds the entries."""
    if given is not None:
        return Path(given).expanduser()
    from huggingface_hub.constants import HF_HOME

    return Path(HF_HOME) / "qlora-dist"


def file_digest(path: Path) -> str:
    """Returns a hash of the file's content."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise InputError(
            f"{path} cannot be read: {error.strerror}.", "Check the file's permissions."
        ) from None


def cache_key(inputs: object) -> str:
    """Returns the name of the entry for these inputs."""
    # The code that makes the tokens is an input too, so that no upgrade can serve tokens made by older rules.
    package = Path(__file__).parents[1]
    code = [file_digest(path) for it in ("data", "vision") for path in sorted((package / it).rglob("*.py"))]
    libraries = [version(name) for name in ("transformers", "tokenizers", "openpyxl")]
    return xxhash.xxh3_128_hexdigest(
        json.dumps([inputs, code, libraries], sort_keys=True, default=repr).encode()
    )


def find_or_build_cache(root: Path, key: str, build: Callable[[Path], None]) -> Path:
    """Returns the folder of a whole entry. Of the processes that share `root`, one builds while others wait."""
    entry = root / key
    if not _damaged_files(entry):
        return entry
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(root / f"{key}.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            logger.info("Waiting for another process to tokenise the same data.")
            lock.acquire()
        try:
            if damaged := _damaged_files(entry):
                if entry.exists():
                    logger.warning(
                        f"The token cache in {entry} is damaged ({', '.join(damaged)}), and is rebuilt."
                    )
                _build_cache_atomically(entry, build)
        finally:
            lock.release()
    except OSError as error:
        raise InputError(
            f"The token cache in {root} cannot be written: {error}",
            "Give --cache_dir a writable folder with room.",
        ) from None
    return entry


def _damaged_files(entry: Path) -> list[str]:
    """The names of the entry's files that are missing, or not as they were written."""
    try:
        listing = json.loads((entry / _CHECKSUMS_FILE).read_bytes())
        if listing != _checksum_manifest(entry.name, listing["files"]):
            return [_CHECKSUMS_FILE]
        return [name for name, digest in listing["files"].items() if not _has_digest(entry / name, digest)]
    except (OSError, ValueError, LookupError, TypeError):
        return [_CHECKSUMS_FILE]


def _checksum_manifest(key: str, digests: dict[str, str]) -> dict[str, object]:
    """The seal shows a change to the list itself, and files that were made for another key."""
    return {"files": digests, "seal": xxhash.xxh3_128_hexdigest(json.dumps([key, digests]).encode())}


def _has_digest(path: Path, digest: str) -> bool:
    try:
        return file_digest(path) == digest
    except InputError:
        return False


def _build_cache_atomically(entry: Path, build: Callable[[Path], None]) -> None:
    # Some shared disks lock only within a node, so each node has a draft of its own. Under the lock, a draft
    # of this node can only be what a killed process left behind.
    draft = entry.with_name(f"{entry.name}.{os.uname().nodename}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        build(draft)
        digests = {path.name: file_digest(path) for path in sorted(draft.iterdir())}
        (draft / _CHECKSUMS_FILE).write_text(json.dumps(_checksum_manifest(entry.name, digests)))
        for path in draft.iterdir():
            fsync_path(path)
        try:
            draft.rename(entry)
        except OSError:
            # The entry is damaged, or another node was first with the same content. Other runs may have its
            # sound files open, and a user may have put something there, so only what differs is replaced.
            for name in (*digests, _CHECKSUMS_FILE):
                if not _has_digest(entry / name, file_digest(draft / name)):
                    replace_durably(draft / name, entry / name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


class Example(NamedTuple):
    input_ids: np.ndarray  # an image's negative key stands for each of its placeholders
    labels: np.ndarray  # unshifted; IGNORE_LABEL where not supervised


class TokenizedDataset:
    def __init__(self, folder: Path, part: str) -> None:
        index = np.load(folder / f"{part}.npy", mmap_mode="r")
        self._ids = np.memmap(folder / IDS_FILE, np.uint32, "r")
        self._mask = np.memmap(folder / MASK_FILE, bool, "r")
        self.image_store = ImageStore(folder)
        self._starts = np.array(index["start"])
        self.lengths: np.ndarray = np.array(index["length"])
        # Position 0 is never counted: nothing predicts it.
        self.supervised: np.ndarray = np.array(index["supervised"])
        # For the exact context a conversation may be several examples in a row. True for all but its first.
        self.continues: np.ndarray = np.array(index["continues"])
        self.is_bad: np.ndarray = np.array(index["is_bad"])
        self.origins: np.ndarray = index[["source", "row"]]

    @property
    def has_pairs(self) -> bool:
        """Then each chosen example is followed by its rejected one."""
        return bool((self.continues & self.is_bad).any())

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        span = slice(self._starts[index], self._starts[index] + self.lengths[index])
        ids = self.image_store.with_keys(self._ids[span])
        return Example(ids, np.where(self._mask[span], ids, IGNORE_LABEL))


def dataset_fingerprint(index: np.ndarray) -> str:
    return hashlib.sha256(index["digest"].astype("<u8").tobytes()).hexdigest()[:32]
