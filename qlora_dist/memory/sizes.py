"""Counts the bytes and FLOPs of a model's tensors, on its meta-device model."""

import dataclasses
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from qlora_dist.kernels.registry import Kernel, Kernels
from qlora_dist.memory.activations import ActivationSizes, find_expert_group, measure_activations
from qlora_dist.models.attention import find_recurrent_layers
from qlora_dist.models.meta_model import MetaModel, VisionEncoderPlan
from qlora_dist.models.patching import frozen_embedding_and_head
from qlora_dist.models.quant_formats import BLOCK_SIZE, DequantCacheLevel
from qlora_dist.models.quantize import PADDED_MODES
from qlora_dist.models.replica import can_replicate
from qlora_dist.models.skeleton import (
    attention_head_shapes,
    config_has_dropout,
    find_decoder_blocks,
    find_fused_experts,
    find_head,
    find_linear_layers,
    get_towers,
    has_score_head,
    is_adapter_tensor,
    rotary_switch_length,
    strip_peft_name,
    untied_embeddings,
    unwrap_peft,
)

# The pixels in float32, and their copy in the compute dtype.
_PIXEL_BYTES = 4

TensorKind = Literal["base", "table", "scales", "trainable"]
# For 48 tokens: the logits, their softmax, and the gradients of both, in float32, with a copy.
_REFERENCE_BYTES_PER_LOGIT = 48 * 4 * 5
# int4's groups are taken to be small: 32 weights with a scale and a zero.
_WEIGHTS_FOR_A_SCALE_BYTE = {"mxfp4": 32, "nvfp4": 4, "int4": 10}

MAX_REFERENCE_LAYER_NUMEL = 2**30
"""In weights. The reference holds one layer at a time in float32, and leaves out a block with a larger one."""

# A recurrent layer's state for one sequence, for each unit of the model's width: twice that, of 128 float32 each.
_RECURRENT_STATE_BYTES = 1024


@dataclass(frozen=True)
class VisionEncoderSizes:
    """What a vision encoder adds to a rank's memory and to an update's FLOPs."""

    weight_bytes: int = 0
    """On every rank."""
    working_bytes: int = 0
    """While the largest image passes through one block, forward or, if it is adapted, backward."""
    bytes_per_token: int = 0
    """What stays until the backward pass for each of an image's tokens in the decoder."""
    flops_per_token: float = 0.0
    """Of one forward pass, likewise."""
    is_adapted: bool = False


def _measure_vision_encoder(
    plan: VisionEncoderPlan | None, decoder_width: int, item: int
) -> VisionEncoderSizes:
    if plan is None:
        return VisionEncoderSizes()
    blocks = plan.blocks
    layers = [
        it for name, it in blocks[0].named_modules() if isinstance(it, nn.Linear) and ".lora_" not in name
    ]
    width = min(layer.in_features for layer in layers)
    inner = max(layer.in_features for layer in layers)
    config = plan.bare.config.vision_config
    depths = 1 + len(getattr(config, "deepstack_visual_indexes", None) or ())
    patches_per_token = plan.count_patches(plan.pixel_values_per_token)
    # Mistral's projector takes its input from a list of every block's output.
    streams = len(blocks) if plan.is_adapted or hasattr(plan.bare.config, "vision_feature_layer") else 0
    in_block = (12 * width + 6 * inner) if plan.is_adapted else (6 * width + 3 * inner + streams * width)
    kept = patches_per_token * (streams + 4) * width if plan.is_adapted else 0
    return VisionEncoderSizes(
        weight_bytes=plan.elements * item,
        working_bytes=plan.count_patches(plan.most_pixel_values) * in_block * item
        + plan.most_pixel_values * (_PIXEL_BYTES + item),
        bytes_per_token=(2 * depths * decoder_width + kept) * item,
        flops_per_token=2.0 * plan.elements * patches_per_token,
        is_adapted=plan.is_adapted,
    )


@dataclass(frozen=True)
class DecodingSizes:
    """What a plan for decoding must know of a model, in bytes."""

    config: PreTrainedConfig
    is_paged: bool
    """Whether the KV cache is paged, as far as the kernels tell. A run also tries it."""
    can_replicate: bool
    token_bytes: int
    """A token's keys and values, in all blocks."""
    state_bytes: int
    """A sequence's recurrent state."""
    expanded_bytes: int
    """A token's keys and values in one block, repeated for each query head."""
    dense_bytes: int
    """All weights in the compute dtype. A tied LM head counts once."""


