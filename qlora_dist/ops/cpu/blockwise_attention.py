"""Causal attention on a CPU, as matrix products over blocks of queries.

torch's CPU kernel skips the masked half only in steps of 512 keys, repeats its work for each grouped head, and
is no faster in bfloat16.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_BLOCK = 96
# A block that sees at most this many keys keeps its weights for the backward pass. Others compute them again.
_KEPT_KEYS = 320


def attend_blockwise(
    query: Tensor, key: Tensor, value: Tensor, lengths: list[int], prefix: int, scale: float
) -> Tensor:
    """[heads, tokens, dim], with fewer heads in key and value -> [tokens, heads, dim].

    The row holds `prefix` shared tokens, then `lengths` tokens of each example.
    """
    return _Blockwise.apply(query, key, value, lengths, prefix, scale)


def kept_weights(length: int) -> int:
    """For each head, of an example with no shared prefix."""
    blocks = _blocks(slice(0, min(length, _KEPT_KEYS + _BLOCK)), 0)
    return sum((block.stop - block.start) * seen for block, seen in blocks if seen <= _KEPT_KEYS)


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, lengths: list[int], prefix: int, scale: float
    ) -> Tensor:
        query = _grouped(query.transpose(0, 1), len(key))
        key, value = key.contiguous(), value.contiguous()
        output = query.new_empty(query.shape[1], len(key), query.shape[2], value.shape[-1])
        kept = []
        for own, start in _examples(lengths, prefix):
            keys, values = _with_prefix(key, own, start), _with_prefix(value, own, start)
            for block, seen in _blocks(own, start):
                weights = _weights(query[:, block], keys[:, :seen], scale)
                output[block] = _ungrouped(torch.bmm(weights, values[:, :seen]), block)
                kept += [weights] if seen <= _KEPT_KEYS else []
        ctx.save_for_backward(query, key, value, *kept)
        ctx.row, ctx.scale = (lengths, prefix), scale
        return output.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        output_grad, scale = _grouped(output_grads[0], len(key)), ctx.scale
        query_grad = torch.empty_like(query.transpose(0, 1), memory_format=torch.contiguous_format)
        key_grad, value_grad = (torch.zeros_like(it, dtype=torch.float32) for it in (key, value))
        for own, start in _examples(*ctx.row):
            keys, values = _with_prefix(key, own, start), _with_prefix(value, own, start)
            for block, seen in _blocks(own, start):
                queries, grad, seen_keys = (
                    query[:, block],
                    output_grad[:, block].flatten(1, 2),
                    keys[:, :seen],
                )
                weights = kept.pop(0) if seen <= _KEPT_KEYS else _weights(queries, seen_keys, scale)
                weights_grad = torch.bmm(grad, values[:, :seen].mT)
                scores_grad = torch.ops.aten._softmax_backward_data(weights_grad, weights, -1, weights.dtype)
                torch.mul(_ungrouped(torch.bmm(scores_grad, seen_keys), block), scale, out=query_grad[block])
                for whole, part in (
                    (key_grad, torch.bmm(scores_grad.mT, queries.flatten(1, 2))),
                    (value_grad, torch.bmm(weights.mT, grad)),
                ):
                    whole[:, own.start : block.stop].add_(part[:, start:])
                    if start:
                        whole[:, :start].add_(part[:, :start])
        return query_grad.flatten(1, 2).transpose(0, 1), key_grad.mul_(scale), value_grad, None, None, None


def _grouped(tensor: Tensor, groups: int) -> Tensor:
    """[tokens, heads, dim] -> [groups, tokens, heads of a group, dim], so that a group's heads share a product."""
    return tensor.unflatten(1, (groups, -1)).transpose(0, 1).contiguous()


def _ungrouped(product: Tensor, block: slice) -> Tensor:
    return product.unflatten(1, (block.stop - block.start, -1)).transpose(0, 1)


def _examples(lengths: list[int], prefix: int) -> Iterator[tuple[slice, int]]:
    """Each run of queries, and how many tokens of the prefix come before it."""
    if prefix:
        yield slice(0, prefix), 0
    position = prefix
    for length in lengths:
        yield slice(position, position + length), prefix
        position += length


def _with_prefix(tensor: Tensor, own: slice, prefix: int) -> Tensor:
    return torch.cat([tensor[:, :prefix], tensor[:, own]], dim=1) if prefix else tensor[:, own]


def _blocks(own: slice, prefix: int) -> Iterator[tuple[slice, int]]:
    """Blocks of queries, each with the number of keys that its last query sees."""
    for start in range(own.start, own.stop, _BLOCK):
        stop = min(start + _BLOCK, own.stop)
        yield slice(start, stop), prefix + stop - own.start


def _weights(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    _, count, heads, _ = queries.shape
    scores = torch.bmm(queries.flatten(1, 2), keys.mT).float().mul_(scale)
    scores[:, :, -count:].add_(_future(heads)[: count * heads, :count])
    return scores.softmax(-1).to(queries.dtype)


@functools.cache
def _future(heads: int) -> Tensor:
    return torch.full((_BLOCK, _BLOCK), -torch.inf).triu(1).repeat_interleave(heads, dim=0)
