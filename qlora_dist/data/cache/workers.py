"""Maps a function over a stream in worker processes, in order and with bounded memory.

loky starts fresh interpreters. A fork would inherit the collectives' threads and the cache's lock, and
multiprocessing's spawn would run the user's main script again.
"""

import os
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import TypeVar

import loky

from qlora_dist.errors import ExplainedError

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each one imports transformers for its templates, which costs seconds and some hundred MiB.
_MOST_WORKERS = 6
_BYTES_WORTH_A_WORKER = 8 << 20
_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}
_function: Callable[[object], object]  # in a worker: sent once, since it holds a whole tokenizer


def worker_count(data_bytes: int) -> int:
    """Returns how many workers pay off for this much data; 0 means that this process does the work."""
    count = min(_MOST_WORKERS, data_bytes // _BYTES_WORTH_A_WORKER, loky.cpu_count())
    return count if count > 1 else 0


def map_in_workers(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result, None, None]:
    """Yields `function(item)` for each item, reading only a few items ahead."""
    if not workers:
        yield from map(function, items)
        return
    arguments = (pickle.dumps(function), os.getpid())
    pool = loky.ProcessPoolExecutor(workers, initializer=_start, initargs=arguments, env=_ENVIRONMENT)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(_call, pickle.dumps(item)))  # faster than loky's cloudpickle
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except loky.BrokenProcessPool as error:
        raise ExplainedError(
            f"A tokenising worker ended. {error}", "If it ran out of memory, give the job more."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def _start(pickled_function: bytes, parent: int) -> None:
    global _function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    _function = pickle.loads(pickled_function)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _call(pickled_item: bytes) -> object:
    return _function(pickle.loads(pickled_item))
