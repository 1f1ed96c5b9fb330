"""Estimates a rank's peak memory, part by part: what it holds throughout, and what the fullest moment adds."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from qlora_dist.kernels.attention import MAX_PADDING_FRACTION
from qlora_dist.kernels.head import (
    LOGITS_AT_A_TIME,
    OTHER_LOSS_LOGITS,
    SLICE_ELEMENTS,
    SLICE_ROWS,
    STREAMED_TOKENS,
)
from qlora_dist.kernels.registry import Kernel
from qlora_dist.memory.options import MemoryOptions, ParallelSetup
from qlora_dist.memory.sizes import ModelSizes, TeacherSizes
from qlora_dist.memory.weights import (
    BUCKET,
    BytesByPart,
    live_unsharded_bytes,
    model_loading_bytes,
    persistent_bytes,
    pinned_size,
    shards_trainable,
    shards_vocabulary,
    unsharded_bytes,
)
from qlora_dist.models.quantize import padded_row_count

# An allowance, not a measurement: the libraries and the host's side of the context.
_HOST_RUNTIME = 2048 * 2**20
# Elements in a file of a full fine-tune's checkpoint.
_CHECKPOINT_FILE = 2**27
# Unless a run is short of memory, glibc keeps freed tensors smaller than this for reuse.
_REUSED_BELOW = 32 * 2**20

_PARTS = (
    "base_weights",
    "scales",
    "adapters",
    "gradients",
    "optimizer",
    "gathered_blocks",
    "dequantized",
    "activations",
    "head_chunk",
    "buffers",
    "reward_models",
    "teacher",
    "runtime",
)

# Float32 copies of the logits at hand. In place: both log-softmaxes. Under autograd also both models' logits, and a
# KL's probabilities, difference and product. The JSD's mixture adds its two terms and itself, and a second KL.
_IN_PLACE_COPIES, _AUTOGRAD_COPIES = 2, 7
_IN_PLACE_MIXTURE_COPIES, _AUTOGRAD_MIXTURE_COPIES = 3, 5


@dataclass(frozen=True)
class MemoryEstimate:
    """A rank's estimated peak memory, and the moment at which it comes."""

    parts: BytesByPart
    """At the peak. A part that isn't alive then is 0."""
    moment: str
    host_bytes: int
    """What each rank with an accelerator holds on the host."""
    saving_bytes: int
    """What a rank that writes a checkpoint adds to that. On a CPU both are 0, being among the parts."""

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def estimate_memory(sizes: ModelSizes, setup: ParallelSetup, choices: MemoryOptions) -> MemoryEstimate:
    """Estimate a rank's peak memory during training."""
    held, offloaded = persistent_bytes(sizes, setup, choices)
    held["base_weights"] += sizes.tower.weight_bytes
    held["teacher"], teacher_offloaded = _resident_teacher_bytes(sizes, setup, choices)
    teacher_loading = _teacher_loading_bytes(sizes, setup, choices)
    loading, saving = model_loading_bytes(sizes, setup), _checkpoint_saving_bytes(sizes, setup)
    reference = 2 * 4 * sizes.trainable * setup.has_reference_adapter
    held["buffers"] += reference * setup.on_cpu
    moments = {
        "the loss": _bytes_at_loss(sizes, setup, choices),
        "the backward pass": _bytes_in_backward(sizes, setup, choices),
        "the end of the backward pass": _bytes_at_embedding_backward(sizes, setup, choices),
        "the optimizer's step": {"buffers": _optimizer_step_bytes(sizes, setup, choices)},
    }
    if setup.teacher:
        for name in ("the loss", "the backward pass"):
            moments[name]["activations"] += _teacher_output_bytes(setup, choices)
        moments["the teacher's pass"] = bytes_in_teacher_pass(sizes, setup, choices)
    if sizes.tower.weight_bytes:
        # As if the whole micro-batch were images.
        images = choices.micro_batch_tokens * sizes.tower.bytes_per_token
        for name in ("the loss", "the backward pass"):
            moments[name]["activations"] += images
        moments["the vision tower"] = {
            "gathered_blocks": live_unsharded_bytes(sizes, setup, choices, at_head=False),
            "activations": images + sizes.tower.working_bytes,
        }
    if setup.on_cpu:
        # The gradients are gone by then, except in ZeRO's flat buffers.
        freed = 0 if setup.is_zero else held["gradients"]
        moments["saving"] = {"buffers": saving, "gradients": -freed}
        if setup.traits.wraps_whole_model:
            later = {name: -held[name] for name in ("optimizer", "teacher")}
            moments["loading"] = {"buffers": loading, "gradients": -freed} | later
        if not choices.lean and _hidden_state_bytes(sizes, choices) < _REUSED_BELOW:
            activations = moments["the backward pass"]["activations"]
            if in_pass := moments.get("the teacher's pass"):
                activations = max(activations, in_pass["activations"] + in_pass.get("dequantized", 0))
            for name, added in moments.items():
                added["activations"] = activations + sizes.tower.working_bytes * (name == "the vision tower")
        unmade = {"gradients": -freed, "optimizer": 0 if setup.is_zero else -held["optimizer"]}
        moments["the start-up check"] = unmade | {
            "buffers": sizes.reference_bytes,
            "teacher": -held["teacher"],
        }
        if teacher_loading:
            moments["loading the teacher"] = {"buffers": teacher_loading} | unmade
    elif setup.traits.wraps_whole_model:
        # The root unit's tensors come to the device whole, and are joined into one before that is sharded.
        root = sum(unit.base_bytes for unit in (*sizes.embeddings, sizes.rest))
        moments["loading"] = {"buffers": 2 * root} | {
            name: -held[name] for name in ("gradients", "optimizer", "teacher")
        }
    moment = max(moments, key=lambda name: sum(moments[name].values()))
    parts = {name: held.get(name, 0) + moments[moment].get(name, 0) for name in _PARTS}
    if setup.on_cpu:
        return MemoryEstimate(parts, moment, 0, 0)
    inputs = setup.offloads_activations * len(sizes.blocks) * pinned_size(_hidden_state_bytes(sizes, choices))
    host = _HOST_RUNTIME + offloaded + teacher_offloaded + reference
    host += max(loading, teacher_loading, sizes.reference_bytes, inputs)
    return MemoryEstimate(parts, moment, host, saving)


