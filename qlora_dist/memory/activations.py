"""Counts the activations that one token leaves in one block for the backward pass."""

import copy
import dataclasses
import inspect
import logging
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from peft.tuners import lora
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging as transformers_logging

from qlora_dist.distributed.sequence_parallel import count_kv_head_repeats
from qlora_dist.kernels.attention import SINK_COLUMNS, AttentionOptions
from qlora_dist.kernels.fast_attention import (
    VARLEN_SUPPORTS_GQA,
    saved_attention_weight_count,
    supports_varlen_attention,
)
from qlora_dist.kernels.grouped import MEAN_PADDING
from qlora_dist.kernels.registry import Kernel
from qlora_dist.models.attention import find_eager_attention_layers, recurrent_layers_in
from qlora_dist.models.block_wrappers import MLP_NAMES
from qlora_dist.models.experts import can_group_experts, expert_group_size
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.patching import FusedLayerConfig, fuse_mlps, fuse_norms
from qlora_dist.models.skeleton import (
    ADAPTER_NAME,
    AttentionHeadShape,
    attention_head_shapes,
    find_decoder_blocks,
    find_fused_experts,
    layer_configs,
    unwrap_peft,
)

logger = logging.getLogger(__name__)

# A whole number of every scan's chunks.
_TOKENS = 256
# If the layer doesn't run without values: float32 tensors as wide as its widest projection.
_ASSUMED_TENSORS = 16

_EXPERTS_FOR_A_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
# As large as the largest that a scan keeps, and alive together in its backward pass.
_SCAN_TEMPORARIES = 3


@dataclass(frozen=True)
class AttentionSizes:
    """The bytes that attention keeps for the backward pass.

    A pair is a token and another of its example. A prefix tree keeps no more than this.
    """

    per_token: int
    """Queries, keys, values and output."""
    per_pair: int = 0
    """A mask, or unfused scores."""
    unmasked_tokens: int = 0
    """An example of up to this length needs no mask."""
    per_kept_weight: int = 0
    """For each attention weight that the fast path keeps on a CPU, in all heads."""
    working_per_pair: int = 0
    """Alive only while one example's scores are computed again."""
    per_token_in_tree: int | None = None
    """If that is less: attention over a tree keeps no copies, and runs again."""
    heads: AttentionHeadShape = AttentionHeadShape(0, 0, 0)  # noqa: RUF009
    itemsize: int = 4

    def sequence_parallel_bytes(self, ranks: int, example_tokens: int) -> int:
        """Count the bytes that sequence parallelism adds for each of a rank's tokens."""
        heads, key_heads, size = self.heads
        if not heads:
            return 0
        padded = heads + -heads % ranks
        keys = min(padded, key_heads * count_kv_head_repeats(heads, key_heads, ranks))
        # The output is kept before and after its exchange, and every rank has a whole example's mask.
        copies = (2 * padded - heads + 2 * (keys - key_heads)) * size * self.itemsize
        return copies + (ranks - 1) * self.per_pair * example_tokens * (example_tokens > self.unmasked_tokens)

    def saved_bytes(self, example_tokens: int) -> int:
        """Count the bytes kept for each token of an example of this length."""
        weights = (
            self.per_kept_weight
            * saved_attention_weight_count(example_tokens, self.itemsize)
            // example_tokens
        )
        pairs = example_tokens if example_tokens > self.unmasked_tokens else 0
        return self.per_token + weights + self.per_pair * pairs


@dataclass(frozen=True)
class TiledActivationSizes:
    """Bytes for each token, if the MLP and the norms run in tiles."""

    kept: int
    """Attention aside."""
    in_tile: int
    around_tiles: int
    in_attention: int
    """What attention's backward pass adds to `kept`, of which the MLP's part is free by then."""

    def working_bytes(self, tokens: int, tile_tokens: int) -> int:
        return max(
            tokens * self.around_tiles + min(tokens, tile_tokens) * self.in_tile, tokens * self.in_attention
        )


@dataclass(frozen=True)
class ActivationSizes:
    """One block's activation bytes for each token of a micro-batch."""

    kept: int
    """By a block that isn't checkpointed, attention aside."""
    kept_if_supervised: int
    """By the last block's fused MLP, which skips the other tokens."""
    attention: AttentionSizes
    recurrent: int
    """Kept by its recurrent layers, for each token or padding that they see."""
    working: int
    """Alive only while one block's backward pass runs."""
    tiled: TiledActivationSizes
    stream: int
    """What passes from one block to the next."""
    at_head: int
    """The last norm's input and output, the copy of that which the head gets, and its float32 gradient."""


