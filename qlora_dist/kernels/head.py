"""The LM head and cross-entropy in chunks, so that the logits are never whole.

Each slice of the weight is widened once for both of its products, and its logits are used while they are in the
cache. The logits of the whole vocabulary never exist.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from qlora_dist.kernels.layers import AutogradContext, matmul

SLICE_ROWS = 1024
STREAMED_TOKENS = 1024
"""The most to give in one call."""
# MKL's exp takes four times as long as torch's own exp2.
_LOG2_OF_E = math.log2(math.e)

# A head that is stored narrower than the compute type is widened this many elements at a time.
_WIDENED_ELEMENTS = 2**20
# On a CPU the softmax takes this many logits at a time, which then stay in the core's cache.
_CACHED_LOGITS = 2**18
# A GPU's fast products need sizes that are multiples of this, which a grown vocabulary seldom is.
_ALIGNMENT = 8
_LOG2_E = math.log2(math.e)

CrossEntropyKernel = Callable[[Tensor, Tensor, float | None], Tensor]
"""Given logits in any type, targets and a soft cap: returns each loss, and overwrites the logits with its gradient."""

SLICE_ELEMENTS = 2**25
LOGITS_AT_A_TIME = 2**23


def stream_losses(
    inputs: Tensor, targets: Tensor, weight: Tensor, scale: float, *, with_grad: bool
) -> tuple[Tensor, Tensor | None]:
    """In float32: each token's loss, and its gradient for `inputs` [tokens, width], which has the compute type.

    The sums leave out the target, so that neither result cancels away when the model is nearly sure of it.
    """
    tokens = len(targets)
    target_logits = torch.empty(tokens, 1)
    top = torch.full((tokens, 1), torch.finfo(torch.float32).min)
    mass = torch.zeros(tokens, 1)
    expected_row = torch.zeros(inputs.shape) if with_grad else None
    slices = weight.split(SLICE_ROWS)
    counts = torch.bincount(targets // SLICE_ROWS, minlength=len(slices)).tolist()
    columns = targets % SLICE_ROWS
    for rows, owners in zip(slices, targets.argsort().split(counts), strict=True):
        rows = rows.to(inputs.dtype)
        logits = matmul(inputs, rows.T).float()
        if scale != 1:
            logits.mul_(scale)
        if len(owners):
            target_logits[owners, 0] = logits[owners, columns[owners]]
            logits[owners, columns[owners]] = -torch.inf
        new_top = torch.maximum(top, logits.amax(dim=1, keepdim=True))
        fading = (top - new_top).exp_()
        top = new_top
        shares = logits.sub_(top).mul_(_LOG2_OF_E).exp2_()
        mass = torch.addcmul(shares.sum(dim=1, keepdim=True), mass, fading)
        if expected_row is not None:
            expected_row = matmul(shares.to(inputs.dtype), rows).float().addcmul_(expected_row, fading)
    odds_against = mass.log() + (top - target_logits)
    losses = F.softplus(odds_against)[:, 0]
    if expected_row is None:
        return losses, None
    target_rows = weight.index_select(0, targets).to(inputs.dtype)
    return losses, expected_row.div_(mass).sub_(target_rows).mul_(odds_against.sigmoid() * scale)


@dataclass(frozen=True)
class LMHeadOptions:
    dtype: torch.dtype
    chunk_tokens: int
    logit_scale: float = 1.0
    softcap: float | None = None
    has_uniform_token_weights: bool = False
    """A promise that all log-probabilities get the same gradient. It spares a trained head a second pass."""
    softmax: CrossEntropyKernel | None = None
    """Without one, torch's operations work on a float32 copy of the logits."""
    may_stream: bool = False
    """Whether a frozen head with no bias or cap runs by `stream_losses`."""


class LMHeadWeights(NamedTuple):
    weight: Tensor
    """[vocabulary, width]"""
    bias: Tensor | None = None
    rows: Tensor | None = None
    """[count, width]: trained rows that stand in for those of the tokens `row_ids`."""
    row_ids: Tensor | None = None


