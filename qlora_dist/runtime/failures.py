"""Words for a failure: one message with the cause and the fix where those are known."""

import traceback
from dataclasses import dataclass

from qlora_dist.errors import ExitCode, ExplainedError, InputError

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "cannot allocate memory")
# By their words, because safetensors and tokenizers raise no OSError.
_DISK_FULL = ("no space left on device", "quota exceeded")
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
        return Failure(error.exit_code, str(error))
    if isinstance(error, ExplainedError):
        return Failure(error.exit_code, f"{where}: {error}")
    if isinstance(error, KeyboardInterrupt):
        return Failure(ExitCode.STOPPED, f"{where} was interrupted before it could save.")
    summary = f"{type(error).__name__}: {error}".strip()
    if any(words in summary.lower() for words in _DISK_FULL):
        fix = "Free some space, then run the same command again."
        return Failure(ExitCode.CRASHED, f"{where}: the disk is full ({error}).\nFix: {fix}")
    if isinstance(error, MemoryError) or any(words in summary.lower() for words in _OUT_OF_MEMORY):
        fix = (
            "Try --gradient_checkpointing true, --per_device_batch_size 1, a lower --max_length,"
            " more ranks with --strategy fsdp, or --offload true. `qlora-dist plan` says which are enough."
        )
        return Failure(ExitCode.CRASHED, f"{where} ran out of memory: {summary.splitlines()[0]}\nFix: {fix}")
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Failure(ExitCode.CRASHED, f"{where} failed: {summary.splitlines()[0]}\n{trace}")


def summarise(error: BaseException, lines: int = 1) -> str:
    """Put an error's type and its first `lines` lines on one."""
    return " ".join(f"{type(error).__name__}: {error}".strip().splitlines()[:lines])


def is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(words in str(error).lower() for words in _LOST_PEER)
