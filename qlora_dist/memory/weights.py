"""Counts what a rank holds of a model's weights and their state: resident, gathered, offloaded and while loading."""

from qlora_dist.memory.options import MemoryOptions, ParallelSetup
from qlora_dist.memory.sizes import ModelSizes, ShardUnitSize, TensorKind

BUCKET = 2**26
"""Elements in a buffer of gradients."""
# Elements in each of ZeRO-3's sub-groups.
_SUB_GROUP = 10**9

BytesByPart = dict[str, int]


def shards_vocabulary(sizes: ModelSizes, setup: ParallelSetup, choices: MemoryOptions) -> bool:
    """Whether the embedding and the LM head are never gathered. They are if everything stays gathered."""
    is_regathered = setup.shard_degree > 1 and not choices.keep_gathered
    return is_regathered and not setup.traits.wraps_whole_model and sizes.can_shard_vocabulary


def _shards_scales(sizes: ModelSizes, setup: ParallelSetup) -> bool:
    return setup.traits.shards_weights and not setup.traits.wraps_whole_model and sizes.can_shard_scales


def shards_trainable(sizes: ModelSizes, setup: ParallelSetup, choices: MemoryOptions) -> bool:
    is_asked = sizes.is_full_finetune or choices.shard_adapters
    return setup.traits.shards_adapters or (setup.is_fsdp2 and is_asked)


def persistent_bytes(
    sizes: ModelSizes, setup: ParallelSetup, choices: MemoryOptions
) -> tuple[BytesByPart, int]:
    """What stays on the device from the second update on, and the bytes that offloading takes to the host."""
    trainable = sizes.trainable
    is_sharded = shards_trainable(sizes, setup, choices)
    own = trainable // setup.shard_degree if is_sharded else trainable
    stepped = trainable // setup.world_size if setup.is_zero else own
    keeps_stacks = choices.kept != "nothing" and not is_sharded and not sizes.is_full_finetune
    stacks = 2 * trainable * keeps_stacks  # All of them in 16 bits, or their first halves in float32.
    scales = sum(unit.scale_bytes for unit in sizes.units)
    held = {
        "base_weights": sum(unit.base_bytes for unit in sizes.units) // setup.shard_degree,
        "scales": scales // setup.shard_degree if _shards_scales(sizes, setup) else scales,
        "adapters": 0 if sizes.is_full_finetune else 4 * own,
        "gradients": 4 * (own if setup.traits.zero_stage == 1 else stepped),
        # ZeRO steps a master copy of its own.
        "optimizer": (setup.state_bytes + 4 * setup.is_zero) * stepped,
        "dequantized": sizes.kept_bytes[choices.kept],
        "buffers": 4 * min(trainable, BUCKET) * setup.is_zero + stacks,
        "reward_models": setup.reward_model_bytes,
        "runtime": setup.runtime_bytes,
    }
    if not setup.offload or setup.on_cpu:
        return held, 0
    if not setup.traits.shards_weights:
        return held | {"optimizer": 0}, pinned_bytes(sizes, setup, choices) + setup.state_bytes * stepped
    moved = ["base_weights", *(("adapters", "gradients", "optimizer") if is_sharded else ())]
    moved += ["scales"] if _shards_scales(sizes, setup) else []
    # A rank's rows of a divided vocabulary stay on its device.
    tables = sum(unit.table_bytes for unit in sizes.units) // setup.shard_degree
    tables *= shards_vocabulary(sizes, setup, choices)
    on_host = pinned_bytes(sizes, setup, choices) + setup.state_bytes * stepped * is_sharded
    return held | dict.fromkeys(moved, 0) | {"base_weights": tables}, on_host


def pinned_size(size: int) -> int:
    """torch's allocator of pinned memory rounds each tensor up to a power of two."""
    return size and 2 ** (size - 1).bit_length()


