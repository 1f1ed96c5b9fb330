"""The loop of `generate`: it computes a job's rows a portion at a time on all ranks, and rank 0 writes them."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar, cast

from qlora_dist.distributed.ranks import Ranks
from qlora_dist.errors import InputError
from qlora_dist.tools.generate.output import OutputFile, Sample

logger = logging.getLogger(__name__)

T = TypeVar("T")
Result = TypeVar("Result", covariant=True)

ComputePortion = Callable[[slice], list[list[Sample]]]
"""From the places of some rows to the samples of each. All ranks call it, and get the same."""


class Job(Protocol[Result]):
    """Rows that have been read and encoded, and the model that gives each of them its samples."""

    count: int
    unit: str
    """What the log calls the rows."""

    def loaded(self) -> AbstractContextManager[tuple[int, ComputePortion]]:
        """Loads the model. Gives a rank's rows in a portion, which is what a kill loses, and what computes one."""

    def results(self, place: int, samples: Sequence[Sample]) -> Sequence[Result]: ...

    # Only rank 0 calls the rest.

    def resume(self, file: OutputFile) -> None:
        """Goes on with `file`, or refuses it if it is another job's."""

    def score(self, place: int, samples: list[Sample]) -> list[Sample]: ...

    def lines(self, file: OutputFile, place: int, samples: Sequence[Sample]) -> bytes: ...

    def log_summary(self, done: Sequence[Sequence[Sample]], file: OutputFile | None) -> None: ...


def run_job(job: Job[T], file: OutputFile | None, ranks: Ranks, goes_on: Callable[[], bool]) -> Iterator[T]:
    """Yields the results in order on every rank, until `goes_on` is false on any. Only rank 0 has the `file`."""

    def resume() -> list[list[Sample]]:
        if not file:
            return []
        job.resume(file)
        if file.done:
            logger.info(
                f"{file.path} has {len(file.done):,} of {job.count:,} {job.unit} from an earlier start."
            )
        return list(file.done)

    def score_and_write(portion: list[list[Sample]], first: int) -> list[list[Sample]]:
        portion = [job.score(*it) for it in enumerate(portion, first)]
        if file:
            file.append(portion, (job.lines(file, *it) for it in enumerate(portion, first)))
            logger.info(f"{first + len(portion):,} of {job.count:,} {job.unit} are done.")
        return portion

    def results_from(first: int) -> Iterator[T]:
        for place in range(first, len(done)):
            yield from job.results(place, done[place])

    done = on_first_rank(ranks, resume)
    yield from results_from(0)
    if len(done) < job.count:
        with job.loaded() as (rows_of_a_rank, compute):
            while (first := len(done)) < job.count and not ranks.max(not goes_on())[0]:
                with ranks.watchdog.expecting_progress():
                    portion = compute(slice(first, first + rows_of_a_rank * ranks.world_size))
                done += on_first_rank(ranks, functools.partial(score_and_write, portion, first))
                yield from results_from(first)
    if ranks.rank == 0:
        job.log_summary(done, file)


def on_first_rank(ranks: Ranks, work: Callable[[], T]) -> T:
    """Gives all ranks the result of rank 0's `work`, or its InputError."""
    result = fault = None
    if ranks.rank == 0:
        try:
            result = work()
        except InputError as error:
            fault = error
    result, error_args = ranks.broadcast((result, fault and fault.args))
    if error_args:
        raise fault or InputError(*error_args)
    return cast(T, result)
