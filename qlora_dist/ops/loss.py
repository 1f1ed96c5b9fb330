"""The head and the cross-entropy in chunks of tokens, with the gradient computed in the same pass."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qlora_dist.ops.matmul import matmul

# A head that is stored narrower than the compute type is widened this many elements at a time.
_WIDENED_ELEMENTS = 2**20
# On a CPU the softmax takes this many logits at a time, which then stay in the core's cache.
_CACHED_LOGITS = 2**18
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class HeadOptions:
    dtype: torch.dtype
    chunk_tokens: int
    logit_scale: float = 1.0
    softcap: float | None = None


class Head(NamedTuple):
    weight: Tensor
    """[vocabulary, width]"""
    bias: Tensor | None = None
    rows: Tensor | None = None
    """[count, width]: trained rows that stand in for those of the tokens `row_ids`."""
    row_ids: Tensor | None = None


def head_loss(hidden: Tensor, targets: Tensor, head: Head, options: HeadOptions) -> Tensor:
    """The summed loss of `targets` [tokens] given `hidden` [tokens, width]."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _HeadLoss.apply(hidden, *head, targets, options, torch.is_grad_enabled())


@torch.no_grad()
def head_logits(hidden: Tensor, head: Head, options: HeadOptions) -> Tensor:
    """float32 [tokens, vocabulary], for generating."""
    with torch.autocast(hidden.device.type, enabled=False):
        weight = head.weight if options.dtype == torch.float32 else head.weight.to(options.dtype)
        logits = _logits(hidden.to(options.dtype), weight).float()
        if head.rows is not None:
            logits[:, head.row_ids] = hidden.float() @ head.rows.T
        logits = (logits if head.bias is None else logits + head.bias) * options.logit_scale
        return logits if options.softcap is None else (logits / options.softcap).tanh() * options.softcap


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,
        row_ids: Tensor | None,
        targets: Tensor,
        options: HeadOptions,
        with_grad: bool,
    ) -> Tensor:
        hidden_grad, weight_grad, bias_grad, rows_grad = ctx.grads = [
            torch.zeros_like(tensor, dtype=torch.float32)
            if tensor is not None and with_grad and needed
            else None
            for tensor, needed in zip((hidden, weight, bias, rows), ctx.needs_input_grad, strict=False)
        ]
        if options.dtype != torch.float32:
            weight = weight.to(options.dtype)
        losses = hidden.new_zeros(len(targets), dtype=torch.float32)
        for start in range(0, len(targets), options.chunk_tokens):
            chunk = slice(start, start + options.chunk_tokens)
            inputs = hidden[chunk].to(options.dtype)
            logits = _logits(inputs, weight)
            step = max(1, _CACHED_LOGITS // len(weight)) if logits.is_cpu else len(logits)
            for first in range(0, len(logits), step):
                few = slice(first, first + step)
                wide = logits[few].float()
                if rows is not None:
                    wide[:, row_ids] = inputs[few].float() @ rows.T
                if bias is not None:
                    wide += bias
                losses[chunk][few] = _losses_leaving_gradient(wide, targets[chunk][few], options)
                if bias_grad is not None:
                    bias_grad += wide.sum(0)
                if rows is not None and rows_grad is not None and hidden_grad is not None:
                    rows_grad += wide[:, row_ids].T @ inputs[few].float()
                    hidden_grad[chunk][few] = wide[:, row_ids] @ rows
                    wide[:, row_ids] = 0
                logits[few] = wide
                del wide
            if hidden_grad is not None:
                _add_hidden_grad(hidden_grad[chunk], logits, weight)
            if weight_grad is not None:
                for part in _row_slices(weight, size=32):
                    weight_grad[part] += matmul(logits[:, part].T, inputs)
            del logits
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return (
            *(None if grad is None else grad.mul_(output_grads[0]) for grad in grads),
            None,
            None,
            None,
            None,
        )


def _logits(inputs: Tensor, weight: Tensor) -> Tensor:
    if inputs.dtype == weight.dtype:
        return matmul(inputs, weight.T)
    logits = inputs.new_empty(len(inputs), len(weight))
    for part in _row_slices(weight):
        logits[:, part] = matmul(inputs, weight[part].float().T)
    return logits


def _add_hidden_grad(hidden_grad: Tensor, logits_grad: Tensor, weight: Tensor) -> None:
    if logits_grad.dtype == weight.dtype:
        hidden_grad += matmul(logits_grad, weight)
        return
    for part in _row_slices(weight):
        hidden_grad += matmul(logits_grad[:, part], weight[part].float())


def _losses_leaving_gradient(logits: Tensor, targets: Tensor, options: HeadOptions) -> Tensor:
    """Return each token's loss, and overwrite `logits` with its gradient."""
    slope: Tensor | float = options.logit_scale
    if options.softcap is not None:
        logits.mul_(options.logit_scale / options.softcap).tanh_()
        slope = logits.square().neg_().add_(1).mul_(options.logit_scale)
        logits.mul_(options.softcap)
    elif options.logit_scale != 1:
        logits.mul_(options.logit_scale)
    logits.sub_(logits.amax(dim=1, keepdim=True))
    picked = logits.gather(1, targets[:, None])
    # MKL's exp takes four times as long as torch's own exp2.
    sums = (logits.mul_(_LOG2_E).exp2_() if logits.is_cpu else logits.exp_()).sum(dim=1, keepdim=True)
    logits.div_(sums).scatter_add_(1, targets[:, None], torch.full_like(picked, -1))
    if isinstance(slope, Tensor) or slope != 1:
        logits.mul_(slope)
    return (sums.log() - picked)[:, 0]


def _row_slices(weight: Tensor, size: int = 1) -> list[slice]:
    step = max(1, size * _WIDENED_ELEMENTS // weight.shape[1])
    return [slice(start, start + step) for start in range(0, len(weight), step)]
