"""Frozen linear layers with their LoRA adapters as one autograd function: those that share an input, or a gated MLP."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qlora_dist.ops.autograd import Context
from qlora_dist.ops.gates import Gate, TorchGate
from qlora_dist.ops.lora.adapters import Layer, Stacks, adapter_tensors
from qlora_dist.ops.lora.products import LayerGroup
from qlora_dist.ops.matmul import matmul


def lora_linears(
    inputs: Tensor, layers: Sequence[Layer], dropped: Tensor | None = None, stacks: Stacks | None = None
) -> list[Tensor]:
    """For each layer: inputs @ weight.T + bias + scale * dropped @ down.T @ up.T, with inputs [..., in].

    `dropped` is `inputs` after dropout, if there is any.
    """
    # The views are made out here: autograd forbids changing one that a custom function returns, as some models do.
    rows, dropped = inputs.flatten(0, -2), None if dropped is None else dropped.flatten(0, -2)
    group = LayerGroup(layers, stacks or Stacks())
    outputs = _LoraLinears.apply(rows, dropped, group, *adapter_tensors(layers))
    return [output.unflatten(0, inputs.shape[:-1]) for output in outputs]


def lora_linear(
    inputs: Tensor, layer: Layer, dropped: Tensor | None = None, stacks: Stacks | None = None
) -> Tensor:
    return lora_linears(inputs, [layer], dropped, stacks)[0]


def gated_mlp(
    inputs: Tensor, layers: Sequence[Layer], middle: Gate | None = None, stacks: Stacks | None = None
) -> Tensor:
    """output(middle(gate(inputs), value(inputs))), with `layers` in the order gate, value, output.

    It keeps half of what the three layers would, one by one.
    """
    first, last = (LayerGroup(part, stacks or Stacks()) for part in (layers[:2], layers[2:]))
    rows = _GatedMLP.apply(
        inputs.flatten(0, -2), first, middle or TorchGate(), last, *adapter_tensors(layers)
    )
    return rows.unflatten(0, inputs.shape[:-1])


class _LoraLinears(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, rows: Tensor, dropped: Tensor | None, group: LayerGroup, *_adapters: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, low_rank = group.project(rows, dropped)
        ctx.group, ctx.has_dropout = group, dropped is not None
        ctx.save_for_backward(None if low_rank is None else rows if dropped is None else dropped, low_rank)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Context, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        grads = [grad.contiguous() for grad in output_grads]
        thin, adapter_grads = ctx.group.through_adapters(grads, *ctx.saved_tensors)
        rows_grad = dropped_grad = None
        if ctx.needs_input_grad[0]:
            rows_grad = ctx.group.input_gradient(grads, None if ctx.has_dropout else thin)
        if ctx.needs_input_grad[1]:
            dropped_grad = matmul(*thin)
        return rows_grad, dropped_grad, None, *adapter_grads


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, rows: Tensor, first: LayerGroup, middle: Gate, last: LayerGroup, *_adapters: Tensor
    ) -> Tensor:
        (gate, value), low_rank = first.project(rows)
        (result,), output_low_rank = last.project(middle.forward(gate, value))
        ctx.parts = first, middle, last
        ctx.save_for_backward(None if low_rank is None else rows, gate, value, low_rank, output_low_rank)
        return result

    @staticmethod
    def backward(ctx: Context, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, gate, value, low_rank, output_low_rank = ctx.saved_tensors
        first, middle, last = ctx.parts
        grads = [output_grads[0].contiguous()]
        inner, through_middle = middle.backward(gate, value, with_output=output_low_rank is not None)
        thin, last_grads = last.through_adapters(grads, inner, output_low_rank)
        del inner
        grads = through_middle(last.input_gradient(grads, thin))

        thin, first_grads = first.through_adapters(grads, rows, low_rank)
        rows_grad = first.input_gradient(grads, thin) if ctx.needs_input_grad[0] else None
        return rows_grad, None, None, None, *first_grads, *last_grads
