"""Causal attention on a CPU, as matrix products over blocks of queries.

torch's CPU kernel skips the masked half only in steps of 512 keys, repeats its work for each grouped head, and
is no faster in bfloat16.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from qlora_dist.ops.attention import AttentionOptions
from qlora_dist.ops.autograd import Context
from qlora_dist.ops.segments import Segments

_BLOCK = 96
# A block keeps its weights for the backward pass if a query's take at most this. Others compute them again.
_KEPT_BYTES = 640
# Past this many tokens torch's own CPU kernel is the faster in float32. In bfloat16, the blocks would have
# more shapes than oneDNN keeps kernels for.
_LONGEST = {torch.float32: 1024, torch.bfloat16: 2048}


def fits_blockwise(query: Tensor, segments: Segments, options: AttentionOptions) -> bool:
    """Whether blocks can compute this, and are the fastest way."""
    longest = max(segments.key_lengths)
    if options.has_extras or longest > (options.window or longest):
        return False
    # On a tree, torch's kernel would need a mask and a second forward pass.
    return longest <= _LONGEST[query.dtype] or (segments.shares_tokens and query.dtype == torch.float32)


def attend_blockwise(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """[tokens, heads, dim] each, with fewer heads allowed in key and value -> [tokens, heads, dim]."""
    return _Blockwise.apply(query, key.transpose(0, 1), value.transpose(0, 1), segments, options.scale)


def kept_weights(length: int, itemsize: int) -> int:
    """How many attention weights each head keeps of an example with no shared prefix."""
    most_keys = _KEPT_BYTES // itemsize
    length = min(length, most_keys + _BLOCK)
    blocks = _blocks(slice(0, length), length)
    return sum((block.stop - block.start) * seen for block, seen in blocks if seen <= most_keys)


class _Blockwise(torch.autograd.Function):
    """Key and value come heads first."""

    @staticmethod
    def forward(
        ctx: Context, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
    ) -> Tensor:
        query = _grouped(query, len(key))
        key = key.contiguous()
        value = value.contiguous()
        output = query.new_empty(query.shape[1], len(key), query.shape[2], value.shape[-1])
        kept = []
        for path in segments.paths:
            keys = _along(key, path)
            values = _along(value, path)
            for block, seen in _blocks(path[-1], keys.shape[1]):
                weights = _weights(query[:, block], keys[:, :seen], scale)
                output[block] = _ungrouped(torch.bmm(weights, values[:, :seen]), block)
                kept += [weights] if seen * query.itemsize <= _KEPT_BYTES else []
        ctx.save_for_backward(query, key, value, *kept)
        ctx.paths = segments.paths
        ctx.scale = scale
        return output.flatten(1, 2)

    @staticmethod
    def backward(ctx: Context, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        output_grad = _grouped(output_grads[0], len(key))
        query_grad = torch.empty_like(query.transpose(0, 1), memory_format=torch.contiguous_format)
        key_grad, value_grad = (torch.zeros_like(it, dtype=torch.float32) for it in (key, value))
        for path in ctx.paths:
            keys = _along(key, path)
            values = _along(value, path)
            for block, seen in _blocks(path[-1], keys.shape[1]):
                queries = query[:, block]
                grad = output_grad[:, block].flatten(1, 2)
                is_kept = seen * query.itemsize <= _KEPT_BYTES
                weights = kept.pop(0) if is_kept else _weights(queries, keys[:, :seen], ctx.scale)
                weights_grad = torch.bmm(grad, values[:, :seen].mT)
                scores_grad = torch.ops.aten._softmax_backward_data(weights_grad, weights, -1, weights.dtype)
                unscaled = _ungrouped(torch.bmm(scores_grad, keys[:, :seen]), block)
                torch.mul(unscaled, ctx.scale, out=query_grad[block])
                spans = [*path[:-1], slice(path[-1].start, block.stop)]
                _add_along(key_grad, spans, torch.bmm(scores_grad.mT, queries.flatten(1, 2)))
                _add_along(value_grad, spans, torch.bmm(weights.mT, grad))
        return query_grad.flatten(1, 2), key_grad.mul_(ctx.scale), value_grad, None, None


def _grouped(tensor: Tensor, groups: int) -> Tensor:
    """[tokens, heads, dim] -> [groups, tokens, heads of a group, dim], so that a group's heads share a product."""
    return tensor.unflatten(1, (groups, -1)).transpose(0, 1).contiguous()


def _ungrouped(product: Tensor, block: slice) -> Tensor:
    return product.unflatten(1, (block.stop - block.start, -1)).transpose(0, 1)


def _along(tensor: Tensor, spans: list[slice]) -> Tensor:
    return torch.cat([tensor[:, span] for span in spans], dim=1) if len(spans) > 1 else tensor[:, spans[0]]


def _add_along(whole: Tensor, spans: list[slice], added: Tensor) -> None:
    for span, part in zip(spans, added.split([span.stop - span.start for span in spans], dim=1), strict=True):
        whole[:, span].add_(part)


def _blocks(own: slice, keys: int) -> Iterator[tuple[slice, int]]:
    """Blocks of a segment's queries, each with how many of the segment's `keys` its last query sees."""
    for start in range(own.start, own.stop, _BLOCK):
        stop = min(start + _BLOCK, own.stop)
        yield slice(start, stop), keys - (own.stop - stop)


def _weights(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    _, count, heads, _ = queries.shape
    scores = torch.bmm(queries.flatten(1, 2), keys.mT).float().mul_(scale)
    scores[:, :, -count:].add_(_future(heads)[: count * heads, :count])
    return scores.softmax(-1).to(queries.dtype)


@functools.cache
def _future(heads: int) -> Tensor:
    return torch.full((_BLOCK, _BLOCK), -torch.inf).triu(1).repeat_interleave(heads, dim=0)
