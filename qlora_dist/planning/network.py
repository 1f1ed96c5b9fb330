"""Rows, prefetching and HSDP by the measured network. None of them changes what a run computes.

Unless its blocks stay gathered, a sharded model crosses the network twice for each micro-batch, however short.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from qlora_dist.planning.choose import USABLE_SHARE, MemoryPlan, Workload, choose
from qlora_dist.planning.duration import Work, count_operations
from qlora_dist.planning.memory.estimate import Setup, estimate
from qlora_dist.planning.memory.sizes import ModelSizes
from qlora_dist.runtime.start.speeds import Speeds

# Assumed, from the model of the GPU step: the share of the matrix rate that a busy device reaches, and what the
# host takes to launch one block's kernels.
_BUSY_SHARE = 0.75
_HOST_SECONDS_FOR_A_BLOCK = 1e-3
# The measurements are rough, so the usual plan gives way only to one that is this much faster.
_CLEAR_GAIN = 1.15
# Fetching further ahead pays once gathering takes this share of a micro-batch's time.
_GATHERING_MATTERS = 0.25


@dataclass(frozen=True)
class Share:
    """What a rank gets of a typical update."""

    tokens: float
    length: float
    least_micro_batches: int
    work: Workload


@dataclass(frozen=True)
class Option:
    setup: Setup
    plan: MemoryPlan
    seconds: float
    """Of an update."""
    gathering: float
    """The share of that time for which the network is busy."""
    computing: float
    """The share for which the device is."""


@dataclass(frozen=True)
class NetworkPlanner:
    sizes: ModelSizes
    speeds: Speeds
    recompute: bool | str
    memory: int

    def options(self, setup: Setup, share: Share) -> list[Option]:
        """The usual plan, and then those with longer rows that fit."""
        usual = choose(self.sizes, setup, share.work, self.recompute, self.memory)
        plans = [
            usual,
            *(self._with_longer_rows(setup, share, usual) if self._gather_seconds(setup, usual) else ()),
        ]
        return [self._timed(setup, plan, share) for plan in plans]

    def with_prefetching(self, option: Option) -> Option:
        if option.gathering < _GATHERING_MATTERS or option.setup.traits.wraps_whole_model:
            return option
        recomputed = option.plan.choices.recomputed_blocks
        # A plan that recomputes has filled the memory, and one more block makes room.
        for count in (recomputed, min(recomputed + bool(recomputed), len(self.sizes.blocks))):
            choices = dataclasses.replace(option.plan.choices, prefetched_blocks=2, recomputed_blocks=count)
            cost = estimate(self.sizes, option.setup, choices)
            if cost.total <= USABLE_SHARE * self.memory:
                return dataclasses.replace(option, plan=MemoryPlan(choices, cost, fits=True))
        return option

    def _with_longer_rows(self, setup: Setup, share: Share, usual: MemoryPlan) -> Iterator[MemoryPlan]:
        tokens = usual.choices.micro_batch_tokens
        while usual.fits and tokens < min(share.work.most_tokens, 2 * share.tokens):
            tokens = min(2 * tokens, share.work.most_tokens)
            plan = choose(self.sizes, setup, share.work, self.recompute, self.memory, tokens=tokens)
            if not plan.fits or plan.choices.micro_batch_tokens < tokens:
                return
            yield plan

    def _timed(self, setup: Setup, plan: MemoryPlan, share: Share) -> Option:
        """Computing, launching and gathering overlap, so the slowest of them counts."""
        count = max(share.least_micro_batches, math.ceil(share.tokens / plan.choices.micro_batch_tokens))
        work = Work(share.tokens, share.tokens, share.length)
        operations = count_operations(self.sizes, work, plan.choices.recomputed_blocks)
        computing = operations / (_BUSY_SHARE * self.speeds.matrix)
        launching = 0 if setup.on_cpu else count * len(self.sizes.blocks) * _HOST_SECONDS_FOR_A_BLOCK
        gathering = count * self._gather_seconds(setup, plan)
        seconds = max(computing, launching, gathering)
        return Option(setup, plan, seconds, gathering / seconds, computing / seconds)

    def _gather_seconds(self, setup: Setup, plan: MemoryPlan) -> float:
        """For one micro-batch. In a full fine-tune, narrow weights twice and float32 gradients come to as much."""
        speeds = self.speeds
        if not speeds.gather or setup.ranks_per_copy == 1 or setup.offload:
            return 0
        moved = 2 * sum(unit.base_bytes for unit in self.sizes.units)
        if self.sizes.trains_every_weight:
            moved //= 1 + plan.choices.keep_gathered
        elif plan.choices.keep_gathered:
            return 0
        if setup.ranks_per_copy == setup.world_size:
            return moved / speeds.gather
        # The groups still sum their shards' gradients.
        between_groups = moved * self.sizes.trains_every_weight / speeds.gather
        return moved / (speeds.gather_in_node or speeds.gather) + between_groups / 2


def fastest(options: list[Option]) -> Option:
    """The first, unless a later one that fits is clearly faster."""
    best = options[0]
    for option in options:
        if option.plan.fits and option.seconds * _CLEAR_GAIN < best.seconds:
            best = option
    return best
