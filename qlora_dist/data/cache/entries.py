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
from qlora_dist.runtime.files import sync

logger = logging.getLogger(__name__)


def cache_root(given: str | None) -> Path:
    if given is not None:
        return Path(given).expanduser()
    from huggingface_hub.constants import HF_HOME

    return Path(HF_HOME) / "qlora-dist"


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise InputError(
            f"{path} cannot be read: {error.strerror}.", "Check the file's permissions."
        ) from None


def cache_key(inputs: object) -> str:
    # All the code in data/ is an input too, so that no upgrade can serve tokens made by older rules.
    code = [file_digest(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    libraries = [version(name) for name in ("transformers", "tokenizers")]
    return xxhash.xxh3_128_hexdigest(
        json.dumps([inputs, code, libraries], sort_keys=True, default=repr).encode()
    )


def find_or_build(root: Path, key: str, build: Callable[[Path], None]) -> Path:
    """Returns the entry's folder. Of the processes that share `root`, one builds it while the others wait."""
    entry = root / key
    if entry.is_dir():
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
            if not entry.is_dir():
                _build_atomically(entry, build)
        finally:
            lock.release()
    except OSError as error:
        raise InputError(
            f"The token cache in {root} cannot be written: {error}",
            "Give --cache_dir a writable folder with room.",
        ) from None
    return entry


def _build_atomically(entry: Path, build: Callable[[Path], None]) -> None:
    # Some shared disks lock only within a node, so each node has a draft of its own. Under the lock, a draft
    # of this node can only be what a killed process left behind.
    draft = entry.with_name(f"{entry.name}.{os.uname().nodename}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        build(draft)
        for path in draft.iterdir():
            sync(path)
        try:
            draft.rename(entry)
        except OSError:
            if not entry.is_dir():  # otherwise another node was first, with the same content
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
