"""Frozen linear layers with their LoRA adapters as one autograd function: a single layer, or a gated MLP."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Layer(NamedTuple):
    weight: Callable[[], Tensor]
    """Gives the frozen [out, in] weight, dequantised. It reads the layer's parameter anew in each pass: under
    ZeRO-3 a view of its data, kept for the backward pass, would keep every gathered block alive."""
    bias: Tensor | None = None
    down: Tensor | None = None
    """[r, in], float32"""
    up: Tensor | None = None
    """[out, r], float32"""
    scale: float = 1.0


def lora_linear(inputs: Tensor, layer: Layer, dropped: Tensor | None = None) -> Tensor:
    """inputs @ weight.T + bias + scale * dropped @ down.T @ up.T, with inputs [..., in].

    `dropped` is `inputs` after dropout, if there is any.
    """
    return _LoraLinear.apply(inputs, dropped, layer, layer.down, layer.up)


def gated_mlp(inputs: Tensor, gate: Layer, value: Layer, output: Layer) -> Tensor:
    """output(silu(gate(inputs)) * value(inputs)). It keeps half of what the three layers would, one by one."""
    adapters = (tensor for layer in (gate, value, output) for tensor in (layer.down, layer.up))
    return _GatedMLP.apply(inputs, (gate, value, output), *adapters)


def _project(
    rows: Tensor, layer: Layer, shape: torch.Size, dropped: Tensor | None = None
) -> tuple[Tensor, Any]:
    """The layer's output [*shape, out], and the low-rank activations if it has an adapter."""
    weight = layer.weight()
    rows = rows.to(weight.dtype)
    # Autograd forbids changing a view that a custom function returns, and some models change theirs in place.
    result = rows.new_empty(*shape, len(weight))
    outputs = torch.mm(rows, weight.T, out=result.view(len(rows), len(weight)))
    if layer.bias is not None:
        outputs += layer.bias
    if layer.down is None or layer.up is None:
        return result, None
    low_rank = (rows if dropped is None else dropped.to(rows.dtype)) @ layer.down.to(rows.dtype).T
    outputs.addmm_(low_rank, layer.up.to(rows.dtype).T, alpha=layer.scale)
    return result, low_rank


def _adapter_grads(
    grad: Tensor, rows: Tensor | None, low_rank: Tensor | None, layer: Layer
) -> tuple[Any, Any, Any]:
    """The gradients of the low-rank activations, of `down` and of `up`."""
    if rows is None or low_rank is None or layer.up is None:
        return None, None, None
    low_rank_grad = (grad @ layer.up.to(grad.dtype)).mul_(layer.scale)
    return low_rank_grad, low_rank_grad.T @ rows.to(grad.dtype), (low_rank.T @ grad).mul_(layer.scale).T


def _inputs_grad(
    grad: Tensor, low_rank_grad: Tensor | None, layer: Layer, onto: Tensor | None = None
) -> Tensor:
    result = grad @ layer.weight() if onto is None else onto.addmm_(grad, layer.weight())
    if low_rank_grad is not None and layer.down is not None:
        result.addmm_(low_rank_grad, layer.down.to(grad.dtype))
    return result


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, dropped: Tensor | None, layer: Layer, *_adapter: Tensor | None
    ) -> Tensor:
        rows, dropped = _rows(inputs), None if dropped is None else _rows(dropped)
        result, low_rank = _project(rows, layer, inputs.shape[:-1], dropped)
        ctx.layer, ctx.shape, ctx.has_dropout = layer, inputs.shape, dropped is not None
        ctx.save_for_backward(None if low_rank is None else rows if dropped is None else dropped, low_rank)
        return result

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        grad, layer = _rows(output_grads[0]), ctx.layer
        rows, low_rank = ctx.saved_tensors
        low_rank_grad, down_grad, up_grad = _adapter_grads(grad, rows, low_rank, layer)
        inputs_grad = dropped_grad = None
        if ctx.needs_input_grad[0]:
            inputs_grad = _inputs_grad(grad, None if ctx.has_dropout else low_rank_grad, layer).view(
                ctx.shape
            )
        if ctx.needs_input_grad[1]:
            dropped_grad = (low_rank_grad @ layer.down.to(grad.dtype)).view(ctx.shape)
        return inputs_grad, dropped_grad, None, down_grad, up_grad


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, layers: tuple[Layer, Layer, Layer], *_adapters: Tensor | None
    ) -> Tensor:
        rows = _rows(inputs)
        gate, gate_low_rank = _project(rows, layers[0], rows.shape[:1])
        value, value_low_rank = _project(rows, layers[1], rows.shape[:1])
        result, output_low_rank = _project(F.silu(gate).mul_(value), layers[2], inputs.shape[:-1])
        ctx.layers, ctx.shape = layers, inputs.shape
        is_adapted = gate_low_rank is not None or value_low_rank is not None
        ctx.save_for_backward(
            rows if is_adapted else None, gate, value, gate_low_rank, value_low_rank, output_low_rank
        )
        return result

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, gate, value, *low_ranks = ctx.saved_tensors
        grad, layers = _rows(output_grads[0]), ctx.layers
        active = F.silu(gate)
        inner = None if low_ranks[2] is None else active * value
        low_rank_grad, *output_adapter_grads = _adapter_grads(grad, inner, low_ranks[2], layers[2])
        del inner
        inner_grad = _inputs_grad(grad, low_rank_grad, layers[2])
        value_grad = active.mul_(inner_grad)
        gate_grad = torch.ops.aten.silu_backward(inner_grad.mul_(value), gate, grad_input=inner_grad)
        inputs_grad, adapter_grads = None, []
        for layer_grad, low_rank, layer in zip((gate_grad, value_grad), low_ranks, layers, strict=False):
            low_rank_grad, *grads = _adapter_grads(layer_grad, rows, low_rank, layer)
            adapter_grads += grads
            if ctx.needs_input_grad[0]:
                inputs_grad = _inputs_grad(layer_grad, low_rank_grad, layer, onto=inputs_grad)
        return (
            None if inputs_grad is None else inputs_grad.view(ctx.shape),
            None,
            *adapter_grads,
            *output_adapter_grads,
        )
