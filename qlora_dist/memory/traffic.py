"""Counts what a rank's collectives move in the passes of an update."""

from typing import NamedTuple

from qlora_dist.distributed.sequence_parallel import count_kv_head_repeats
from qlora_dist.distributed.speeds import Link
from qlora_dist.memory.planner import MemoryPlan
from qlora_dist.memory.sizes import ModelSizes
from qlora_dist.memory.teacher_estimate import teacher_engine
from qlora_dist.memory.weights import shards_trainable, shards_vocabulary, unsharded_bytes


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
