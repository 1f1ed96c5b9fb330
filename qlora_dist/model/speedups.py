"""The fast step's layers, and recomputation. Each replaces `forward` on one module, inside the sharding hooks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from qlora_dist.model.attention import use_packed_attention
from qlora_dist.model.quantize import dequantize
from qlora_dist.model.skeleton import causal_lm, find_blocks
from qlora_dist.ops.lora import lora_linear
from qlora_dist.ops.loss import HeadOptions, head_logits, head_loss


def use_fast_step(model: Any, dtype: torch.dtype, *, head_chunk_tokens: int, varlen: bool) -> None:
    """Afterwards the decoder takes a packed row, and the head takes targets and gives their summed loss."""
    core = causal_lm(model)
    use_packed_attention(core, varlen=varlen)
    for module in core.modules():
        if type(module) is lora.Linear and not module.lora_variant:
            module.forward = functools.partial(_adapted_forward, module, dtype)
    config = core.config.get_text_config()
    scale = getattr(config, "logit_scale", None) or 1 / (getattr(config, "logits_scaling", None) or 1)
    options = HeadOptions(dtype, head_chunk_tokens, scale, getattr(config, "final_logit_softcapping", None))
    for module in core.get_output_embeddings().modules():
        if isinstance(module, nn.Linear):
            module.forward = functools.partial(_head_forward, module, options)  # type: ignore[method-assign]
    core.get_input_embeddings().register_forward_hook(functools.partial(_widen, dtype))


def fuse_frozen_layers(unit: nn.Module, dtype: torch.dtype) -> None:
    """For a loaded unit. bitsandbytes' own backward pass keeps a view of each weight, which defeats ZeRO-3."""
    for module in unit.modules():
        if hasattr(module, "quant_state"):
            module.forward = functools.partial(_frozen_forward, module, dtype)


def _dense_weight(layer: Any, dtype: torch.dtype) -> Tensor:
    if state := getattr(layer, "quant_state", None):
        return dequantize(layer.weight, state)
    return (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).to(dtype)


def _frozen_forward(layer: Any, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    return lora_linear(inputs, functools.partial(_dense_weight, layer, dtype), layer.bias)


def _adapted_forward(layer: Any, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    base, dropout = layer.base_layer, layer.lora_dropout["default"]
    return lora_linear(
        inputs,
        functools.partial(_dense_weight, base, dtype),
        base.bias,
        down=layer.lora_A["default"].weight,
        up=layer.lora_B["default"].weight,
        scale=layer.scaling["default"],
        dropped=dropout(inputs) if layer.training and isinstance(dropout, nn.Dropout) else None,
    )


def _head_forward(
    head: nn.Linear, options: HeadOptions, hidden: Tensor, targets: Tensor | None = None
) -> Tensor:
    if targets is None:
        return head_logits(hidden, head.weight, head.bias, options)
    return head_loss(hidden, targets, head.weight, head.bias, options)


def _widen(dtype: torch.dtype, _module: nn.Module, _inputs: Any, embedded: Tensor) -> Tensor:
    return embedded.to(torch.promote_types(embedded.dtype, dtype))


def recompute_blocks(model: Any, count: int, *, reentrant: bool) -> None:
    """Keep only the input of the first `count` blocks, and run them again in the backward pass."""
    for block in find_blocks(model)[:count]:
        block.forward = functools.partial(_recomputed, block.forward, reentrant)


def _recomputed(
    forward: Callable[..., Any], reentrant: bool, hidden: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(hidden, *args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), hidden, *args, use_reentrant=reentrant)
