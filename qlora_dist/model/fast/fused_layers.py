"""The fast step's layers. Each replaces `forward` on one module, and so runs inside the sharding hooks."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

from qlora_dist.model.fast import kin
from qlora_dist.model.fast.attention import ROW_IN_PASS, packed_attention
from qlora_dist.model.fast.dequantized import dense_weight
from qlora_dist.model.fast.peft_state import active_adapter
from qlora_dist.model.quantization.quantize import needs_own_product
from qlora_dist.ops.gates import Activation
from qlora_dist.ops.kernels import Kernels, choose_gate, rotate_both
from qlora_dist.ops.lora.adapters import Layer, Stacks
from qlora_dist.ops.lora.functions import gated_mlp, lora_linear, lora_linears


@dataclass(frozen=True)
class Arithmetic:
    """What all fused layers of one model share."""

    dtype: torch.dtype
    kernels: Kernels
    stacks: Stacks = field(default_factory=Stacks)


def fuse_adapters(model: PreTrainedModel, arithmetic: Arithmetic) -> None:
    for module in model.modules():
        if type(module) is lora.Linear and not module.lora_variant:
            module.forward = functools.partial(_lora_forward, module, arithmetic)
        elif type(module) is lora.Linear and all(module.use_dora.values()):
            module.forward = functools.partial(_dora_forward, module, arithmetic)


def share_adapter_inputs(model: PreTrainedModel) -> None:
    """peft would widen each adapter's input to float32, for autocast to narrow it again and keep that copy."""
    for module in model.modules():
        if isinstance(module, lora.Linear) and not module.lora_variant:
            module.cast_input_dtype_enabled = False


def fuse_mlps(blocks: list[nn.Module], arithmetic: Arithmetic) -> None:
    for block in blocks:
        mlp: Any = getattr(block, "mlp", None)
        layers = [getattr(mlp, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
        if (activation := kin.mlp_activation(mlp)) and all(map(_is_frozen_or_plain_lora, layers)):
            mlp.forward = functools.partial(_mlp_forward, mlp, arithmetic, activation, block is blocks[-1])


def fuse_attention(blocks: list[nn.Module], arithmetic: Arithmetic) -> None:
    for block in blocks:
        attention: Any = getattr(block, "self_attn", None)
        layers = [getattr(attention, name, None) for name in ("q_proj", "k_proj", "v_proj")]
        if type(attention).__name__ in kin.ATTENTIONS and all(map(_is_frozen_or_plain_lora, layers)):
            attention.forward = functools.partial(_attention_forward, attention, arithmetic)


def fuse_frozen_layers(unit: nn.Module, arithmetic: Arithmetic, *, every_one: bool) -> None:
    """For a loaded unit. Without `every_one`, only the layers that bitsandbytes may get wrong."""
    for module in unit.modules():
        if hasattr(module, "quant_state") and (every_one or needs_own_product(module.quant_state)):
            module.forward = functools.partial(_lora_forward, module, arithmetic)


def _is_frozen_or_plain_lora(module: lora.Linear | nn.Module | None) -> bool:
    if isinstance(module, lora.Linear) and type(module) is lora.Linear:
        return not module.lora_variant and all(
            isinstance(it, nn.Identity) for it in module.lora_dropout.values()
        )
    return type(module) is nn.Linear and not module.weight.requires_grad


def _layer(module: lora.Linear | nn.Linear, dtype: torch.dtype) -> Layer:
    if not isinstance(module, lora.Linear):
        return Layer(functools.partial(dense_weight, module, dtype), module.bias)
    frozen = _layer(module.base_layer, dtype)
    if (name := active_adapter(module)) is None:
        return frozen
    return frozen._replace(
        down=module.lora_A[name].weight, up=module.lora_B[name].weight, scale=module.scaling[name]
    )


def _dropped(module: lora.Linear | nn.Linear, inputs: Tensor) -> Tensor | None:
    if not isinstance(module, lora.Linear) or not module.training or (name := active_adapter(module)) is None:
        return None
    dropout = module.lora_dropout[name]
    return dropout(inputs) if isinstance(dropout, nn.Dropout) else None


@torch.compiler.disable
def _lora_forward(module: lora.Linear | nn.Linear, arithmetic: Arithmetic, inputs: Tensor) -> Tensor:
    return lora_linear(inputs, _layer(module, arithmetic.dtype), _dropped(module, inputs), arithmetic.stacks)


@torch.compiler.disable
def _dora_forward(module: lora.Linear, arithmetic: Arithmetic, inputs: Tensor) -> Tensor:
    """DoRA rescales each output of the adapted layer to a trained magnitude."""
    layer, dropped = _layer(module, arithmetic.dtype), _dropped(module, inputs)
    if layer.down is None or layer.up is None:
        return lora_linear(inputs, layer)
    with torch.no_grad(), torch.autocast(inputs.device.type, enabled=False):
        norms = torch.addmm(layer.weight().float(), layer.up, layer.down, alpha=layer.scale).norm(dim=1)
    adapted = lora_linear(inputs if dropped is None else dropped, layer._replace(bias=None))
    result = adapted * (module.lora_magnitude_vector[active_adapter(module)].weight / norms)
    if dropped is not None:
        result = result + lora_linear(inputs - dropped, Layer(layer.weight))
    return (result if layer.bias is None else result + layer.bias).to(adapted.dtype)


@torch.compiler.disable
def _mlp_forward(
    mlp: LlamaMLP, arithmetic: Arithmetic, activation: Activation, is_last_block: bool, hidden: Tensor
) -> Tensor:
    layers = [_layer(module, arithmetic.dtype) for module in (mlp.gate_proj, mlp.up_proj, mlp.down_proj)]
    row = ROW_IN_PASS.get()

    def run(inputs: Tensor) -> Tensor:
        return gated_mlp(
            inputs, layers, choose_gate(activation, inputs, arithmetic.kernels), arithmetic.stacks
        )

    if not is_last_block or row is None:
        return run(hidden)
    # Nothing mixes positions after this, so only those that predict a supervised token matter.
    needed = row.needed
    outputs = run(hidden.index_select(1, needed))
    return outputs.new_zeros(hidden.shape).index_copy_(1, needed, outputs)


@torch.compiler.disable
def _project_heads(attention: LlamaAttention, arithmetic: Arithmetic, hidden: Tensor) -> list[Tensor]:
    layers = [
        _layer(module, arithmetic.dtype) for module in (attention.q_proj, attention.k_proj, attention.v_proj)
    ]
    outputs = lora_linears(hidden, layers, stacks=arithmetic.stacks)
    return [states.unflatten(-1, (-1, attention.head_dim)) for states in outputs]


def _attention_forward(
    attention: LlamaAttention,
    arithmetic: Arithmetic,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    **others: object,
) -> tuple[Tensor, None]:
    if others.get("use_cache"):
        return type(attention).forward(attention, hidden_states, position_embeddings, **others)
    query, key, value = _project_heads(attention, arithmetic, hidden_states)
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    query, key = rotate_both(query, key, *position_embeddings, arithmetic.kernels)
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
