"""A folder of finished results, each named by a hash of everything that went into it."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout

from qlora_dist.errors import InputError
from qlora_dist.runtime.files import replace_durably, sync

logger = logging.getLogger(__name__)

IN_MEMORY_FOLDER = "in-memory"
"""In the cache: the files of rows that were given as Python objects."""
_CHECKSUMS_FILE = "checksums.json"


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
    # All the code in data/ is an input too, so that no upgrade can serve tokens made by older rules.
    code = [file_digest(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    libraries = [version(name) for name in ("transformers", "tokenizers", "openpyxl")]
    return xxhash.xxh3_128_hexdigest(
        json.dumps([inputs, code, libraries], sort_keys=True, default=repr).encode()
    )


def find_or_build(root: Path, key: str, build: Callable[[Path], None]) -> Path:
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
                _build_atomically(entry, build)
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
        if listing != _listing(entry.name, listing["files"]):
            return [_CHECKSUMS_FILE]
        return [name for name, digest in listing["files"].items() if not _has_digest(entry / name, digest)]
    except (OSError, ValueError, LookupError, TypeError):
        return [_CHECKSUMS_FILE]


def _listing(key: str, digests: dict[str, str]) -> dict[str, object]:
    """The seal shows a change to the list itself, and files that were made for another key."""
    return {"files": digests, "seal": xxhash.xxh3_128_hexdigest(json.dumps([key, digests]).encode())}


def _has_digest(path: Path, digest: str) -> bool:
    try:
        return file_digest(path) == digest
    except InputError:
        return False


def _build_atomically(entry: Path, build: Callable[[Path], None]) -> None:
    # Some shared disks lock only within a node, so each node has a draft of its own. Under the lock, a draft
    # of this node can only be what a killed process left behind.
    draft = entry.with_name(f"{entry.name}.{os.uname().nodename}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        build(draft)
        digests = {path.name: file_digest(path) for path in sorted(draft.iterdir())}
        (draft / _CHECKSUMS_FILE).write_text(json.dumps(_listing(entry.name, digests)))
        for path in draft.iterdir():
            sync(path)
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
