"""What a run takes up when nothing else fits: activations on the host, rows shared among ranks, and tiles."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from qlora_dist.config.settings import Settings
from qlora_dist.errors import InputError
from qlora_dist.ops.kernels import Kernel
from qlora_dist.planning.choose import USABLE_SHARE, Lengths, MemoryPlan, Workload, choose, workload
from qlora_dist.planning.memory.estimate import Setup
from qlora_dist.planning.memory.sizes import ModelSizes

# Each tile dequantises the MLP again, so the larger is tried first.
_TILE_TOKENS = (4096, 512)


class Stretched(NamedTuple):
    setup: Setup
    work: Workload
    plan: MemoryPlan


def stretch(
    sizes: ModelSizes,
    asked: Setup,
    settings: Settings,
    lengths: Lengths,
    memory: int,
    host_memory: int | None,
) -> Stretched:
    """The fastest that fits or, if none does, the leanest. Both memories are for each rank.

    An unknown host is first taken to be as large as its cards.
    """
    tried = []
    for setup in _fastest_first(sizes, asked, settings, lengths):
        work = workload(sizes, settings, lengths, setup.world_size, setup.sequence_parallel)
        if setup.tile_tokens and setup.tile_tokens >= work.longest:
            continue
        plan = choose(sizes, setup, work, settings.batch.gradient_checkpointing, memory)
        is_optional = setup.offloads_activations and settings.parallel.offload_activations == "auto"
        fills_host = is_optional and plan.estimate.host_bytes > USABLE_SHARE * (host_memory or memory)
        if plan.fits and not fills_host:
            return Stretched(setup, work, plan)
        if not (fills_host and host_memory):
            tried.append(Stretched(setup, work, plan))
    fitting = (it for it in tried if it.plan.fits)
    return next(fitting, min(tried, key=lambda it: it.plan.estimate.total))


def _fastest_first(sizes: ModelSizes, asked: Setup, settings: Settings, lengths: Lengths) -> Iterator[Setup]:
    """Copies to the host hide behind the arithmetic. An exchange doesn't, and tiles run the MLP a third time."""
    may_recompute = settings.batch.gradient_checkpointing is not False
    offloads = [False]
    if not asked.on_cpu and may_recompute:
        wish = settings.parallel.offload_activations
        offloads = [False, True] if wish == "auto" else [wish]
    # fsdp1 can run a layer only once in a pass.
    may_tile = may_recompute and Kernel.PACKING in sizes.kernels and not asked.traits.hides_adapters
    sharers = _counts_of_sharers(sizes, settings, lengths, asked.world_size)
    plain, *others = [(count, offload) for count in sharers for offload in offloads]
    # Sharing costs nothing as far as ranks would otherwise idle.
    idle = math.ceil(asked.world_size / settings.batch.update_size(asked.world_size))
    others.sort(key=lambda other: other[0] < idle)
    for tile in (None, *(_TILE_TOKENS if may_tile else ())):
        for count, offload in (plain, *others):
            yield dataclasses.replace(
                asked, sequence_parallel=count, offloads_activations=offload, tile_tokens=tile
            )


def _counts_of_sharers(sizes: ModelSizes, settings: Settings, lengths: Lengths, world_size: int) -> list[int]:
    count = settings.parallel.sequence_parallel
    obstacle = sizes.sharing_obstacle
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
