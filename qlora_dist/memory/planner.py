"""Chooses the fastest way to compute an update that fits a rank's memory."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qlora_dist.config.settings import Settings
from qlora_dist.data.batch import common_prefix_length, count_prefix_tree_tokens, median_prefix_length
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.errors import InputError
from qlora_dist.kernels.registry import Kernel
from qlora_dist.memory.estimate import MemoryEstimate, MemoryOptions, ParallelSetup, estimate
from qlora_dist.memory.sizes import ModelSizes
from qlora_dist.models.quant_formats import DequantCacheLevel

# Room for the allocator's fragments and the estimate's error.
USABLE_MEMORY_FRACTION = 0.92
_SAMPLED_EXAMPLES = 32
_MAX_PAIRS_CHECKED = 5000
# Up to here, dequantising takes a twentieth of a GPU's time or more. Beyond, it isn't worth five times the memory.
_DEQUANTIZED_CACHE_MAX_TOKENS = 4096

# Each tile dequantises the MLP again, so the larger is tried first.
_TILE_TOKENS = (4096, 512)


@dataclass(frozen=True)
class DataLengths:
    longest: int
    row: int
    """The longest example again, or with packing a row."""
    prefix: int = 0
    """What a typical example shares with others, such as a system prompt."""
    common: int = 0
    """What all examples start with."""
    supervised: int | None = None
    """The most that one row has, if that is known."""
    pair: tuple[int, int] | None = None
    """If examples go in pairs: the most tokens of one when its prompt stands once, and when it stands twice."""
    mean: float | None = None
    """Of a row, if that is known."""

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
        )


def _max_pair_tokens(pairs: TokenizedDataset) -> int:
    """A bound on the distinct tokens of a pair. Only the longest are looked at."""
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
class RankWorkload:
    longest: int
    """Tokens in the longest example. No micro-batch can be made smaller."""
    most_tokens: int
    """The most that the batch settings let a rank's micro-batch hold."""
    prefix: int = 0
    max_supervised_tokens: int | None = None
    """Likewise. Only these tokens go through the head."""
    has_common_prefix: bool = False
    typical_tokens: float = math.inf
    """What they let it hold of typical rows."""


@dataclass(frozen=True)
class MemoryPlan:
    choices: MemoryOptions
    estimate: MemoryEstimate
    fits: bool


