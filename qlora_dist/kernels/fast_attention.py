"""Faster attention over packed sequences: blockwise on a CPU, and varlen or FlexAttention on a GPU.

Each `attend_*` takes and gives what `attend_per_segment` does.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from qlora_dist.kernels.attention import (
    AttentionOptions,
    SegmentRun,
    Segments,
    attend_with_shared_prefixes,
    repeat_kv_heads,
    to_device,
)
from qlora_dist.kernels.layers import AutogradContext

_QUERY_BLOCK_SIZE = 96
# A block keeps its weights for the backward pass if a query's take at most this. Others compute them again.
_SAVED_WEIGHT_BYTES = 640
# Past this many tokens torch's own CPU kernel is the faster in float32. In bfloat16, the blocks would have
# more shapes than oneDNN keeps kernels for.
_BLOCKWISE_MAX_LENGTH = {torch.float32: 1024, torch.bfloat16: 2048}

# In a trie most segments are shorter than this, and a matmul for each would cost more than its arithmetic.
_SHORT_SEGMENT, _FEWEST_IN_TRIE, _TRIE_BLOCK_SIZE = 8, 8, 48

VARLEN_SUPPORTS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters
"""Whether the kernel takes grouped heads. Else keys and values are repeated, as torch 2.11 needs them."""

_FLEX_BLOCK_SIZE = 128
FLEX_MIN_TOKENS = 2 * _FLEX_BLOCK_SIZE + 1
"""A shorter packed sequence has few scores, and would compile to a program of its own."""
# Past its limit of 8, torch would write all scores out. One model takes three programs or more.
_FLEX_RECOMPILE_LIMIT = 256


def supports_blockwise_attention(query: Tensor, segments: Segments, options: AttentionOptions) -> bool:
    """Whether `attend_blockwise` can compute this, and is the fastest way."""
    longest = max(segments.key_lengths)
    if options.needs_reference_kernel or longest > (options.window or longest):
        return False
    # On a tree, torch's kernel would need a mask and a second forward pass.
    return longest <= _BLOCKWISE_MAX_LENGTH[query.dtype] or (
        segments.shares_tokens and query.dtype == torch.float32
    )


def attend_blockwise(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Causal attention on a CPU, as matmuls over blocks of queries.

    torch's CPU kernel skips the masked half only in steps of 512 keys, repeats its work for each grouped head, and is
    no faster in bfloat16.
    """
    short = sum(length < _SHORT_SEGMENT for length in segments.lengths)
    if segments.shares_tokens and short >= _FEWEST_IN_TRIE and not torch.is_grad_enabled():
        return _attend_trie(query, key, value, segments, options.scale)
    return _BlockwiseAttention.apply(
        query, key.transpose(0, 1), value.transpose(0, 1), segments, options.scale
    )


def saved_attention_weight_count(length: int, itemsize: int) -> int:
    """Count the attention weights that each head saves for the backward pass of an example with no shared prefix."""
    most_keys = _SAVED_WEIGHT_BYTES // itemsize
    length = min(length, most_keys + _QUERY_BLOCK_SIZE)
    blocks = _query_blocks(slice(0, length), length)
    return sum((block.stop - block.start) * seen for block, seen in blocks if seen <= most_keys)


