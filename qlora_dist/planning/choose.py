"""The fastest way to compute an update that fits a rank's memory."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qlora_dist.config.settings import Settings
from qlora_dist.data.batch.prefix_tree import common_prefix, distinct_tokens, typical_prefix
from qlora_dist.data.cache.store import TokenStore
from qlora_dist.model.fast.dequantized import Kept
from qlora_dist.planning.memory.estimate import Choices, Estimate, Setup, estimate
from qlora_dist.planning.memory.sizes import ModelSizes

# Room for the allocator's fragments and the estimate's error.
USABLE_SHARE = 0.92
_SAMPLED_EXAMPLES = 32
_PAIRS_LOOKED_AT = 5000
# Up to here, dequantising takes a twentieth of a card's time or more. Beyond, it isn't worth five times the memory.
_SHORT_ROW = 4096


@dataclass(frozen=True)
class Lengths:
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
    def of(cls, stores: Sequence[TokenStore | None], pack_to: int | None = None) -> "Lengths":
        first, *_ = present = [store for store in stores if store is not None]
        longest = max(int(store.lengths.max()) for store in present)
        step = max(1, len(first) // _SAMPLED_EXAMPLES)
        sample = [first[index].input_ids for index in range(0, len(first), step)]
        supervised = None if pack_to else max(int(store.supervised.max()) for store in present)
        pair = (max(map(_largest_tree, present)), 2 * longest) if first.has_pairs else None
        mean = pack_to or float(first.lengths.mean()) * (1 + first.has_pairs)
        return cls(
            longest, pack_to or longest, typical_prefix(sample), common_prefix(sample), supervised, pair, mean
        )


def _largest_tree(pairs: TokenStore) -> int:
    """A bound on the distinct tokens of a pair. Only the longest are looked at."""
    totals = pairs.lengths[::2] + pairs.lengths[1::2]
    largest = 0
    for count, pair in enumerate(np.argsort(-totals).tolist()):
        if totals[pair] <= largest or count == _PAIRS_LOOKED_AT:
            return max(largest, int(totals[pair]))
        largest = max(largest, distinct_tokens([pairs[2 * pair + side].input_ids for side in (0, 1)]))
    return largest


@dataclass(frozen=True)
class Workload:
    longest: int
    """Tokens in the longest example. No micro-batch can be made smaller."""
    most_tokens: int
    """The most that the batch settings let a rank's micro-batch hold."""
    prefix: int = 0
    most_supervised: int | None = None
    """Likewise. Only these tokens go through the head."""
    has_common_prefix: bool = False
    typical_tokens: float = math.inf
    """What they let it hold of typical rows."""


@dataclass(frozen=True)
class MemoryPlan:
    choices: Choices
    estimate: Estimate
    fits: bool


def workload(
    sizes: ModelSizes, settings: Settings, lengths: Lengths, world_size: int, sharers: int = 1
) -> Workload:
    """Work out what a rank gets of an update, if `sharers` ranks share each row."""
    work = _of_rows(sizes, settings, lengths, settings.batch.update_size(world_size), world_size // sharers)
    return dataclasses.replace(
        work,
        longest=math.ceil(work.longest / sharers),
        most_tokens=math.ceil(work.most_tokens / sharers),
        prefix=work.prefix // sharers,
        typical_tokens=work.typical_tokens / sharers,
    )


def _of_rows(
    sizes: ModelSizes, settings: Settings, lengths: Lengths, update_size: int, takers: int
) -> Workload:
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
        return Workload(
            lengths.longest, rows * lengths.row, most_supervised=supervised, typical_tokens=typical
        )
    tokens = lengths.common + rows * (lengths.row - lengths.common)
    return Workload(lengths.longest, tokens, lengths.prefix, supervised, lengths.common > 0, typical)


def choose(
    sizes: ModelSizes,
    setup: Setup,
    work: Workload,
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
            most_supervised=work.most_supervised,
            has_common_prefix=work.has_common_prefix,
        )
        cost = estimate(sizes, setup, choices)
        if cost.total <= USABLE_SHARE * memory:
            return MemoryPlan(choices, cost, fits=True)
    return MemoryPlan(choices, cost, fits=False)


def _fastest_first(
    sizes: ModelSizes, setup: Setup, work: Workload, recompute: bool | str, wanted_tokens: int | None
) -> Iterator[Choices]:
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
                yield Choices(tokens, roomy_chunk, keep_gathered=keep_gathered, kept=kept)
    if recompute == "auto":
        yield from (Choices(enough, roomy_chunk, count) for count in range(1, blocks))
    recomputed = blocks if recompute else 0
    for tokens in dict.fromkeys(
        [*(halvings[1:] if recompute is True and not setup.on_cpu else []), enough, work.longest]
    ):
        yield Choices(tokens, lean_chunk, recomputed, lean=True)
    if setup.may_shard_adapters:
        yield Choices(work.longest, lean_chunk, recomputed, shard_adapters=True, lean=True)


def _worth_keeping(sizes: ModelSizes, setup: Setup, tokens: float) -> Iterator[tuple[bool, Kept]]:
    """Whether gathered blocks stay, and what stays dequantised, the fastest first."""
    may_keep = not setup.offload and not setup.traits.wraps_whole_model
    is_sharded = setup.ranks_per_copy > 1
    # A CPU would gain little, and its memory is that of every other program too.
    dense_pays = sizes.kept_bytes["weights"] and not setup.on_cpu and tokens <= _SHORT_ROW
    for keep_gathered in (True, False) if may_keep and is_sharded else (False,):
        if may_keep and sizes.kernels:
            if dense_pays and (keep_gathered or not is_sharded):
                yield keep_gathered, "weights"
            yield keep_gathered, "scales"
        yield keep_gathered, "nothing"
