"""Lists the micro-batches, caches and checkpointing that the planner tries for a rank's work, the fastest first."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from qlora_dist.memory.options import MemoryOptions, ParallelSetup
from qlora_dist.memory.sampling import SamplingWorkload
from qlora_dist.memory.sizes import ModelSizes
from qlora_dist.models.quant_formats import DequantCacheLevel

# Up to here, dequantising takes a twentieth of a GPU's time or more. Beyond, it isn't worth five times the memory.
_DEQUANTIZED_CACHE_MAX_TOKENS = 4096


@dataclass(frozen=True)
class RankWorkload:
    """What one rank's micro-batch must hold, and may hold."""

    longest: int
    """Tokens in the longest example. No micro-batch can be made smaller."""
    max_tokens: int
    """The most that the batch settings let a rank's micro-batch hold."""
    prefix: int = 0
    max_supervised_tokens: int | None = None
    """Likewise. Only these tokens go through the LM head."""
    has_common_prefix: bool = False
    typical_tokens: float = math.inf
    """What they let it hold of typical examples."""
    group_tokens: int = 0
    """What a micro-batch must hold for a prompt to be computed once for all its completions."""
    completion_tokens: int = 0
    """Of those, each completion's."""
    sampling: SamplingWorkload | None = None

    def whole_rollouts(self, tokens: int) -> int:
        """Round up to whole groups or, below one, whole completions. The longest can use no room between those."""
        if not self.group_tokens or tokens <= self.longest:
            return tokens
        spare = -tokens % self.group_tokens
        return min(
            self.max_tokens,
            tokens + (spare % self.completion_tokens if tokens < self.group_tokens else spare),
        )


def candidate_options(
    sizes: ModelSizes,
    setup: ParallelSetup,
    work: RankWorkload,
    checkpointing: bool | str,
    min_tokens: int | None,
) -> Iterator[MemoryOptions]:
    """Yield the options to try within one setup, the fastest first."""
    # Past `ample` tokens a micro-batch is no faster; below `enough`, dequantising outweighs checkpointing.
    ample, enough = (1024, 256) if setup.on_cpu else (16384, 2048)
    # A shared prefix is computed once for each micro-batch. If it is most of one, checkpointing costs less.
    ample = min_tokens or max(ample, 4 * work.prefix, work.group_tokens)
    enough = min_tokens or max(enough, 2 * work.prefix)
    ample, enough = (max(work.longest, min(tokens, work.max_tokens)) for tokens in (ample, enough))
    enough = work.whole_rollouts(enough)
    halvings = [*dict.fromkeys(max(enough, work.whole_rollouts(ample >> shift)) for shift in range(4))]
    large_chunk = max(64, (2**25 if setup.on_cpu else 2**27) // sizes.vocabulary)
    small_chunk = max(32, large_chunk // 4)
    blocks = len(sizes.blocks)

    if checkpointing is not True:
        for tokens in halvings:
            for keep_gathered, kept in _weight_cache_levels(sizes, setup, min(tokens, work.typical_tokens)):
                yield MemoryOptions(tokens, large_chunk, keep_gathered=keep_gathered, kept=kept)
    if checkpointing == "auto":
        yield from (MemoryOptions(enough, large_chunk, count) for count in range(1, blocks))
    checkpointed = blocks if checkpointing else 0
    for tokens in dict.fromkeys(
        [*(halvings[1:] if checkpointing is True and not setup.on_cpu else []), enough, work.longest]
    ):
        yield MemoryOptions(tokens, small_chunk, checkpointed, lean=True)
    if setup.may_shard_adapters:
        yield MemoryOptions(work.longest, small_chunk, checkpointed, shard_adapters=True, lean=True)


def _weight_cache_levels(
    sizes: ModelSizes, setup: ParallelSetup, tokens: float
) -> Iterator[tuple[bool, DequantCacheLevel]]:
    """Yield whether gathered blocks stay and what stays dequantised, the fastest first."""
    may_keep = not setup.offload and not setup.traits.wraps_whole_model
    is_sharded = setup.shard_degree > 1
    # A CPU would gain little, and its memory is that of every other program too.
    dense_pays = sizes.kept_bytes["weights"] and not setup.on_cpu and tokens <= _DEQUANTIZED_CACHE_MAX_TOKENS
    # In int8 it gains much, since rotating a weight is slow there.
    dense_pays = dense_pays or (setup.on_cpu and sizes.int8_bytes_per_token > 0)
    for keep_gathered in (True, False) if may_keep and is_sharded else (False,):
        if may_keep and sizes.kernels:
            if dense_pays and (keep_gathered or not is_sharded):
                yield keep_gathered, "weights"
            yield keep_gathered, "scales"
        yield keep_gathered, "nothing"