def _measure_decoding(meta_model: MetaModel) -> DecodingSizes:
    bare, item = meta_model.bare, meta_model.storage.compute.itemsize
    text, shapes = bare.config.get_text_config(), attention_head_shapes(bare.config)
    widths = [2 * shape.key_heads * shape.size for shape in shapes]
    if latent := getattr(text, "qk_nope_head_dim", None):
        widths.append(text.num_attention_heads * (latent + text.qk_rope_head_dim + text.v_head_dim))
    recurrent = find_recurrent_layers(bare)
    return DecodingSizes(
        config=bare.config,
        is_paged=not meta_model.tower and meta_model.kernels >= {Kernel.PREFIX_TREE, Kernel.HEAD},
        can_replicate=can_replicate(meta_model),
        token_bytes=max(widths, default=1) * len(find_decoder_blocks(bare)) * item,
        state_bytes=len(recurrent) * text.hidden_size * _RECURRENT_STATE_BYTES if recurrent else 0,
        expanded_bytes=max([*widths, *(2 * shape.heads * shape.size for shape in shapes)], default=0) * item,
        dense_bytes=sum(it.numel() for it in bare.parameters()) * item,
    )


@dataclass(frozen=True)
class ShardUnitSize:
    """The size of a unit that is sharded and gathered as one, such as a block."""

    base_bytes: int
    """Without adapters and trained copies. In a full fine-tune these are the float32 masters."""
    scale_bytes: int
    trainable: int
    """Elements."""
    table_bytes: int = 0
    """Of `base_bytes`, the frozen embedding's and head's."""


@dataclass(frozen=True)
class ModelSizes:
    """All that the memory estimate and the FLOP count need to know of a model."""

    blocks: list[ShardUnitSize]
    embeddings: list[ShardUnitSize]
    """The input embedding and the head, unless they are tied, and so part of `rest`."""
    rest: ShardUnitSize
    tensors: dict[TensorKind, Counter[int]]
    """How many tensors have each size in bytes. A trainable one counts as float32, and a table not as base."""
    is_full_finetune: bool
    adapts_experts: bool
    kernels: Kernels
    shares_prefixes: bool
    """Whether a prefix stands once in a micro-batch. With dropout it can't."""
    pads_rows: bool
    """Whether quantised training fills up each linear layer's input."""
    compute_bytes: int
    vocabulary: int
    """The head's outputs for a token."""
    width: int
    active_block_weights: int
    """Those of all blocks that one token is multiplied with."""
    caps_logits: bool
    head_has_bias: bool
    can_shard_vocabulary: bool
    can_shard_scales: bool
    sequence_parallel_obstacle: str | None
    """Why this model can't use sequence parallelism, at any length."""
    rotary_switch_length: int | None
    tokens: list[ActivationSizes]
    """For each block."""
    head_trainable: int
    """Elements. With tied embeddings they are among those of `rest`."""
    largest_trainable: int
    file_bytes: int
    """Of the unquantised weight files. Where the config names no dtype, most are 16-bit."""
    dense_layer_bytes: int
    """The largest layer when dequantised."""
    kept_bytes: dict[DequantCacheLevel, int]
    """What the quantised linear layers take beside their codes, by what they keep."""
    dense_expert_bytes: int
    """What making experts dense takes at a time, if that is how they are used."""
    reference_bytes: int
    """What the start-up check's reference takes on the host."""
    tower: VisionEncoderSizes
    decoding: DecodingSizes
    widest_layer: int = 0
    """The longest side of a linear layer."""
    int8_bytes_per_token: int = 0
    """What int8 matmuls hold beside a block's activations. 0 if the matmuls are exact."""

    def under(self, base_matmul: str) -> "ModelSizes":
        """Return the sizes under this value of --base_matmul."""
        if base_matmul != "int8":
            return self
        weights = self.kept_bytes["weights"] // self.compute_bytes
        return dataclasses.replace(
            self,
            # A byte for each pass.
            kept_bytes=self.kept_bytes | {"weights": 2 * weights + self.kept_bytes["scales"]},
            dense_layer_bytes=self.dense_layer_bytes + self.dense_layer_bytes // self.compute_bytes,
            int8_bytes_per_token=2 * self.widest_layer,
        )

    @property
    def units(self) -> list[ShardUnitSize]:
        return [*self.blocks, *self.embeddings, self.rest]

    @property
    def embedding_unit(self) -> ShardUnitSize:
        return self.embeddings[0] if self.embeddings else self.rest

    @property
    def head_unit(self) -> ShardUnitSize:
        return self.embeddings[-1] if self.embeddings else self.rest

    @property
    def head_bytes(self) -> int:
        """Of a frozen LM head, whole."""
        return self.head_unit.table_bytes or self.vocabulary * self.width * self.compute_bytes

    @property
    def streams_head(self) -> bool:
        """Whether a CPU would compute the LM head a slice of the vocabulary at a time."""
        return Kernel.STREAMED_HEAD in self.kernels and not (
            self.head_trainable or self.caps_logits or self.head_has_bias
        )

    @property
    def trainable(self) -> int:
        """The number of trainable parameters."""
        return sum(unit.trainable for unit in self.units)


