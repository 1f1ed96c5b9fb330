"""Counts what a teacher adds to a rank's memory: its weights, its forward pass, and the divergence from it."""

import dataclasses
from typing import NamedTuple

from qlora_dist.kernels.head import OTHER_LOSS_LOGITS, SLICE_ELEMENTS
from qlora_dist.kernels.registry import Kernel
from qlora_dist.memory.options import MemoryOptions, ParallelSetup
from qlora_dist.memory.sizes import ModelSizes
from qlora_dist.memory.teacher import TeacherSizes
from qlora_dist.memory.weights import (
    BytesByPart,
    live_unsharded_bytes,
    model_loading_bytes,
    persistent_bytes,
    shards_trainable,
    shards_vocabulary,
)

# Float32 copies of the logits at hand. In place: both log-softmaxes. Under autograd also both models' logits, and a
# KL's probabilities, difference and product. The JSD's mixture adds its two terms and itself, and a second KL.
_IN_PLACE_COPIES, _AUTOGRAD_COPIES = 2, 7
_IN_PLACE_MIXTURE_COPIES, _AUTOGRAD_MIXTURE_COPIES = 3, 5


class TeacherEngine(NamedTuple):
    """The model that runs a teacher's passes, and how."""

    sizes: ModelSizes
    setup: ParallelSetup
    choices: MemoryOptions


def teacher_engine(student: ModelSizes, setup: ParallelSetup, choices: MemoryOptions) -> TeacherEngine:
    """The student's own, if they share a base. Else it is sharded as the student is, and caches no weights."""
    assert setup.teacher
    if setup.teacher.shares_base:
        return TeacherEngine(student, setup, choices)
    sizes = setup.teacher.model
    own = dataclasses.replace(
        setup,
        strategy="fsdp" if setup.traits.wraps_whole_model else setup.strategy,
        offloads_activations=False,
        tile_tokens=setup.tile_tokens if Kernel.PACKING in sizes.kernels else None,
        teacher=None,
    )
    uncached = MemoryOptions(
        choices.micro_batch_tokens, choices.loss_chunk_tokens, example_tokens=choices.example_tokens
    )
    return TeacherEngine(sizes, own, uncached)


def resident_teacher_bytes(
    student: ModelSizes, setup: ParallelSetup, choices: MemoryOptions
) -> tuple[int, int]:
    """What stays of a teacher on the device, and the bytes that offloading takes to the host."""
    if not (teacher := setup.teacher):
        return 0, 0
    engine = teacher_engine(student, setup, choices)
    is_sharded = engine.setup.traits.shards_weights
    head = teacher.model.head_bytes * (is_sharded and Kernel.HEAD in teacher.model.kernels)
    if teacher.shares_base:
        keeps_stacks = choices.kept != "nothing" and not shards_trainable(student, setup, choices)
        return head + (4 + 2 * keeps_stacks) * teacher.model.trainable, 0
    held, offloaded = persistent_bytes(*engine)
    # ZeRO-1 and ZeRO-2 offload only an optimizer, which a teacher hasn't.
    return head + held["base_weights"] + held["scales"] + held["adapters"], offloaded * is_sharded


def teacher_loading_bytes(student: ModelSizes, setup: ParallelSetup, choices: MemoryOptions) -> int:
    """The host memory of loading a teacher, which comes after the student."""
    if not setup.teacher or setup.teacher.shares_base:
        return 0
    engine = teacher_engine(student, setup, choices)
    return model_loading_bytes(engine.sizes, engine.setup)


