"""Words for a failure: one message with the cause and the fix where those are known."""

import errno
import os
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

from qlora_dist.errors import ExitCode, ExplainedError, InputError
from qlora_dist.runtime.logs import hide_secrets

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "cannot allocate memory")
# By their words, because safetensors and tokenizers raise no OSError.
_DISK_FULL = ("no space left on device", "quota exceeded")
_RUST_OS_ERROR = re.compile(r"\(os error (\d+)\)")
# Faults of a disk, a network file system or the system's limits, which may be gone at the next start.
_PASSING = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EIO,
    errno.ESTALE,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
    errno.EAGAIN,
    errno.ENOLCK,
    errno.ENOMEM,
    errno.EMFILE,
    errno.ENFILE,
)
_DISK_FIX = "Check the disk, its room and the folder's permissions, then run the same command again."
_LOST_PEER = ("closed by peer", "reset by peer", "broken pipe", "remote process exited")


@dataclass(frozen=True)
class Failure:
    code: int
    message: str


class AlreadyReported(Exception):
    """A failure that this rank or another has put on the console."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.code = failure.code


def describe_failure(error: BaseException, where: str) -> Failure:
    """`where` names the rank and its host."""
    if isinstance(error, InputError):
        # Whoever explains a file's error as bad input needn't know which errors pass.
        if any(_error_number(cause) in _PASSING for cause in causes(error)):
            return Failure(ExitCode.CRASHED, f"{where}: {error.cause}\nFix: {_DISK_FIX}")
        return Failure(error.exit_code, str(error))
    if isinstance(error, ExplainedError):
        return Failure(error.exit_code, f"{where}: {error}")
    if isinstance(error, KeyboardInterrupt):
        return Failure(ExitCode.STOPPED, f"{where} was interrupted, and its unfinished work is lost.")
    summary = f"{type(error).__name__}: {error}".strip()
    if any(words in summary.lower() for words in _DISK_FULL):
        fix = "Free some space, then run the same command again."
        return Failure(ExitCode.CRASHED, f"{where}: the disk is full ({error}).\nFix: {fix}")
    if isinstance(error, MemoryError) or any(words in summary.lower() for words in _OUT_OF_MEMORY):
        fix = (
            "Try --gradient_checkpointing true, --offload true, more ranks with --strategy fsdp, or"
            " --per_device_batch_size 1. With the run's --global_batch_size given, these leave the result alone;"
            " a lower --max_length cuts examples. `qlora-dist plan` says which are enough."
        )
        return Failure(ExitCode.CRASHED, f"{where} ran out of memory: {summary.splitlines()[0]}\nFix: {fix}")
    if number := _error_number(error):
        paths = " to ".join(
            str(it) for it in (getattr(error, "filename", None), getattr(error, "filename2", None)) if it
        )
        return Failure(
            ExitCode.CRASHED,
            f"{where}: can't read or write {paths or 'a file'}: {os.strerror(number)}.\nFix: {_DISK_FIX}",
        )
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Failure(ExitCode.CRASHED, f"{where} failed: {summary.splitlines()[0]}\n{trace}")


def _error_number(error: BaseException) -> int | None:
    """The system's code for a failed call on a file. safetensors and tokenizers give it only in their text."""
    if isinstance(error, OSError):
        return (
            error.errno if error.errno in errno.errorcode and not isinstance(error, ConnectionError) else None
        )
    found = _RUST_OS_ERROR.search(str(error))
    return int(found[1]) if found else None


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield `error`, the error from which or during which it was raised, and so on."""
    seen = []
    current: BaseException | None = error
    while current is not None and current not in seen:
        seen.append(current)
        yield current
        current = current.__cause__ or current.__context__


def summarise(error: BaseException, lines: int = 1) -> str:
    """Put an error's type and its first `lines` lines on one, without secrets."""
    return hide_secrets(" ".join(f"{type(error).__name__}: {error}".strip().splitlines()[:lines]))


def is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(words in str(error).lower() for words in _LOST_PEER)