def measure_activations(meta_model: MetaModel, *, on_cpu: bool) -> list[ActivationSizes]:
    """Count what a token takes in each block, with the blueprint's kernels."""
    blocks = find_decoder_blocks(unwrap_peft(meta_model.model))
    configs = layer_configs(meta_model.bare.config)
    kinds = getattr(configs[0], "layer_types", None) or ()
    counted: dict[object, ActivationSizes] = {}
    sizes = []
    for index, (block, bare) in enumerate(zip(blocks, find_decoder_blocks(meta_model.bare), strict=True)):
        has_window = index >= len(kinds) or kinds[index] != "full_attention"
        is_last = block is blocks[-1]
        likeness = (has_window, is_last, *(tensor.shape for tensor in block.parameters()))
        if likeness not in counted:
            config = configs[index % len(configs)]
            counted[likeness] = _block_activations(
                meta_model, _DecoderBlock(block, bare, config, has_window, is_last), on_cpu=on_cpu
            )
        sizes.append(counted[likeness])
    return sizes


@dataclass(frozen=True)
class _DecoderBlock:
    adapted: nn.Module
    bare: nn.Module
    config: PreTrainedConfig
    has_window: bool
    """If the config names one."""
    is_last: bool

    @property
    def heads(self) -> AttentionHeadShape:
        """The shape of the block's attention heads: none, if all that mixes its positions is recurrent."""
        recurrent = {module for layer in recurrent_layers_in(self.bare) for module in layer.modules()}
        attends = not recurrent or any(
            "Attention" in type(it).__name__ for it in set(self.bare.modules()) - recurrent
        )
        return max(attention_head_shapes(self.config) if attends else (), default=AttentionHeadShape(0, 0, 0))


def _block_activations(meta_model: MetaModel, parts: _DecoderBlock, *, on_cpu: bool) -> ActivationSizes:
    core = unwrap_peft(meta_model.model)
    is_full_finetune = core is meta_model.model
    hidden = (
        getattr(parts.config, "hidden_size", None) or meta_model.bare.get_input_embeddings().weight.shape[1]
    )
    item = meta_model.storage.compute.itemsize
    # Its tensors are shared: a copy of a placeholder would take the whole weight's size.
    block = copy.deepcopy(parts.adapted, {id(it): it for it in parts.adapted.parameters()})
    fuse_norms(block, meta_model.kernels)
    if Kernel.MLP in meta_model.kernels:
        fuse_mlps([block], FusedLayerConfig(meta_model.storage.compute, meta_model.kernels))
    query = parts.heads.heads * parts.heads.size
    key = parts.heads.key_heads * parts.heads.size

    # A trained embedding is float32, and so is everything that is added to it.
    embedding = core.get_input_embeddings()
    is_trained = any(it.requires_grad and len(it) >= meta_model.vocab_size for it in embedding.parameters())
    stream = 4 if is_trained else item
    scanned = {module for layer in recurrent_layers_in(block) for module in layer.modules()}
    norms = {
        name: it for name, it in block.named_modules() if "Norm" in type(it).__name__ and it not in scanned
    }
    is_fused = all(map(_is_fused, norms.values()))
    norm_input = stream if is_fused else 4
    # For its weight's gradient, which a GPU's fused kernel computes from the input.
    keeps_normalised = is_full_finetune and (on_cpu or not is_fused)
    # On an accelerator, autocast runs LayerNorm in float32.
    norm_output = 4 if not on_cpu and any(isinstance(it, nn.LayerNorm) for it in norms.values()) else stream
    normed = sum(
        query if it.endswith("q_norm") else key if it.endswith(("k_norm", "v_norm")) else hidden
        for it in norms
    )

    adapted = [module for module in block.modules() if isinstance(module, lora.Linear)]
    has_dropout = any(isinstance(layer.lora_dropout[ADAPTER_NAME], nn.Dropout) for layer in adapted)
    # Without fused kernels, autocast makes each adapter a copy of its input.
    copies_inputs = has_dropout or (bool(adapted) and not meta_model.kernels and item < 4)
    inputs = 0 if copies_inputs else 2 * hidden * (item if is_full_finetune else norm_output)
    for layer in adapted:
        inputs += (layer.r[ADAPTER_NAME] + layer.out_features * layer.use_dora[ADAPTER_NAME]) * item
        # The MLP's last layer keeps its copy in place of its input. Dropout keeps a mask as well.
        copies = has_dropout + (copies_inputs and layer.in_features in (hidden, query))
        inputs += copies * layer.in_features * item

    mlp, working = _mlp_activations(meta_model, parts, block, hidden, on_cpu=on_cpu)
    recurrent = [
        measure_recurrent(layer, hidden, meta_model.storage.compute)
        for layer in recurrent_layers_in(parts.bare)
    ]
    # By a recurrent layer's turn, the MLP has freed what it kept.
    scan = max((_SCAN_TEMPORARIES * it.largest - mlp * item for it in recurrent), default=0)
    skips = parts.is_last and Kernel.PACKING in meta_model.kernels and _is_fused(getattr(block, "mlp", None))
    kept = normed * (4 + item if keeps_normalised else norm_input) + inputs
    is_tiled = any(hasattr(parts.bare, name) for name in MLP_NAMES)
    in_tiled_norms = hidden * sum(name in norms for name, _ in block.named_children())
    tiled = TiledActivationSizes(
        kept=kept
        - in_tiled_norms * ((4 + item if keeps_normalised else norm_input) - stream)
        + mlp * item * (not is_tiled),
        in_tile=(mlp + working + 4 * hidden) * item,
        around_tiles=3 * hidden * stream + working * item * (not is_tiled),
        # The gradients of the output and the queries, the latter in float32 too; and of keys and values for each head.
        in_attention=query * (4 * item + 4) + 2 * key * item - hidden * stream,
    )
    attention = _attention_activations(meta_model, parts, on_cpu=on_cpu)
    return ActivationSizes(
        kept=kept + mlp * item * (not skips),
        tiled=tiled,
        kept_if_supervised=mlp * item * skips,
        attention=dataclasses.replace(attention, heads=parts.heads, itemsize=item),
        recurrent=sum(it.kept for it in recurrent),
        working=max(working * item, scan) + 2 * hidden * stream,
        stream=hidden * stream,
        at_head=hidden * (norm_input + 2 * norm_output + 4),
    )