def head_log_probs(hidden: Tensor, targets: Tensor, head: LMHeadWeights, options: LMHeadOptions) -> Tensor:
    """float32 [tokens]: the log-probability of each of `targets` [tokens], given `hidden` [tokens, width]."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _HeadLogProbs.apply(hidden, *head, targets, options, torch.is_grad_enabled())


@torch.no_grad()
def head_logits(hidden: Tensor, head: LMHeadWeights, options: LMHeadOptions) -> Tensor:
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
        ctx: AutogradContext,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,
        row_ids: Tensor | None,
        targets: Tensor,
        options: LMHeadOptions,
        with_grad: bool,
    ) -> Tensor:
        wanted = [with_grad and needed for needed in ctx.needs_input_grad[:4]]
        # The head's own gradient sums over the tokens, so it needs their weights first.
        ctx.runs_again = any(wanted[1:]) and not options.has_uniform_token_weights
        if ctx.runs_again:
            ctx.save_for_backward(hidden, weight, bias, rows, row_ids, targets)
            ctx.options = options
            wanted = [False] * 4
        losses, ctx.grads = _losses(
            hidden, targets, LMHeadWeights(weight, bias, rows, row_ids), options, wanted
        )
        return -losses

    @staticmethod
    def backward(ctx: AutogradContext, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        loss_weights = -output_grads[0][:, None]
        if ctx.runs_again:
            hidden, *head, targets = ctx.saved_tensors
            _, grads = _losses(
                hidden, targets, LMHeadWeights(*head), ctx.options, ctx.needs_input_grad, loss_weights
            )
        else:
            factors = (loss_weights, *[loss_weights[:1].sum()] * 3)
            grads = [it if it is None else it.mul_(by) for it, by in zip(ctx.grads, factors, strict=True)]
            ctx.grads = None
        return *grads, None, None, None, None


def _losses(
    hidden: Tensor,
    targets: Tensor,
    head: LMHeadWeights,
    options: LMHeadOptions,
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
            losses[chunk][few] = cross_entropy_in_place(wide, targets[chunk][few], options)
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
    hidden: Tensor, targets: Tensor, weight: Tensor, options: LMHeadOptions, *, with_grad: bool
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


def cross_entropy_in_place(logits: Tensor, targets: Tensor, options: LMHeadOptions) -> Tensor:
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


class VocabShards(Protocol):
    """A [vocabulary, width] weight that several ranks hold between them. They all make the same calls."""

    def slices(self) -> Iterator[tuple[slice, Tensor]]:
        """Runs of token ids, each with its rows, which are good until the next."""

    def look_up(self, ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, width]"""


def sliced_log_probs(
    hidden: Tensor, targets: Tensor, table: VocabShards, head: LMHeadWeights, options: LMHeadOptions
) -> Tensor:
    """As `head_log_probs`. Of `head.weight`, only the shape is read."""
    with torch.autocast(hidden.device.type, enabled=False):
        log_sums, picked = _FrozenRows.apply(hidden, targets, table, head._replace(rows=None), options)
        if head.rows is not None and head.row_ids is not None:
            logits = _trained_logits(hidden, head, options)
            is_target = targets[:, None] == head.row_ids
            log_sums = torch.cat([log_sums[:, None], logits], dim=1).logsumexp(dim=1)
            picked = torch.where(is_target.any(dim=1), (logits * is_target).sum(dim=1), picked)
        return picked - log_sums


@torch.no_grad()
def sliced_logits(hidden: Tensor, table: VocabShards, head: LMHeadWeights, options: LMHeadOptions) -> Tensor:
    """As `head_logits`."""
    with torch.autocast(hidden.device.type, enabled=False):
        logits = hidden.new_empty(len(hidden), len(head.weight), dtype=torch.float32)
        for ids, rows in table.slices():
            logits[:, ids] = _slice_logits(hidden, rows.to(options.dtype), ids, head, options)
        if head.rows is not None:
            logits[:, head.row_ids] = _trained_logits(hidden, head, options)
        return logits


