"""Counts what a rank's collectives move, and by the measured links chooses the micro-batch, prefetching and HSDP."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from qlora_dist.distributed.sequence_parallel import count_kv_head_repeats
from qlora_dist.distributed.speeds import Link, MeasuredSpeeds
from qlora_dist.memory.estimate import teacher_engine
from qlora_dist.memory.options import ParallelSetup
from qlora_dist.memory.planner import MemoryPlan, MemoryPlanner
from qlora_dist.memory.sizes import ModelSizes, UpdateTokens, count_flops
from qlora_dist.memory.weights import shards_trainable, shards_vocabulary, unsharded_bytes

logger = logging.getLogger(__name__)

# The measurements are rough, so the usual plan gives way only to one that is this much faster.
_MIN_SPEEDUP = 1.15
# Fetching further ahead pays once gathering takes this share of the matmuls' time.
_PREFETCH_THRESHOLD = 1 / 3
# A smaller gain is not worth advice.
_MUCH_FASTER = 1.5
_LARGER_BATCHES = (2, 4, 8, 16)
# What a host takes to launch one block's kernels, by the model of the GPU step. Only advice rests on it.
_LAUNCH_SECONDS_PER_BLOCK = 1e-3


class Transfer(NamedTuple):
    """Some collectives over one link."""

    collectives: int = 0
    size: float = 0
    """The bytes of their results on one rank."""

    def seconds(self, link: Link) -> float:
        return self.collectives * link.latency + self.size / link.bandwidth


def count_gathers(sizes: ModelSizes, plan: MemoryPlan, tokens: float, micro_batches: int) -> Transfer:
    """Count what moves within a shard group while a rank computes its `tokens`.

    A reduce-scatter moves as much as an all-gather of its input, and an all-reduce twice that.
    """
    if plan.setup.shard_degree == 1:
        return Transfer()
    own = _count_training_gathers(sizes, plan, tokens, micro_batches)
    teachers = _count_teacher_gathers(sizes, plan, tokens, micro_batches)
    return Transfer(own.collectives + teachers.collectives, own.size + teachers.size)


def _count_teacher_gathers(
    student: ModelSizes, plan: MemoryPlan, tokens: float, micro_batches: int
) -> Transfer:
    """Its forward pass gathers each unit once. An LM head that is sharded by rows is gathered only once in a run."""
    if not plan.setup.teacher:
        return Transfer()
    sizes, setup, choices = teacher_engine(student, plan.setup, plan.choices)
    if choices.keep_gathered:
        return Transfer()
    moved = [size for unit in sizes.units if (size := unsharded_bytes(unit, sizes, setup, choices))]
    if not shards_vocabulary(sizes, setup, choices):
        return Transfer(micro_batches * len(moved), micro_batches * sum(moved))
    looked_up = _looked_up_bytes(sizes, setup.shard_degree, tokens)
    return Transfer(micro_batches * (len(moved) + 2), micro_batches * sum(moved) + looked_up)


def _looked_up_bytes(sizes: ModelSizes, ranks: int, tokens: float) -> float:
    """A shard group sums the embeddings of all its ranks' tokens."""
    return 2 * ranks * tokens * sizes.width * sizes.compute_bytes


def _count_training_gathers(
    sizes: ModelSizes, plan: MemoryPlan, tokens: float, micro_batches: int
) -> Transfer:
    setup, choices = plan.setup, plan.choices
    gathered = [unsharded_bytes(unit, sizes, setup, choices) for unit in sizes.units]
    if choices.keep_gathered:
        rounds = int(shards_trainable(sizes, setup, choices))
    else:
        rounds = micro_batches
        # The backward pass gathers all but the head again. Under FSDP2 the last block has stayed too.
        again = sizes.blocks[: -1 if setup.is_fsdp2 else None]
        gathered += [
            unsharded_bytes(unit, sizes, setup, choices)
            for unit in (*again, *sizes.embeddings[:1], sizes.rest)
        ]
    moved = rounds * [size for size in gathered if size]
    if shards_trainable(sizes, setup, choices):
        moved += micro_batches * [4 * unit.trainable for unit in sizes.units if unit.trainable]
    if not shards_vocabulary(sizes, setup, choices):
        return Transfer(len(moved), sum(moved))
    # Each rank broadcasts its rows of the head.
    head = micro_batches * sizes.head_unit.table_bytes
    looked_up = _looked_up_bytes(sizes, setup.shard_degree, tokens)
    return Transfer(len(moved) + micro_batches * (setup.shard_degree + 2), sum(moved) + head + looked_up)


