"""The LM head fused with cross-entropy, so that a micro-batch's logits never exist all at once.

`head_log_probs` computes the gradient in the same pass as the log-probabilities, and tiles the logits in one of two
ways. By default it takes a chunk of tokens at a time, with the whole vocabulary. For a frozen head it can instead
take a slice of the vocabulary at a time, with an online softmax: a sharded head needs that, and a CPU is faster so.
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
"""With `SLICE_ROWS`, the size of a streamed tile of logits, which then stays in a CPU's cache."""
SLICE_ELEMENTS = 2**25
"""The most elements of a sharded head that are broadcast at once."""
LOGITS_AT_A_TIME = 2**23
"""The most logits in one tile of a sharded head."""
OTHER_LOSS_LOGITS = 2**24
"""The most that a GPU gives `LMHeadOptions.loss` at once, which makes several float32 copies of them."""

# A head that is stored narrower than the compute dtype is upcast this many elements at a time.
_UPCAST_ELEMENTS = 2**20
# On a CPU the softmax takes this many logits at a time, which then stay in the core's cache.
_CACHED_LOGITS = 2**18
# A GPU's fast matmuls need sizes that are multiples of this, which a grown vocabulary seldom is.
_ALIGNMENT = 8
_LOG2_E = math.log2(math.e)

CrossEntropyKernel = Callable[[Tensor, Tensor, float | None], Tensor]
"""Given logits, targets and a soft cap: returns each loss, and overwrites the logits with its gradient."""


