"""Soft-capped attention over a whole row, tree or not, in one call of torch's flex attention.

No other fused kernel caps scores, so without it each example's square of scores is written out.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from qlora_dist.ops.attention import AttentionOptions
from qlora_dist.ops.segments import Segments, to_device

_BLOCK = 128
SHORTEST_ROW = 2 * _BLOCK + 1
"""A shorter one has few scores, and would compile to a program of its own."""
# Past its limit of 8, torch would write all scores out. One model takes three programs or more.
_MOST_PROGRAMS = 256


def fits_flex(query: Tensor, options: AttentionOptions) -> bool:
    """Whether it caps scores, and asks for nothing else but a window."""
    has_more = options.dropout or options.has_sinks or options.chunk or options.key_bias is not None
    return bool(options.softcap) and not has_more and len(query) >= SHORTEST_ROW


def attend_flex(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """[tokens, heads, dim] each, with fewer heads allowed in key and value -> [tokens, heads, dim]."""
    softcap = options.softcap
    assert softcap

    def cap(score: Tensor, _row: Tensor, _head: Tensor, _query: Tensor, _key: Tensor) -> Tensor:
        return torch.tanh(score / softcap) * softcap

    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    mask = block_mask(segments, options.window, query.device)
    with (
        torch._dynamo.config.patch(recompile_limit=_MOST_PROGRAMS),
        # The compiler tells programs apart by this setting, and training must get the one that was checked.
        torch.autocast(query.device.type, enabled=False, cache_enabled=False),
    ):
        output = compiled_kernel()(query, key, value, cap, mask, options.scale, enable_gqa=True)
    return output.squeeze(0).transpose(0, 1).contiguous()


@functools.cache
def compiled_kernel() -> Callable[..., Tensor]:
    return torch.compile(flex_attention)


@functools.lru_cache(maxsize=2)  # For the row's layers with a window, and those without.
def block_mask(segments: Segments, window: int | None, device: torch.device) -> BlockMask:
    """Which blocks of keys each block of queries needs, worked out on the host, and the rule within them."""
    tokens = sum(segments.lengths)
    order, last_descendant, positions = _describe_tokens(segments)
    too_old = positions - (window or tokens)
    facts = np.pad(
        np.stack([order, last_descendant, positions, too_old]), ((0, 0), (0, -tokens % _BLOCK)), "edge"
    )
    ranks, last_ranks, places, forgotten = (to_device(it.astype(np.int32), device) for it in facts)

    def sees(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_on_path = (ranks[key] <= ranks[query]) & (ranks[query] <= last_ranks[key])
        return is_on_path & (key <= query) & (places[key] > forgotten[query])

    needed = _needed_blocks(segments, window or tokens)
    tables = needed.sum(axis=1), np.argsort(~needed, axis=1, kind="stable")
    counts, indices = (to_device(it.astype(np.int32)[None, None], device) for it in tables)
    return BlockMask.from_kv_blocks(
        counts, indices, BLOCK_SIZE=_BLOCK, mask_mod=sees, seq_lengths=(tokens, tokens)
    )


def _describe_tokens(segments: Segments) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each token: its segment's place in a depth-first walk, that of its last descendant, and its position."""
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


def _needed_blocks(segments: Segments, window: int) -> np.ndarray:
    """bool [blocks of queries, blocks of keys]"""
    count = -(-sum(segments.lengths) // _BLOCK)
    needed = np.zeros((count, count), dtype=bool)
    for segment, path in enumerate(segments.paths):
        own = path[-1]
        key_blocks = segments.positions(segment) // _BLOCK
        to_position = len(key_blocks) - own.stop
        for block in range(own.start // _BLOCK, -(-own.stop // _BLOCK)):
            first, stop = max(own.start, block * _BLOCK), min(own.stop, (block + 1) * _BLOCK)
            needed[block, key_blocks[max(0, first + to_position - window + 1) : stop + to_position]] = True
    return needed
