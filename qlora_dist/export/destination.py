"""The merged folder: whole and checked, or absent."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from qlora_dist.checkpoint.folder import partial_folder
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.runtime.files import replace_durably, sync
from qlora_dist.runtime.memory import format_bytes


def refuse_occupied(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(
            f"{target} exists already, and is not an empty folder.", "Give another --output_dir."
        )
    if target.is_mount():
        raise InputError(f"{target} is a mount point, which can't be replaced.", "Give a folder inside it.")


@contextlib.contextmanager
def appearing_whole(target: Path, needed_bytes: int) -> Iterator[Path]:
    """A hidden folder that becomes `target` if the body succeeds."""
    lock = target.with_name(f".{target.name}.lock")
    with contextlib.ExitStack() as stack:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(lock, timeout=0))
        except Timeout:
            raise InputError(f"Another merge is writing {target}.", "Give another --output_dir.") from None
        except OSError as error:
            raise InputError(
                f"Can't write {target}: {error.strerror}.", "Give another --output_dir."
            ) from None
        stack.callback(lock.unlink, missing_ok=True)
        refuse_occupied(target)  # Another merge may have ended meanwhile.
        partial = stack.enter_context(partial_folder(target))
        shutil.rmtree(partial)  # What a killed merge left.
        partial.mkdir()
        if (free := shutil.disk_usage(partial).free) < needed_bytes:
            raise ExplainedError(
                f"The model takes {format_bytes(needed_bytes)}, and {target.parent} has"
                f" {format_bytes(free)} free.",
                "Make room and run the same command again, or `qlora-dist merge` onto another disk.",
            )
        yield partial
        for path in partial.iterdir():
            sync(path)
        replace_durably(partial, target)