def bytes_between_updates(sizes: ModelSizes, setup: ParallelSetup, choices: MemoryOptions) -> BytesByPart:
    """What a rank holds after an optimizer's step. Only ZeRO keeps the gradients' buffers."""
    held = dict.fromkeys(_PARTS, 0) | persistent_bytes(sizes, setup, choices)[0]
    held["base_weights"] += sizes.tower.weight_bytes
    held["teacher"] = _resident_teacher_bytes(sizes, setup, choices)[0]
    held["gradients"] *= setup.is_zero
    held["buffers"] += 4 * sizes.trainable * (setup.has_reference_adapter and setup.on_cpu)
    if choices.keep_gathered:
        held["gathered_blocks"] = live_unsharded_bytes(sizes, setup, choices, at_head=False)
    return held


def _grad_reduce_bytes(elements: int, sizes: ModelSizes, setup: ParallelSetup, choices: MemoryOptions) -> int:
    """A unit's whole gradient before it is scattered, and the float32 copy that the collective takes."""
    if not shards_trainable(sizes, setup, choices) and setup.traits.zero_stage < 2:
        return 4 * elements  # One micro-batch's, before it is added to the sum.
    return elements * (sizes.compute_bytes + 4 + 4 * setup.on_cpu)


def _hsdp_gradient_bytes(
    elements: int, sizes: ModelSizes, setup: ParallelSetup, choices: MemoryOptions
) -> int:
    """Under HSDP a unit's float32 shard of one micro-batch's gradient lives until the backward pass ends."""
    is_kept = setup.traits.has_shard_groups and shards_trainable(sizes, setup, choices)
    return 4 * elements // setup.shard_degree * is_kept


