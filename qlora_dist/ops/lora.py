"""Frozen linear layers with their LoRA adapters as one autograd function: those that share an input, or a gated MLP."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qlora_dist.ops.autograd import Context
from qlora_dist.ops.matmul import matmul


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


def lora_linears(inputs: Tensor, layers: Sequence[Layer], dropped: Tensor | None = None) -> list[Tensor]:
    """For each layer: inputs @ weight.T + bias + scale * dropped @ down.T @ up.T, with inputs [..., in].

    `dropped` is `inputs` after dropout, if there is any.
    """
    # The views are made out here: autograd forbids changing one that a custom function returns, as some models do.
    rows, dropped = inputs.flatten(0, -2), None if dropped is None else dropped.flatten(0, -2)
    outputs = _LoraLinears.apply(rows, dropped, layers, *_adapters(layers))
    return [output.unflatten(0, inputs.shape[:-1]) for output in outputs]


def lora_linear(inputs: Tensor, layer: Layer, dropped: Tensor | None = None) -> Tensor:
    return lora_linears(inputs, [layer], dropped)[0]


def gated_mlp(inputs: Tensor, gate: Layer, value: Layer, output: Layer) -> Tensor:
    """output(silu(gate(inputs)) * value(inputs)). It keeps half of what the three layers would, one by one."""
    layers = (gate, value, output)
    return _GatedMLP.apply(inputs.flatten(0, -2), layers, *_adapters(layers)).unflatten(0, inputs.shape[:-1])


def _adapters(layers: Sequence[Layer]) -> list[Tensor]:
    return [tensor for layer in layers for tensor in (layer.down, layer.up) if tensor is not None]


def _stacked_downs(layers: Sequence[Layer], dtype: torch.dtype) -> Tensor:
    """[all ranks, in], scaled: one product then serves every adapter that reads the same input."""
    downs = [layer.down * layer.scale for layer in layers if layer.down is not None]
    return (torch.cat(downs) if len(downs) > 1 else downs[0]).to(dtype)


def _ranks(layers: Sequence[Layer]) -> list[int]:
    return [0 if layer.down is None else len(layer.down) for layer in layers]


def _project(
    rows: Tensor, layers: Sequence[Layer], dropped: Tensor | None = None
) -> tuple[list[Tensor], Any]:
    """The layers' outputs, and their low-rank activations side by side if any has an adapter."""
    outputs = []
    for layer in layers:
        weight = layer.weight()
        rows = rows.to(weight.dtype)
        outputs.append(matmul(rows, weight.T))
        del weight
        if layer.bias is not None:
            outputs[-1] += layer.bias
    if not any(ranks := _ranks(layers)):
        return outputs, None
    low_rank = matmul(
        rows if dropped is None else dropped.to(rows.dtype), _stacked_downs(layers, rows.dtype).T
    )
    for index, (layer, own) in enumerate(zip(layers, low_rank.split(ranks, dim=1), strict=True)):
        if layer.up is not None:
            outputs[index] = matmul(own, layer.up.to(rows.dtype).T, plus=outputs[index])
    return outputs, low_rank


def _through_adapters(
    grads: Sequence[Tensor], rows: Tensor | None, low_rank: Tensor | None, layers: Sequence[Layer]
) -> tuple[Any, list[Tensor]]:
    """The gradient of the low-rank activations, and those of the adapters in the order of `_adapters`."""
    if rows is None or low_rank is None:
        return None, []
    dtype, ranks = low_rank.dtype, _ranks(layers)
    parts = [
        matmul(grad, it.up.to(dtype)) for grad, it in zip(grads, layers, strict=True) if it.up is not None
    ]
    low_rank_grad = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
    down_grads = matmul(low_rank_grad.T, rows.to(dtype)).float().split(ranks)
    adapter_grads = []
    for layer, grad, own, down_grad in zip(layers, grads, low_rank.T.split(ranks), down_grads, strict=True):
        if layer.up is not None:
            adapter_grads += [down_grad * layer.scale, matmul(own, grad).T]
    return low_rank_grad, adapter_grads


def _inputs_grad(grads: Sequence[Tensor], low_rank_grad: Tensor | None, layers: Sequence[Layer]) -> Any:
    result = None
    for grad, layer in zip(grads, layers, strict=True):
        result = matmul(grad, layer.weight(), plus=result)
    if low_rank_grad is None:
        return result
    return matmul(low_rank_grad, _stacked_downs(layers, low_rank_grad.dtype), plus=result)


class _LoraLinears(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, rows: Tensor, dropped: Tensor | None, layers: Sequence[Layer], *_adapters: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, low_rank = _project(rows, layers, dropped)
        ctx.layers, ctx.has_dropout = layers, dropped is not None
        ctx.save_for_backward(None if low_rank is None else rows if dropped is None else dropped, low_rank)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Context, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        grads, layers = [grad.contiguous() for grad in output_grads], ctx.layers
        rows, low_rank = ctx.saved_tensors
        low_rank_grad, adapter_grads = _through_adapters(grads, rows, low_rank, layers)
        rows_grad = dropped_grad = None
        if ctx.needs_input_grad[0]:
            rows_grad = _inputs_grad(grads, None if ctx.has_dropout else low_rank_grad, layers)
        if ctx.needs_input_grad[1]:
            dropped_grad = matmul(low_rank_grad, _stacked_downs(layers, low_rank_grad.dtype))
        return rows_grad, dropped_grad, None, *adapter_grads


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, rows: Tensor, layers: tuple[Layer, Layer, Layer], *_adapters: Tensor) -> Tensor:
        (gate, value), low_rank = _project(rows, layers[:2])
        (result,), output_low_rank = _project(F.silu(gate).mul_(value), layers[2:])
        ctx.layers = layers
        ctx.save_for_backward(None if low_rank is None else rows, gate, value, low_rank, output_low_rank)
        return result

    @staticmethod
    def backward(ctx: Context, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, gate, value, low_rank, output_low_rank = ctx.saved_tensors
        grads, first, last = [output_grads[0].contiguous()], ctx.layers[:2], ctx.layers[2:]
        active = F.silu(gate)
        inner = None if output_low_rank is None else active * value
        low_rank_grad, last_grads = _through_adapters(grads, inner, output_low_rank, last)
        del inner
        inner_grad = _inputs_grad(grads, low_rank_grad, last)
        value_grad = active.mul_(inner_grad)
        gate_grad = torch.ops.aten.silu_backward(inner_grad.mul_(value), gate, grad_input=inner_grad)

        grads = [gate_grad, value_grad]
        low_rank_grad, first_grads = _through_adapters(grads, rows, low_rank, first)
        rows_grad = _inputs_grad(grads, low_rank_grad, first) if ctx.needs_input_grad[0] else None
        return rows_grad, None, *first_grads, *last_grads
