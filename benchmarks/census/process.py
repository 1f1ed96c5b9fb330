"""Each architecture in a process of its own, with limits on its memory and time."""

import dataclasses
import os
import resource
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from benchmarks.census.findings import Finding
from benchmarks.census.trial import try_architecture
from tests.ranks import CONTEXT

# A config that doesn't shrink must fail, and not take the machine's memory.
_MEMORY_LIMIT = 8 * 2**30
_MOST_SECONDS = 300


def _limit_memory() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    signal.alarm(_MOST_SECONDS)


def _timed(trial: Callable[[str], Finding], model_type: str) -> Finding:
    finding = trial(model_type)
    return dataclasses.replace(finding, cpu_seconds=round(sum(os.times()[:4]), 1))


def in_own_process(model_type: str, trial: Callable[[str], Finding] = try_architecture) -> Finding:
    try:
        with ProcessPoolExecutor(1, CONTEXT, _limit_memory) as process:
            return process.submit(_timed, trial, model_type).result()
    except BrokenProcessPool:
        return Finding(model_type, "crash", f"its process died, or took more than {_MOST_SECONDS} s")
