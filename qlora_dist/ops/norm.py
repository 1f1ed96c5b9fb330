"""RMS normalisation with a frozen weight, in fewer passes over memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qlora_dist.ops.autograd import Context


def rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    with torch.autocast(inputs.device.type, enabled=False):
        if inputs.device.type != "cpu" or weight.requires_grad or torch.compiler.is_compiling():
            return F.rms_norm(inputs, weight.shape, weight.to(inputs.dtype), eps)
        # On a CPU torch's own is not one kernel but six, and keeps a float32 copy of its input.
        return _FrozenRMSNorm.apply(inputs, weight, eps)


def add_and_norm(added: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum."""
    total = residual + added
    return rms_norm(total, weight, eps), total


def offset_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Gemma's: all in float32, and scaled by 1 + weight."""
    return rms_norm(inputs.float(), 1 + weight.float(), eps).to(inputs.dtype)


class _FrozenRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = inputs.float()
        factor = (
            torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
            .square_()
            .div_(len(weight))
            .add_(eps)
            .rsqrt_()
        )
        ctx.save_for_backward(inputs, weight, factor)
        return (wide * factor).to(inputs.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Context, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, factor = ctx.saved_tensors
        wide, grad = inputs.float(), output_grads[0].float() * weight
        along = torch.linalg.vecdot(grad, wide)[..., None].mul_(factor.square()).div_(-len(weight))
        return grad.addcmul_(wide, along).mul_(factor), None, None