def _mlp_activations(
    meta_model: MetaModel, parts: _DecoderBlock, fused: nn.Module, hidden: int, *, on_cpu: bool
) -> tuple[int, int]:
    """Count the elements that the MLP keeps for a token, and those that its backward pass adds."""
    recurrent = {module for layer in recurrent_layers_in(parts.bare) for module in layer.modules()}
    layers = {
        name: module
        for name, module in parts.bare.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module not in recurrent
        and not re.search("att(n|ention)", name)
    }
    inner = max(
        (max(layer.weight.shape) // (1 + name.endswith("gate_up_proj")) for name, layer in layers.items()),
        default=0,
    )
    is_gated = any(name.endswith(("gate_proj", "gate_up_proj")) for name in layers)
    kept = (4 if is_gated and not _is_fused(getattr(fused, "mlp", None)) else 2) * inner
    if not (stacked := list(find_fused_experts(parts.bare).values())):
        return kept, 2 * inner
    each_inner = min(tensor.shape[1:].numel() for tensor in stacked) // hidden
    chosen = int(
        np.max(max((getattr(parts.config, name, None) or 1 for name in _EXPERTS_FOR_A_TOKEN), key=np.max))
    )
    experts = chosen * (4 * each_inner + 3 * hidden)
    is_adapted = bool(getattr(meta_model.lora_config, "target_parameters", None))
    if not (meta_model.storage.quantized or is_adapted):
        return kept + experts, experts // 2
    if not (group := find_expert_group(meta_model, parts.adapted, parts.bare, on_cpu=on_cpu)):
        return kept, int(1.5 * experts) + 4 * hidden  # They are checkpointed.
    rows = chosen * (1 + MEAN_PADDING * (group > 1))
    projected = max(tensor.shape[1:].numel() for tensor in stacked) // hidden
    low_rank = sum(it.r[ADAPTER_NAME] for it in parts.adapted.modules() if isinstance(it, ParamWrapper))
    has_norm = any(getattr(it, "has_post_expert_norm", False) for it in parts.bare.modules())
    # A router may favour some experts, so a group is taken to get twice its share. Its sums are float32.
    in_group = min(1, 2 * group / len(stacked[0])) * rows * (6 * each_inner + 3 * hidden)
    return kept + int(rows * (projected + low_rank + has_norm * hidden)), int(in_group) + 4 * hidden


def find_expert_group(
    meta_model: MetaModel, adapted: nn.Module, bare: nn.Module, *, on_cpu: bool
) -> int | None:
    """Return how many of a block's experts run together, or None if they aren't grouped, and so all dense at once."""
    if Kernel.EXPERTS not in meta_model.kernels or not any(map(can_group_experts, adapted.modules())):
        return None
    return next(expert_group_size(it, on_cpu=on_cpu) for it in bare.modules() if hasattr(it, "has_gate"))


def _attention_activations(meta_model: MetaModel, parts: _DecoderBlock, *, on_cpu: bool) -> AttentionSizes:
    config = parts.config
    dtype = meta_model.storage.compute
    item = dtype.itemsize
    heads, key_heads, size = parts.heads
    if not heads:
        return AttentionSizes(0)
    has_sinks = any(name.endswith("sinks") for name, _ in parts.bare.named_parameters())
    query, key = (count * (size + SINK_COLUMNS * has_sinks) for count in (heads, key_heads))
    grouped = 2 * (query + key) * item
    # Most kernels need keys and values repeated for each query head.
    repeated = 4 * query * item
    has_own_attention = bool(find_eager_attention_layers(meta_model.bare))
    if has_own_attention or Kernel.PACKING not in meta_model.kernels:
        is_eager = has_own_attention or meta_model.bare.config._attn_implementation == "eager"
        return AttentionSizes(repeated, per_pair=heads * (4 + 2 * item) if is_eager else item)
    if on_cpu:
        return AttentionSizes(grouped, per_kept_weight=heads * item)

    if getattr(config, "attn_logit_softcapping", None):
        if Kernel.FLEX_ATTENTION in meta_model.kernels:
            return AttentionSizes(grouped + 4 * heads)
        # The capped scores, and in float32 the weights, their gradient and that of the scores.
        return AttentionSizes(grouped, working_per_pair=heads * (item + 12))
    output = query * item
    # Each head's log-sum, and the rotary step's sines for queries and for keys.
    small = 4 * heads + 2 * output // heads
    # Where one layer gives queries, keys and values, the values keep all its output alive.
    has_one_projection = not any(
        name.endswith(("q_proj", "q_b_proj")) for name, _ in parts.bare.named_modules()
    )
    unsplit = (query + key) * item * has_one_projection
    has_alibi = getattr(config, "alibi", False)
    options = AttentionOptions(
        1.0, dropout=getattr(config, "attention_dropout", None) or 0.0, has_sinks=has_sinks
    )
    head = torch.empty(query // heads, dtype=dtype, device="meta")
    if (
        Kernel.VARLEN_ATTENTION in meta_model.kernels
        and supports_varlen_attention(head, head, options)
        and not has_alibi
    ):
        # Such a model's queries lie head by head, as the output then does, which is copied.
        copied = output * has_one_projection
        return AttentionSizes((grouped if VARLEN_SUPPORTS_GQA else repeated) + small + unsplit + copied)
    # Each segment's output is kept beside the packed sequence that joins them.
    per_token = repeated + output + small + unsplit
    in_tree = grouped + small + unsplit
    if parts.has_window and (window := getattr(config, "sliding_window", None)):
        return AttentionSizes(per_token, per_pair=item, unmasked_tokens=window, per_token_in_tree=in_tree)
    return AttentionSizes(per_token, per_pair=heads * item * has_alibi, per_token_in_tree=in_tree)


class RecurrentSizes(NamedTuple):
    """The bytes that a recurrent layer keeps for each token."""

    kept: int
    largest: int
    """Of the tensors among those."""


def measure_recurrent(layer: nn.Module, width: int, dtype: torch.dtype) -> RecurrentSizes:
    """Measure what a recurrent layer keeps, by running transformers' code on the meta device.

    Their arithmetic differs too much to be counted by a rule. A GPU kernel for the layer keeps less.
    """
    layer = copy.deepcopy(layer).to("meta").requires_grad_(False)
    weights = {tensor.untyped_storage() for tensor in layer.parameters()}
    kept = set()

    def note(tensor: Tensor) -> Tensor:
        kept.add(tensor.untyped_storage())
        return tensor

    hidden = torch.empty(1, _TOKENS, width, dtype=dtype, device="meta", requires_grad=True)
    _, *others = inspect.signature(layer.forward).parameters.values()
    absent = {
        it.name: None for it in others if it.default is it.empty and it.kind is it.POSITIONAL_OR_KEYWORD
    }
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # It would warn that no kernel runs on this device.
    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            layer(hidden, **absent)
    except Exception:
        logger.debug(f"{type(layer).__name__} doesn't run without values:", exc_info=True)
        widest = 4 * max(max(tensor.shape, default=1) for tensor in layer.parameters())
        return RecurrentSizes(_ASSUMED_TENSORS * widest, widest)
    finally:
        transformers_logging.set_verbosity(verbosity)
    sizes = [storage.nbytes() // _TOKENS for storage in kept - weights]
    return RecurrentSizes(sum(sizes), max(sizes, default=0))


def _is_fused(module: nn.Module | None) -> bool:
    return module is not None and "forward" in vars(module)
