"""Files that are either whole or absent, whenever the process is killed."""

import hashlib
import json
import os
import shutil
from pathlib import Path


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def fsync_path(path: Path) -> None:
    """Flush a file's content, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_durably(source: Path, target: Path) -> None:
    fsync_path(source)
    source.replace(target)
    fsync_path(target.parent)


def remove(path: Path) -> None:
    """Remove a file or a folder; of a link, only the link."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file that is either whole or as it was before."""
    partial = path.with_name(f".{path.name}.partial")
    write_durably(partial, content)
    replace_durably(partial, path)


def file_digest(path: Path) -> str:
    """The file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
