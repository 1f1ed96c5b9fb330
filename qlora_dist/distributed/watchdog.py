"""Ends the whole job quickly, with one message, when any rank fails, hangs or disappears.

The ranks talk through the rendezvous store, because a rank inside a collective can't start another.
"""

import contextlib
import dataclasses
import json
import logging
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import TypedDict

from torch.distributed import Store

from qlora_dist.distributed.rendezvous import NETWORK_FIX
from qlora_dist.errors import ExitCode
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import AlreadyReported, Failure, describe_failure, is_peer_disconnect

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_STATUS_WAIT_SECONDS = 4.0
_EXIT_GRACE_SECONDS = 2.0
# Past the deadline by this much, the store itself is taken to be what hangs.
_STORE_SECONDS = 15.0
# A start that takes longer has hung, unless the user has raised the deadline to more than five times this.
_START_SECONDS = 180.0
# In an elastic job, a rank is taken for gone when it is silent for this share of the deadline: a minute by default.
_SILENT_SHARE, _LEAST_SILENT_SECONDS = 1 / 15, 10.0
# A rank whose innermost frame is in one of these waits for its peers.
_COLLECTIVE_CODE = (
    "torch/distributed/",
    "deepspeed/comm/",
    "deepspeed/runtime/zero/",
    "qlora_dist/distributed/ranks.py",
    "qlora_dist/distributed/rendezvous.py",
)
_KILLED_FIX = "If the system killed it for memory, give the job more, or see `qlora-dist plan`."


class RankStatus(TypedDict):
    """Where a rank is in its work, as it reports when the ranks are polled."""

    waiting: bool
    ticks: int
    stack: str