class _FrozenRows(torch.autograd.Function):
    """Each token's log-sum and its target's logit, as if the trained rows' tokens didn't exist."""

    @staticmethod
    def forward(
        ctx: AutogradContext,
        hidden: Tensor,
        targets: Tensor,
        table: VocabShards,
        head: LMHeadWeights,
        options: LMHeadOptions,
    ) -> tuple[Tensor, Tensor]:
        log_sums = hidden.new_full((len(hidden),), -torch.inf, dtype=torch.float32)
        picked = torch.zeros_like(log_sums)
        for chunk, ids, rows in _tiles(table, len(hidden), options):
            logits = _slice_logits(hidden[chunk], rows, ids, head, options)
            columns, is_here = _find(targets[chunk], ids)
            picked[chunk] += (logits.gather(1, columns) * is_here)[:, 0]
            log_sums[chunk] = log_sums[chunk].logaddexp(_hide_trained(logits, ids, head).logsumexp(dim=1))
        ctx.save_for_backward(hidden, targets, log_sums)
        ctx.parts = table, head, options
        return log_sums, picked

    @staticmethod
    def backward(ctx: AutogradContext, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, targets, log_sums = ctx.saved_tensors
        table, head, options = ctx.parts
        sum_grad, picked_grad = (grad[:, None] for grad in output_grads)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        for chunk, ids, rows in _tiles(table, len(hidden), options):
            logits = _slice_logits(hidden[chunk], rows, ids, head, options)
            slope = options.logit_scale * (1 - (logits / options.softcap).square() if options.softcap else 1)
            grad = _hide_trained(logits, ids, head).sub_(log_sums[chunk, None]).exp_().mul_(sum_grad[chunk])
            columns, is_here = _find(targets[chunk], ids)
            grad.scatter_add_(1, columns, picked_grad[chunk] * is_here).mul_(slope)
            hidden_grad[chunk] += matmul(grad.to(rows.dtype), rows)
        return hidden_grad, None, None, None, None


def _tiles(table: VocabShards, tokens: int, options: LMHeadOptions) -> Iterator[tuple[slice, slice, Tensor]]:
    """Some tokens, some of the vocabulary, and its rows. A rank with no tokens still passes the slices on."""
    for ids, rows in table.slices():
        rows = rows.to(options.dtype)
        step = max(1, LOGITS_AT_A_TIME // len(rows))
        yield from ((slice(start, start + step), ids, rows) for start in range(0, tokens, step))


def _slice_logits(
    hidden: Tensor, rows: Tensor, ids: slice, head: LMHeadWeights, options: LMHeadOptions
) -> Tensor:
    logits = matmul(hidden.to(rows.dtype), rows.T).float()
    return _bend(logits if head.bias is None else logits.add_(head.bias[ids]), options)


def _trained_logits(hidden: Tensor, head: LMHeadWeights, options: LMHeadOptions) -> Tensor:
    assert head.rows is not None
    logits = (hidden @ head.rows.T.to(hidden.dtype)).float()
    return _bend(logits if head.bias is None else logits + head.bias[head.row_ids], options)


def _bend(logits: Tensor, options: LMHeadOptions) -> Tensor:
    logits = logits if options.logit_scale == 1 else logits * options.logit_scale
    return logits if options.softcap is None else (logits / options.softcap).tanh() * options.softcap


def _hide_trained(logits: Tensor, ids: slice, head: LMHeadWeights) -> Tensor:
    if head.row_ids is None:
        return logits
    own = torch.arange(ids.start, ids.stop, device=logits.device)
    return logits.masked_fill_((own[:, None] == head.row_ids).any(dim=1), -torch.inf)


def _find(targets: Tensor, ids: slice) -> tuple[Tensor, Tensor]:
    """[tokens, 1] each: a column of the slice, and whether that is the target's."""
    columns = targets[:, None] - ids.start
    within = columns.clamp(0, ids.stop - ids.start - 1)
    return within, within == columns
