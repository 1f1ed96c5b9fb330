"""The memory planner: one ordered list of ways to save memory, walked until a plan fits.

The cheapest in time come first. None changes what a run computes.

1. Cache fewer dequantised and gathered weights, and halve the micro-batch.
2. Checkpoint more and more blocks.
3. Checkpoint all blocks, with a smaller loss chunk, down to a micro-batch of one example.
4. Shard the adapters.
5. Offload the checkpointed activations to the host.
6. Split each sequence among ranks (Ulysses).
7. Run the MLP and the norms in tiles.
8. Offload the weights. This is only ever advised.

`candidate_options` lists 1 to 4, which are tried anew within each of `MemoryPlanner._candidate_setups`, 5 to 7.
A run and `plan` walk the whole list. The retry after running out of memory walks on within its setup.
If the run samples, a plan fits only if its sampling does too, and it caches no weights that would make sampling slower.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qlora_dist.config.grpo import GRPOSettings
from qlora_dist.config.settings import Settings
from qlora_dist.data.batch import (
    MIN_SHARED_PREFIX,
    common_prefix_length,
    count_prefix_tree_tokens,
    median_prefix_length,
)
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.errors import InputError
from qlora_dist.kernels.registry import Kernel
from qlora_dist.memory.candidates import RankWorkload, candidate_options
from qlora_dist.memory.estimate import MemoryEstimate, estimate_memory
from qlora_dist.memory.options import MemoryOptions, ParallelSetup
from qlora_dist.memory.sampling import SamplingPlan, SamplingPlanner, SamplingWorkload, share_of_rollouts
from qlora_dist.memory.sizes import ModelSizes, TeacherSizes
from qlora_dist.models.quant_formats import DequantCacheLevel

# Room for the allocator's fragments and the estimate's error.
USABLE_MEMORY_FRACTION = 0.92
_SAMPLED_EXAMPLES = 32
_MAX_PAIRS_CHECKED = 5000
# Each tile dequantises the MLP again, so the larger is tried first.
_TILE_TOKENS = (4096, 512)
_MAX_GPUS_PER_NODE = 8


@dataclass(frozen=True)
class Hardware:
    """The ranks that a plan is made for, real or imagined."""

    ranks: int
    ranks_per_node: int
    on_cpu: bool
    memory: int
    """For each rank."""
    host_memory: int | None
    """For each node, if known."""
    device_overhead: int = 0
    """As in `ParallelSetup`."""

    @classmethod
    def of_gpus(cls, count: int, memory: int, host_memory: int | None) -> "Hardware":
        """Put `count` GPUs on as few equal nodes as hold them."""
        per_node = max(size for size in range(1, _MAX_GPUS_PER_NODE + 1) if count % size == 0)
        return cls(count, per_node, False, memory, host_memory)


@dataclass(frozen=True)
class DataLengths:
    """The lengths of the examples, in tokens, as far as a plan depends on them."""

    longest: int
    row: int
    """The longest example again or, with packing, a packed sequence."""
    prefix: int = 0
    """What a typical example shares with others, such as a system prompt."""
    common: int = 0
    """What all examples start with."""
    supervised: int | None = None
    """The most supervised tokens of one example, if that is known."""
    pair: tuple[int, int] | None = None
    """If examples go in pairs: the most tokens of one when its prompt stands once, and when it stands twice."""
    mean: float | None = None
    """The mean length of an example, pair or packed sequence, if that is known."""
    completion: int = 0
    """If completions are sampled: the most tokens of one. Its prompt has the rest of `longest`."""
    held_out: int = 0
    """How many examples an evaluation has."""
    reward_model_bytes: int = 0
    """What each rank's reward models take while they score the longest completions."""
    teacher: TeacherSizes | None = None

    def with_reward_models(self, sizes: Iterable[int]) -> "DataLengths":
        return dataclasses.replace(self, reward_model_bytes=sum(sizes))

    @classmethod
    def of_max_length(cls, settings: Settings, max_length: int) -> "DataLengths":
        """Those of unknown data whose examples all have `max_length` tokens, with any answers."""
        if not settings.objective.samples:
            return cls(max_length, max_length)
        prompt = max(1, max_length - settings.grpo.max_completion_length)
        if settings.objective.has_teacher:
            return cls(prompt, prompt).with_answers(settings, max_length)
        return cls(prompt, prompt).with_completions(settings.grpo, max_length)

    def with_completions(self, settings: GRPOSettings, max_length: int) -> "DataLengths":
        """From the lengths of prompts to those of their rollouts, each planned for at its longest."""
        tokens = max(1, min(settings.max_completion_length, max_length - 1))
        longest = min(self.longest + tokens, max_length)
        prompt = min(int(self.mean or self.longest), longest - 1)
        return dataclasses.replace(
            self,
            longest=longest,
            row=longest,
            prefix=prompt,
            supervised=tokens,
            mean=min(prompt + tokens, longest),
            completion=tokens,
        )

    def with_answers(
        self, settings: Settings, max_length: int, stores: Sequence[TokenizedDataset] = ()
    ) -> "DataLengths":
        """From the lengths of prompts to distillation's. Without `stores`, the data's answers fill `max_length`."""
        lengths = self
        if settings.distill.lmbda > 0:
            lengths = self.with_completions(settings.grpo, max_length)
            lengths = dataclasses.replace(lengths, prefix=self.prefix)  # A prompt has one answer.
        if settings.distill.lmbda == 1:
            return lengths
        if not stores:
            return dataclasses.replace(
                lengths, longest=max_length, row=max_length, supervised=None, mean=None
            )
        longest = max(lengths.longest, *(int((it.lengths + it.answer_lengths).max()) for it in stores))
        return dataclasses.replace(
            lengths,
            longest=longest,
            row=longest,
            supervised=max(lengths.completion, *(int(it.answer_lengths.max()) for it in stores)),
            mean=max(lengths.mean or 0, float((stores[0].lengths + stores[0].answer_lengths).mean())),
        )

    @classmethod
    def of(cls, stores: Sequence[TokenizedDataset | None], pack_to: int | None = None) -> "DataLengths":
        first, *_ = present = [store for store in stores if store is not None]
        longest = max(int(store.lengths.max()) for store in present)
        step = max(1, len(first) // _SAMPLED_EXAMPLES)
        sample = [first[index].input_ids for index in range(0, len(first), step)]
        supervised = None if pack_to else max(int(store.supervised.max()) for store in present)
        pair = (max(map(_max_pair_tokens, present)), 2 * longest) if first.has_pairs else None
        mean = pack_to or float(first.lengths.mean()) * (1 + first.has_pairs)
        return cls(
            longest,
            pack_to or longest,
            median_prefix_length(sample),
            common_prefix_length(sample),
            supervised,
            pair,
            mean,
            held_out=sum(map(len, present[1:])),
        )


def _max_pair_tokens(pairs: TokenizedDataset) -> int:
    """Bound the distinct tokens of a preference pair. Only the longest pairs are looked at."""
    totals = pairs.lengths[::2] + pairs.lengths[1::2]
    largest = 0
    for count, pair in enumerate(np.argsort(-totals).tolist()):
        if totals[pair] <= largest or count == _MAX_PAIRS_CHECKED:
            return max(largest, int(totals[pair]))
        largest = max(
            largest, count_prefix_tree_tokens([pairs[2 * pair + side].input_ids for side in (0, 1)])
        )
    return largest


@dataclass(frozen=True)
class MemoryPlan:
    """One way to compute an update, with its estimated peak memory."""

    setup: ParallelSetup
    choices: MemoryOptions
    estimate: MemoryEstimate
    """Of training."""
    fits: bool
    sampling: SamplingPlan | None = None

    @classmethod
    def of(
        cls,
        sizes: ModelSizes,
        setup: ParallelSetup,
        choices: MemoryOptions,
        memory: int,
        sampled: SamplingWorkload | None = None,
    ) -> "MemoryPlan":
        estimate, usable = estimate_memory(sizes, setup, choices), USABLE_MEMORY_FRACTION * memory
        sampling = SamplingPlanner(sizes, setup, choices, sampled).fastest_plan(usable) if sampled else None
        fits = estimate.total <= usable and (sampling is None or sampling.fits)
        return cls(setup, choices, estimate, fits, sampling)

    @property
    def peak(self) -> MemoryEstimate:
        """The larger of training's estimate and sampling's."""
        sampling = self.sampling.estimate if self.sampling else self.estimate
        return max(self.estimate, sampling, key=lambda it: it.total)

    @property
    def micro_batch_tokens(self) -> int:
        """The tokens of a whole micro-batch, before sequence parallelism splits it."""
        return self.choices.micro_batch_tokens * self.setup.sequence_parallel

    @property
    def slowness(self) -> tuple[float, ...]:
        """A sort key: how far down the list of ways to save memory this plan is."""
        setup = self.setup
        return (
            setup.offload,
            # A pass for each token takes far longer than training on them all.
            self.sampling.cost if self.sampling else 0,
            bool(setup.tile_tokens),
            setup.sequence_parallel,
            setup.offloads_activations,
            self.choices.checkpointed_blocks,
            -self.choices.micro_batch_tokens,
        )


@dataclass(frozen=True)
class MemoryPlanner:
    """Chooses how a model trains on given data and hardware, within what the settings leave open."""

    sizes: ModelSizes
    settings: Settings
    lengths: DataLengths
    hardware: Hardware

    @property
    def requested_setup(self) -> ParallelSetup:
        parallel, hardware, objective = self.settings.parallel, self.hardware, self.settings.objective
        return ParallelSetup(
            parallel.resolve_strategy(hardware.ranks),
            hardware.ranks,
            parallel.shard_degree(hardware.ranks, hardware.ranks_per_node),
            parallel.offload,
            hardware.on_cpu,
            self.settings.optimizer.optim,
            hardware.device_overhead,
            has_reference_adapter=bool(
                objective.has_rewards and objective.beta and self.settings.adapter.init_adapter
            ),
            reward_model_bytes=self.lengths.reward_model_bytes,
            teacher=self.lengths.teacher,
        )

    @property
    def update_size(self) -> int:
        return self.settings.batch.update_size(self.hardware.ranks)

    @property
    def update_examples(self) -> int:
        """The examples, pairs or packed sequences of an update. A prompt counts as its completions."""
        return self.update_size * self.settings.batch.completions_per_prompt

    def fastest_plan(self) -> MemoryPlan:
        """Return the fastest plan that fits or, if none does, the one that takes least memory.

        A host of unknown size is first taken to be as large as its GPUs.
        """
        hardware = self.hardware
        host_memory = hardware.host_memory and hardware.host_memory // hardware.ranks_per_node
        usable_host = USABLE_MEMORY_FRACTION * (host_memory or hardware.memory)
        tried = []
        for setup in self._candidate_setups():
            if setup.tile_tokens and setup.tile_tokens >= self.workload(setup.sequence_parallel).longest:
                continue
            plan = self.plan_for_setup(setup)
            is_optional = setup.offloads_activations and self.settings.parallel.offload_activations == "auto"
            fills_host = is_optional and plan.estimate.host_bytes > usable_host
            if plan.fits and not fills_host:
                return plan
            if not (fills_host and host_memory):
                tried.append(plan)
        return next((it for it in tried if it.fits), min(tried, key=lambda it: it.peak.total))

    def plan_for_setup(self, setup: ParallelSetup, min_tokens: int | None = None) -> MemoryPlan:
        work, checkpointing = (
            self.workload(setup.sequence_parallel),
            self.settings.batch.gradient_checkpointing,
        )
        return fit_to_memory(self.sizes, setup, work, checkpointing, self.hardware.memory, min_tokens)

    def workload(self, sp_size: int = 1) -> RankWorkload:
        """Work out what a rank gets of an update, if `sp_size` ranks split each sequence."""
        settings, lengths = self.settings, self.lengths
        count = math.ceil(self.update_examples / (self.hardware.ranks // sp_size))
        count = min(count, settings.batch.per_device_batch_size or count)
        longest, sequence, supervised = lengths.longest, lengths.row, lengths.supervised
        if lengths.pair:
            # A pair is never parted, so it takes an example's place.
            longest = sequence = lengths.pair[not self.sizes.shares_prefixes]
            supervised = None if "orpo" in settings.objective.losses else supervised and 2 * supervised
        shares_prefixes = self.sizes.shares_prefixes and not settings.optimizer.neftune_noise_alpha
        prefix, common = (lengths.prefix, lengths.common) if shares_prefixes else (0, 0)
        max_tokens, group_tokens, own = common + count * (sequence - common), 0, 0
        if lengths.completion and shares_prefixes:
            group, prompt = settings.batch.completions_per_prompt, longest - lengths.completion
            # The split into micro-batches doesn't count on a prompt's last tokens being shared.
            own = lengths.completion + MIN_SHARED_PREFIX
            max_tokens = min(max_tokens, math.ceil(count / group) * prompt + count * own)
            group_tokens = prompt + group * own
        return RankWorkload(
            longest=math.ceil(longest / sp_size),
            max_tokens=math.ceil(max_tokens / sp_size),
            prefix=prefix // sp_size,
            max_supervised_tokens=supervised and count * supervised,
            has_common_prefix=common > 0,
            typical_tokens=count * (lengths.mean or sequence) / sp_size,
            group_tokens=math.ceil(group_tokens / sp_size),
            completion_tokens=math.ceil(own / sp_size),
            sampling=self._sampling_workload() if lengths.completion else None,
        )

    def _sampling_workload(self) -> SamplingWorkload:
        lengths, ranks, grpo = self.lengths, self.hardware.ranks, self.settings.grpo
        return SamplingWorkload(
            *share_of_rollouts(self.update_size, self.settings.batch.completions_per_prompt, ranks),
            prompt_tokens=max(1, lengths.longest - lengths.completion),
            completion_tokens=lengths.completion,
            has_top_p=grpo.top_p < 1,
            held_out=math.ceil(lengths.held_out / ranks),
        )

    def _candidate_setups(self) -> Iterator[ParallelSetup]:
        """Yield the setups to try, the fastest first.

        Copies to the host hide behind the arithmetic. An all-to-all doesn't, and tiles run the MLP a third time.
        """
        requested = self.requested_setup
        may_checkpoint = self.settings.batch.gradient_checkpointing is not False
        offloads = [False]
        if not requested.on_cpu and may_checkpoint:
            flag = self.settings.parallel.offload_activations
            offloads = [False, True] if flag == "auto" else [flag]
        # fsdp1 can run a layer only once in a pass.
        may_tile = (
            may_checkpoint and Kernel.PACKING in self.sizes.kernels and not requested.traits.hides_adapters
        )
        first, *others = itertools.product(self._sequence_parallel_sizes(), offloads)
        # Sequence parallelism costs nothing as far as ranks would otherwise idle.
        free_size = math.ceil(requested.world_size / self.update_examples)
        others.sort(key=lambda other: other[0] < free_size)
        for tile_tokens in (None, *(_TILE_TOKENS if may_tile else ())):
            for sp_size, offload in (first, *others):
                yield dataclasses.replace(
                    requested,
                    sequence_parallel=sp_size,
                    offloads_activations=offload,
                    tile_tokens=tile_tokens,
                )

    def _sequence_parallel_sizes(self) -> list[int]:
        sizes, settings, world_size = self.sizes, self.settings, self.hardware.ranks
        count = settings.parallel.sequence_parallel
        obstacle = _sequence_parallel_obstacle(sizes, self.lengths.longest)
        if teacher := self.lengths.teacher:
            theirs = _sequence_parallel_obstacle(teacher.model, self.lengths.longest + teacher.extra_tokens)
            obstacle = obstacle or (theirs and f"its teacher can't, since {theirs}")
        divisors = [it for it in range(1, world_size + 1) if world_size % it == 0]
        if count == "auto":
            heads = max(token.attention.heads.heads for token in sizes.tokens)
            return [1] if obstacle else [it for it in divisors if it <= max(1, heads)]
        if count not in divisors:
            raise InputError(
                f"--sequence_parallel is {count}, which doesn't divide the run's {world_size} rank(s).",
                f"Give {' or '.join(map(str, divisors))}, or start a multiple of {count} ranks.",
            )
        if count > 1 and obstacle:
            raise InputError(
                f"This model can't use sequence parallelism: {obstacle}.",
                "Remove --sequence_parallel"
                + ("." if settings.model.fast_path else ", or --fast_path false."),
            )
        return [count]


def _sequence_parallel_obstacle(sizes: ModelSizes, longest: int) -> str | None:
    if longest > (sizes.rotary_switch_length or math.inf):
        return f"beyond {sizes.rotary_switch_length:,} tokens its rotary scaling depends on the whole length"
    return sizes.sequence_parallel_obstacle


def fit_to_memory(
    sizes: ModelSizes,
    setup: ParallelSetup,
    work: RankWorkload,
    checkpointing: bool | str,
    memory: int,
    min_tokens: int | None = None,
) -> MemoryPlan:
    """Return the fastest plan with this setup that fits `memory` or, if none does, the last on the list.

    `checkpointing` is --gradient_checkpointing. With `min_tokens`, blocks are checkpointed before a micro-batch
    gets fewer.
    """
    checkpointing = True if setup.offloads_activations or setup.tile_tokens else checkpointing
    usable = USABLE_MEMORY_FRACTION * memory

    @functools.cache
    def sampling_beside(keep_gathered: bool, kept: DequantCacheLevel, shard_adapters: bool) -> SamplingPlan:
        """No other option changes what stays between two updates."""
        assert work.sampling
        held = MemoryOptions(0, 0, keep_gathered=keep_gathered, kept=kept, shard_adapters=shard_adapters)
        return SamplingPlanner(sizes, setup, held, work.sampling).fastest_plan(usable)

    def samples_well(choices: MemoryOptions) -> bool:
        """Whether sampling fits, and would be no faster in the room that cached weights take."""
        own = sampling_beside(choices.keep_gathered, choices.kept, choices.shard_adapters)
        return own.fits and own.cost <= sampling_beside(False, "nothing", choices.shard_adapters).cost

    for candidate in candidate_options(sizes, setup, work, checkpointing, min_tokens):
        choices = dataclasses.replace(
            candidate,
            example_tokens=work.longest * setup.sequence_parallel,
            max_supervised_tokens=work.max_supervised_tokens,
            has_common_prefix=work.has_common_prefix,
            prefix_tokens=work.prefix,
        )
        if (not work.sampling or samples_well(choices)) and MemoryPlan.of(sizes, setup, choices, memory).fits:
            break
    return MemoryPlan.of(sizes, setup, choices, memory, work.sampling)
