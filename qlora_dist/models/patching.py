"""Patches a model's linear layers, MLPs, norms, embedding and LM head with the fused kernels.

Each patch replaces `forward` on one module, and so runs inside the sharding hooks. The classes listed here compute
exactly what the fused forms do, which the start-up check confirms for each run.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer, LlamaMLP, LlamaRMSNorm

from qlora_dist.kernels.attention import to_device
from qlora_dist.kernels.head import LMHeadOptions, LMHeadWeights, VocabShards, head_log_probs, head_logits
from qlora_dist.kernels.layers import Activation, rms_norm
from qlora_dist.kernels.lora import LoraWeights, StackedLoraCache, gated_mlp, lora_linear, lora_linears
from qlora_dist.kernels.registry import (
    Kernel,
    Kernels,
    add_rms_norm,
    apply_rotary_qk,
    choose_gated_activation,
    gemma_rms_norm,
)
from qlora_dist.models.attention import (
    FORWARD_CONTEXT,
    packed_attention,
    patch_unpackable_layers,
    use_packed_attention,
)
from qlora_dist.models.base_matmul import BaseMatmul
from qlora_dist.models.eager_attention import patch_eager_attention
from qlora_dist.models.positions import patch_position_embeddings
from qlora_dist.models.quant_formats import dense_weight, is_unsafe_for_bnb_matmul
from qlora_dist.models.score_head import patch_score_head
from qlora_dist.models.skeleton import find_decoder_blocks, has_score_head

_LLAMA_FAMILIES = (
    "Llama",
    "Mistral",
    "Mixtral",
    "Qwen2",
    "Qwen2Moe",
    "Qwen3",
    "Qwen3Moe",
    "Phi3",
    "SmolLM3",
    "Granite",
)
_GEMMA_FAMILIES = ("Gemma", "Gemma2", "Gemma3", "Qwen3Next", "Qwen3_5", "Qwen3_5Moe")
_LLAMA_ATTENTION_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe")

RMS_NORM_CLASSES = {f"{family}RMSNorm" for family in _LLAMA_FAMILIES}
GEMMA_NORM_CLASSES = {f"{family}RMSNorm" for family in _GEMMA_FAMILIES}
LLAMA_ATTENTION_CLASSES = {f"{family}Attention" for family in _LLAMA_ATTENTION_FAMILIES}
LLAMA_BLOCK_CLASSES = {f"{family}DecoderLayer" for family in _LLAMA_ATTENTION_FAMILIES}
_GATED_MLP_CLASSES = {f"{family}MLP" for family in (*_LLAMA_FAMILIES, *_GEMMA_FAMILIES, "Gemma4Text")}


@dataclass(frozen=True)
class FusedLayerConfig:
    """The compute dtype, kernels, cache of stacked adapters and arithmetic that a model's fused layers share."""

    dtype: torch.dtype
    kernels: Kernels
    stacks: StackedLoraCache = field(default_factory=StackedLoraCache)
    base_matmul: BaseMatmul = field(default_factory=BaseMatmul)


def apply_kernels(model: PreTrainedModel, config: FusedLayerConfig) -> None:
    """Patch a model that has its adapters with each of the config's kernels."""
    kernels = config.kernels
    if Kernel.PACKING in kernels:
        use_packed_attention(model)
        patch_position_embeddings(model)
        patch_eager_attention(model)
        patch_unpackable_layers(model)
    if has_score_head(model):
        patch_score_head(model)
    elif Kernel.HEAD in kernels:
        patch_lm_head(model)
    if Kernel.HEAD in kernels:
        upcast_embedding_output(model, config.dtype)
    fuse_norms(model, kernels)
    if Kernel.LORA in kernels:
        fuse_lora_layers(model, config)
    elif kernels:
        disable_lora_input_cast(model)
    if Kernel.PROJECTIONS in kernels:
        fuse_attention(find_decoder_blocks(model), config)
    if Kernel.MLP in kernels:
        fuse_mlps(find_decoder_blocks(model), config)


def usable_liger_kernels(model: nn.Module) -> Kernels:
    """Return those of Liger's kernels that some layer of the model would call."""
    names = {type(module).__name__ for module in model.modules()}
    is_used = {
        Kernel.LIGER_GATE: any(map(mlp_activation, model.modules())),
        Kernel.LIGER_NORM: bool(names & (GEMMA_NORM_CLASSES | LLAMA_BLOCK_CLASSES)),
        Kernel.LIGER_ROTARY: bool(names & LLAMA_ATTENTION_CLASSES),
        Kernel.LIGER_SOFTMAX: not any(it.endswith("ForSequenceClassification") for it in names),
    }
    return frozenset(kernel for kernel, used in is_used.items() if used)