def _block_activation_bytes(
    sizes: ModelSizes, setup: ParallelSetup, choices: MemoryOptions, index: int
) -> int:
    """Count what a block keeps for the backward pass, if it isn't checkpointed."""
    token = sizes.tokens[index]
    longest = choices.example_tokens or choices.micro_batch_tokens
    tokens = padded_row_count(choices.micro_batch_tokens) if sizes.pads_rows else choices.micro_batch_tokens
    attention = token.attention.saved_bytes(longest)
    if choices.has_common_prefix and (in_tree := token.attention.per_token_in_tree):
        attention = max(in_tree, attention * longest // tokens)
    if setup.sequence_parallel > 1:
        attention += token.attention.sequence_parallel_bytes(setup.sequence_parallel, longest)
    if setup.tile_tokens:
        return tokens * (token.tiled.kept + attention)
    kept = token.kept + attention
    # Each block frees a temporary as wide as its MLP. Kept for reuse, it leaves a hole between saved tensors.
    temporary = token.working // 2
    is_fused = Kernel.LORA in sizes.kernels
    # peft's own layer frees three: the base's output, the adapter's, and the latter scaled.
    holes = 1 if sizes.kernels or sizes.is_full_finetune else 3
    kept += holes * temporary * (setup.on_cpu and not choices.lean and tokens * temporary < _REUSED_BELOW)
    # Autocast keeps a 16-bit copy of each trained weight that isn't fused. FSDP2 gathers whole models so.
    is_cast = not (setup.is_fsdp2 if sizes.is_full_finetune else is_fused)
    downcasts = is_cast and sizes.compute_bytes < 4
    # The longest example of a group isn't padded.
    padding = int(MAX_PADDING_FRACTION * max(0, tokens - longest))
    recurrent = (tokens + padding) * token.recurrent
    supervised = choices.supervised_tokens * token.kept_if_supervised
    return (
        tokens * kept
        + supervised
        + recurrent
        + downcasts * sizes.compute_bytes * sizes.blocks[index].trainable
    )


def _hidden_state_bytes(sizes: ModelSizes, choices: MemoryOptions) -> int:
    """Count the bytes that pass from one block to the next."""
    return choices.micro_batch_tokens * sizes.tokens[-1].stream


def _saved_bytes_by_block(sizes: ModelSizes, setup: ParallelSetup, choices: MemoryOptions) -> list[int]:
    """Count what each block holds after the forward pass. The first ones are the checkpointed ones."""
    kept = range(choices.checkpointed_blocks, len(sizes.blocks))
    inputs = [_hidden_state_bytes(sizes, choices)] * choices.checkpointed_blocks
    if setup.offloads_activations:
        # One is on its way, whichever block runs.
        inputs[1:] = [0] * (len(inputs) - 1)
    return inputs + [_block_activation_bytes(sizes, setup, choices, index) for index in kept]


def _bytes_at_loss(sizes: ModelSizes, setup: ParallelSetup, choices: MemoryOptions) -> BytesByPart:
    tokens = choices.micro_batch_tokens
    if shards_vocabulary(sizes, setup, choices):
        rows = min(SLICE_ELEMENTS // sizes.width, sizes.vocabulary // setup.shard_degree)
        # A slice and the next. Beside them the slice before, or the logits of one in float32, twice.
        each = rows * sizes.width * sizes.compute_bytes
        logits = 2 * each + max(each, 8 * min(LOGITS_AT_A_TIME, choices.supervised_tokens * rows))
    elif Kernel.HEAD in sizes.kernels and setup.on_cpu and sizes.streams_head:
        logits = min(choices.supervised_tokens, STREAMED_TOKENS) * 8 * (SLICE_ROWS + sizes.width)
    elif Kernel.HEAD in sizes.kernels:
        # In float32: the logits, and a cap's slope. A CPU takes only a few rows of those at a time.
        is_in_place = setup.on_cpu or Kernel.LIGER_SOFTMAX in sizes.kernels
        upcast = 0 if is_in_place else 4 * ((sizes.compute_bytes < 4) + sizes.caps_logits)
        chunk = min(choices.supervised_tokens, choices.loss_chunk_tokens)
        logits = chunk * sizes.vocabulary * (sizes.compute_bytes + upcast)
    else:
        # The log-probabilities, their gradient and that of the logits.
        logits = tokens * sizes.vocabulary * 12
    return {
        "gathered_blocks": live_unsharded_bytes(sizes, setup, choices, at_head=True),
        "activations": sum(_saved_bytes_by_block(sizes, setup, choices)) + tokens * sizes.tokens[-1].at_head,
        "head_chunk": max(logits, _divergence_bytes(sizes, setup, choices)),
        "buffers": 4 * sizes.head_trainable,
    }


def _bytes_in_backward(sizes: ModelSizes, setup: ParallelSetup, choices: MemoryOptions) -> BytesByPart:
    """Count what the backward pass adds at the fullest block. The activations of those before it are still there."""
    pairs = (choices.example_tokens or choices.micro_batch_tokens) ** 2 // setup.sequence_parallel
    held = itertools.accumulate(_saved_bytes_by_block(sizes, setup, choices))
    activations = reduced = 0
    # The trainable elements of the head and of the blocks from this one on.
    done = sizes.trainable - sizes.rest.trainable - sum(it.trainable for it in sizes.embeddings[:1])
    for index, (token, so_far) in enumerate(zip(sizes.tokens, held, strict=True)):
        again = (
            _block_activation_bytes(sizes, setup, choices, index)
            if index < choices.checkpointed_blocks
            else 0
        )
        working = choices.micro_batch_tokens * token.working
        if tile := setup.tile_tokens:
            working = token.tiled.working_bytes(choices.micro_batch_tokens, tile)
        elif token.kept_if_supervised:
            # This MLP skips the other tokens, and attention doesn't.
            in_attention = choices.micro_batch_tokens * token.tiled.in_attention
            working = min(working, max(choices.supervised_tokens * token.working, in_attention))
        # By attention's turn the MLP has freed what it kept, which is at least as much.
        working = max(working, pairs * token.attention.working_per_pair - working)
        buffers = _hsdp_gradient_bytes(done, sizes, setup, choices)
        activations, reduced = max((activations, reduced), (so_far + again + working, buffers), key=sum)
        done -= sizes.blocks[index].trainable
    rounded = (
        min(choices.micro_batch_tokens, setup.tile_tokens or choices.micro_batch_tokens)
        * sizes.int8_bytes_per_token
    )
    layer = sizes.dense_layer_bytes * (choices.kept != "weights" or bool(rounded))
    return {
        "gathered_blocks": live_unsharded_bytes(sizes, setup, choices, at_head=False),
        "dequantized": max(layer + rounded, sizes.dense_expert_bytes),
        "activations": activations,
        "buffers": _grad_reduce_bytes(sizes.blocks[-1].trainable, sizes, setup, choices) + reduced,
    }


def _bytes_at_embedding_backward(
    sizes: ModelSizes, setup: ParallelSetup, choices: MemoryOptions
) -> BytesByPart:
    own = unsharded_bytes(sizes.embedding_unit, sizes, setup, choices)
    return {
        "gathered_blocks": live_unsharded_bytes(sizes, setup, choices, at_head=False)
        if choices.keep_gathered
        else own,
        "buffers": _grad_reduce_bytes(sizes.embedding_unit.trainable, sizes, setup, choices)
        + _hsdp_gradient_bytes(sizes.trainable, sizes, setup, choices),
    }


def _optimizer_step_bytes(sizes: ModelSizes, setup: ParallelSetup, choices: MemoryOptions) -> int:
    trainable = sizes.trainable
    if setup.is_zero:
        return 0 if setup.offload and not setup.on_cpu else 4 * trainable // setup.world_size
    is_averaged = setup.world_size > 1 and not shards_trainable(sizes, setup, choices)
    return 4 * min(trainable, max(BUCKET, sizes.largest_trainable)) * is_averaged


def _checkpoint_saving_bytes(sizes: ModelSizes, setup: ParallelSetup) -> int:
    """Count the host memory of saving: a copy of the tensors and their moments, and the largest file twice over."""
    trainable, each = sizes.trainable, 4 + setup.state_bytes
    if not sizes.is_full_finetune:
        return trainable * (each + 2 * max(4, setup.state_bytes) + 4 * setup.has_reference_adapter)
    in_file = max(sizes.largest_trainable, min(_CHECKPOINT_FILE, trainable // setup.world_size))
    return 3 * each * in_file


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


def _resident_teacher_bytes(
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


def _teacher_loading_bytes(student: ModelSizes, setup: ParallelSetup, choices: MemoryOptions) -> int:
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
        "activations": tokens * sizes.tokens[-1].stream + _teacher_output_bytes(setup, choices),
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


def _teacher_output_bytes(setup: ParallelSetup, choices: MemoryOptions) -> int:
    """What the teacher's pass leaves until the backward pass ends: its LM head's input, or else its logits."""
    if not setup.teacher:
        return 0
    model, tokens = setup.teacher.model, choices.supervised_tokens
    if (ranks := setup.sequence_parallel) > 1:
        # Each rank gets the whole sequence's, and copies its own from them.
        tokens += min(ranks * tokens, choices.max_supervised_tokens or ranks * tokens)
    is_fused = Kernel.HEAD in model.kernels
    return tokens * (model.width * model.compute_bytes if is_fused else 4 * model.vocabulary)


def _divergence_bytes(student: ModelSizes, setup: ParallelSetup, choices: MemoryOptions) -> int:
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
