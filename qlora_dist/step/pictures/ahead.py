"""Reads and decodes the next few pictures in threads, while the step runs."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")

# Pillow and numpy let go of the interpreter's lock. A decoded picture may take 50 MB.
_THREADS = 4
_PICTURES_AHEAD = 8


class Ahead(Generic[T]):
    def __init__(self, prepare: Callable[[int], T], *, is_on_cpu: bool) -> None:
        self._prepare = prepare
        self._threads = ThreadPoolExecutor(1 if is_on_cpu else _THREADS, "pictures")
        self._started: dict[int, Future[T]] = {}
        self._waiting: deque[int] = deque()

    def expect(self, keys: Iterable[int]) -> None:
        """These come next, in about this order."""
        wanted = dict.fromkeys(keys)
        for key in self._started.keys() - wanted.keys():
            self._started.pop(key).cancel()
        self._waiting = deque(key for key in wanted if key not in self._started)
        self._top_up()

    def take(self, key: int) -> T:
        started = self._started.pop(key, None)
        if started is None and key in self._waiting:
            self._waiting.remove(key)
        self._top_up()
        return started.result() if started else self._prepare(key)

    def _top_up(self) -> None:
        while self._waiting and len(self._started) < _PICTURES_AHEAD:
            key = self._waiting.popleft()
            self._started[key] = self._threads.submit(self._prepare, key)