class VocabShards(Protocol):
    """A [vocabulary, width] weight that is sharded by rows across ranks. They all make the same calls."""

    def slices(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each range of token ids with its rows, which are valid until the next."""

    def look_up(self, ids: Tensor) -> Tensor:
        """Return the rows of `ids`: [tokens] -> [tokens, width]."""


class Targets(Protocol):
    """What a micro-batch's supervised tokens are compared with: their ids, or a teacher's logits."""

    def __getitem__(self, tokens: slice, /) -> Tensor: ...


class LMHeadWeights(NamedTuple):
    """The tensors of an LM head."""

    weight: Tensor
    """[vocabulary, width]. With `shards`, only its shape is read."""
    bias: Tensor | None = None
    rows: Tensor | None = None
    """[count, width]: trainable rows that replace those of the tokens `row_ids`."""
    row_ids: Tensor | None = None
    shards: VocabShards | None = None
    """The frozen weight, if no rank holds it whole."""


@dataclass(frozen=True)
class LMHeadOptions:
    """How the logits are computed: their dtype, chunk size, scale and soft cap, and the kernels allowed."""

    dtype: torch.dtype
    chunk_tokens: int
    logit_scale: float = 1.0
    softcap: float | None = None
    has_uniform_token_weights: bool = False
    """A promise that all log-probabilities get the same gradient. It spares a trained head a second pass."""
    softmax: CrossEntropyKernel | None = None
    """Without one, torch's operations work on a float32 copy of the logits."""
    may_stream: bool = False
    """Whether a frozen head with no bias, trainable rows or soft cap runs in slices of the vocabulary."""
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    """In place of cross-entropy. Given float32 logits and targets, it works as a `CrossEntropyKernel` does."""


class HeadFunction(Protocol):
    """What a forward pass computes for its supervised tokens, if that isn't their log-probabilities."""

    def for_tokens(self, places: Tensor) -> "HeadFunction":
        """The same for those tokens alone that this rank has of a split sequence."""

    def from_hidden(self, hidden: Tensor, head: LMHeadWeights, options: LMHeadOptions) -> Tensor:
        """Called inside the LM head's module, while its weights are gathered."""

    def from_logits(self, logits: Tensor) -> Tensor:
        """Called instead if the head isn't fused, with float32 logits."""


def head_log_probs(hidden: Tensor, targets: Tensor, head: LMHeadWeights, options: LMHeadOptions) -> Tensor:
    """Return the float32 log-probability of each of `targets` [tokens], given `hidden` [tokens, width].

    Any loss may be built on the result. It can be backpropagated once.
    """
    with_grad = torch.is_grad_enabled()
    is_frozen = not (with_grad and head.weight.requires_grad)
    is_plain = head.bias is None and head.rows is None and not options.softcap
    with torch.autocast(hidden.device.type, enabled=False):
        if head.shards is None and not (options.may_stream and is_frozen and is_plain):
            return -chunked_head_losses(hidden, targets, head, options)
        target_logits, others_logsumexp = _OnlineSoftmax.apply(hidden, targets, head, options, with_grad)
        if head.rows is not None and head.row_ids is not None:
            trained = _trainable_row_logits(hidden, head, options)
            is_target = targets[:, None] == head.row_ids
            target_logits = torch.where(is_target.any(dim=1), (trained * is_target).sum(dim=1), target_logits)
            others = torch.cat([others_logsumexp[:, None], trained.masked_fill(is_target, -torch.inf)], dim=1)
            others_logsumexp = others.logsumexp(dim=1)
        return -F.softplus(others_logsumexp - target_logits)


def chunked_head_losses(
    hidden: Tensor, targets: Targets, head: LMHeadWeights, options: LMHeadOptions
) -> Tensor:
    """Return each token's float32 loss, from a chunk of tokens at a time. The head must not be sharded."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedLinearLoss.apply(hidden, *head[:4], targets, options, torch.is_grad_enabled())


def with_whole_weight(head: LMHeadWeights) -> LMHeadWeights:
    """Gather a head that is sharded by rows. All its ranks must call this."""
    if head.shards is None:
        return head
    whole = None
    for ids, rows in head.shards.slices():
        # In the dtype of the rows, since the weight is only a stand-in.
        whole = rows.new_empty(head.weight.shape) if whole is None else whole
        whole[ids] = rows
    assert whole is not None
    return head._replace(weight=whole, shards=None)


@torch.no_grad()
def head_logits(hidden: Tensor, head: LMHeadWeights, options: LMHeadOptions) -> Tensor:
    """Return the float32 logits [tokens, vocabulary], for generation."""
    with torch.autocast(hidden.device.type, enabled=False):
        inputs = hidden.to(options.dtype)
        if head.shards is None:
            logits = _raw_logits(inputs, _weight_for_matmul(head.weight, options.dtype)).float()
        else:
            logits = hidden.new_empty(len(hidden), len(head.weight), dtype=torch.float32)
            for ids, rows in head.shards.slices():
                logits[:, ids] = matmul(inputs, rows.to(options.dtype).T)
        if head.rows is not None:
            logits[:, head.row_ids] = hidden.float() @ head.rows.T
        return _scale_and_cap(logits if head.bias is None else logits + head.bias, options)


def streamed_logits(
    hidden: Tensor, head: LMHeadWeights, options: LMHeadOptions
) -> Iterator[tuple[slice, int, Tensor]]:
    """Yield a range of tokens, the first of a range of token ids, and that tile of the float32 logits."""
    inputs = hidden.to(options.dtype)
    for chunk, ids, rows in _vocabulary_tiles(head, len(hidden), options.dtype):
        logits = matmul(inputs[chunk], rows.T).float()
        if head.rows is not None and head.row_ids is not None:
            inside = (ids.start <= head.row_ids) & (head.row_ids < ids.stop)
            logits[:, head.row_ids[inside] - ids.start] = hidden[chunk].float() @ head.rows[inside].float().T
        yield (
            chunk,
            ids.start,
            _scale_and_cap(logits if head.bias is None else logits + head.bias[ids], options),
        )


def cross_entropy_in_place(logits: Tensor, targets: Tensor, options: LMHeadOptions) -> Tensor:
    """Return each token's loss, and overwrite the unscaled `logits` with its gradient."""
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
    losses = (options.loss or _plain_cross_entropy_in_place)(logits, targets)
    if isinstance(slope, Tensor) or slope != 1:
        logits.mul_(slope)
    return losses


def _plain_cross_entropy_in_place(logits: Tensor, targets: Tensor) -> Tensor:
    logits.sub_(logits.amax(dim=1, keepdim=True))
    picked = logits.gather(1, targets[:, None])
    sums = exp_in_place(logits).sum(dim=1, keepdim=True)
    logits.div_(sums).scatter_add_(1, targets[:, None], torch.full_like(picked, -1))
    return (sums.log() - picked)[:, 0]


class _ChunkedLinearLoss(torch.autograd.Function):
    """Losses from a chunk of tokens at a time. Any part of the head may be trained."""

    @staticmethod
    def forward(
        ctx: AutogradContext,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,
        row_ids: Tensor | None,
        targets: Targets,
        options: LMHeadOptions,
        with_grad: bool,
    ) -> Tensor:
        head = LMHeadWeights(weight, bias, rows, row_ids)
        needs_grad = [with_grad and needed for needed in ctx.needs_input_grad[:4]]
        # The head's own gradient sums over the tokens, so it needs their weights first.
        ctx.runs_again = any(needs_grad[1:]) and not options.has_uniform_token_weights
        if ctx.runs_again:
            ctx.save_for_backward(hidden, weight, bias, rows, row_ids)
            ctx.targets, ctx.options, needs_grad = targets, options, [False] * 4
        losses, ctx.grads = _losses_and_gradients(hidden, targets, head, options, needs_grad)
        return losses

    @staticmethod
    def backward(ctx: AutogradContext, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        loss_weights = output_grads[0][:, None]
        if ctx.runs_again:
            hidden, *head = ctx.saved_tensors
            _, grads = _losses_and_gradients(
                hidden, ctx.targets, LMHeadWeights(*head), ctx.options, ctx.needs_input_grad, loss_weights
            )
        else:
            factors = (loss_weights, *[loss_weights[:1].sum()] * 3)
            grads = [it if it is None else it.mul_(by) for it, by in zip(ctx.grads, factors, strict=True)]
            ctx.grads = None
        return *grads, None, None, None, None


def _losses_and_gradients(
    hidden: Tensor,
    targets: Targets,
    head: LMHeadWeights,
    options: LMHeadOptions,
    needs_grad: Sequence[bool],
    loss_weights: Tensor | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Return each token's loss, and their weighted sum's gradients for hidden, weight, bias and rows."""
    weight, bias, rows, row_ids, _ = head
    hidden_grad, weight_grad, bias_grad, rows_grad = grads = [
        torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and is_needed else None
        for tensor, is_needed in zip((hidden, weight, bias, rows), needs_grad, strict=False)
    ]
    weight = _weight_for_matmul(weight, options.dtype)
    losses = hidden.new_zeros(len(hidden), dtype=torch.float32)
    for chunk in _split_range(len(hidden), options.chunk_tokens):
        inputs, wanted = hidden[chunk].to(options.dtype), targets[chunk]
        logits = _raw_logits(inputs, weight)
        step = len(logits) if options.loss is None else OTHER_LOSS_LOGITS // len(weight)
        step = _CACHED_LOGITS // len(weight) if logits.is_cpu else step
        for few in _split_range(len(logits), step):
            upcast = logits[few] if options.softmax else logits[few].float()
            if rows is not None:
                upcast[:, row_ids] = (inputs[few].float() @ rows.T).to(upcast.dtype)
            if bias is not None:
                upcast += bias
            losses[chunk][few] = cross_entropy_in_place(upcast, wanted[few], options)
            if loss_weights is not None:
                upcast *= loss_weights[chunk][few]
            if bias_grad is not None:
                bias_grad += upcast.sum(0, dtype=torch.float32)
            if rows_grad is not None:
                rows_grad += upcast[:, row_ids].float().T @ inputs[few].float()
            if rows is not None and row_ids is not None and hidden_grad is not None:
                hidden_grad[chunk][few] = upcast[:, row_ids].float() @ rows
                upcast.index_fill_(1, row_ids, 0)
            if upcast.dtype != logits.dtype:
                logits[few] = upcast
            del upcast
        del wanted
        if hidden_grad is not None:
            for part in _matmul_row_ranges(weight, logits.dtype):
                hidden_grad[chunk] += matmul(logits[:, part], weight[part].to(logits.dtype))
        if weight_grad is not None:
            for part in _split_range(len(weight), 32 * _UPCAST_ELEMENTS // weight.shape[1]):
                weight_grad[part] += matmul(logits[:, part].T, inputs)
        del logits
    return losses, grads


class _OnlineSoftmax(torch.autograd.Function):
    """Each target's logit and the logsumexp of all others, in one pass over the slices of a frozen head.

    The sum leaves out the target, so that neither the loss nor the gradient cancels away when the model is nearly
    sure of it. It leaves out the trainable rows too. A rank with no tokens still passes its slices on.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        hidden: Tensor,
        targets: Tensor,
        head: LMHeadWeights,
        options: LMHeadOptions,
        with_grad: bool,
    ) -> tuple[Tensor, Tensor]:
        with_grad = with_grad and ctx.needs_input_grad[0]
        inputs = hidden.to(options.dtype)
        target_logits = hidden.new_zeros(len(targets), 1, dtype=torch.float32)
        maxima = torch.full_like(target_logits, torch.finfo(torch.float32).min)
        sums = torch.zeros_like(target_logits)
        if with_grad:
            # The gradients of the two outputs: the target's row, and the softmax's mean of the other rows.
            row_sums = torch.zeros_like(hidden, dtype=torch.float32)
            target_rows = torch.zeros_like(inputs) if head.shards else head.weight.index_select(0, targets)

        for chunk, ids, rows in _vocabulary_tiles(head, len(targets), options.dtype):
            logits = matmul(inputs[chunk], rows.T).float()
            logits = _scale_and_cap(logits if head.bias is None else logits.add_(head.bias[ids]), options)
            slopes = _softcap_slope(logits, options.softcap) if with_grad and options.softcap else None

            offsets = targets[chunk, None] - ids.start
            columns = offsets.clamp(0, len(rows) - 1)
            has_target = columns == offsets
            picked = logits.gather(1, columns)
            target_logits[chunk].addcmul_(picked, has_target)
            logits.scatter_(1, columns, picked.masked_fill_(has_target, -torch.inf))
            if head.row_ids is not None:
                slice_ids = torch.arange(ids.start, ids.stop, device=logits.device)
                logits.masked_fill_((slice_ids[:, None] == head.row_ids).any(dim=1), -torch.inf)

            old_maxima = maxima[chunk]
            new_maxima = torch.maximum(old_maxima, logits.amax(dim=1, keepdim=True))
            rescale = (old_maxima - new_maxima).exp_()
            old_maxima.copy_(new_maxima)
            weights = exp_in_place(logits.sub_(new_maxima))
            sums[chunk].mul_(rescale).add_(weights.sum(dim=1, keepdim=True))
            if with_grad:
                weights = (weights if slopes is None else weights.mul_(slopes)).to(rows.dtype)
                torch.addcmul(matmul(weights, rows).float(), row_sums[chunk], rescale, out=row_sums[chunk])
                if head.shards:
                    target_rows[chunk].addcmul_(
                        rows.index_select(0, columns[:, 0]), has_target.to(rows.dtype)
                    )
            del logits, slopes, weights

        if with_grad:
            target_slopes = _softcap_slope(target_logits, options.softcap) if options.softcap else 1.0
            ctx.grads = target_rows, target_slopes, row_sums.div_(sums)
            ctx.logit_scale = options.logit_scale
        return target_logits[:, 0], (sums.log() + maxima)[:, 0]

    @staticmethod
    def backward(ctx: AutogradContext, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        target_grad, others_grad = (grad[:, None] * ctx.logit_scale for grad in output_grads)
        target_rows, target_slopes, mean_rows = ctx.grads
        ctx.grads = None
        hidden_grad = mean_rows.mul_(others_grad).addcmul_(target_rows, target_grad * target_slopes)
        return hidden_grad, None, None, None, None


def _vocabulary_tiles(
    head: LMHeadWeights, tokens: int, dtype: torch.dtype
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield a range of tokens, a range of token ids, and the head's rows for those ids in `dtype`."""
    local = ((ids, head.weight[ids]) for ids in _split_range(len(head.weight), SLICE_ROWS))
    for ids, rows in head.shards.slices() if head.shards else local:
        rows = rows.to(dtype)
        for chunk in _split_range(tokens, LOGITS_AT_A_TIME // len(rows) if head.shards else STREAMED_TOKENS):
            yield chunk, ids, rows


def _trainable_row_logits(hidden: Tensor, head: LMHeadWeights, options: LMHeadOptions) -> Tensor:
    assert head.rows is not None
    logits = (hidden @ head.rows.T.to(hidden.dtype)).float()
    return _scale_and_cap(logits if head.bias is None else logits + head.bias[head.row_ids], options)


def _weight_for_matmul(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast the whole weight to a 16-bit `dtype`. For float32 it stays as it is, and is upcast in parts."""
    return weight if dtype == torch.float32 else weight.to(dtype)


def _raw_logits(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return inputs @ weight.T, in the inputs' dtype."""
    parts = _matmul_row_ranges(weight, inputs.dtype)
    if len(parts) == 1:
        return matmul(inputs, weight.to(inputs.dtype).T)
    padding = 0 if inputs.is_cpu else -len(weight) % _ALIGNMENT
    logits = inputs.new_empty(len(inputs), len(weight) + padding)[:, : len(weight)]
    for part in parts:
        logits[:, part] = matmul(inputs, weight[part].to(inputs.dtype).T)
    return logits


def _matmul_row_ranges(weight: Tensor, dtype: torch.dtype) -> list[slice]:
    """Split the head's rows into the ranges that each go into one matmul."""
    if weight.dtype != dtype:
        return _split_range(len(weight), _UPCAST_ELEMENTS // weight.shape[1])
    aligned = len(weight) - len(weight) % _ALIGNMENT
    if weight.is_cpu or aligned == len(weight):
        return [slice(None)]
    return [slice(aligned), slice(aligned, None)]


def _scale_and_cap(logits: Tensor, options: LMHeadOptions) -> Tensor:
    logits = logits if options.logit_scale == 1 else logits * options.logit_scale
    return logits if options.softcap is None else (logits / options.softcap).tanh() * options.softcap


def _softcap_slope(capped_logits: Tensor, softcap: float) -> Tensor:
    return (capped_logits / softcap).square_().neg_().add_(1)


def exp_in_place(values: Tensor) -> Tensor:
    # MKL's exp takes four times as long as torch's own exp2.
    return values.mul_(_LOG2_E).exp2_() if values.is_cpu else values.exp_()


def _split_range(length: int, step: int) -> list[slice]:
    step = max(1, step)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