def count_replica_reductions(
    sizes: ModelSizes, plan: MemoryPlan, micro_batches: int, ranks_per_node: int
) -> Transfer:
    """Count HSDP's all-reduces of sharded gradients, as the gather among all ranks that loads a node's link alike."""
    setup = plan.setup
    if not (setup.traits.has_shard_groups and shards_trainable(sizes, setup, plan.choices)):
        return Transfer()
    replicas = setup.world_size // setup.shard_degree
    if replicas == 1:
        return Transfer()
    on_node = 4 * sizes.trainable * min(1, ranks_per_node / setup.shard_degree)
    sent = 2 * on_node * (1 - 1 / replicas)
    units = sum(bool(unit.trainable) for unit in sizes.units)
    return Transfer(micro_batches * units, micro_batches * sent / (1 - 1 / setup.world_size))


def count_exchanges(sizes: ModelSizes, plan: MemoryPlan, tokens: float, micro_batches: int) -> Transfer:
    """Count sequence parallelism's all-to-alls for a rank's `tokens`: queries, keys, values and attention's output."""
    ranks = plan.setup.sequence_parallel
    collectives = per_token = 0
    blocks = [
        (token, 2 + (index < plan.choices.checkpointed_blocks)) for index, token in enumerate(sizes.tokens)
    ]
    if teacher := plan.setup.teacher:
        blocks += [(token, 1) for token in teacher.model.tokens]
    for token, passes in blocks:
        heads, key_heads, size = token.attention.heads
        if ranks == 1 or not heads:
            continue
        keys = key_heads * count_kv_head_repeats(heads, key_heads, ranks)
        padded = sum(count + -count % ranks for count in (heads, keys, keys, heads))
        collectives += 4 * passes
        per_token += passes * padded * size * sizes.compute_bytes
    return Transfer(micro_batches * collectives, tokens * per_token)


@dataclass(frozen=True)
class TimedPlan:
    """A plan, with the seconds of an update's parts."""

    plan: MemoryPlan
    computing: float
    """At the rate of a large matmul, so at the least."""
    gathering: float
    exchanging: float
    launching: float

    @property
    def seconds(self) -> float:
        """By measurements alone. Gathers run beside the arithmetic, and attention waits for each exchange."""
        return max(self.computing, self.gathering) + self.exchanging

    @property
    def seconds_with_host(self) -> float:
        return max(self.seconds, self.launching)


