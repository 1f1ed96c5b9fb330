"""A frozen head that no rank holds whole: its rows pass by a slice at a time, once in each direction."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from qlora_dist.ops.autograd import Context
from qlora_dist.ops.loss import Head, HeadOptions
from qlora_dist.ops.matmul import matmul

SLICE_ELEMENTS = 2**25
LOGITS_AT_A_TIME = 2**23


class Table(Protocol):
    """A [vocabulary, width] weight that several ranks hold between them. They all make the same calls."""

    def slices(self) -> Iterator[tuple[slice, Tensor]]:
        """Runs of token ids, each with its rows, which are good until the next."""

    def look_up(self, ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, width]"""


def sliced_log_probs(
    hidden: Tensor, targets: Tensor, table: Table, head: Head, options: HeadOptions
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
def sliced_logits(hidden: Tensor, table: Table, head: Head, options: HeadOptions) -> Tensor:
    """As `head_logits`."""
    with torch.autocast(hidden.device.type, enabled=False):
        logits = hidden.new_empty(len(hidden), len(head.weight), dtype=torch.float32)
        for ids, rows in table.slices():
            logits[:, ids] = _logits(hidden, rows.to(options.dtype), ids, head, options)
        if head.rows is not None:
            logits[:, head.row_ids] = _trained_logits(hidden, head, options)
        return logits


class _FrozenRows(torch.autograd.Function):
    """Each token's log-sum and its target's logit, as if the trained rows' tokens didn't exist."""

    @staticmethod
    def forward(
        ctx: Context, hidden: Tensor, targets: Tensor, table: Table, head: Head, options: HeadOptions
    ) -> tuple[Tensor, Tensor]:
        log_sums = hidden.new_full((len(hidden),), -torch.inf, dtype=torch.float32)
        picked = torch.zeros_like(log_sums)
        for chunk, ids, rows in _tiles(table, len(hidden), options):
            logits = _logits(hidden[chunk], rows, ids, head, options)
            columns, is_here = _find(targets[chunk], ids)
            picked[chunk] += (logits.gather(1, columns) * is_here)[:, 0]
            log_sums[chunk] = log_sums[chunk].logaddexp(_hide_trained(logits, ids, head).logsumexp(dim=1))
        ctx.save_for_backward(hidden, targets, log_sums)
        ctx.parts = table, head, options
        return log_sums, picked

    @staticmethod
    def backward(ctx: Context, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, targets, log_sums = ctx.saved_tensors
        table, head, options = ctx.parts
        sum_grad, picked_grad = (grad[:, None] for grad in output_grads)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        for chunk, ids, rows in _tiles(table, len(hidden), options):
            logits = _logits(hidden[chunk], rows, ids, head, options)
            slope = options.logit_scale * (1 - (logits / options.softcap).square() if options.softcap else 1)
            grad = _hide_trained(logits, ids, head).sub_(log_sums[chunk, None]).exp_().mul_(sum_grad[chunk])
            columns, is_here = _find(targets[chunk], ids)
            grad.scatter_add_(1, columns, picked_grad[chunk] * is_here).mul_(slope)
            hidden_grad[chunk] += matmul(grad.to(rows.dtype), rows)
        return hidden_grad, None, None, None, None


def _tiles(table: Table, tokens: int, options: HeadOptions) -> Iterator[tuple[slice, slice, Tensor]]:
    """Some tokens, some of the vocabulary, and its rows. A rank with no tokens still passes the slices on."""
    for ids, rows in table.slices():
        rows = rows.to(options.dtype)
        step = max(1, LOGITS_AT_A_TIME // len(rows))
        yield from ((slice(start, start + step), ids, rows) for start in range(0, tokens, step))


def _logits(hidden: Tensor, rows: Tensor, ids: slice, head: Head, options: HeadOptions) -> Tensor:
    logits = matmul(hidden.to(rows.dtype), rows.T).float()
    return _bend(logits if head.bias is None else logits.add_(head.bias[ids]), options)


def _trained_logits(hidden: Tensor, head: Head, options: HeadOptions) -> Tensor:
    assert head.rows is not None
    logits = (hidden @ head.rows.T.to(hidden.dtype)).float()
    return _bend(logits if head.bias is None else logits + head.bias[head.row_ids], options)


def _bend(logits: Tensor, options: HeadOptions) -> Tensor:
    logits = logits if options.logit_scale == 1 else logits * options.logit_scale
    return logits if options.softcap is None else (logits / options.softcap).tanh() * options.softcap


def _hide_trained(logits: Tensor, ids: slice, head: Head) -> Tensor:
    if head.row_ids is None:
        return logits
    own = torch.arange(ids.start, ids.stop, device=logits.device)
    return logits.masked_fill_((own[:, None] == head.row_ids).any(dim=1), -torch.inf)


def _find(targets: Tensor, ids: slice) -> tuple[Tensor, Tensor]:
    """[tokens, 1] each: a column of the slice, and whether that is the target's."""
    columns = targets[:, None] - ids.start
    within = columns.clamp(0, ids.stop - ids.start - 1)
    return within, within == columns