def measure_model_sizes(meta_model: MetaModel, *, on_cpu: bool, is_frozen: bool = False) -> ModelSizes:
    """Count the model as it would run on a CPU, or else on an accelerator.

    Unless it `is_frozen`, one with no adapter is laid out as for a full fine-tune.
    """
    model, bare, storage = meta_model.model, meta_model.bare, meta_model.storage
    core, config = unwrap_peft(model), bare.config.get_text_config()
    names = {tensor: name for name, tensor in model.named_parameters()}
    stored = meta_model.stored_dtype or torch.float32
    is_int8 = meta_model.quantized_training == "int8_weights"
    trained_in_int8 = {f"{layer}.weight" for layer in meta_model.block_linear_names if is_int8}

    is_full_finetune = core is model and not is_frozen
    ends = set() if is_full_finetune else {end.weight for end in frozen_embedding_and_head(core)}

    tensors: dict[TensorKind, Counter[int]] = defaultdict(Counter)

    def size(unit: nn.Module) -> ShardUnitSize:
        base = scales = trainable = tables = 0
        for tensor in unit.parameters():
            if (name := names.pop(tensor, None)) is None:
                continue
            trainable += tensor.numel() * tensor.requires_grad
            tensors["trainable"][4 * tensor.numel()] += tensor.requires_grad
            if storage.is_quantized(strip_peft_name(name), tensor.requires_grad):
                codes, own_scales = _quantized_bytes(tensor.shape, storage.quantization)
                base, scales = base + codes, scales + own_scales
                tensors["base"][codes] += 1
                tensors["scales"][own_scales] += 1
            elif name in trained_in_int8:
                base += tensor.numel()
                tensors["base"][tensor.numel()] += 1
            elif not is_adapter_tensor(name) and not (tensor.requires_grad and core is not model):
                held = (
                    tensor.numel()
                    * storage.dtype(strip_peft_name(name), tensor.requires_grad, stored).itemsize
                )
                base += held
                tables += held * (tensor in ends)
                tensors["table" if tensor in ends else "base"][held] += 1
        return ShardUnitSize(base, scales, trainable, tables)

    layers = [layer.get_parameter("weight") for layer in find_linear_layers(bare).values()]
    has_dropout = getattr(meta_model.lora_config, "lora_dropout", 0) > 0 or config_has_dropout(bare.config)
    blocks = [size(block) for block in find_decoder_blocks(core)]
    item = storage.compute.itemsize
    quantized = sum(
        layer.get_parameter("weight").numel()
        for name, layer in find_linear_layers(bare).items()
        if f"{name}.weight" in storage.quantized
    )
    has_nested_scales = storage.quantization not in ("int8", *_WEIGHTS_FOR_A_SCALE_BYTE)
    scales = 4 * quantized // BLOCK_SIZE if has_nested_scales else 0
    return ModelSizes(
        blocks=blocks,
        embeddings=[size(embedding) for embedding in untied_embeddings(core)],
        rest=size(model),
        tensors=tensors,
        is_full_finetune=is_full_finetune,
        adapts_experts=any(
            is_adapter_tensor(name) and ".experts." in name for name, _ in model.named_parameters()
        ),
        kernels=meta_model.kernels,
        shares_prefixes=Kernel.PREFIX_TREE in meta_model.kernels and not has_dropout,
        pads_rows=meta_model.quantized_training in PADDED_MODES and not on_cpu,
        compute_bytes=item,
        vocabulary=1 if has_score_head(bare) else meta_model.vocab_size,
        width=bare.get_input_embeddings().weight.shape[-1],
        active_block_weights=_active_parameter_count(bare),
        caps_logits=bool(getattr(config, "final_logit_softcapping", None)),
        head_has_bias=getattr(find_head(bare), "bias", None) is not None,
        can_shard_vocabulary=bool(ends) and {Kernel.DIVIDED_VOCABULARY, Kernel.HEAD} <= meta_model.kernels,
        can_shard_scales=Kernel.LORA in meta_model.kernels and has_nested_scales,
        sequence_parallel_obstacle=_sequence_parallel_obstacle(meta_model),
        rotary_switch_length=rotary_switch_length(bare.config),
        tokens=measure_activations(meta_model, on_cpu=on_cpu),
        head_trainable=sum(t.numel() for t in find_head(core).parameters() if t.requires_grad),
        largest_trainable=max((t.numel() for t in model.parameters() if t.requires_grad), default=0),
        file_bytes=(bare.num_parameters() + get_towers(bare).elements_left_out)
        * (meta_model.stored_dtype or torch.bfloat16).itemsize,
        dense_layer_bytes=item * max((weight.numel() for weight in layers), default=0)
        if storage.quantized
        else 0,
        kept_bytes={"nothing": 0, "scales": scales, "weights": item * quantized},
        dense_expert_bytes=item * _dense_expert_elements(meta_model, on_cpu=on_cpu),
        reference_bytes=_reference_check_bytes(meta_model, blocks),
        tower=_measure_vision_encoder(meta_model.tower, bare.get_input_embeddings().weight.shape[-1], item),
        decoding=_measure_decoding(meta_model),
        widest_layer=max((max(weight.shape) for weight in layers), default=0),
    )