@dataclass(frozen=True)
class NetworkTuner:
    """Times the planner's usual plan and its alternatives, and takes one that is clearly faster.

    Unless its blocks stay gathered, a sharded model crosses the network twice for each micro-batch, however short.
    """

    planner: MemoryPlanner
    speeds: MeasuredSpeeds
    setup: ParallelSetup
    """That of the usual plan."""

    def tune_plan(self, earlier: tuple[str, int] | None) -> MemoryPlan:
        """`earlier` is the strategy and the micro-batch that a resumed run keeps, if they are among the options."""
        if not self._is_measured(self.setup):
            logger.info("The links of this layout weren't measured, so the plan is that for a fast network.")
            return self.planner.plan_for_setup(self.setup)
        options = self.timed_plans()
        same = [it for it in options if (it.plan.setup.strategy, it.plan.micro_batch_tokens) == earlier]
        chosen = _clearly_fastest(same or options)
        self._log_choice(chosen, options[0], is_resumed=bool(same))
        if chosen.plan.fits and chosen.computing * _MUCH_FASTER <= chosen.seconds_with_host:
            self._log_faster_settings(chosen)
        is_long = chosen.gathering >= _PREFETCH_THRESHOLD * chosen.computing
        return self._with_prefetching(chosen.plan) if is_long else chosen.plan

    def timed_plans(self, *, always_try_hsdp: bool = False) -> list[TimedPlan]:
        """Time the usual plan, then those with longer micro-batches, then the same under HSDP in smaller groups."""
        usual, *_ = plans = list(self._growing_plans(self.setup))
        tries_hsdp = always_try_hsdp or self.planner.settings.parallel.strategy == "auto"
        if tries_hsdp and self.setup.strategy == "fsdp":
            for size in sorted(self.speeds.gathers.keys() - {self.setup.world_size}, reverse=True):
                hsdp = dataclasses.replace(self.setup, strategy="hsdp", shard_degree=size)
                plans += [it for it in self._growing_plans(hsdp) if it.fits and _samples_as_fast(it, usual)]
        return [self._time_plan(plan) for plan in plans]

    def _is_measured(self, setup: ParallelSetup) -> bool:
        return gathered_group_sizes(setup) <= self.speeds.gathers.keys() and setup.sequence_parallel in (
            1,
            *self.speeds.exchanges,
        )

    def _growing_plans(self, setup: ParallelSetup) -> Iterator[MemoryPlan]:
        """Yield the usual plan and then, if it gathers weights, those with doubled micro-batches that fit."""
        usual = self.planner.plan_for_setup(setup)
        yield usual
        is_short_of_memory = not usual.fits or setup.offloads_activations or setup.tile_tokens
        if is_short_of_memory or not self._time_plan(usual).gathering:
            return
        tokens = usual.choices.micro_batch_tokens
        max_tokens = self.planner.workload(setup.sequence_parallel).max_tokens
        while tokens < min(max_tokens, 2 * self._update_tokens.tokens / setup.sequence_parallel):
            tokens = min(2 * tokens, max_tokens)
            plan = self.planner.plan_for_setup(setup, min_tokens=tokens)
            if not plan.fits or plan.choices.micro_batch_tokens < tokens:
                return
            yield plan

    def _with_prefetching(self, plan: MemoryPlan) -> MemoryPlan:
        if plan.setup.traits.wraps_whole_model:
            return plan
        sizes, blocks = self.planner.sizes, plan.choices.checkpointed_blocks
        # A plan that checkpoints has filled the memory, and one more block makes room.
        for count in (blocks, min(blocks + bool(blocks), len(sizes.blocks))):
            choices = dataclasses.replace(plan.choices, prefetched_blocks=2, checkpointed_blocks=count)
            sampled = plan.sampling.work if plan.sampling else None
            prefetching = MemoryPlan.of(sizes, plan.setup, choices, self.planner.hardware.memory, sampled)
            if prefetching.fits:
                return prefetching
        return plan

    @property
    def _examples_per_rank(self) -> int:
        """Under sequence parallelism, those that it has a part of."""
        return math.ceil(self.planner.update_examples * self.setup.sequence_parallel / self.setup.world_size)

    @property
    def _update_tokens(self) -> UpdateTokens:
        """Of those examples, in a typical update."""
        lengths = self.planner.lengths
        length = lengths.mean or lengths.row
        shared = lengths.prefix if self.planner.sizes.shares_prefixes else 0
        tokens = max(length, shared + self._examples_per_rank * (length - shared))
        return UpdateTokens(tokens, tokens, min(length, lengths.longest))

    def _time_plan(self, plan: MemoryPlan) -> TimedPlan:
        sizes, work, examples = self.planner.sizes, self._update_tokens, self._examples_per_rank
        setup, speeds = plan.setup, self.speeds
        micro_batches = max(
            math.ceil(examples / (self.planner.settings.batch.per_device_batch_size or examples)),
            math.ceil(work.tokens / plan.micro_batch_tokens),
        )
        split = setup.sequence_parallel
        flops = count_flops(sizes, work, plan.choices.checkpointed_blocks) / split
        flops += setup.teacher.count_flops(work) / split if setup.teacher else 0
        gathering = exchanging = 0.0
        if gathered_group_sizes(setup):
            within = count_gathers(sizes, plan, work.tokens / split, micro_batches)
            between = count_replica_reductions(
                sizes, plan, micro_batches, self.planner.hardware.ranks_per_node
            )
            gathering = within.seconds(speeds.gathers[setup.shard_degree])
            gathering += between.seconds(speeds.gathers[setup.world_size])
        if split > 1:
            exchanges = count_exchanges(sizes, plan, work.tokens / split, micro_batches)
            exchanging = exchanges.seconds(speeds.exchanges[split])
        launching = 0 if setup.on_cpu else micro_batches * len(sizes.blocks) * _LAUNCH_SECONDS_PER_BLOCK
        return TimedPlan(plan, flops / speeds.matrix, gathering, exchanging, launching)

    def _log_choice(self, chosen: TimedPlan, usual: TimedPlan, *, is_resumed: bool) -> None:
        if chosen is not usual and is_resumed:
            logger.info("The run keeps the strategy and the micro-batch that it had.")
        elif chosen.plan.setup != self.setup:
            logger.info(
                f"Among all ranks, gathering the weights would take {usual.gathering:,.3g} s of an update. So each"
                f" {chosen.plan.setup.shard_degree} rank(s) hold a copy: hsdp."
            )
        elif chosen is not usual:
            logger.info(
                "Gathering the weights would take longer than computing, so the micro-batches are longer."
            )
        if chosen.gathering or chosen.exchanging:
            beside = f", {chosen.gathering:,.3g} s of gathering beside that" * bool(chosen.gathering)
            exchanges = f", {chosen.exchanging:,.3g} s for sequence parallelism's exchanges"
            logger.info(
                f"By these rates an update takes {chosen.seconds:,.3g} s or more: {chosen.computing:,.3g} s of"
                f" matmuls{beside}{exchanges * bool(chosen.exchanging)}."
            )

    def _log_faster_settings(self, chosen: TimedPlan) -> None:
        seconds = chosen.seconds_with_host
        cause = "for the network" if chosen.seconds == seconds else "for its host to launch kernels"
        waiting = f"Each device will mostly wait {cause}."
        best = _clearly_fastest(self.timed_plans(always_try_hsdp=True))
        gain = seconds / best.seconds_with_host
        if best.plan.setup != chosen.plan.setup and gain >= _MUCH_FASTER:
            flags = f"--strategy {best.plan.setup.strategy}"
            if best.plan.setup.shard_degree not in (
                self.planner.hardware.ranks_per_node,
                self.setup.world_size,
            ):
                flags += f" --shard_group_size {best.plan.setup.shard_degree}"
            logger.warning(f"{waiting} {flags} is the same run, and may be {gain:.1f} times as fast.")
            return
        settings, size = self.planner.settings, self.planner.update_size
        for factor in (1, *_LARGER_BATCHES):
            larger = settings.replace(
                global_batch_size=factor * size, per_device_batch_size=None, gradient_accumulation_steps=None
            )
            tuner = dataclasses.replace(self, planner=dataclasses.replace(self.planner, settings=larger))
            faster = _clearly_fastest(tuner.timed_plans())
            if (gain := factor * seconds / faster.seconds_with_host) >= _MUCH_FASTER:
                limit = " and no --per_device_batch_size" * bool(settings.batch.per_device_batch_size)
                effect = "the same run" if factor == 1 else "another run, with fewer and larger updates"
                logger.info(
                    f"{waiting} With --global_batch_size {factor * size}{limit}, an epoch may be {gain:.1f} times"
                    f" as fast. That is {effect}."
                )
                return


def gathered_group_sizes(setup: ParallelSetup) -> set[int]:
    """The groups whose all-gather times this setup. Offloaded shards wait for the host's link, which isn't measured."""
    is_timed = setup.traits.shards_weights and setup.world_size > 1 and not setup.offload
    return {setup.shard_degree, setup.world_size} if is_timed else set()


def _samples_as_fast(plan: MemoryPlan, usual: MemoryPlan) -> bool:
    """Larger shards may leave too little room for sampling, which takes far longer than training."""
    return not (plan.sampling and usual.sampling) or plan.sampling.cost <= usual.sampling.cost


def _clearly_fastest(options: list[TimedPlan]) -> TimedPlan:
    """Return the first, unless a later one that fits is clearly faster."""
    best = options[0]
    for option in options:
        if option.plan.fits and option.seconds * _MIN_SPEEDUP < best.seconds:
            best = option
    return best
