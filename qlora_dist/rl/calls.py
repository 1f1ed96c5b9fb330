"""Shares calls of a user's functions among the ranks. Each has a time limit, and a failure reaches every rank."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import math
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from qlora_dist.distributed.ranks import Ranks
from qlora_dist.eval.user_code import UserFunctionError, last_user_line

T = TypeVar("T")

_POLL_SECONDS = 0.2
# After its limit a call has this long to be interrupted. Then the watchdog ends the job, with its stack.
_GRACE_SECONDS = 10.0


class _TimeIsUp(BaseException):
    """No Exception, which a reward that guards itself would swallow."""


@dataclass(frozen=True)
class UserCall(Generic[T]):
    """One call of a reward or a tool, plain or async. The last two may raise UserFunctionError."""

    subject: str
    """The function and the row, as a message begins."""
    start: Callable[[], object]
    read_result: Callable[[object], T]
    read_exception: Callable[[BaseException], T]


@dataclass(frozen=True)
class CallRunner:
    """Runs calls on all ranks. Plain functions run in the caller's thread, where they may use signals."""

    ranks: Ranks
    seconds: float
    """The limit of each call. A rank's async calls run at once, and have it together."""

    def run(self, calls: Sequence[UserCall[T]]) -> list[T]:
        """Returns every call's result. All ranks give the same calls, and all raise the first failure."""
        ranks = self.ranks
        own = {place: calls[place] for place in range(ranks.rank, len(calls), ranks.world_size)}
        with _TimeLimit(ranks.watchdog.tick) as limit:
            results, faults = self._run_own(own, limit)
            limit.wait_for((1 + math.ceil(len(calls) / ranks.world_size)) * self.seconds)
            gathered = ranks.gather((results, {place: it.args for place, it in faults.items()}))
        if failed := {place: args for _, theirs in gathered for place, args in theirs.items()}:
            raise faults.get(min(failed)) or UserFunctionError(*failed[min(failed)])
        results = {place: it for theirs, _ in gathered for place, it in theirs.items()}
        return [results[place] for place in range(len(calls))]

    def _run_own(
        self, calls: dict[int, UserCall[T]], limit: "_TimeLimit"
    ) -> tuple[dict[int, T], dict[int, UserFunctionError]]:
        results: dict[int, T] = {}
        pending: dict[int, concurrent.futures.Future[object]] = {}

        def settle(place: int, get: Callable[[], object], seconds: float) -> None:
            call = calls[place]
            try:
                with limit.interrupting_after(seconds):
                    value = get()
                    value = list(value) if isinstance(value, Iterator) else value
            except _TimeIsUp as error:
                raise self._timeout_error(call, "" if place in pending else last_user_line(error)) from None
            except (Exception, SystemExit) as error:
                if place in pending and not pending[place].done():
                    raise self._timeout_error(call, "") from None
                results[place] = call.read_exception(error)
                return
            if inspect.isawaitable(value):
                pending[place] = asyncio.run_coroutine_threadsafe(_awaited(value), _event_loop())
            else:
                results[place] = call.read_result(value)

        try:
            for place, call in calls.items():
                settle(place, call.start, self.seconds)
            deadline = time.monotonic() + self.seconds
            for place, future in list(pending.items()):
                left = max(deadline - time.monotonic(), _POLL_SECONDS)
                settle(place, functools.partial(future.result, left), left + 1)
        except UserFunctionError as fault:
            for future in pending.values():
                future.cancel()
            return {}, {place: fault}
        return results, {}

    def _timeout_error(self, call: UserCall[T], where: str) -> UserFunctionError:
        return UserFunctionError(
            f"{call.subject} hangs: it gave no result in {self.seconds:,.3g} s{where}.",
            "Give what it waits for a time limit of its own or, if it needs that long, raise --hang_minutes.",
        )


async def _awaited(value: Awaitable[object]) -> object:
    try:
        return await value
    except SystemExit as error:  # It would end the event loop.
        raise RuntimeError(f"it called sys.exit({error.code!r})") from error


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since a client that a function keeps is bound to it. A notebook has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="user-coroutines", daemon=True).start()
    return loop


class _TimeLimit(contextlib.AbstractContextManager["_TimeLimit"]):
    """Interrupts the main thread at a deadline, and tells the watchdog until then that all is well.

    SIGALRM is left to the function, since math-verify uses it. A thread sends our signal to a call that waits, and
    the kernel's timer of CPU time to one that holds the GIL, such as a runaway regular expression.
    """

    def __init__(self, tick: Callable[[], object]) -> None:
        self._tick = tick
        self._deadline = math.inf
        self._is_armed = False
        self._can_interrupt = threading.current_thread() is threading.main_thread()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="call-time-limit", daemon=True)

    def __enter__(self) -> "_TimeLimit":
        if self._can_interrupt:
            self._earlier_handler = signal.signal(signal.SIGVTALRM, self._interrupt)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        if self._can_interrupt:
            signal.signal(signal.SIGVTALRM, self._earlier_handler)

    def wait_for(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    @contextlib.contextmanager
    def interrupting_after(self, seconds: float) -> Iterator[None]:
        self.wait_for(seconds)
        self._was_interrupted = False
        self._arm(seconds)
        try:
            yield
        finally:
            self._arm(0)
        if self._was_interrupted:  # A bare `except` has hidden it.
            raise _TimeIsUp

    def _arm(self, seconds: float) -> None:
        self._is_armed = self._can_interrupt and seconds > 0
        if self._can_interrupt:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _POLL_SECONDS * bool(seconds))

    def _interrupt(self, *_: object) -> None:
        if self._is_armed and time.monotonic() > self._deadline:
            self._was_interrupted = True
            raise _TimeIsUp

    def _watch(self) -> None:
        while not self._done.wait(_POLL_SECONDS):
            late = time.monotonic() - self._deadline
            if late < _GRACE_SECONDS:
                self._tick()
            if self._is_armed and late > 0:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)