def _reference_check_bytes(meta_model: MetaModel, blocks: list[ShardUnitSize]) -> int:
    """Estimate the host memory of the start-up check's reference.

    That is a block's 4-bit codes and its largest layer in float32, with what is freed and stays in the heap.
    The factors cover what `benchmarks.check_reference` measures for Llama 3's shapes.
    """
    holds_codes = meta_model.storage.quantization in ("nf4", "fp4")
    # DoRA's norms take the adapter's product, and its sum with the weight.
    each = 7 + 12 * bool(meta_model.lora_config and meta_model.lora_config.use_dora)
    layers = map(largest_layer_numel, find_decoder_blocks(meta_model.bare))
    in_a_block = (
        3 * size.base_bytes * holds_codes + each * layer
        for size, layer in zip(blocks, layers, strict=True)
        if layer <= MAX_REFERENCE_LAYER_NUMEL
    )
    return max([*in_a_block, _REFERENCE_BYTES_PER_LOGIT * meta_model.vocab_size])


def _sequence_parallel_obstacle(meta_model: MetaModel) -> str | None:
    """Say why the model can't use sequence parallelism, if it can't.

    One that passed the check of the prefix tree mixes positions only in attention, and obeys their ids.
    """
    if find_recurrent_layers(meta_model.bare):
        return "its recurrent layers need each example whole"
    if getattr(meta_model.bare.config.get_text_config(), "alibi", False):
        return "its attention uses ALiBi"
    if not meta_model.kernels:
        return "it runs without the fast path"
    if Kernel.PREFIX_TREE not in meta_model.kernels:
        return "some of its layers need each example whole"
    return None


def _dense_expert_elements(meta_model: MetaModel, *, on_cpu: bool) -> int:
    """Count the weights and adapters of experts that a pass holds at a time, in the compute dtype."""
    blocks = zip(
        find_decoder_blocks(unwrap_peft(meta_model.model)), find_decoder_blocks(meta_model.bare), strict=True
    )
    adapted, bare = max(blocks, key=lambda pair: len(find_fused_experts(pair[1])))
    tensors = list(find_fused_experts(bare).values())
    is_adapted = bool(getattr(meta_model.lora_config, "target_parameters", None))
    if not (tensors and (meta_model.storage.quantized or is_adapted)):
        return 0
    largest = max(tensor.numel() for tensor in tensors)
    if group := find_expert_group(meta_model, adapted, bare, on_cpu=on_cpu):
        adapters = sum(
            it.numel()
            for name, it in adapted.named_parameters()
            if is_adapter_tensor(name) and "experts." in name
        )
        # A projection stands twice while torch decodes it, or while runs of experts are joined.
        is_copied = group > 1 or meta_model.storage.quantization in ("int8", *_WEIGHTS_FOR_A_SCALE_BYTE)
        copies = bool(meta_model.storage.quantized) + is_copied
        # The adapters stand beside their gradients.
        return copies * largest // len(tensors[0]) * group + 2 * adapters
    # One tensor at a time stands twice: without its adapter, or as its gradient.
    return sum(tensor.numel() for tensor in tensors) + is_adapted * largest


