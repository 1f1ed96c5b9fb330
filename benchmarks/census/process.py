"""Each architecture in a process of its own, with limits on its memory and time."""

import resource
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from benchmarks.census.trial import Finding, try_architecture
from tests.ranks import CONTEXT

# A config that doesn't shrink must fail, and not take the machine's memory.
_MEMORY_LIMIT = 8 * 2**30
_MOST_SECONDS = 300


def _limit_memory() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    signal.alarm(_MOST_SECONDS)


def in_own_process(model_type: str, trial: Callable[[str], Finding] = try_architecture) -> Finding:
    try:
        with ProcessPoolExecutor(1, CONTEXT, _limit_memory) as process:
            return process.submit(trial, model_type).result()
    except BrokenProcessPool:
        return Finding(model_type, "crash", f"its process died, or took more than {_MOST_SECONDS} s")
