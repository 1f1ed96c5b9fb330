"""Exit codes, and the errors that reach the user as one message without a traceback."""

from enum import IntEnum


class ExitCode(IntEnum):
    FINISHED = 0
    CRASHED = 1
    BAD_INPUT = 2
    FAILED_GATE = 3
    DIVERGED = 4
    NO_SIGNAL = 5
    STOPPED = 75
    CLOSED_PIPE = 141  # What a shell reports of a program that SIGPIPE ended.


class ExplainedError(Exception):
    """A failure whose cause and fix are known."""

    exit_code = ExitCode.CRASHED

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause}\nFix: {self.fix}"


class InputError(ExplainedError):
    """Bad settings or data. Running the same command again cannot help."""

    exit_code = ExitCode.BAD_INPUT


class UnfitFlag(InputError):
    """A flag that has no meaning for this data."""

    def __init__(self, flag: str, why: str, fix: str) -> None:
        super().__init__(f"--{flag} {why}", fix)
        self.flag = flag
