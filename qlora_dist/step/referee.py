"""Has the live model score what an objective needs of its reference."""

import functools
import logging
import time
from collections.abc import Callable, Iterable, Sequence

from tqdm import tqdm

from qlora_dist.data.cache.store import TokenStore
from qlora_dist.objectives.reference import Reference
from qlora_dist.runtime.logs import shows_bars
from qlora_dist.step.engine import Pause, StepEngine

logger = logging.getLogger(__name__)

# Examples for each rank. A stop loses at most these, and fewer would leave more micro-batches half empty.
_SCORED_TOGETHER = 128
_SECONDS_BETWEEN_LINES = 30

Wanted = Sequence[tuple[TokenStore, Sequence[int]]]
"""Examples by their store. Those of a pair are neighbours."""


def in_portions(wanted: Wanted, world_size: int = 1) -> Iterable[tuple[TokenStore, Sequence[int]]]:
    size = _SCORED_TOGETHER * world_size
    return ((store, it[start : start + size]) for store, it in wanted for start in range(0, len(it), size))


def score_reference(
    engine: StepEngine,
    reference: Reference,
    wanted: Wanted,
    pause: Pause,
    after_portion: Callable[[], object],
) -> None:
    """Add to `reference` what it lacks. All ranks call this, each with the same scores so far."""
    total = sum(len(indices) for _, indices in wanted)
    done = 0
    last_line = time.monotonic()
    with tqdm(desc="Scoring the reference", total=total, leave=False, disable=not shows_bars()) as bar:
        for store, indices in in_portions(wanted, engine.strategy.ranks.world_size):
            started = time.monotonic()
            if groups := reference.lacking(engine.objective.referenced(store, indices)):
                reference.add(groups, functools.partial(engine.score, pause=pause))
                reference.seconds += time.monotonic() - started
                after_portion()
            done += len(indices)
            bar.update(len(indices))
            if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                logger.info(f"The reference has scored {done:,} of {total:,} answers.")
                last_line = time.monotonic()