def _active_parameter_count(bare: PreTrainedModel) -> int:
    config = bare.config.get_text_config()
    chosen = next(
        filter(None, (getattr(config, name, None) for name in ("num_experts_per_tok", "top_k_experts"))), 2
    )
    total = 0
    for block in find_decoder_blocks(bare):
        idle = (it.numel() * max(0, len(it) - chosen) // len(it) for it in find_fused_experts(block).values())
        total += sum(tensor.numel() for tensor in block.parameters()) - sum(idle)
    return total


def _quantized_bytes(shape: torch.Size, kind: str) -> tuple[int, int]:
    """Count the bytes of a quantised weight's codes, and of their scales."""
    if kind == "int8":
        return shape.numel(), 4 * shape[:-1].numel()
    if kind in _WEIGHTS_FOR_A_SCALE_BYTE:
        return shape.numel() // 2 + shape.numel() // _WEIGHTS_FOR_A_SCALE_BYTE[kind], 0  # They lie together.
    # A byte for each block, and a float32 for each 256 of those.
    return shape.numel() // 2, shape.numel() // BLOCK_SIZE * 260 // 256


def largest_layer_numel(block: nn.Module) -> int:
    """The most weights of a block that are dense at once. Experts with transformers' interface run one by one."""
    return max(
        sum(
            tensor.shape[1:].numel() if hasattr(layer, "has_gate") else tensor.numel()
            for tensor in layer.parameters(recurse=False)
        )
        for layer in block.modules()
    )


@dataclass(frozen=True)
class UpdateTokens:
    """The token counts of an average update."""

    tokens: float
    """A prefix that its examples share counts once."""
    supervised: float
    length: float
    """Of an example."""
    updates: int | None = None
    assumption: str | None = None
    extra_forward_passes: float = 0.0
    """Forward passes with no backward one: the reference's, and that for KTO's baseline."""
    image_tokens: float = 0.0
    """Those that the vision encoder computes."""


def count_flops(sizes: ModelSizes, work: UpdateTokens, checkpointed_blocks: int = 0) -> float:
    """Count the FLOPs of an update's matrix products."""
    blocks = len(sizes.blocks)
    # A forward pass, and one for the input's gradient. A trained weight's gradient takes a third.
    passes = (3 if sizes.is_full_finetune else 2) + work.extra_forward_passes
    recomputed = checkpointed_blocks / blocks
    forward = 2 * sizes.active_block_weights * work.tokens
    attention = 2 * blocks * sizes.width * work.length * work.tokens
    head = 2 * sizes.vocabulary * sizes.width * work.supervised
    # An adapted vision encoder is checkpointed, so it takes three passes.
    tower = sizes.tower.flops_per_token * work.image_tokens * (3 if sizes.tower.is_adapted else 1)
    return (
        tower
        + (passes + recomputed) * forward
        + (3 + work.extra_forward_passes + recomputed) * attention
        + passes * head
    )


def count_forward_flops(sizes: ModelSizes, work: UpdateTokens) -> float:
    """Count the FLOPs of one forward pass over an update's text."""
    one_more = dataclasses.replace(work, extra_forward_passes=work.extra_forward_passes + 1)
    return count_flops(sizes, one_more) - count_flops(sizes, work)


@dataclass(frozen=True)
class TeacherSizes:
    """A teacher, as far as a plan depends on it."""

    model: ModelSizes
    shares_base: bool
    """Whether it is the student's base, with any adapter of its own."""
    extra_tokens: int = 0
    """The most by which its template makes an example longer than the student's."""
    takes_batches: bool = True
    """False if examples would change each other's logits, so that each must be a micro-batch."""
    has_mixture: bool = False
    """Whether the divergence is the JSD, which mixes both distributions."""

    def in_own_template(self, work: UpdateTokens) -> UpdateTokens:
        """The student's `work`, as the teacher gets it."""
        length = work.length + self.extra_tokens
        return dataclasses.replace(work, tokens=work.tokens * length / work.length, length=length)

    def count_flops(self, work: UpdateTokens) -> float:
        """Of its pass over what is `work` to the student."""
        return count_forward_flops(self.model, self.in_own_template(work))
