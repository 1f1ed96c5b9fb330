"""Maps a function over a stream in worker processes, in order and with bounded memory.

The workers are plain subprocesses. A fork would inherit the collectives' threads and the cache's lock, and
multiprocessing's spawn would run the user's main script again. These end by themselves when the parent dies.
"""

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from qlora_dist.errors import ExplainedError

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each one imports transformers for its templates, which costs seconds and some hundred MiB.
_MOST_WORKERS = 6
_BYTES_WORTH_A_WORKER = 8 << 20


def worker_count(data_bytes: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(cores, _MOST_WORKERS, data_bytes // _BYTES_WORTH_A_WORKER)
    return count if count > 1 else 0


def map_in_workers(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result, None, None]:
    if not workers:
        yield from map(function, items)
        return
    idle: SimpleQueue[_Worker] = SimpleQueue()

    def call(item: Item) -> Result:
        worker = idle.get()
        try:
            return worker.call(item)
        finally:
            idle.put(worker)

    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(workers))
        pickled = pickle.dumps(function)
        for _ in range(workers):
            worker = _Worker(pickled)
            stack.callback(worker.stop)
            idle.put(worker)
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(threads.submit(call, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class _Worker:
    def __init__(self, pickled_function: bytes) -> None:
        self._unsent = pickled_function
        search_path = os.pathsep.join(sys.path)
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={
                **os.environ,
                "PYTHONPATH": search_path,
                "TOKENIZERS_PARALLELISM": "false",
                "OMP_NUM_THREADS": "1",
            },
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )

    def call(self, item: Any) -> Any:
        try:
            self._process.stdin.write(self._unsent + pickle.dumps(item))
            self._process.stdin.flush()
            self._unsent = b""
            result = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise ExplainedError(
                f"A tokenising worker ended with exit code {self._process.wait()}.",
                "See its error above. With none, it probably ran out of memory: give the job more.",
            ) from None
        if isinstance(result, ExplainedError):
            raise result
        return result

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        with suppress(BrokenPipeError):
            self._process.stdin.close()


def _serve() -> None:
    # Whatever a library prints must not end up between the results.
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), results:
        function = pickle.load(sys.stdin.buffer)
        while True:
            try:
                result = function(pickle.load(sys.stdin.buffer))
            except ExplainedError as error:
                result = error
            pickle.dump(result, results)
            results.flush()


if __name__ == "__main__":
    _serve()
