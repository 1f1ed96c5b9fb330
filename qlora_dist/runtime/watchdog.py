"""Ends the whole job quickly, with one message, when any rank fails, hangs or disappears.

The ranks talk through the rendezvous store, because a rank inside a collective can't start another.
"""

import contextlib
import dataclasses
import json
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from qlora_dist.errors import ExitCode
from qlora_dist.runtime import launch
from qlora_dist.runtime.failures import AlreadyReported, Failure, describe_failure, is_lost_peer

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_ROLL_CALL_SECONDS = 4.0
_FAREWELL_SECONDS = 2.0
_COLLECTIVE_CODE = ("torch/distributed/", "deepspeed/comm/", "deepspeed/runtime/zero/", "runtime/ranks.py")


class Watchdog:
    def __init__(self, store: Any, rank: int, world_size: int, *, deadline: float) -> None:
        self._store, self._rank, self._world_size, self._deadline = store, rank, world_size, deadline
        self._hosts: list[str] = []
        self._ticks = 0
        self._last_tick: float | None = None
        self._done = threading.Event()
        self._worker = threading.get_ident()

    def tick(self, *_: object) -> None:
        """Note progress. Takes any arguments, so that it can serve as a hook."""
        self._ticks += 1
        if self._last_tick is not None:
            self._last_tick = time.monotonic()

    @contextlib.contextmanager
    def expecting_progress(self) -> Iterator[None]:
        """The deadline runs only in here, so downloading and tokenising may take as long as they need."""
        self._last_tick = time.monotonic()
        try:
            yield
        finally:
            self._last_tick = None

    @contextlib.contextmanager
    def running(self, hosts: list[str]) -> Iterator[None]:
        self._hosts = hosts
        if self._store is None:
            yield
            return
        thread = threading.Thread(target=self._watch, args=(self._store.clone(),), daemon=True)
        thread.start()
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            self._done.set()
            raise AlreadyReported(self._report_error(error)) from error
        finally:
            self._done.set()
            thread.join()

    def _report_error(self, error: BaseException) -> Failure:
        logger.debug("This rank's own failure:", exc_info=error)
        failure = describe_failure(error, self._name(self._rank))
        try:
            if is_lost_peer(error) and not self._store.check(["failure"]):
                answers = self._call_roll(self._store)
                if gone := [self._name(rank) for rank in range(self._world_size) if rank not in answers]:
                    fix = "If the system killed it for memory, give the job more, or see `qlora-dist plan`."
                    failure = Failure(
                        ExitCode.CRASHED, f"{', '.join(gone)} ended without a word.\nFix: {fix}"
                    )
            return self._publish(self._store, failure)
        except RuntimeError:
            logger.error(failure.message)
            return failure

    def _watch(self, store: Any) -> None:
        try:
            while not self._done.wait(_POLL_SECONDS):
                if store.check(["roll-call"]):
                    self._answer(store)
                last_tick = self._last_tick
                if store.check(["failure"]):
                    failure = self._publish(store, None)
                elif last_tick is not None and time.monotonic() - last_tick > self._deadline:
                    failure = self._publish(store, self._describe_hang(self._call_roll(store)))
                else:
                    continue
                if not self._done.is_set():
                    os._exit(failure.code)
        except RuntimeError:
            if not self._done.is_set():
                logger.error(f"{self._name(self._rank)} lost its launcher or the first node, and ends.")
                os._exit(ExitCode.CRASHED)

    def _publish(self, store: Any, failure: Failure | None) -> Failure:
        """The first failure wins: the others are its consequences. It is printed once."""
        if failure is not None:
            store.compare_set("failure", "", json.dumps([self._rank, dataclasses.asdict(failure)]))
        reporter, fields = json.loads(store.get("failure"))
        first = Failure(**fields)
        on_another_host = self._rank == 0 and self._hosts[reporter] != self._hosts[0]
        prints = (reporter == self._rank or on_another_host) and store.add(f"printed/{self._rank}", 1) == 1
        logger.log(logging.ERROR if prints else logging.DEBUG, first.message)
        launch.record_exit(first.code)
        # Stay until every rank has heard: the store, and the launcher, may end with this process.
        with contextlib.suppress(RuntimeError):
            store.set(f"heard/{self._rank}", "1")
            if self._rank in (0, reporter):
                _wait_for(store, [f"heard/{rank}" for rank in range(self._world_size)], _FAREWELL_SECONDS)
        return first

    def _answer(self, store: Any) -> None:
        frames = traceback.extract_stack(sys._current_frames()[self._worker])
        waiting = any(part in frames[-1].filename for part in _COLLECTIVE_CODE)
        answer = {"waiting": waiting, "ticks": self._ticks, "stack": "".join(frames.format()[-12:])}
        store.set(f"answer/{self._rank}", json.dumps(answer))

    def _call_roll(self, store: Any) -> dict[int, dict[str, Any]]:
        store.set("roll-call", "1")
        self._answer(store)
        keys = [f"answer/{rank}" for rank in range(self._world_size)]
        _wait_for(store, keys, _ROLL_CALL_SECONDS)
        return {rank: json.loads(store.get(key)) for rank, key in enumerate(keys) if store.check([key])}

    def _describe_hang(self, answers: dict[int, dict[str, Any]]) -> Failure:
        lines = [
            f"{self._name(rank)} is hung: its process is frozen or cut off, and gives no stack."
            for rank in range(self._world_size)
            if rank not in answers
        ]
        if not lines:
            # The others wait for the hung rank in a collective or, on a GPU, have queued work ahead of it.
            places = {rank: (answer["waiting"], answer["ticks"]) for rank, answer in answers.items()}
            hung = [rank for rank, place in places.items() if place == min(places.values())]
            lines = [f"{self._name(rank)} is hung at:\n{answers[rank]['stack']}" for rank in hung[:4]]
        fix = "Run the same command to resume. If that work is really so slow, raise --hang_minutes."
        return Failure(
            ExitCode.CRASHED,
            "\n".join([f"No progress for {self._deadline:g} seconds.", *lines, f"Fix: {fix}"]),
        )

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank]}"


def _wait_for(store: Any, keys: list[str], seconds: float) -> None:
    """The store's own wait prints a stack of C++ frames when it times out."""
    end = time.monotonic() + seconds
    while not store.check(keys) and time.monotonic() < end:
        time.sleep(0.05)
