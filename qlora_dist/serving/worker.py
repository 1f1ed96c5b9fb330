"""The one thread that owns the scheduler: it decodes the jobs of all clients together, and outlives any that fails."""

import contextlib
import logging
import queue
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from qlora_dist.generation.scheduler import Scheduler
from qlora_dist.serving.choices import ChoiceUpdate
from qlora_dist.serving.jobs import Job
from qlora_dist.serving.model import ServedModel
from qlora_dist.serving.protocol import ApiError

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.2


@dataclass(eq=False)
class Client:
    """Whoever waits for a job. Any thread may mark it as gone."""

    send: Callable[[ChoiceUpdate | ApiError], object]
    is_gone: bool = False


@dataclass(eq=False)
class _Task:
    job: Job
    client: Client
    is_suspect: bool = False
    """It was in a pass that failed, and now runs alone."""


class DecodingWorker:
    """Decodes jobs in the thread that calls `run`. Other threads submit them."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._inbox: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._pending: deque[_Task] = deque()
        self._active: list[_Task] = []

    def submit(self, job: Job, client: Client) -> None:
        self._inbox.put(_Task(job, client))

    def run(self, goes_on: Callable[[], bool]) -> None:
        """Works until `goes_on` is false. After a pass that fails, it starts again with a new KV cache."""
        while goes_on():
            with self._model.engine.open_scheduler() as scheduler:
                while goes_on():
                    self._admit(scheduler)
                    if not self._step(scheduler):
                        break
                    self._retire(scheduler)
            del scheduler  # Two KV caches may not fit.

    def refuse_remaining(self) -> None:
        """Ends every job, once `run` has returned."""
        self._read_inbox(0)
        for task in (*self._active, *self._pending):
            self._fail(task, ApiError(503, "The server is shutting down."))
            task.job.files.close()
        self._active, self._pending = [], deque()

    def _read_inbox(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._pending.append(self._inbox.get(timeout=seconds))
            while True:
                self._pending.append(self._inbox.get_nowait())

    def _admit(self, scheduler: Scheduler) -> None:
        self._read_inbox(0 if self._active or self._pending else _IDLE_SECONDS)
        while self._pending and not (self._active and self._active[0].is_suspect):
            self._active.append(task := self._pending.popleft())
            self._model.image_store.update(task.job.images)
            for choice in task.job.choices:
                if not choice.request.finish_reason:
                    scheduler.add(choice.request)
        for task in self._active:
            for choice in task.job.choices if task.client.is_gone else ():
                scheduler.abort(choice.request)

    def _step(self, scheduler: Scheduler) -> bool:
        """Decodes one step, and sends what it gave. False if the scheduler has failed."""
        try:
            advanced = set(scheduler.step()) if scheduler.has_work else set()
        except Exception:
            logger.exception("A decoding step failed.")
            self._isolate_failure(scheduler)
            return False
        for task in self._active:
            try:
                for choice in task.job.choices:
                    if choice.request in advanced:
                        task.client.send(choice.read_update())
                        if choice.finish_reason:
                            scheduler.abort(choice.request)
            except Exception:
                logger.exception("A request failed.")
                self._fail(task)
        return True

    def _isolate_failure(self, scheduler: Scheduler) -> None:
        """Fails a job that ran alone. Several go on one by one, so that only the one at fault fails."""
        running = set(scheduler.running)
        suspects = [task for task in self._active if any(it.request in running for it in task.job.choices)]
        suspects = suspects or self._active
        if len(suspects) == 1:
            self._fail(suspects[0])
        for task in suspects:
            task.is_suspect = True
        self._pending = deque(sorted([*self._active, *self._pending], key=lambda it: not it.is_suspect))
        self._active = []

    def _retire(self, scheduler: Scheduler) -> None:
        """Drops the jobs that have ended. A padded batch looks at an ended row's images until the batch ends."""
        running = set(scheduler.running)
        ended = [
            task
            for task in self._active
            if all(it.request.finish_reason and it.request not in running for it in task.job.choices)
        ]
        for task in ended:
            self._active.remove(task)
            task.job.files.close()
        if any(task.job.images for task in ended):  # Another job may have its own copy of the same image.
            self._model.image_store.clear()
            for task in self._active:
                self._model.image_store.update(task.job.images)

    @staticmethod
    def _fail(task: _Task, error: ApiError | None = None) -> None:
        task.client.send(
            error or ApiError(500, "The request failed while it was decoded. See the server's log.")
        )
        task.client.is_gone = True