def active_adapter(layer: nn.Module) -> str | None:
    """Return the name of the adapter that a peft layer applies now: None if it is disabled or merged."""
    if not isinstance(layer, BaseTunerLayer) or layer.disable_adapters or layer.merged:
        return None
    (name,) = layer.active_adapters
    return name


def mlp_activation(module: nn.Module | None) -> Activation | None:
    """Return the activation of a gated MLP that can be fused, and None for any other module."""
    if type(module).__name__ not in _GATED_MLP_CLASSES or not hasattr(module, "gate_proj"):
        return None
    name = type(getattr(module, "act_fn", None)).__name__
    return "silu" if "SiLU" in name else "gelu_tanh" if "GELUTanh" in name else None


def fuse_lora_layers(model: PreTrainedModel, config: FusedLayerConfig) -> None:
    for module in model.modules():
        if type(module) is lora.Linear and not module.lora_variant:
            module.forward = functools.partial(_lora_forward, module, config)
        elif type(module) is lora.Linear and all(module.use_dora.values()):
            module.forward = functools.partial(_dora_forward, module, config)


def disable_lora_input_cast(model: PreTrainedModel) -> None:
    """Stop peft upcasting each adapter's input to float32, for autocast to cast it back and keep that copy."""
    for module in model.modules():
        if isinstance(module, lora.Linear) and not module.lora_variant:
            module.cast_input_dtype_enabled = False