def pinned_bytes(sizes: ModelSizes, setup: ParallelSetup, choices: MemoryOptions) -> int:
    """What a rank that offloads holds on the host, but for the optimizer's moments, which aren't pinned."""

    def shards(kind: TensorKind) -> int:
        return sum(
            count * pinned_size(-(-size // setup.shard_degree)) for size, count in sizes.tensors[kind].items()
        )

    stepped = -(-sizes.trainable // setup.world_size)
    if not setup.traits.shards_weights:
        # Flat buffers: the masters, a copy on its way to the device, the gradients, and their sum so far.
        return 4 * pinned_size(4 * stepped)
    total = shards("base") + shards("scales") * _shards_scales(sizes, setup)
    total += shards("table") * (not shards_vocabulary(sizes, setup, choices))
    if shards_trainable(sizes, setup, choices):
        total += shards("trainable") * (not sizes.is_full_finetune)
        if setup.is_zero:
            # Flat buffers of the weights and the gradients, and in each sub-group the masters and theirs.
            whole, rest = divmod(stepped, _SUB_GROUP)
            return total + 2 * (
                pinned_size(4 * stepped) + whole * pinned_size(4 * _SUB_GROUP) + pinned_size(4 * rest)
            )
        total += shards("trainable")  # The gradients.
    return total


def unsharded_bytes(
    unit: ShardUnitSize, sizes: ModelSizes, setup: ParallelSetup, choices: MemoryOptions
) -> int:
    """A unit's bytes while it is in use, over and above its shard."""
    if not setup.traits.shards_weights:
        return 0
    if sizes.is_full_finetune:
        return unit.base_bytes - unit.trainable * (0 if setup.is_zero else 4 - sizes.compute_bytes)
    base = unit.base_bytes - unit.table_bytes * shards_vocabulary(sizes, setup, choices)
    scales = unit.scale_bytes * _shards_scales(sizes, setup)
    return base + scales + 4 * unit.trainable * shards_trainable(sizes, setup, choices)


def live_unsharded_bytes(
    sizes: ModelSizes, setup: ParallelSetup, choices: MemoryOptions, *, at_head: bool
) -> int:
    """The gathered bytes around the use of the head, or else of a block."""

    def gathered(unit: ShardUnitSize) -> int:
        return unsharded_bytes(unit, sizes, setup, choices)

    block, root = max(map(gathered, sizes.blocks)), gathered(sizes.rest)
    # gloo receives into a buffer of its own. FSDP2 and ZeRO-3 copy each unit out of the one they gathered into.
    copies = setup.world_size > 1 and (setup.on_cpu or not setup.traits.wraps_whole_model)
    if setup.traits.wraps_whole_model:
        root += sum(map(gathered, sizes.embeddings))
        return root + (2 + copies) * block
    if not at_head:
        current = root + (1 + choices.prefetched_blocks) * block
        # FSDP2's own streams, which offloading needs, keep that buffer until the next block starts.
        in_transit = block * (copies and (setup.on_cpu or setup.is_zero or setup.offload))
        if setup.on_cpu and setup.is_fsdp2:
            in_transit *= choices.prefetched_blocks
    else:
        current, in_transit = gathered(sizes.head_unit) + block, gathered(sizes.head_unit) * copies
    if not choices.keep_gathered:
        return current + in_transit
    # ZeRO-3 keeps only what the update will use again, and a frozen embedding has no backward pass.
    released = [unit for unit in sizes.embeddings[:1] if setup.is_zero and not unit.trainable]
    return sum(map(gathered, sizes.units)) - sum(map(gathered, released)) + in_transit


def model_loading_bytes(sizes: ModelSizes, setup: ParallelSetup) -> int:
    """Count the host memory of loading. Every rank starts the whole adapter there, and FSDP1 the whole model."""
    bases = [unit.base_bytes for unit in sizes.units]
    adapters = 0 if sizes.is_full_finetune else 4 * sizes.trainable
    return adapters + (sum(bases) if setup.traits.wraps_whole_model else max(bases))