class _BlockwiseAttention(torch.autograd.Function):
    """The autograd function of `attend_blockwise`. Key and value are [heads, tokens, dim]."""

    @staticmethod
    def forward(
        ctx: AutogradContext, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
    ) -> Tensor:
        query = _group_query_heads(query, len(key))
        key = key.contiguous()
        value = value.contiguous()
        output = query.new_empty(query.shape[1], len(key), query.shape[2], value.shape[-1])
        kept = []
        for path in segments.paths:
            keys = _gather_spans(key, path)
            values = _gather_spans(value, path)
            for block, seen in _query_blocks(path[-1], keys.shape[1]):
                weights = _attention_weights(query[:, block], keys[:, :seen], scale)
                output[block] = _ungroup_query_heads(torch.bmm(weights, values[:, :seen]), block)
                kept += [weights] if seen * query.itemsize <= _SAVED_WEIGHT_BYTES else []
        ctx.save_for_backward(query, key, value, *kept)
        ctx.paths = segments.paths
        ctx.scale = scale
        return output.flatten(1, 2)

    @staticmethod
    def backward(ctx: AutogradContext, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        output_grad = _group_query_heads(output_grads[0], len(key))
        query_grad = torch.empty_like(query.transpose(0, 1), memory_format=torch.contiguous_format)
        key_grad, value_grad = (torch.zeros_like(it, dtype=torch.float32) for it in (key, value))
        for path in ctx.paths:
            keys = _gather_spans(key, path)
            values = _gather_spans(value, path)
            for block, seen in _query_blocks(path[-1], keys.shape[1]):
                queries = query[:, block]
                grad = output_grad[:, block].flatten(1, 2)
                is_kept = seen * query.itemsize <= _SAVED_WEIGHT_BYTES
                weights = kept.pop(0) if is_kept else _attention_weights(queries, keys[:, :seen], ctx.scale)
                weights_grad = torch.bmm(grad, values[:, :seen].mT)
                scores_grad = torch.ops.aten._softmax_backward_data(weights_grad, weights, -1, weights.dtype)
                unscaled = _ungroup_query_heads(torch.bmm(scores_grad, keys[:, :seen]), block)
                torch.mul(unscaled, ctx.scale, out=query_grad[block])
                spans = [*path[:-1], slice(path[-1].start, block.stop)]
                _add_to_spans(key_grad, spans, torch.bmm(scores_grad.mT, queries.flatten(1, 2)))
                _add_to_spans(value_grad, spans, torch.bmm(weights.mT, grad))
        return query_grad.flatten(1, 2), key_grad.mul_(ctx.scale), value_grad, None, None


def _attend_trie(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float) -> Tensor:
    """The blockwise forward pass for many short segments, of which neighbours share a masked matmul."""
    query = _group_query_heads(query, key.shape[1])
    key, value = (it.transpose(0, 1).contiguous() for it in (key, value))
    output = query.new_empty(query.shape[1], len(key), query.shape[2], value.shape[-1])
    long_paths, blocks = _trie_blocks(segments)
    for path in long_paths:
        keys, values = _gather_spans(key, path), _gather_spans(value, path)
        for block, seen in _query_blocks(path[-1], keys.shape[1]):
            weights = _attention_weights(query[:, block], keys[:, :seen], scale)
            output[block] = _ungroup_query_heads(torch.bmm(weights, values[:, :seen]), block)
    for block, key_index, bias in blocks:
        scores = torch.bmm(query[:, block].flatten(1, 2), key.index_select(1, key_index).mT).float()
        scores = torch.add(bias, scores.unflatten(1, (len(bias), -1)), alpha=scale).flatten(1, 2)
        weights = scores.softmax(-1).to(query.dtype)
        output[block] = _ungroup_query_heads(torch.bmm(weights, value.index_select(1, key_index)), block)
    return output.flatten(1, 2)


@functools.lru_cache(maxsize=1)
def _trie_blocks(segments: Segments) -> tuple[list[list[slice]], list[tuple[slice, Tensor, Tensor]]]:
    """The paths of the long segments; and blocks of the others, with their keys and masks [queries, 1, keys]."""
    order, last_descendant, _ = _token_tree_positions(segments)
    long_paths, blocks = [], []
    by_length = itertools.groupby(
        range(len(segments.paths)), lambda it: segments.lengths[it] > _TRIE_BLOCK_SIZE
    )
    for is_long, run in by_length:
        paths = [segments.paths[it] for it in run]
        if is_long:
            long_paths += paths
            continue
        for start in range(paths[0][-1].start, paths[-1][-1].stop, _TRIE_BLOCK_SIZE):
            stop = min(start + _TRIE_BLOCK_SIZE, paths[-1][-1].stop)
            own = order[start:stop, None]
            keys = np.flatnonzero((order[:stop] <= own.max()) & (own.min() <= last_descendant[:stop]))
            sees = (
                (order[keys] <= own)
                & (own <= last_descendant[keys])
                & (keys <= np.arange(start, stop)[:, None])
            )
            bias = torch.where(torch.from_numpy(sees)[:, None], 0.0, -torch.inf)
            blocks.append((slice(start, stop), torch.from_numpy(keys), bias))
    return long_paths, blocks


def _group_query_heads(tensor: Tensor, groups: int) -> Tensor:
    """Reshape [tokens, heads, dim] to [groups, tokens, heads of a group, dim], so that a group shares a matmul."""
    return tensor.unflatten(1, (groups, -1)).transpose(0, 1).contiguous()


def _ungroup_query_heads(product: Tensor, block: slice) -> Tensor:
    return product.unflatten(1, (block.stop - block.start, -1)).transpose(0, 1)


def _gather_spans(tensor: Tensor, spans: list[slice]) -> Tensor:
    return torch.cat([tensor[:, span] for span in spans], dim=1) if len(spans) > 1 else tensor[:, spans[0]]


def _add_to_spans(whole: Tensor, spans: list[slice], added: Tensor) -> None:
    for span, part in zip(spans, added.split([span.stop - span.start for span in spans], dim=1), strict=True):
        whole[:, span].add_(part)


def _query_blocks(own: slice, keys: int) -> Iterator[tuple[slice, int]]:
    """Yield blocks of a segment's queries, each with how many of the segment's `keys` its last query sees."""
    for start in range(own.start, own.stop, _QUERY_BLOCK_SIZE):
        stop = min(start + _QUERY_BLOCK_SIZE, own.stop)
        yield slice(start, stop), keys - (own.stop - stop)


def _attention_weights(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    _, count, heads, _ = queries.shape
    scores = torch.bmm(queries.flatten(1, 2), keys.mT).float().mul_(scale)
    scores[:, :, -count:].add_(_causal_block_mask(heads)[: count * heads, :count])
    return scores.softmax(-1).to(queries.dtype)


@functools.cache
def _causal_block_mask(heads: int) -> Tensor:
    return (
        torch.full((_QUERY_BLOCK_SIZE, _QUERY_BLOCK_SIZE), -torch.inf).triu(1).repeat_interleave(heads, dim=0)
    )


def supports_varlen_attention(query: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    """Whether `attend_varlen` takes this dtype, this head size and these options."""
    dim = query.shape[-1]
    has_head_size = dim == value.shape[-1] <= 256 and dim % 8 == 0
    return value.dtype != torch.float32 and has_head_size and not options.needs_reference_kernel


def attend_varlen(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Causal attention over many segments in one call of torch's varlen kernel, which is FlashAttention 2."""

    def attend(query: Tensor, key: Tensor, value: Tensor, run: SegmentRun) -> Tensor:
        keywords: dict = {"scale": options.scale, "window_size": ((options.window or 0) - 1, 0)}
        if VARLEN_SUPPORTS_GQA:
            keywords["enable_gqa"] = True
        else:
            key = repeat_kv_heads(key, query)
            value = repeat_kv_heads(value, query)
        output = varlen_attn(
            query, key, value, run.bounds[0], run.bounds[1], run.longest_query, run.longest_key, **keywords
        )
        assert isinstance(output, Tensor)
        return output

    if segments.shares_tokens:
        return attend_with_shared_prefixes(query, key, value, segments.merged_runs, attend)
    return attend(query, key, value, segments.merged_runs[0])


def supports_flex_attention(query: Tensor, options: AttentionOptions) -> bool:
    """Whether the layer has a soft cap, and asks for nothing else but a sliding window."""
    has_more = options.dropout or options.has_sinks or options.chunk or options.key_bias is not None
    return bool(options.softcap) and not has_more and len(query) >= FLEX_MIN_TOKENS


def attend_flex(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Soft-capped attention over a whole packed sequence or prefix tree, in one call of FlexAttention.

    No other fused kernel caps scores, so without it each example's square of scores is written out.
    """
    softcap = options.softcap
    assert softcap

    def cap(score: Tensor, _row: Tensor, _head: Tensor, _query: Tensor, _key: Tensor) -> Tensor:
        return torch.tanh(score / softcap) * softcap

    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    mask = flex_block_mask(segments, options.window, query.device)
    with (
        torch._dynamo.config.patch(recompile_limit=_FLEX_RECOMPILE_LIMIT),
        # The compiler tells programs apart by this setting, and training must get the one that was checked.
        torch.autocast(query.device.type, enabled=False, cache_enabled=False),
    ):
        output = compiled_flex_attention()(query, key, value, cap, mask, options.scale, enable_gqa=True)
    return output.squeeze(0).transpose(0, 1).contiguous()


@functools.cache
def compiled_flex_attention() -> Callable[..., Tensor]:
    return torch.compile(flex_attention)


@functools.lru_cache(maxsize=2)  # For a micro-batch's layers with a window, and those without.
def flex_block_mask(segments: Segments, window: int | None, device: torch.device) -> BlockMask:
    """Build FlexAttention's mask on the host: the key blocks that each query block needs, and the rule within."""
    tokens = sum(segments.lengths)
    order, last_descendant, positions = _token_tree_positions(segments)
    too_old = positions - (window or tokens)
    facts = np.pad(
        np.stack([order, last_descendant, positions, too_old]),
        ((0, 0), (0, -tokens % _FLEX_BLOCK_SIZE)),
        "edge",
    )
    ranks, last_ranks, places, forgotten = (to_device(it.astype(np.int32), device) for it in facts)

    def sees(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_on_path = (ranks[key] <= ranks[query]) & (ranks[query] <= last_ranks[key])
        return is_on_path & (key <= query) & (places[key] > forgotten[query])

    needed = _visible_key_blocks(segments, window or tokens)
    tables = needed.sum(axis=1), np.argsort(~needed, axis=1, kind="stable")
    counts, indices = (to_device(it.astype(np.int32)[None, None], device) for it in tables)
    return BlockMask.from_kv_blocks(
        counts, indices, BLOCK_SIZE=_FLEX_BLOCK_SIZE, mask_mod=sees, seq_lengths=(tokens, tokens)
    )


def _token_tree_positions(segments: Segments) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each token's segment's place in a depth-first walk, that of its last descendant, and its position."""
    paths = [[span.start for span in path] for path in segments.paths]
    places: dict[int, int] = {}
    last_descendants: dict[int, int] = {}
    for place, path in enumerate(sorted(paths)):
        places[path[-1]] = place
        last_descendants |= dict.fromkeys(path, place)
    ends = zip(segments.lengths, segments.key_lengths, strict=True)
    return (
        np.repeat([places[path[-1]] for path in paths], segments.lengths),
        np.repeat([last_descendants[path[-1]] for path in paths], segments.lengths),
        np.concatenate([np.arange(stop - length, stop) for length, stop in ends]),
    )


def _visible_key_blocks(segments: Segments, window: int) -> np.ndarray:
    """Return which key blocks each query block needs, as bool [query blocks, key blocks]."""
    count = -(-sum(segments.lengths) // _FLEX_BLOCK_SIZE)
    needed = np.zeros((count, count), dtype=bool)
    for segment, path in enumerate(segments.paths):
        own = path[-1]
        key_blocks = segments.positions(segment) // _FLEX_BLOCK_SIZE
        to_position = len(key_blocks) - own.stop
        for block in range(own.start // _FLEX_BLOCK_SIZE, -(-own.stop // _FLEX_BLOCK_SIZE)):
            first, stop = (
                max(own.start, block * _FLEX_BLOCK_SIZE),
                min(own.stop, (block + 1) * _FLEX_BLOCK_SIZE),
            )
            needed[block, key_blocks[max(0, first + to_position - window + 1) : stop + to_position]] = True
    return needed
