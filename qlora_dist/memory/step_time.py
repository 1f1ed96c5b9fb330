"""Estimates an update's time, and chooses the micro-batch, prefetching and HSDP by the measured network.

Unless its blocks stay gathered, a sharded model crosses the network twice for each micro-batch, however short.
"""

import dataclasses
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass

from qlora_dist.config.settings import Settings
from qlora_dist.distributed.ranks import MeasuredSpeeds
from qlora_dist.memory.estimate import MemoryOptions, ParallelSetup, estimate
from qlora_dist.memory.planner import (
    USABLE_MEMORY_FRACTION,
    DataLengths,
    MemoryPlan,
    RankWorkload,
    choose,
    workload,
)
from qlora_dist.memory.sizes import ModelSizes

logger = logging.getLogger(__name__)

# Dense 16-bit TFLOP/s in the makers' data sheets, of common GPUs with up to this many GiB.
_GPU_PEAK_TFLOPS = (
    (17, (65, 125), "a T4 to a V100"),
    (33, (70, 210), "an RTX 3090 to an RTX 5090"),
    (49, (150, 362), "an A40 to an L40S"),
    (float("inf"), (312, 989), "an A100 to an H100"),
)
# The share of that rate which a whole run reaches. A CPU's is measured, and a GPU's is assumed.
_CPU_MFU_RANGE = (0.3, 0.75)
_GPU_MFU_RANGE = (0.2, 0.5)

# Assumed, from the model of the GPU step: the share of the matrix rate that a busy device reaches, and what the
# host takes to launch one block's kernels.
_ASSUMED_MFU = 0.75
_LAUNCH_SECONDS_PER_BLOCK = 1e-3
# The measurements are rough, so the usual plan gives way only to one that is this much faster.
_MIN_SPEEDUP = 1.15
# Fetching further ahead pays once gathering takes this share of a micro-batch's time.
_PREFETCH_THRESHOLD = 0.25

_MUCH_FASTER = 1.5
_LARGER_BATCHES = (2, 4, 8, 16)


@dataclass(frozen=True)
class FlopsRange:
    """Operations a second that one rank gets done."""

    lowest: float
    highest: float
    assumption: str

    @classmethod
    def of_gpu(cls, memory: int, tflops: float | None) -> "FlopsRange":
        (slow, fast), gpus = next(
            (rates, gpus) for most, rates, gpus in _GPU_PEAK_TFLOPS if memory <= most * 2**30
        )
        source = (
            f"{tflops:g} TFLOP/s" if tflops else f"{slow} to {fast} TFLOP/s ({gpus}; --gpu_tflops narrows it)"
        )
        low, high = _GPU_MFU_RANGE
        return cls(
            1e12 * low * (tflops or slow),
            1e12 * high * (tflops or fast),
            f"each GPU does {source} and the run reaches {low:.0%} to {high:.0%} of that,"
            " which no real GPU has confirmed",
        )

    @classmethod
    def of_cpu(cls, measured: float) -> "FlopsRange":
        low, high = _CPU_MFU_RANGE
        return cls(
            low * measured,
            high * measured,
            f"each rank multiplies at the {measured / 1e9:,.0f} GFLOP/s just measured here, and the run reaches"
            f" {low:.0%} to {high:.0%} of that",
        )


@dataclass(frozen=True)
class UpdateTokens:
    """Of an average update."""

    tokens: float
    """A prefix that its examples share counts once."""
    supervised: float
    length: float
    """Of an example."""
    updates: int | None = None
    assumption: str | None = None
    extra_forward_passes: float = 0.0
    """Forward passes with no backward one: the reference's, and that for KTO's baseline."""
    image_tokens: float = 0.0
    """Those that the tower computes."""


@dataclass(frozen=True)
class TimeEstimate:
    """The least and the most seconds."""

    update: tuple[float, float]
    whole: tuple[float, float] | None
    updates: int | None
    assumptions: list[str]


