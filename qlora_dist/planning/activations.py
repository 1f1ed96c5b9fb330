"""What one token leaves in one block for the backward pass, counted from the block's shapes."""

import copy
from dataclasses import dataclass

import torch
from peft.tuners import lora
from torch import nn

from qlora_dist.model.blueprint import Blueprint
from qlora_dist.model.fast.fused_layers import fuse_mlps, fuse_norms
from qlora_dist.model.quantization.quantize import find_fused_experts, find_linear_layers
from qlora_dist.model.skeleton import ADAPTER_NAME, causal_lm, find_blocks
from qlora_dist.ops.attention import AttentionOptions
from qlora_dist.ops.cpu.blockwise_attention import kept_weights
from qlora_dist.ops.gpu.varlen_attention import TAKES_GROUPED_HEADS, fits_varlen
from qlora_dist.ops.kernels import Kernel


@dataclass(frozen=True)
class AttentionSizes:
    """In bytes. A pair is a token and another of its example. A row with a shared prefix keeps no more than this."""

    per_token: int
    """Queries, keys, values and output."""
    per_pair: int = 0
    """A mask, or unfused scores."""
    unmasked_tokens: int = 0
    """An example of up to this length needs no mask."""
    per_kept_weight: int = 0
    """For each attention weight that the fast step keeps on a CPU, in all heads."""
    working_per_pair: int = 0
    """Alive only while one example's scores are computed again."""

    def kept(self, example_tokens: int) -> int:
        """For each token of an example of this length."""
        weights = self.per_kept_weight * kept_weights(example_tokens) // example_tokens
        pairs = example_tokens if example_tokens > self.unmasked_tokens else 0
        return self.per_token + weights + self.per_pair * pairs


@dataclass(frozen=True)
class TokenSizes:
    """Bytes for each token of a micro-batch."""

    kept: int
    """By a block that isn't recomputed, attention aside."""
    attention: AttentionSizes
    working: int
    """Alive only while one block's backward pass runs."""
    stream: int
    """What passes from one block to the next."""
    at_head: int
    """The last norm's input and output, the copy of that which the head gets, and its float32 gradient."""


def count_token(blueprint: Blueprint, *, on_cpu: bool) -> TokenSizes:
    """Count what a token takes with the blueprint's kernels."""
    core = causal_lm(blueprint.model)
    trains_every_weight = core is blueprint.model
    hidden = blueprint.bare.config.get_text_config().hidden_size
    item = blueprint.storage.compute.itemsize
    # The last block, because mixtures of experts may start with a few dense ones.
    block = copy.deepcopy(find_blocks(core)[-1])
    if Kernel.NORM in blueprint.kernels:
        fuse_norms(block)
    if Kernel.MLP in blueprint.kernels:
        fuse_mlps([block], blueprint.storage.compute)
    query, key = _query_and_key_widths(blueprint)

    # A trained embedding is float32, and so is everything that is added to it.
    embedding = core.get_input_embeddings()
    is_trained = any(it.requires_grad and len(it) >= blueprint.vocab_size for it in embedding.parameters())
    stream = 4 if is_trained else item
    norms = {name: module for name, module in block.named_modules() if "Norm" in type(module).__name__}
    norm_input = stream if all(map(_is_fused, norms.values())) else 4
    # On an accelerator, autocast runs LayerNorm in float32.
    norm_output = 4 if not on_cpu and any(isinstance(it, nn.LayerNorm) for it in norms.values()) else stream
    normed = sum(query if it.endswith("q_norm") else key if it.endswith("k_norm") else hidden for it in norms)

    adapted = [module for module in block.modules() if isinstance(module, lora.Linear)]
    has_dropout = any(isinstance(layer.lora_dropout[ADAPTER_NAME], nn.Dropout) for layer in adapted)
    # On the plain path, autocast makes each adapter a copy of its input.
    copies_inputs = has_dropout or (bool(adapted) and not blueprint.fast and item < 4)
    inputs = 0 if copies_inputs else 2 * hidden * (item if trains_every_weight else norm_output)
    for layer in adapted:
        inputs += (layer.r[ADAPTER_NAME] + layer.out_features * layer.use_dora[ADAPTER_NAME]) * item
        # The MLP's last layer keeps its copy in place of its input. Dropout keeps a mask as well.
        copies = has_dropout + (copies_inputs and layer.in_features in (hidden, query))
        inputs += copies * layer.in_features * item

    mlp, working = _count_mlp(blueprint, block)
    return TokenSizes(
        kept=normed * (4 + item if trains_every_weight else norm_input) + inputs + mlp * item,
        attention=_count_attention(blueprint, on_cpu=on_cpu),
        working=working * item + 2 * hidden * stream,
        stream=hidden * stream,
        at_head=hidden * (norm_input + 2 * norm_output + 4),
    )