def workload(
    sizes: ModelSizes, settings: Settings, lengths: DataLengths, world_size: int, sp_size: int = 1
) -> RankWorkload:
    """Work out what a rank gets of an update, if `sp_size` ranks share each row."""
    work = _of_rows(sizes, settings, lengths, settings.batch.update_size(world_size), world_size // sp_size)
    return dataclasses.replace(
        work,
        longest=math.ceil(work.longest / sp_size),
        most_tokens=math.ceil(work.most_tokens / sp_size),
        prefix=work.prefix // sp_size,
        typical_tokens=work.typical_tokens / sp_size,
    )


def _of_rows(
    sizes: ModelSizes, settings: Settings, lengths: DataLengths, update_size: int, takers: int
) -> RankWorkload:
    rows = -(-update_size // takers)
    rows = min(rows, settings.batch.per_device_batch_size or rows)
    if lengths.pair:
        # A pair is never parted, so it takes an example's place.
        size = lengths.pair[not sizes.shares_prefixes]
        of_pair = (
            None if "orpo" in settings.objective.losses else lengths.supervised and 2 * lengths.supervised
        )
        lengths = dataclasses.replace(lengths, longest=size, row=size, supervised=of_pair)
    supervised = lengths.supervised and rows * lengths.supervised
    typical = rows * (lengths.mean or lengths.row)
    if not sizes.shares_prefixes or settings.optimizer.neftune_noise_alpha:
        return RankWorkload(
            lengths.longest, rows * lengths.row, max_supervised_tokens=supervised, typical_tokens=typical
        )
    tokens = lengths.common + rows * (lengths.row - lengths.common)
    return RankWorkload(lengths.longest, tokens, lengths.prefix, supervised, lengths.common > 0, typical)


def choose(
    sizes: ModelSizes,
    setup: ParallelSetup,
    work: RankWorkload,
    recompute: bool | str,
    memory: int,
    *,
    tokens: int | None = None,
) -> MemoryPlan:
    """`recompute` is --gradient_checkpointing. If nothing fits, the plan is the leanest one.

    With `tokens`, blocks are recomputed before a micro-batch gets fewer.
    """
    recompute = True if setup.offloads_activations or setup.tile_tokens else recompute
    for candidate in _fastest_first(sizes, setup, work, recompute, tokens):
        choices = dataclasses.replace(
            candidate,
            example_tokens=work.longest * setup.sequence_parallel,
            max_supervised_tokens=work.max_supervised_tokens,
            has_common_prefix=work.has_common_prefix,
        )
        cost = estimate(sizes, setup, choices)
        if cost.total <= USABLE_MEMORY_FRACTION * memory:
            return MemoryPlan(choices, cost, fits=True)
    return MemoryPlan(choices, cost, fits=False)


def _fastest_first(
    sizes: ModelSizes,
    setup: ParallelSetup,
    work: RankWorkload,
    recompute: bool | str,
    wanted_tokens: int | None,
) -> Iterator[MemoryOptions]:
    # Past `ample` tokens a micro-batch is no faster; below `enough`, dequantising outweighs recomputing.
    ample, enough = (1024, 256) if setup.on_cpu else (16384, 2048)
    # A shared prefix is computed once for each micro-batch. If it is most of one, recomputing costs less.
    ample = wanted_tokens or max(ample, 4 * work.prefix)
    enough = wanted_tokens or max(enough, 2 * work.prefix)
    ample, enough = (max(work.longest, min(tokens, work.most_tokens)) for tokens in (ample, enough))
    halvings = [*dict.fromkeys(max(enough, ample >> shift) for shift in range(4))]
    roomy_chunk = max(64, (2**25 if setup.on_cpu else 2**27) // sizes.vocabulary)
    lean_chunk = max(32, roomy_chunk // 4)
    blocks = len(sizes.blocks)

    if recompute is not True:
        for tokens in halvings:
            for keep_gathered, kept in _worth_keeping(sizes, setup, min(tokens, work.typical_tokens)):
                yield MemoryOptions(tokens, roomy_chunk, keep_gathered=keep_gathered, kept=kept)
    if recompute == "auto":
        yield from (MemoryOptions(enough, roomy_chunk, count) for count in range(1, blocks))
    recomputed = blocks if recompute else 0
    for tokens in dict.fromkeys(
        [*(halvings[1:] if recompute is True and not setup.on_cpu else []), enough, work.longest]
    ):
        yield MemoryOptions(tokens, lean_chunk, recomputed, lean=True)
    if setup.may_shard_adapters:
        yield MemoryOptions(work.longest, lean_chunk, recomputed, shard_adapters=True, lean=True)


def _worth_keeping(
    sizes: ModelSizes, setup: ParallelSetup, tokens: float
) -> Iterator[tuple[bool, DequantCacheLevel]]:
    """Whether gathered blocks stay, and what stays dequantised, the fastest first."""
    may_keep = not setup.offload and not setup.traits.wraps_whole_model
    is_sharded = setup.shard_degree > 1
    # A CPU would gain little, and its memory is that of every other program too.
    dense_pays = sizes.kept_bytes["weights"] and not setup.on_cpu and tokens <= _DEQUANTIZED_CACHE_MAX_TOKENS
    for keep_gathered in (True, False) if may_keep and is_sharded else (False,):
        if may_keep and sizes.kernels:
            if dense_pays and (keep_gathered or not is_sharded):
                yield keep_gathered, "weights"
            yield keep_gathered, "scales"
        yield keep_gathered, "nothing"


class Stretched(NamedTuple):
    setup: ParallelSetup
    work: RankWorkload
    plan: MemoryPlan


def stretch(
    sizes: ModelSizes,
    asked: ParallelSetup,
    settings: Settings,
    lengths: DataLengths,
    memory: int,
    host_memory: int | None,
) -> Stretched:
    """The fastest that fits or, if none does, the leanest. Both memories are for each rank.

    An unknown host is first taken to be as large as its GPUs.
    """
    tried = []
    for setup in _fallback_setups(sizes, asked, settings, lengths):
        work = workload(sizes, settings, lengths, setup.world_size, setup.sequence_parallel)
        if setup.tile_tokens and setup.tile_tokens >= work.longest:
            continue
        plan = choose(sizes, setup, work, settings.batch.gradient_checkpointing, memory)
        is_optional = setup.offloads_activations and settings.parallel.offload_activations == "auto"
        fills_host = is_optional and plan.estimate.host_bytes > USABLE_MEMORY_FRACTION * (
            host_memory or memory
        )
        if plan.fits and not fills_host:
            return Stretched(setup, work, plan)
        if not (fills_host and host_memory):
            tried.append(Stretched(setup, work, plan))
    fitting = (it for it in tried if it.plan.fits)
    return next(fitting, min(tried, key=lambda it: it.plan.estimate.total))


def _fallback_setups(
    sizes: ModelSizes, asked: ParallelSetup, settings: Settings, lengths: DataLengths
) -> Iterator[ParallelSetup]:
    """Copies to the host hide behind the arithmetic. An exchange doesn't, and tiles run the MLP a third time."""
    may_recompute = settings.batch.gradient_checkpointing is not False
    offloads = [False]
    if not asked.on_cpu and may_recompute:
        wish = settings.parallel.offload_activations
        offloads = [False, True] if wish == "auto" else [wish]
    # fsdp1 can run a layer only once in a pass.
    may_tile = may_recompute and Kernel.PACKING in sizes.kernels and not asked.traits.hides_adapters
    sp_size = _sequence_parallel_sizes(sizes, settings, lengths, asked.world_size)
    plain, *others = [(count, offload) for count in sp_size for offload in offloads]
    # Sharing costs nothing as far as ranks would otherwise idle.
    idle = math.ceil(asked.world_size / settings.batch.update_size(asked.world_size))
    others.sort(key=lambda other: other[0] < idle)
    for tile in (None, *(_TILE_TOKENS if may_tile else ())):
        for count, offload in (plain, *others):
            yield dataclasses.replace(
                asked, sequence_parallel=count, offloads_activations=offload, tile_tokens=tile
            )


def _sequence_parallel_sizes(
    sizes: ModelSizes, settings: Settings, lengths: DataLengths, world_size: int
) -> list[int]:
    count = settings.parallel.sequence_parallel
    obstacle = sizes.sequence_parallel_obstacle
    if lengths.longest > (sizes.rotary_switch_length or math.inf):
        obstacle = (
            f"beyond {sizes.rotary_switch_length:,} tokens its rotary scaling depends on the whole length"
        )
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
            f"Ranks can't share a row of this model: {obstacle}.",
            "Remove --sequence_parallel" + ("." if settings.model.fast_path else ", or --fast_path false."),
        )
    return [count]
