"""Runs the product's commands in this process, and says why one failed."""

import contextlib
import io
import logging
import re
import traceback
from pathlib import Path

from benchmarks.census.findings import Outcome
from qlora_dist.cli import run
from qlora_dist.errors import ExitCode
from tests.ranks import as_argv


def run_command(command: str, **flags: object) -> tuple[Outcome | None, str]:
    """Returns the failure, if there is one, and the log. A refusal must come before the work starts."""
    with contextlib.redirect_stderr(io.StringIO()) as console:
        code = run([command, *as_argv(**flags)])
    log = console.getvalue()
    if code == ExitCode.FINISHED:
        return None, log
    is_refusal = code == ExitCode.BAD_INPUT and not re.search("Running (?!without)", log)
    return Outcome("refused" if is_refusal else "crash", last_error(log, is_refusal)), log


def last_error(log: str, is_refusal: bool) -> str:
    if not is_refusal:
        return log[-1500:]
    return log.rpartition("\nFix: ")[0].splitlines()[-1].removeprefix("Error: ")


def false_alarm(log: str) -> str | None:
    return next(iter(re.findall(".*fails its check.*", log)), None)


def summarize(error: Exception) -> str:
    logging.getLogger(__name__).debug("It fails so:", exc_info=error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]} ({Path(frame.filename).name}:{frame.lineno})"