def _count_mlp(blueprint: Blueprint, block: nn.Module) -> tuple[int, int]:
    """The elements that it keeps, and those that its backward pass adds."""
    config = blueprint.bare.config.get_text_config()
    hidden = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or getattr(config, "n_inner", None) or 4 * hidden
    if find_fused_experts(find_blocks(blueprint.bare)[-1]):
        inner = getattr(config, "moe_intermediate_size", None) or inner
        experts = config.num_experts_per_tok * (4 * inner + 3 * hidden)
        shared = 4 * (getattr(config, "shared_expert_intermediate_size", None) or 0)
        # Quantised or adapted experts are always recomputed.
        is_recomputed = blueprint.storage.quantized or getattr(
            blueprint.lora_config, "target_parameters", None
        )
        return (shared, 3 * experts // 2) if is_recomputed else (shared + experts, experts // 2)
    is_gated = any(name.endswith(("gate_proj", "gate_up_proj")) for name, _ in block.named_modules())
    return (4 if is_gated and not _is_fused(getattr(block, "mlp", None)) else 2) * inner, 2 * inner


def _count_attention(blueprint: Blueprint, *, on_cpu: bool) -> AttentionSizes:
    config = blueprint.bare.config.get_text_config()
    dtype = blueprint.storage.compute
    item = dtype.itemsize
    heads = config.num_attention_heads
    query, key = _query_and_key_widths(blueprint)
    grouped = 2 * (query + key) * item
    # Most kernels need keys and values repeated for each query head.
    repeated = 4 * query * item
    if not blueprint.fast:
        is_eager = blueprint.bare.config._attn_implementation == "eager"
        return AttentionSizes(repeated, per_pair=heads * (4 + 2 * item) if is_eager else item)
    if on_cpu:
        return AttentionSizes(grouped, per_kept_weight=heads * item)

    if getattr(config, "attn_logit_softcapping", None):
        # The capped scores, and in float32 the weights, their gradient and that of the scores.
        return AttentionSizes(grouped, working_per_pair=heads * (item + 12))
    output = query * item
    # Each head's log-sum, and the rotary step's sines for queries and for keys.
    small = 4 * heads + 2 * output // heads
    # Where one layer gives queries, keys and values, the values keep all its output alive.
    has_one_projection = not any(name.endswith("v_proj") for name in find_linear_layers(blueprint.bare))
    unsplit = (query + key) * item * has_one_projection
    has_alibi = getattr(config, "alibi", False)
    options = AttentionOptions(1.0, dropout=getattr(config, "attention_dropout", None) or 0.0)
    head = torch.empty(query // heads, dtype=dtype, device="meta")
    if Kernel.VARLEN_ATTENTION in blueprint.kernels and fits_varlen(head, head, options) and not has_alibi:
        # Such a model's queries lie head by head, as the output then does, which is copied.
        copied = output * has_one_projection
        return AttentionSizes((grouped if TAKES_GROUPED_HEADS else repeated) + small + unsplit + copied)
    # Each segment's output is kept beside the row that joins them.
    per_token = repeated + output + small + unsplit
    if window := getattr(config, "sliding_window", None):
        return AttentionSizes(per_token, per_pair=item, unmasked_tokens=window)
    return AttentionSizes(per_token, per_pair=heads * item * has_alibi)


def _query_and_key_widths(blueprint: Blueprint) -> tuple[int, int]:
    config = blueprint.bare.config.get_text_config()
    heads = config.num_attention_heads
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads * head_width, (getattr(config, "num_key_value_heads", None) or heads) * head_width


def _is_fused(module: nn.Module | None) -> bool:
    return module is not None and "forward" in vars(module)
