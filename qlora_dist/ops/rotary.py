"""Rotary position encoding in three passes over memory, where transformers' takes five and its gradient more."""

import torch
from torch import Tensor

from qlora_dist.ops.autograd import Context


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """states [rows, tokens, heads, dim]; cos and sin [rows, tokens, dim], their two halves alike."""
    half = sin[..., : sin.shape[-1] // 2]
    signed_sin = torch.cat([-half, half], dim=-1)
    cos, signed_sin = (factor[:, :, None].to(states.dtype) for factor in (cos, signed_sin))
    if torch.compiler.is_compiling():
        # The compiler fuses this itself. With the function below in a block, its gradients come out wrong.
        return states * cos + states.roll(states.shape[-1] // 2, -1) * signed_sin
    return _Rotation.apply(states, cos, signed_sin)


def rotate_both(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, tokens, heads, dim] each -> [rows, heads, tokens, dim] each."""
    return rotate(query, cos, sin).transpose(1, 2), rotate(key, cos, sin).transpose(1, 2)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, states: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, signed_sin)
        return (states * cos).addcmul_(states.roll(states.shape[-1] // 2, -1), signed_sin)

    @staticmethod
    def backward(ctx: Context, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        (cos, signed_sin), grad = ctx.saved_tensors, output_grads[0].contiguous()
        return (grad * cos).addcmul_(grad.roll(grad.shape[-1] // 2, -1), signed_sin, value=-1), None, None
