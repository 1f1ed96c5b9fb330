"""Room on the disks that a run writes to, and in shared memory."""

import os
import shutil
import tempfile
from pathlib import Path

from qlora_dist.doctor.findings import Finding
from qlora_dist.runtime.memory import format_bytes

_SHARED_MEMORY = Path("/dev/shm")
_FULL = 2**26
_LITTLE_SHARED_MEMORY = 2**30
# A 7B model in bfloat16, downloaded or merged.
_LITTLE_ROOM = 15 * 2**30


def nearest_folder(path: Path) -> Path:
    """Where `path` would be made. The doctor leaves nothing behind, so it looks there."""
    path = path.expanduser().absolute()
    return next(folder for folder in (path, *path.parents) if os.path.lexists(folder))


def check_disk(path: Path, purpose: str, move_it: str, *, is_required: bool = True) -> Finding:
    folder, name = nearest_folder(path), f"{path} ({purpose})"
    try:
        free = shutil.disk_usage(folder).free
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"probe")
            os.fsync(probe.fileno())
    except OSError as error:
        message = f"Can't write to {name}: {error.strerror}."
        return Finding(
            "disk", "error" if is_required else "warning", message, f"Use another folder: {move_it}."
        )
    message, fix = (
        f"{name} has {format_bytes(free)} free",
        f"Free some space, or use another disk: {move_it}.",
    )
    if free < _FULL and is_required:
        return Finding("disk", "error", f"{message}.", fix)
    if free < _LITTLE_ROOM:
        return Finding("disk", "warning", f"{message}, less than a 7B model takes.", fix)
    return Finding("disk", "ok", f"{message}.")


def check_shared_memory() -> list[Finding]:
    if not _SHARED_MEMORY.is_dir():
        return []
    free = shutil.disk_usage(_SHARED_MEMORY).free
    message = f"{_SHARED_MEMORY} has {format_bytes(free)} free"
    if free >= _LITTLE_SHARED_MEMORY:
        return [Finding("shared_memory", "ok", f"{message}.")]
    fix = (
        "Start the container with --shm-size 8g or --ipc host; on Kubernetes, mount a memory emptyDir there."
    )
    return [Finding("shared_memory", "warning", f"{message}; a node's GPUs may fail to connect.", fix)]
