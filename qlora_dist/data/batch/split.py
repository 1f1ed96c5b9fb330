"""How an update is cut into the ranks' micro-batches. It changes the time and the memory, never the result."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qlora_dist.data.batch.prefix_tree import SHORTEST_SHARED, distinct_tokens, sort_by_prefix

# What a round of micro-batches costs beside its tokens, in tokens.
_ROUND_COST = 64


@dataclass(frozen=True)
class MicroBatchLimit:
    tokens: int
    examples: int | None = None
    """A group of examples that must stay together counts as one."""
    padded: bool = False


@dataclass(frozen=True)
class _Load:
    """Some groups of an update, and what they take together."""

    groups: tuple[int, ...] = ()
    tokens: int = 0
    """Without those that all groups of the update start with."""
    rows: int = 0
    longest: int = 0

    def join(self, other: "_Load", shared: int = 0) -> "_Load":
        tokens = self.tokens + other.tokens - shared
        return _Load(
            self.groups + other.groups, tokens, self.rows + other.rows, max(self.longest, other.longest)
        )

    def fits(self, limit: MicroBatchLimit) -> bool:
        tokens = self.rows * self.longest if limit.padded else self.tokens
        return len(self.groups) == 1 or (
            tokens <= limit.tokens and len(self.groups) <= (limit.examples or math.inf)
        )


def split_update(
    groups: Sequence[Sequence[np.ndarray]], world_size: int, limit: MicroBatchLimit, *, share: bool = False
) -> list[list[list[int]]]:
    """Positions in `groups`, by rank and micro-batch. A group is the token ids of examples that stay together.

    Every rank gets as many micro-batches, some perhaps empty, and those that run together cost about the same.
    With `share`, a micro-batch computes each prefix once, so groups with the same one are kept together.
    """
    order, overlaps = sort_by_prefix([group[0] for group in groups]) if share else ([], [0])
    common = min(overlaps[1:], default=0)
    common = common if common >= SHORTEST_SHARED else 0
    limit = MicroBatchLimit(limit.tokens - common, limit.examples, limit.padded)
    singles = [
        _Load(
            (position,),
            (distinct_tokens(group) if share else sum(map(len, group))) - common,
            len(group),
            max(map(len, group)),
        )
        for position, group in enumerate(groups)
    ]
    candidates = [singles]
    # The tree may leave an overlap's last few tokens unshared, so only the rest is counted on.
    savings = [max(0, overlap - common - (SHORTEST_SHARED - 1)) for overlap in overlaps]
    if any(savings):
        neighbours = [singles[position] for position in order]
        for tokens in _bundle_sizes(singles, limit.tokens, world_size):
            candidates.append(list(_bundle(neighbours, savings, MicroBatchLimit(tokens, limit.examples))))

    def duration(bins: list[_Load]) -> int:
        return sum(fullest.tokens + common + _ROUND_COST for fullest in bins[::world_size])

    bins = min((_spread(loads, world_size, limit) for loads in candidates), key=duration)
    return [[list(load.groups) for load in bins[rank::world_size]] for rank in range(world_size)]


def _bundle_sizes(singles: list[_Load], most: int, world_size: int) -> Iterator[int]:
    """Large bundles share the most, and small ones keep more ranks busy."""
    tokens = min(most, sum(load.tokens for load in singles))
    shortest = min(load.tokens for load in singles)
    yield tokens
    while world_size > 1 and (tokens := int(0.8 * tokens)) > shortest:
        yield tokens


def _bundle(neighbours: list[_Load], savings: list[int], limit: MicroBatchLimit) -> Iterator[_Load]:
    """Join neighbours that share tokens. Where they are too many, cut where about the fewest are shared."""
    first = 0
    while first < len(neighbours):
        growing = [neighbours[first]]
        while (stop := first + len(growing)) < len(neighbours) and savings[stop]:
            joined = growing[-1].join(neighbours[stop], savings[stop])
            if not joined.fits(limit):
                stop = min(range(stop, first, -1), key=lambda cut: savings[cut].bit_length())
                break
            growing.append(joined)
        yield growing[stop - first - 1]
        first = stop


def _spread(loads: list[_Load], world_size: int, limit: MicroBatchLimit) -> list[_Load]:
    """The fewest rounds of micro-batches that hold `loads`, the fullest first."""
    loads = sorted(loads, key=lambda load: -load.tokens)
    by_tokens = sum(load.tokens for load in loads) / max(limit.tokens, loads[0].tokens)
    by_count = sum(len(load.groups) for load in loads) / (limit.examples or math.inf)
    rounds = max(1, math.ceil(max(by_tokens, by_count) / world_size))
    while (bins := _fill(loads, rounds * world_size, limit)) is None:
        rounds += 1
    return sorted(bins, key=lambda load: -load.tokens)


def _fill(loads: list[_Load], count: int, limit: MicroBatchLimit) -> list[_Load] | None:
    """Put each load into the lightest of `count` bins that has room for it."""
    bins = [_Load()] * count
    lightest = [(0, index) for index in range(count)]
    for load in loads:
        passed_over = []
        while lightest:
            tokens, index = heapq.heappop(lightest)
            if (joined := bins[index].join(load)).fits(limit):
                break
            passed_over.append((tokens, index))
        else:
            return None
        bins[index] = joined
        for entry in (*passed_over, (joined.tokens, index)):
            heapq.heappush(lightest, entry)
    return bins