class Watchdog:
    """Ends the job when a rank fails, hangs or disappears, and names that rank."""

    def __init__(self, store: Store | None, rank: int, world_size: int, *, deadline: float) -> None:
        """`store` is None for one process."""
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._deadline = deadline
        self._is_starting = False
        self._hosts: list[str] = []
        self._ticks = 0
        self._expects_progress = False
        self._idle_seconds = 0.0
        self._silent_seconds = 0.0
        self._silence_limit = math.inf
        if store is not None and launch.is_elastic():
            self._silence_limit = max(_LEAST_SILENT_SECONDS, _SILENT_SHARE * deadline)
        self._neighbour = (rank + 1) % world_size
        self._neighbours_beats = 0
        self._done = threading.Event()
        self._report_lock = threading.Lock()
        self._has_reported = False
        self._worker = threading.get_ident()

    def tick(self, *_: object) -> None:
        """Note progress. Takes any arguments, so that it can serve as a hook."""
        self._ticks += 1

    @contextlib.contextmanager
    def expecting_progress(self) -> Iterator[None]:
        """Run the deadline in here. Outside, downloading and tokenising may take as long as they need."""
        before, self._expects_progress = self._expects_progress, True
        try:
            yield
        finally:
            self._expects_progress = before

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Expect progress under a shorter deadline, while the devices start and the ranks connect."""
        usual = self._deadline
        self._deadline = min(usual, max(_START_SECONDS, usual / 5))
        self._is_starting = True
        try:
            with self.expecting_progress():
                yield
        finally:
            self._deadline = usual
            self._is_starting = False

    @contextlib.contextmanager
    def running(self, hosts: list[str]) -> Iterator[None]:
        """Watch the body. With several ranks, its error is reported here, and raised as AlreadyReported."""
        self._hosts = hosts
        threads = [threading.Thread(target=self._count_idle_time, daemon=True)]
        if self._store is not None:
            own_store = self._store.clone()  # type: ignore[attr-defined]
            threads.append(threading.Thread(target=self._listen_for_failures, args=(own_store,), daemon=True))
        for thread in threads:
            thread.start()
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if self._store is None:
                raise
            self._done.set()
            raise AlreadyReported(self._report_error(self._store, error)) from error
        finally:
            self._done.set()
            for thread in threads:
                thread.join()

    def _count_idle_time(self) -> None:
        """Count the idle seconds. It reads no clock, so the time that a job spends suspended is no hang."""
        seen = self._ticks
        while not self._done.wait(_POLL_SECONDS):
            is_idle = self._expects_progress and seen == self._ticks
            self._idle_seconds = self._idle_seconds + _POLL_SECONDS if is_idle else 0.0
            seen = self._ticks
            self._silent_seconds += _POLL_SECONDS
            if self._silent_seconds > self._silence_limit + _STORE_SECONDS:
                os._exit(self._report_without_store(self._describe_silence(0)).code)
            if self._store is None and self._idle_seconds > self._deadline:
                os._exit(self._report_without_store(self._describe_hang({0: self._own_status()})).code)
            if self._idle_seconds > self._deadline + _STORE_SECONDS:
                others = dict.fromkeys(range(1, self._world_size), self._own_status())
                os._exit(self._report_without_store(self._describe_hang(others)).code)

    def _listen_for_failures(self, store: Store) -> None:
        try:
            while not self._done.wait(_POLL_SECONDS):
                self._exchange_heartbeats(store)
                if store.check(["roll-call"]):
                    self._publish_status(store)
                if store.check(["failure"]):
                    failure = self._publish_failure(store, None)
                elif self._silent_seconds > self._silence_limit:
                    failure = self._publish_failure(store, self._describe_silence(self._neighbour))
                elif self._idle_seconds > self._deadline:
                    failure = self._publish_failure(store, self._describe_hang(self._poll_ranks(store)))
                else:
                    continue
                if not self._done.is_set():
                    os._exit(failure.code)
        except RuntimeError:
            if not self._done.is_set():
                os._exit(self._report_without_store(self._describe_lost_store()).code)

    def _exchange_heartbeats(self, store: Store) -> None:
        """Each rank watches the next. A machine that is switched off closes no socket, so its peers only wait."""
        if self._silence_limit < math.inf:
            store.add(f"heartbeat/{self._rank}", 1)
            beats = store.add(f"heartbeat/{self._neighbour}", 0)
            if beats != self._neighbours_beats:
                self._neighbours_beats, self._silent_seconds = beats, 0.0

    def _describe_silence(self, rank: int) -> Failure:
        return Failure(
            ExitCode.CRASHED,
            f"{self._rank_label(rank)} has been silent for {self._silence_limit:g} seconds, and is taken for gone.\n"
            "Fix: The nodes that remain go on. If it was only slow, raise --hang_minutes.",
        )

    def _report_error(self, store: Store, error: BaseException) -> Failure:
        logger.debug("This rank's own failure:", exc_info=error)
        failure = describe_failure(error, self._rank_label(self._rank))
        try:
            if failure.code == ExitCode.BAD_INPUT and (self._rank != 0 or len(set(self._hosts)) > 1):
                # Usually every rank finds the same fault, and then rank 0's words are enough.
                _wait_for_keys(store, ["failure"], _EXIT_GRACE_SECONDS if self._rank else 0)
                failure = Failure(failure.code, f"{self._rank_label(self._rank)}: {failure.message}")
            elif is_peer_disconnect(error) and not store.check(["failure"]):
                statuses = self._poll_ranks(store)
                if gone := [
                    self._rank_label(rank) for rank in range(self._world_size) if rank not in statuses
                ]:
                    failure = Failure(
                        ExitCode.CRASHED, f"{', '.join(gone)} ended without a word.\nFix: {_KILLED_FIX}"
                    )
            return self._publish_failure(store, failure)
        except RuntimeError:
            if is_peer_disconnect(error):
                return self._report_without_store(self._describe_lost_store())
            logger.error(failure.message)
            return failure

    def _report_without_store(self, failure: Failure) -> Failure:
        """Report a failure with no store to agree through: one rank for each node, as rank 0 may be gone."""
        leads_node = self._hosts.index(self._hosts[self._rank]) == self._rank
        is_speaker = self._rank == 1 or (leads_node and self._rank > 0) or self._world_size == 1
        with self._report_lock:
            speaks = is_speaker and not self._has_reported
            logger.log(logging.ERROR if speaks else logging.DEBUG, failure.message)
            self._has_reported = True
        launch.record_exit(failure.code)
        return failure

    def _describe_lost_store(self) -> Failure:
        return Failure(
            ExitCode.CRASHED,
            f"{self._rank_label(0)}, or its launcher, ended without a word.\nFix: {_KILLED_FIX}",
        )

    def _publish_failure(self, store: Store, failure: Failure | None) -> Failure:
        """Publish a failure, and print the first one once. The later ones are its consequences."""
        if failure is not None:
            store.compare_set("failure", "", json.dumps([self._rank, dataclasses.asdict(failure)]))
        reporter, fields = json.loads(store.get("failure"))
        first = Failure(**fields)
        # Each node has a console of its own, unless srun joins them.
        relays = (
            self._rank == 0 and self._hosts[reporter] != self._hosts[0] and "SLURM_STEP_ID" not in os.environ
        )
        prints = (reporter == self._rank or relays) and store.add(f"printed/{self._rank}", 1) == 1
        logger.log(logging.ERROR if prints else logging.DEBUG, first.message)
        launch.record_exit(first.code)
        # Stay until every rank has heard: the store, and the launcher, may end with this process.
        with contextlib.suppress(RuntimeError):
            store.set(f"heard/{self._rank}", "1")
            if self._rank in (0, reporter):
                _wait_for_keys(
                    store, [f"heard/{rank}" for rank in range(self._world_size)], _EXIT_GRACE_SECONDS
                )
        return first

    def _own_status(self) -> RankStatus:
        frames = traceback.extract_stack(sys._current_frames()[self._worker])
        waiting = any(part in frames[-1].filename for part in _COLLECTIVE_CODE)
        return {"waiting": waiting, "ticks": self._ticks, "stack": "".join(frames.format()[-12:])}

    def _publish_status(self, store: Store) -> None:
        store.set(f"status/{self._rank}", json.dumps(self._own_status()))

    def _poll_ranks(self, store: Store) -> dict[int, RankStatus]:
        store.set("roll-call", "1")
        self._publish_status(store)
        keys = [f"status/{rank}" for rank in range(self._world_size)]
        _wait_for_keys(store, keys, _STATUS_WAIT_SECONDS)
        return {rank: json.loads(store.get(key)) for rank, key in enumerate(keys) if store.check([key])}

    def _describe_hang(self, statuses: Mapping[int, RankStatus]) -> Failure:
        lines = [
            f"{self._rank_label(rank)} is hung: its process is frozen or cut off, and gives no stack."
            for rank in range(self._world_size)
            if rank not in statuses
        ]
        if not lines:
            # The others wait for the hung rank in a collective or, on a GPU, have queued work ahead of it.
            places = {rank: (status["waiting"], status["ticks"]) for rank, status in statuses.items()}
            hung = [rank for rank, place in places.items() if place == min(places.values())]
            lines = [f"{self._rank_label(rank)} is hung at:\n{statuses[rank]['stack']}" for rank in hung[:4]]
            if len(hung) == self._world_size > 1 and statuses[0]["waiting"]:
                hosts = ", ".join(dict.fromkeys(self._hosts))
                lines = [f"All ranks, on {hosts}, wait for each other at:\n{statuses[0]['stack']}"]
        when = " while starting the devices and the network" if self._is_starting else ""
        advice = (
            f"Check that node's GPUs. {NETWORK_FIX}"
            if self._is_starting
            else "Run the same command to resume."
        )
        fix = f"Fix: {advice} If that work is really so slow, raise --hang_minutes."
        return Failure(
            ExitCode.CRASHED, "\n".join([f"No progress for {self._deadline:g} seconds{when}.", *lines, fix])
        )

    def _rank_label(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank]}"


def _wait_for_keys(store: Store, keys: list[str], seconds: float) -> None:
    """Wait for keys in the store. Its own wait prints a stack of C++ frames when it times out."""
    end = time.monotonic() + seconds
    while not store.check(keys) and time.monotonic() < end:
        time.sleep(0.05)