def bytes_in_teacher_pass(student: ModelSizes, setup: ParallelSetup, choices: MemoryOptions) -> BytesByPart:
    """What the teacher's forward pass adds, in its fullest block or at its LM head. It saves no activations."""
    assert setup.teacher
    teacher, engine = setup.teacher, teacher_engine(student, setup, choices)
    sizes, tokens = engine.sizes, _tokens_in_pass(teacher, setup, choices)
    longest = (choices.example_tokens or choices.micro_batch_tokens) + teacher.extra_tokens
    in_block = 0
    for token in sizes.tokens:
        # An MLP's two projections and their product, where its backward pass adds two such tensors.
        mlp = tokens * 3 * token.working // 2
        if tile := engine.setup.tile_tokens:
            mlp = token.tiled.working_bytes(tokens, tile)
        attention = tokens * (token.attention.saved_bytes(longest) + token.recurrent + token.stream)
        attention += longest**2 // setup.sequence_parallel * token.attention.working_per_pair
        # Beside either, the embeddings and the block's input.
        in_block = max(in_block, max(mlp, attention) + 2 * tokens * token.stream)
    # A student that keeps its blocks gathered does so through the teacher's pass too.
    kept = 0
    if choices.keep_gathered and not teacher.shares_base:
        kept = live_unsharded_bytes(student, setup, choices, at_head=False)
    layer = sizes.dense_layer_bytes * (engine.choices.kept != "weights")
    in_blocks = {
        "gathered_blocks": kept + live_unsharded_bytes(*engine, at_head=False),
        "dequantized": max(layer, sizes.dense_expert_bytes),
        "activations": in_block,
    }
    at_head = {
        "gathered_blocks": kept + live_unsharded_bytes(*engine, at_head=True),
        "activations": tokens * sizes.tokens[-1].stream + teacher_output_bytes(setup, choices),
        "head_chunk": tokens * sizes.vocabulary * sizes.compute_bytes * (Kernel.HEAD not in sizes.kernels),
    }
    return max(in_blocks, at_head, key=lambda parts: sum(parts.values()))


def _tokens_in_pass(teacher: TeacherSizes, setup: ParallelSetup, choices: MemoryOptions) -> int:
    """A rank's tokens of a micro-batch, in the teacher's template and with the prefixes that it can't share."""
    tokens, prefix = choices.micro_batch_tokens, choices.prefix_tokens
    longest = (choices.example_tokens or tokens) // setup.sequence_parallel
    examples = max(1, (tokens - prefix) // max(1, longest - prefix)) if teacher.takes_batches else 1
    if Kernel.PREFIX_TREE not in teacher.model.kernels:
        tokens = examples * longest
    return tokens + examples * teacher.extra_tokens // setup.sequence_parallel


def teacher_output_bytes(setup: ParallelSetup, choices: MemoryOptions) -> int:
    """What the teacher's pass leaves until the backward pass ends: its LM head's input, or else its logits."""
    if not setup.teacher:
        return 0
    model, tokens = setup.teacher.model, choices.supervised_tokens
    if (ranks := setup.sequence_parallel) > 1:
        # Each rank gets the whole sequence's, and copies its own from them.
        tokens += min(ranks * tokens, choices.max_supervised_tokens or ranks * tokens)
    is_fused = Kernel.HEAD in model.kernels
    return tokens * (model.width * model.compute_bytes if is_fused else 4 * model.vocabulary)


def divergence_bytes(student: ModelSizes, setup: ParallelSetup, choices: MemoryOptions) -> int:
    """Both models' logits while the divergence is computed, with the student's LM head if that is gathered for it."""
    if not (teacher := setup.teacher):
        return 0
    model, vocabulary = teacher.model, max(student.vocabulary, teacher.model.vocabulary)
    if Kernel.HEAD not in student.kernels:
        copies = _AUTOGRAD_COPIES + _AUTOGRAD_MIXTURE_COPIES * teacher.has_mixture
        return 4 * copies * choices.supervised_tokens * vocabulary
    chunk = min(choices.supervised_tokens, choices.loss_chunk_tokens) * vocabulary
    # The teacher's come first, in float32. A temperature makes a copy, and a soft cap two more.
    making = 4 * chunk * (2 + 2 * model.caps_logits)
    copies = _IN_PLACE_COPIES + _IN_PLACE_MIXTURE_COPIES * teacher.has_mixture
    copies += (student.compute_bytes < 4) + student.caps_logits
    # A CPU takes only a few rows of those at a time.
    working = 0 if setup.on_cpu else 4 * copies * min(chunk, OTHER_LOSS_LOGITS)
    logits = max(making, chunk * (4 + student.compute_bytes) + working)
    if teacher.shares_base or not shards_vocabulary(student, setup, choices):
        return logits
    # While it is gathered, a slice and the next stand beside it.
    slices = min(student.head_bytes, 2 * SLICE_ELEMENTS * student.compute_bytes)
    return student.head_bytes + max(logits, slices)
