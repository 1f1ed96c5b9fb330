"""The head and each target's log-probability in chunks of tokens, with the gradient computed in the same pass."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qlora_dist.ops.autograd import Context
from qlora_dist.ops.cpu.streamed_head import STREAMED_TOKENS, stream_losses
from qlora_dist.ops.matmul import matmul

# A head that is stored narrower than the compute type is widened this many elements at a time.
_WIDENED_ELEMENTS = 2**20
# On a CPU the softmax takes this many logits at a time, which then stay in the core's cache.
_CACHED_LOGITS = 2**18
# A card's fast products need sizes that are multiples of this, which a grown vocabulary seldom is.
_ALIGNMENT = 8
_LOG2_E = math.log2(math.e)

SoftmaxKernel = Callable[[Tensor, Tensor, float | None], Tensor]
"""Given logits in any type, targets and a soft cap: returns each loss, and overwrites the logits with its gradient."""


@dataclass(frozen=True)
class HeadOptions:
    dtype: torch.dtype
    chunk_tokens: int
    logit_scale: float = 1.0
    softcap: float | None = None
    weighs_tokens_alike: bool = False
    """A promise that all log-probabilities get the same gradient. It spares a trained head a second pass."""
    softmax: SoftmaxKernel | None = None
    """Without one, torch's operations work on a float32 copy of the logits."""
    may_stream: bool = False
    """Whether a frozen head with no bias or cap runs by `stream_losses`."""


class Head(NamedTuple):
    weight: Tensor
    """[vocabulary, width]"""
    bias: Tensor | None = None
    rows: Tensor | None = None
    """[count, width]: trained rows that stand in for those of the tokens `row_ids`."""
    row_ids: Tensor | None = None


def head_log_probs(hidden: Tensor, targets: Tensor, head: Head, options: HeadOptions) -> Tensor:
    """float32 [tokens]: the log-probability of each of `targets` [tokens], given `hidden` [tokens, width]."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _HeadLogProbs.apply(hidden, *head, targets, options, torch.is_grad_enabled())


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


class _HeadLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,
        row_ids: Tensor | None,
        targets: Tensor,
        options: HeadOptions,
        with_grad: bool,
    ) -> Tensor:
        wanted = [with_grad and needed for needed in ctx.needs_input_grad[:4]]
        # The head's own gradient sums over the tokens, so it needs their weights first.
        ctx.runs_again = any(wanted[1:]) and not options.weighs_tokens_alike
        if ctx.runs_again:
            ctx.save_for_backward(hidden, weight, bias, rows, row_ids, targets)
            ctx.options = options
            wanted = [False] * 4
        losses, ctx.grads = _losses(hidden, targets, Head(weight, bias, rows, row_ids), options, wanted)
        return -losses

    @staticmethod
    def backward(ctx: Context, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        loss_weights = -output_grads[0][:, None]
        if ctx.runs_again:
            hidden, *head, targets = ctx.saved_tensors
            _, grads = _losses(hidden, targets, Head(*head), ctx.options, ctx.needs_input_grad, loss_weights)
        else:
            factors = (loss_weights, *[loss_weights[:1].sum()] * 3)
            grads = [it if it is None else it.mul_(by) for it, by in zip(ctx.grads, factors, strict=True)]
            ctx.grads = None
        return *grads, None, None, None, None


def _losses(
    hidden: Tensor,
    targets: Tensor,
    head: Head,
    options: HeadOptions,
    wanted: Sequence[bool],
    loss_weights: Tensor | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Each token's loss, and their weighted sum's gradients for the `wanted` of hidden, weight, bias and rows."""
    weight, bias, rows, row_ids = head
    if options.may_stream and bias is None and rows is None and not (wanted[1] or options.softcap):
        return _streamed(hidden, targets, weight, options, with_grad=wanted[0])
    hidden_grad, weight_grad, bias_grad, rows_grad = grads = [
        torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and is_wanted else None
        for tensor, is_wanted in zip((hidden, weight, bias, rows), wanted, strict=False)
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
            wide = logits[few] if options.softmax else logits[few].float()
            if rows is not None:
                wide[:, row_ids] = (inputs[few].float() @ rows.T).to(wide.dtype)
            if bias is not None:
                wide += bias
            losses[chunk][few] = losses_leaving_gradient(wide, targets[chunk][few], options)
            if loss_weights is not None:
                wide *= loss_weights[chunk][few]
            if bias_grad is not None:
                bias_grad += wide.sum(0, dtype=torch.float32)
            if rows_grad is not None:
                rows_grad += wide[:, row_ids].float().T @ inputs[few].float()
            if rows is not None and row_ids is not None and hidden_grad is not None:
                hidden_grad[chunk][few] = wide[:, row_ids].float() @ rows
                wide.index_fill_(1, row_ids, 0)
            if wide.dtype != logits.dtype:
                logits[few] = wide
            del wide
        if hidden_grad is not None:
            for part in _vocabulary_parts(weight, logits.dtype):
                hidden_grad[chunk] += matmul(logits[:, part], weight[part].to(logits.dtype))
        if weight_grad is not None:
            for part in _row_slices(weight, size=32):
                weight_grad[part] += matmul(logits[:, part].T, inputs)
        del logits
    return losses, grads


def _streamed(
    hidden: Tensor, targets: Tensor, weight: Tensor, options: HeadOptions, *, with_grad: bool
) -> tuple[Tensor, list[Tensor | None]]:
    losses = hidden.new_zeros(len(targets), dtype=torch.float32)
    hidden_grad = torch.zeros_like(hidden, dtype=torch.float32) if with_grad else None
    for start in range(0, len(targets), STREAMED_TOKENS):
        chunk = slice(start, start + STREAMED_TOKENS)
        inputs = hidden[chunk].to(options.dtype)
        losses[chunk], grad = stream_losses(
            inputs, targets[chunk], weight, options.logit_scale, with_grad=with_grad
        )
        if hidden_grad is not None and grad is not None:
            hidden_grad[chunk] = grad
    return losses, [hidden_grad, None, None, None]


def _logits(inputs: Tensor, weight: Tensor) -> Tensor:
    parts = _vocabulary_parts(weight, inputs.dtype)
    if len(parts) == 1:
        return matmul(inputs, weight.to(inputs.dtype).T)
    padding = 0 if inputs.is_cpu else -len(weight) % _ALIGNMENT
    logits = inputs.new_empty(len(inputs), len(weight) + padding)[:, : len(weight)]
    for part in parts:
        logits[:, part] = matmul(inputs, weight[part].to(inputs.dtype).T)
    return logits


def _vocabulary_parts(weight: Tensor, dtype: torch.dtype) -> list[slice]:
    """The head's rows that go into one product."""
    if weight.dtype != dtype:
        return _row_slices(weight)
    aligned = len(weight) - len(weight) % _ALIGNMENT
    return (
        [slice(None)] if weight.is_cpu or aligned == len(weight) else [slice(aligned), slice(aligned, None)]
    )


def losses_leaving_gradient(logits: Tensor, targets: Tensor, options: HeadOptions) -> Tensor:
    """Return each token's loss, and overwrite `logits` with its gradient."""
    if options.softmax:
        is_scaled = options.logit_scale != 1
        losses = options.softmax(
            logits.mul_(options.logit_scale) if is_scaled else logits, targets, options.softcap
        )
        if is_scaled:
            logits.mul_(options.logit_scale)
        return losses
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
