"""Which examples make each update, and how an update is cut into the ranks' micro-batches."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qlora_dist.data.batch.packing import pack


class Schedule:
    """Depends only on the seed, the data and the global batch size: nothing here knows of ranks."""

    def __init__(self, lengths: np.ndarray, batch_size: int, seed: int, pack_to: int | None = None) -> None:
        self._rows = None if pack_to is None else pack(lengths, pack_to, seed)
        self._count = len(lengths if self._rows is None else self._rows)
        self._batch_size, self._seed = batch_size, seed
        self._epoch_order: tuple[int, np.ndarray] = (-1, np.empty(0))
        self.steps_per_epoch = math.ceil(self._count / batch_size)

    def examples(self, step: int) -> list[int]:
        """Of the update that follows `step` finished ones. An epoch's last update may be smaller."""
        epoch, position = divmod(step, self.steps_per_epoch)
        known_epoch, order = self._epoch_order
        if known_epoch != epoch:
            order = np.random.default_rng([self._seed, epoch]).permutation(self._count)
            self._epoch_order = (epoch, order)
        chosen = order[position * self._batch_size : (position + 1) * self._batch_size].tolist()
        return chosen if self._rows is None else [example for row in chosen for example in self._rows[row]]


@dataclass(frozen=True)
class MicroBatchLimit:
    tokens: int
    examples: int | None = None
    padded: bool = False

    def allows(self, lengths: Sequence[int], prefix: int) -> bool:
        if len(lengths) <= 1:
            return True
        tokens = len(lengths) * max(lengths) if self.padded else sum(lengths) - prefix * (len(lengths) - 1)
        return tokens <= self.tokens and len(lengths) <= (self.examples or len(lengths))


def split_update(
    lengths: Sequence[int], world_size: int, limit: MicroBatchLimit, prefix: int = 0
) -> list[list[list[int]]]:
    """Positions in `lengths`, by rank and micro-batch. `prefix` tokens are computed once a micro-batch.

    Every rank gets as many micro-batches, some perhaps empty, and those that run together cost about the same.
    """
    longest_first = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    by_tokens = (sum(lengths) - prefix * len(lengths)) / max(limit.tokens, *lengths)
    rounds = max(1, math.ceil(max(by_tokens, len(lengths) / (limit.examples or len(lengths))) / world_size))
    while (bins := _fill(longest_first, lengths, rounds * world_size, limit, prefix)) is None:
        rounds += 1
    bins.sort(key=lambda positions: -sum(lengths[position] for position in positions))
    return [bins[rank::world_size] for rank in range(world_size)]


def _fill(
    order: list[int], lengths: Sequence[int], count: int, limit: MicroBatchLimit, prefix: int
) -> list[list[int]] | None:
    """Put each example into the lightest bin that has room for it."""
    bins: list[list[int]] = [[] for _ in range(count)]
    lightest = [(0, index) for index in range(count)]
    for position in order:
        passed_over = []
        while lightest:
            load, index = heapq.heappop(lightest)
            if limit.allows([lengths[member] for member in (*bins[index], position)], prefix):
                break
            passed_over.append((load, index))
        else:
            return None
        bins[index].append(position)
        for entry in (*passed_over, (load + lengths[position] - prefix, index)):
            heapq.heappush(lightest, entry)
    return bins
