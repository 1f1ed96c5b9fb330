"""A frozen linear layer and its LoRA adapter as one autograd function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Gives the frozen [out, in] weight, dequantised. It reads the layer's parameter anew in each pass: under
# ZeRO-3 a view of its data, kept for the backward pass, would keep every gathered block alive.
WeightGetter = Callable[[], Tensor]


def lora_linear(
    inputs: Tensor,
    weight: WeightGetter,
    bias: Tensor | None,
    down: Tensor | None = None,
    up: Tensor | None = None,
    scale: float = 1.0,
    dropped: Tensor | None = None,
) -> Tensor:
    """inputs @ weight.T + bias + scale * dropped @ down.T @ up.T, with inputs [..., in].

    `down` [r, in] and `up` [out, r] are float32 masters. `dropped` is `inputs` after dropout, if there is any.
    """
    return _LoraLinear.apply(inputs, dropped, down, up, bias, weight, scale)


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        dropped: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        bias: Tensor | None,
        get_weight: WeightGetter,
        scale: float,
    ) -> Tensor:
        weight = get_weight()
        rows = inputs.reshape(-1, inputs.shape[-1]).to(weight.dtype)
        result = rows.new_empty(*inputs.shape[:-1], weight.shape[0])
        outputs = torch.mm(rows, weight.T, out=result.view(-1, weight.shape[0]))
        if bias is not None:
            outputs += bias
        ctx.get_weight, ctx.scale, ctx.shape, ctx.has_dropout = (
            get_weight,
            scale,
            inputs.shape,
            dropped is not None,
        )
        if down is not None and up is not None:
            rows = rows if dropped is None else dropped.reshape(rows.shape).to(rows.dtype)
            low_rank = rows @ down.to(rows.dtype).T
            outputs.addmm_(low_rank, up.to(rows.dtype).T, alpha=scale)
            ctx.save_for_backward(rows, low_rank, down, up)
        return result

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = output_grads[0].reshape(-1, output_grads[0].shape[-1])
        needs_inputs = ctx.needs_input_grad[0]
        inputs_grad = grad @ ctx.get_weight() if needs_inputs else None
        dropped_grad = down_grad = up_grad = None
        if saved := ctx.saved_tensors:
            rows, low_rank, down, up = saved
            low_rank_grad = (grad @ up.to(grad.dtype)).mul_(ctx.scale)
            down_grad = low_rank_grad.T @ rows
            up_grad = (grad.T @ low_rank).mul_(ctx.scale)
            if inputs_grad is not None and ctx.has_dropout:
                dropped_grad = (low_rank_grad @ down.to(grad.dtype)).view(ctx.shape)
            elif inputs_grad is not None:
                inputs_grad.addmm_(low_rank_grad, down.to(grad.dtype))
        inputs_grad = None if inputs_grad is None else inputs_grad.view(ctx.shape)
        return inputs_grad, dropped_grad, down_grad, up_grad, None, None, None