def fuse_mlps(blocks: list[nn.Module], config: FusedLayerConfig) -> None:
    for block in blocks:
        mlp: Any = getattr(block, "mlp", None)
        layers = [getattr(mlp, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
        if (activation := mlp_activation(mlp)) and all(map(_is_frozen_or_plain_lora, layers)):
            mlp.forward = functools.partial(_mlp_forward, mlp, config, activation, block is blocks[-1])


def fuse_attention(blocks: list[nn.Module], config: FusedLayerConfig) -> None:
    for block in blocks:
        attention: Any = getattr(block, "self_attn", None)
        layers = [getattr(attention, name, None) for name in ("q_proj", "k_proj", "v_proj")]
        if type(attention).__name__ in LLAMA_ATTENTION_CLASSES and all(map(_is_frozen_or_plain_lora, layers)):
            attention.forward = functools.partial(
                llama_attention_forward,
                attention,
                functools.partial(_project_qkv, attention, config),
                config.kernels,
            )


def fuse_frozen_layers(unit: nn.Module, config: FusedLayerConfig, *, every_one: bool) -> None:
    """Patch a loaded unit's quantised layers: `every_one`, or only those that bitsandbytes may get wrong."""
    for module in unit.modules():
        if hasattr(module, "quant_state") and (every_one or is_unsafe_for_bnb_matmul(module.quant_state)):
            module.forward = functools.partial(_lora_forward, module, config)


def _is_frozen_or_plain_lora(module: lora.Linear | nn.Module | None) -> bool:
    if isinstance(module, lora.Linear) and type(module) is lora.Linear:
        return not module.lora_variant and all(
            isinstance(it, nn.Identity) for it in module.lora_dropout.values()
        )
    return type(module) is nn.Linear and not module.weight.requires_grad


def _lora_weights(module: lora.Linear | nn.Linear, config: FusedLayerConfig) -> LoraWeights:
    if not isinstance(module, lora.Linear):
        weight = functools.partial(dense_weight, module, config.dtype)
        return LoraWeights(weight, module.bias, int8=config.base_matmul.int8_layer(module, config.dtype))
    frozen = _lora_weights(module.base_layer, config)
    if (name := active_adapter(module)) is None:
        return frozen
    return frozen._replace(
        down=module.lora_A[name].weight, up=module.lora_B[name].weight, scale=module.scaling[name]
    )


def _apply_lora_dropout(module: lora.Linear | nn.Linear, inputs: Tensor) -> Tensor | None:
    if not isinstance(module, lora.Linear) or not module.training or (name := active_adapter(module)) is None:
        return None
    dropout = module.lora_dropout[name]
    return dropout(inputs) if isinstance(dropout, nn.Dropout) else None


@torch.compiler.disable
def _lora_forward(module: lora.Linear | nn.Linear, config: FusedLayerConfig, inputs: Tensor) -> Tensor:
    return lora_linear(
        inputs, _lora_weights(module, config), _apply_lora_dropout(module, inputs), config.stacks
    )


@torch.compiler.disable
def _dora_forward(module: lora.Linear, config: FusedLayerConfig, inputs: Tensor) -> Tensor:
    """Apply a DoRA layer, which rescales each output of the adapted layer to a trained magnitude."""
    layer, dropped = _lora_weights(module, config), _apply_lora_dropout(module, inputs)
    if layer.down is None or layer.up is None:
        return lora_linear(inputs, layer)
    with torch.no_grad(), torch.autocast(inputs.device.type, enabled=False):
        norms = torch.addmm(layer.weight().float(), layer.up, layer.down, alpha=layer.scale).norm(dim=1)
    adapted = lora_linear(inputs if dropped is None else dropped, layer._replace(bias=None))
    result = adapted * (module.lora_magnitude_vector[active_adapter(module)].weight / norms)
    if dropped is not None:
        result = result + lora_linear(inputs - dropped, LoraWeights(layer.weight, int8=layer.int8))
    return (result if layer.bias is None else result + layer.bias).to(adapted.dtype)


@torch.compiler.disable
def _mlp_forward(
    mlp: LlamaMLP, config: FusedLayerConfig, activation: Activation, is_last_block: bool, hidden: Tensor
) -> Tensor:
    layers = [_lora_weights(module, config) for module in (mlp.gate_proj, mlp.up_proj, mlp.down_proj)]
    context = FORWARD_CONTEXT.get()

    def run(inputs: Tensor) -> Tensor:
        return gated_mlp(
            inputs, layers, choose_gated_activation(activation, inputs, config.kernels), config.stacks
        )

    if not is_last_block or context is None:
        return run(hidden)
    # Nothing mixes positions after this, so only those that predict a supervised token matter.
    needed = context.needed
    outputs = run(hidden.index_select(1, needed))
    return outputs.new_zeros(hidden.shape).index_copy_(1, needed, outputs)


@torch.compiler.disable
def _project_qkv(attention: LlamaAttention, config: FusedLayerConfig, hidden: Tensor) -> Sequence[Tensor]:
    layers = [
        _lora_weights(module, config) for module in (attention.q_proj, attention.k_proj, attention.v_proj)
    ]
    return lora_linears(hidden, layers, stacks=config.stacks)


def llama_attention_forward(
    attention: LlamaAttention,
    project_qkv: Callable[[Tensor], Sequence[Tensor]],
    kernels: Kernels,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    **others: object,
) -> tuple[Tensor, None]:
    """The forward pass of Llama's attention and its equivalents, with one function for the three projections."""
    if others.get("use_cache"):
        return type(attention).forward(attention, hidden_states, position_embeddings, **others)
    query, key, value = (it.unflatten(-1, (-1, attention.head_dim)) for it in project_qkv(hidden_states))
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    query, key = apply_rotary_qk(query, key, *position_embeddings, kernels)
    # Qwen decides for each layer, Mistral for all, and Llama has no window whatever its config says.
    owner = attention.config if type(attention).__name__.startswith(("Mistral", "Mixtral")) else attention
    mixed, _weights = packed_attention(
        attention,
        query,
        key,
        value.transpose(1, 2),
        None,
        scaling=attention.scaling,
        dropout=attention.attention_dropout if attention.training else 0.0,
        sliding_window=getattr(owner, "sliding_window", None),
    )
    return attention.o_proj(mixed.flatten(2)), None


def fuse_norms(model: nn.Module, kernels: Kernels) -> None:
    for module in model.modules():
        name = type(module).__name__
        if Kernel.NORM in kernels and name in RMS_NORM_CLASSES:
            module.forward = functools.partial(_norm_forward, module)
        elif Kernel.LIGER_NORM in kernels and name in GEMMA_NORM_CLASSES:
            module.forward = functools.partial(_gemma_norm_forward, module, kernels)
        elif Kernel.LIGER_NORM in kernels and name in LLAMA_BLOCK_CLASSES and _has_unwrapped_norm(module):
            module.forward = functools.partial(_block_forward, module, kernels)


def _has_unwrapped_norm(block: LlamaDecoderLayer) -> bool:
    """Whether the norm after attention is transformers' own. peft wraps it to train a copy."""
    return type(block.post_attention_layernorm).__name__ in RMS_NORM_CLASSES


def _norm_forward(norm: LlamaRMSNorm, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, norm.weight, norm.variance_epsilon)


def _gemma_norm_forward(norm: GemmaRMSNorm, kernels: Kernels, hidden: Tensor) -> Tensor:
    return gemma_rms_norm(hidden, norm.weight, norm.eps, kernels)


def _block_forward(
    block: LlamaDecoderLayer, kernels: Kernels, hidden_states: Tensor, **others: object
) -> Tensor:
    mixed, _weights = block.self_attn(hidden_states=block.input_layernorm(hidden_states), **others)
    norm = block.post_attention_layernorm
    normed, residual = add_rms_norm(mixed, hidden_states, norm.weight, norm.variance_epsilon, kernels)
    return residual + block.mlp(normed)


def patch_lm_head(model: PreTrainedModel) -> None:
    """Make the LM head take `LMHeadOptions` and targets beside the hidden states, and give log-probabilities."""
    head = model.get_output_embeddings()
    has_rows = isinstance(head, TrainableTokensWrapper)
    layers: list = [head] if has_rows else [it for it in head.modules() if isinstance(it, nn.Linear)]
    for module in layers:
        module.forward = functools.partial(_lm_head_forward, module)


def upcast_embedding_output(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Make the embedding give at least the compute dtype, however its weight is stored."""
    embedding = model.get_input_embeddings()
    if isinstance(embedding, TrainableTokensWrapper):
        # peft's own forward pass copies the whole weight, and makes a gradient of that size.
        embedding.forward = functools.partial(_embed_trainable_tokens, embedding, dtype)
    embedding.register_forward_hook(functools.partial(_upcast_output_hook, dtype))


def trainable_token_rows(wrapper: TrainableTokensWrapper) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Return the trainable tokens' rows [count, width] and ids, unless peft has disabled them."""
    layer = wrapper.token_adapter
    if (name := active_adapter(layer)) is None:
        return None, None
    rows = layer.trainable_tokens_delta[name]
    return rows, to_device(torch.tensor(layer.token_indices[name]), rows.device)


def _lm_head_forward(
    module: nn.Linear | TrainableTokensWrapper,
    hidden: Tensor,
    options: LMHeadOptions,
    targets: Tensor | Callable[[Tensor, LMHeadWeights, LMHeadOptions], Tensor] | None = None,
) -> Tensor:
    """Return the log-probabilities of `targets`, the logits if there are none, or what a function makes of the head."""
    layer, rows, row_ids = module, None, None
    if isinstance(module, TrainableTokensWrapper):
        layer = module.token_adapter.base_layer
        rows, row_ids = trainable_token_rows(module)
    head = LMHeadWeights(layer.weight, layer.bias, rows, row_ids, vars(layer).get("table"))
    if targets is None:
        return head_logits(hidden, head, options)
    if isinstance(targets, Tensor):
        return head_log_probs(hidden, targets, head, options)
    return targets(hidden, head, options)


def _embed_trainable_tokens(wrapper: TrainableTokensWrapper, dtype: torch.dtype, input_ids: Tensor) -> Tensor:
    frozen = wrapper.token_adapter.base_layer
    rows, ids = trainable_token_rows(wrapper)
    if rows is None or ids is None:
        return frozen(input_ids)
    matches = input_ids[..., None] == ids
    trained = matches.to(dtype) @ rows.to(dtype) * getattr(frozen, "embed_scale", 1)
    return torch.where(matches.any(dim=-1, keepdim=True), trained, frozen(input_ids))


def _upcast_output_hook(dtype: torch.dtype, _module: nn.Module, _inputs: object, embedded: Tensor) -> Tensor:
    return embedded.to(torch.promote_types(embedded.dtype, dtype))


def frozen_embedding_and_head(model: PreTrainedModel) -> list[nn.Module]:
    """Return the embedding's and LM head's base layers, if both are plain and frozen. Some rows may be trained."""
    if has_score_head(model):
        return []
    embedding, head = (
        end.token_adapter.base_layer if isinstance(end, TrainableTokensWrapper) else end
        for end in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    is_plain = isinstance(embedding, nn.Embedding) and type(head) is nn.Linear
    is_frozen = not any(tensor.requires_grad for end in (embedding, head) for tensor in end.parameters())
    return [embedding, head] if is_plain and is_frozen else []


def shard_vocabulary(
    model: PreTrainedModel, make_table: Callable[[Tensor], VocabShards], device: torch.device
) -> None:
    """Replace the frozen embedding's and LM head's weights by ones that are sharded across the ranks.

    Call this before loading. Each of the two gets the attribute `table`, and its weight is no longer a parameter.
    """
    embedding, _head = ends = frozen_embedding_and_head(model)
    tables = {
        weight: make_table(weight) for weight in dict.fromkeys(end.get_parameter("weight") for end in ends)
    }
    for end in ends:
        weight = end.get_parameter("weight")
        del end.weight
        # Some models ask for its shape or dtype. One that computes with it fails the start-up check.
        stand_in = torch.full((), torch.nan, dtype=weight.dtype, device=device).expand(weight.shape)
        vars(end).update(table=tables[weight], weight=stand_in)
    embedding.forward = functools.partial(_sharded_embedding_forward, embedding)


@torch.compiler.disable
def _sharded_embedding_forward(embedding: nn.Module, input_ids: Tensor) -> Tensor:
    """Look up the tokens' rows, and run the class's own code on just those, since it may scale them."""
    attributes = vars(embedding)
    rows = attributes["table"].look_up(input_ids.flatten())
    places = torch.arange(len(rows), device=rows.device).view(input_ids.shape)
    usual = {name: attributes[name] for name in ("weight", "padding_idx")}
    attributes.update(weight=rows, padding_idx=None)
    try:
        return type(embedding).forward(embedding, places)
    finally:
        attributes.update(usual)