def count_flops(sizes: ModelSizes, work: UpdateTokens, recomputed_blocks: int = 0) -> float:
    """Of the update's matrix products."""
    blocks = len(sizes.blocks)
    # A forward pass, and one for the input's gradient. A trained weight's gradient takes a third.
    passes = (3 if sizes.is_full_finetune else 2) + work.extra_forward_passes
    recomputed = recomputed_blocks / blocks
    forward = 2 * sizes.active_block_weights * work.tokens
    attention = 2 * blocks * sizes.width * work.length * work.tokens
    head = 2 * sizes.vocabulary * sizes.width * work.supervised
    # An adapted tower is recomputed, so it takes three passes.
    tower = sizes.tower.flops_per_token * work.image_tokens * (3 if sizes.tower.is_adapted else 1)
    return (
        tower
        + (passes + recomputed) * forward
        + (3 + work.extra_forward_passes + recomputed) * attention
        + passes * head
    )


def estimate_training_time(
    sizes: ModelSizes, choices: MemoryOptions, work: UpdateTokens, rate: FlopsRange, ranks: int
) -> TimeEstimate:
    operations = count_flops(sizes, work, choices.recomputed_blocks)
    update = (operations / ranks / rate.highest, operations / ranks / rate.lowest)
    whole = (update[0] * work.updates, update[1] * work.updates) if work.updates else None
    assumptions = [rate.assumption, *filter(None, [work.assumption])]
    assumptions += ["the ranks never wait for the network"] if ranks > 1 else []
    assumptions.append("loading, evaluating, saving and any offloading come on top")
    return TimeEstimate(update, whole, work.updates, assumptions)


@dataclass(frozen=True)
class RankUpdateLoad:
    """What a rank gets of a typical update."""

    tokens: float
    length: float
    least_micro_batches: int
    work: RankWorkload


@dataclass(frozen=True)
class TimedPlan:
    setup: ParallelSetup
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
    speeds: MeasuredSpeeds
    recompute: bool | str
    memory: int

    def options(self, setup: ParallelSetup, share: RankUpdateLoad) -> list[TimedPlan]:
        """The usual plan, and then those with longer rows that fit."""
        usual = choose(self.sizes, setup, share.work, self.recompute, self.memory)
        plans = [
            usual,
            *(self._with_longer_rows(setup, share, usual) if self._gather_seconds(setup, usual) else ()),
        ]
        return [self._timed(setup, plan, share) for plan in plans]

    def with_prefetching(self, option: TimedPlan) -> TimedPlan:
        if option.gathering < _PREFETCH_THRESHOLD or option.setup.traits.wraps_whole_model:
            return option
        recomputed = option.plan.choices.recomputed_blocks
        # A plan that recomputes has filled the memory, and one more block makes room.
        for count in (recomputed, min(recomputed + bool(recomputed), len(self.sizes.blocks))):
            choices = dataclasses.replace(option.plan.choices, prefetched_blocks=2, recomputed_blocks=count)
            cost = estimate(self.sizes, option.setup, choices)
            if cost.total <= USABLE_MEMORY_FRACTION * self.memory:
                return dataclasses.replace(option, plan=MemoryPlan(choices, cost, fits=True))
        return option

    def _with_longer_rows(
        self, setup: ParallelSetup, share: RankUpdateLoad, usual: MemoryPlan
    ) -> Iterator[MemoryPlan]:
        tokens = usual.choices.micro_batch_tokens
        while usual.fits and tokens < min(share.work.most_tokens, 2 * share.tokens):
            tokens = min(2 * tokens, share.work.most_tokens)
            plan = choose(self.sizes, setup, share.work, self.recompute, self.memory, tokens=tokens)
            if not plan.fits or plan.choices.micro_batch_tokens < tokens:
                return
            yield plan

    def _timed(self, setup: ParallelSetup, plan: MemoryPlan, share: RankUpdateLoad) -> TimedPlan:
        """Computing, launching and gathering overlap, so the slowest of them counts."""
        count = max(share.least_micro_batches, math.ceil(share.tokens / plan.choices.micro_batch_tokens))
        work = UpdateTokens(share.tokens, share.tokens, share.length)
        operations = count_flops(self.sizes, work, plan.choices.recomputed_blocks)
        computing = operations / (_ASSUMED_MFU * self.speeds.matrix)
        launching = 0 if setup.on_cpu else count * len(self.sizes.blocks) * _LAUNCH_SECONDS_PER_BLOCK
        gathering = count * self._gather_seconds(setup, plan)
        seconds = max(computing, launching, gathering)
        return TimedPlan(setup, plan, seconds, gathering / seconds, computing / seconds)

    def _gather_seconds(self, setup: ParallelSetup, plan: MemoryPlan) -> float:
        """For one micro-batch. In a full fine-tune, narrow weights twice and float32 gradients come to as much."""
        speeds = self.speeds
        if not speeds.gather or setup.shard_degree == 1 or setup.offload:
            return 0
        moved = 2 * sum(unit.base_bytes for unit in self.sizes.units)
        if self.sizes.is_full_finetune:
            moved //= 1 + plan.choices.keep_gathered
        elif plan.choices.keep_gathered:
            return 0
        if setup.shard_degree == setup.world_size:
            return moved / speeds.gather
        # The groups still sum their shards' gradients.
        between_groups = moved * self.sizes.is_full_finetune / speeds.gather
        return moved / (speeds.gather_in_node or speeds.gather) + between_groups / 2


