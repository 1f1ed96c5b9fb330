"""The list of the model's files that a run or a merge wrote, by which they are checked, moved and uploaded."""

import contextlib
import json
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from qlora_dist.checkpoint import stored
from qlora_dist.runtime.files import json_bytes

LIST_FILE = ".written.json"
# No wider than this: a user's adapter_model.gguf or model.safetensors.bak is not to be moved or uploaded.
_ADAPTER = (stored.ADAPTER_FILE, "adapter_model.bin", "adapter_config.json")
_WHOLE_MODEL = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
MODEL_FILES = (*_ADAPTER, *_WHOLE_MODEL)
_CARD = "README.md"
_LARGE_BYTES = 2**26
_BESIDE_ANY = (_CARD, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
WITH_AN_ADAPTER = (*_ADAPTER, *_BESIDE_ANY)
WITH_A_WHOLE_MODEL = (*_WHOLE_MODEL, *_BESIDE_ANY, "config.json", "generation_config.json")


def list_bytes(folder: Path, after_each_file: Callable[[], object] = lambda: None) -> bytes:
    """The list of all that `folder` holds: each file's SHA-256, by its path there."""
    digests = {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        digests[path.relative_to(folder).as_posix()] = stored.file_digest(path)
        after_each_file()
    return json_bytes(digests)


def read_list(folder: Path) -> dict[str, str] | None:
    """None if there is no readable one. The first release wrote none."""
    try:
        digests = dict(json.loads((folder / LIST_FILE).read_bytes()))
        leads_outside = any(Path(name).is_absolute() or ".." in Path(name).parts for name in digests)
    except (OSError, ValueError, TypeError):
        return None
    return None if leads_outside else digests


def model_files(folder: Path) -> list[Path]:
    """Those of the listed files that are there. Without a list, those named like a model's, if there is one."""
    if (digests := read_list(folder)) is not None:
        return [folder / name for name in digests if (folder / name).is_file()]
    for patterns in (WITH_AN_ADAPTER, WITH_A_WHOLE_MODEL):
        paths = {path for pattern in patterns for path in folder.glob(pattern)}
        if any(path.match(pattern) for path in paths for pattern in MODEL_FILES):
            return sorted(paths)
    return []


def find_change(folder: Path) -> str | None:
    """What is no longer as the list has it. The card is the user's to edit."""
    digests = read_list(folder)
    if digests is None:
        return "it has no list of its files"
    return stored.find_changed_file(folder, {name: it for name, it in digests.items() if name != _CARD})


def find_damage_to_model(folder: Path, steps: int) -> str | None:
    """Check what a run wrote after `steps` updates. Without a list, check what can be."""
    if read_list(folder) is not None:
        return find_change(folder)
    weights = [path for path in model_files(folder) if path.suffix == ".safetensors"]
    for path in weights:
        try:
            with safe_open(path, "pt"):
                pass
        except (OSError, SafetensorError):
            return f"{path.name} can't be read"
    if not weights:
        return "its weights are missing"
    if expected := _adapter_digest_in_manifest(folder / stored.checkpoint_name(steps)):
        return stored.find_changed_file(folder, {stored.ADAPTER_FILE: expected})
    return None


def expected_adapter_digest(folder: Path) -> str | None:
    """What the adapter of a run's folder or of a checkpoint had when it was written."""
    return (read_list(folder) or {}).get(stored.ADAPTER_FILE) or _adapter_digest_in_manifest(folder)


def adapter_digest(folder: Path) -> str | None:
    """The SHA-256 of the adapter in `folder`, if it holds one."""
    path = folder.expanduser() / stored.ADAPTER_FILE
    return stored.file_digest(path) if path.is_file() else None


def _adapter_digest_in_manifest(checkpoint: Path) -> str | None:
    try:
        return stored.read_manifest(checkpoint).files.get(stored.ADAPTER_FILE)
    except stored.Damaged:
        return None


def foreign_entries(folder: Path, own: Collection[str]) -> list[Path]:
    """The files and whole subfolders of `folder` that hold none of the files `own`."""
    ours = {folder / name for name in own}
    ways = {parent for path in ours for parent in path.parents}
    found, unseen = [], [folder]
    while unseen:
        for path in sorted(unseen.pop().iterdir()):
            if path in ways and path.is_dir() and not path.is_symlink():
                unseen.append(path)
            elif path not in ours:
                found.append(path)
    return found


def unedited(folder: Path, digests: Mapping[str, str], list_file: str) -> list[str]:
    """The listed files that are still as they were written. A large one is read only if touched since `list_file`."""
    listed_at = (folder / list_file).stat().st_mtime_ns if digests else 0
    return [
        name
        for name, digest in digests.items()
        if (path := folder / name).is_file()
        and not any(it.is_symlink() for it in (path, path.parent) if it != folder)
        and (_is_untouched(path.stat(), listed_at) or stored.file_digest(path) == digest)
    ]


def _is_untouched(status: os.stat_result, since: int) -> bool:
    return status.st_size > _LARGE_BYTES and status.st_ctime_ns < since


def remove_files(folder: Path, names: Collection[str]) -> None:
    """Remove these files, and the subfolders that this leaves empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with contextlib.suppress(OSError):
                (folder / parent).rmdir()