def fastest(options: list[TimedPlan]) -> TimedPlan:
    """The first, unless a later one that fits is clearly faster."""
    best = options[0]
    for option in options:
        if option.plan.fits and option.seconds * _MIN_SPEEDUP < best.seconds:
            best = option
    return best


@dataclass(frozen=True)
class Pacer:
    planner: NetworkPlanner
    settings: Settings
    lengths: DataLengths
    asked: ParallelSetup
    on_node: int

    def settle(self, earlier: tuple[str, int] | None) -> tuple[ParallelSetup, MemoryPlan]:
        options = self._options(self.settings, may_group=self.settings.parallel.strategy == "auto")
        same = (it for it in options if (it.setup.strategy, it.plan.choices.micro_batch_tokens) == earlier)
        chosen = next(same, fastest(options))
        if chosen.setup != self.asked:
            logger.info(
                f"The network between the nodes is slow, so each node holds a copy: {chosen.setup.strategy}."
            )
        elif chosen is not options[0]:
            logger.info(
                "Gathering the weights would take longer than computing, so the micro-batches are longer."
            )
        if chosen.plan.fits:
            self._advise(chosen)
        return chosen.setup, self.planner.with_prefetching(chosen).plan

    def _options(self, settings: Settings, *, may_group: bool) -> list[TimedPlan]:
        share = self._share(settings)
        options = self.planner.options(self.asked, share)
        if may_group and self.asked.strategy == "fsdp" and self.planner.speeds.gather_in_node:
            grouped = dataclasses.replace(self.asked, strategy="hsdp", shard_degree=self.on_node)
            options += [it for it in self.planner.options(grouped, share) if it.plan.fits]
        return options

    def _share(self, settings: Settings) -> RankUpdateLoad:
        world_size, lengths = self.asked.world_size, self.lengths
        rows = math.ceil(settings.batch.update_size(world_size) / world_size)
        length = lengths.mean or lengths.row
        shared = lengths.prefix if self.planner.sizes.shares_prefixes else 0
        return RankUpdateLoad(
            tokens=max(length, shared + rows * (length - shared)),
            length=min(length, lengths.longest),
            least_micro_batches=math.ceil(rows / (settings.batch.per_device_batch_size or rows)),
            work=workload(self.planner.sizes, settings, lengths, world_size),
        )

    def _advise(self, chosen: TimedPlan) -> None:
        if chosen.computing * _MUCH_FASTER > 1:
            return
        cause = "for the network" if chosen.gathering == 1 else "for its host to launch kernels"
        waiting = f"Each device will mostly wait {cause}."
        best = fastest(self._options(self.settings, may_group=True))
        if best.setup != chosen.setup and (gain := chosen.seconds / best.seconds) >= _MUCH_FASTER:
            logger.warning(f"{waiting} --strategy hsdp is the same run, and may be {gain:.1f} times as fast.")
            return
        size = self.settings.batch.update_size(self.asked.world_size)
        for factor in (1, *_LARGER_BATCHES):
            larger = self.settings.replace(
                global_batch_size=factor * size, per_device_batch_size=None, gradient_accumulation_steps=None
            )
            faster = fastest(self._options(larger, may_group=self.settings.parallel.strategy == "auto"))
            if (gain := factor * chosen.seconds / faster.seconds) >= _MUCH_FASTER:
                limit = " and no --per_device_batch_size" * bool(self.settings.batch.per_device_batch_size)
                effect = "the same run" if factor == 1 else "another run, with fewer and larger updates"
                logger.info(
                    f"{waiting} With --global_batch_size {factor * size}{limit}, an epoch may be {gain:.1f} times"
                    f" as fast. That is {effect}."
                )
                return
