"""Causal attention over examples that lie end to end in one row, each seeing only itself."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qlora_dist.ops.cpu.blockwise_attention import attend_blockwise

# Past this many tokens torch's own CPU kernel is the faster in float32. In bfloat16, the blocks would have
# more shapes than oneDNN keeps kernels for.
_BLOCKWISE_UP_TO = {torch.float32: 1024, torch.bfloat16: 2048}


class Segments:
    """The layout of a row: `prefix` tokens that all examples start with, once, then the rest of each."""

    def __init__(self, lengths: list[int], prefix: int, device: torch.device) -> None:
        self.lengths, self.prefix, self._device = lengths, prefix, device

    @property
    def query_lengths(self) -> list[int]:
        return [self.prefix, *self.lengths] if self.prefix else self.lengths

    @property
    def key_lengths(self) -> list[int]:
        return [self.prefix, *(self.prefix + own for own in self.lengths)] if self.prefix else self.lengths

    @functools.cached_property
    def bounds(self) -> Tensor:
        """[2, segments + 1]: where each segment's queries and keys start."""
        starts = [[0, *itertools.accumulate(sizes)] for sizes in (self.query_lengths, self.key_lengths)]
        return torch.tensor(starts, dtype=torch.int32).to(self._device, non_blocking=True)

    @functools.cached_property
    def key_index(self) -> Tensor:
        """The row's positions with the prefix put back before each example."""
        prefix, *rests = torch.arange(sum(self.query_lengths)).split(self.query_lengths)
        pieces = [prefix, *(piece for rest in rests for piece in (prefix, rest))]
        return torch.cat(pieces).to(self._device, non_blocking=True)


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window: int | None = None
    """A token sees this many tokens, itself included."""
    softcap: float | None = None
    dropout: float = 0.0
    key_bias: Tensor | None = None
    """[1, heads, 1, tokens]: ALiBi, added to the scaled score by the key's position in its example."""


def attend_per_example(
    query: Tensor, key: Tensor, value: Tensor, row: Segments, options: AttentionOptions
) -> Tensor:
    """[1, heads, tokens, dim] each, with fewer heads allowed in key and value -> [1, tokens, heads, dim]."""
    dtype = value.dtype
    on_cpu = query.device.type == "cpu"
    work_dtype = torch.float32 if on_cpu and dtype == torch.float16 else dtype
    if on_cpu and _suits_blocks(row, options, work_dtype):
        with torch.autocast("cpu", enabled=False):
            q, k, v = (tensor.squeeze(0).to(work_dtype) for tensor in (query, key, value))
            return attend_blockwise(q, k, v, row.lengths, row.prefix, options.scale)[None].to(dtype)
    queries, keys, values = (
        tensor.to(work_dtype).transpose(1, 2).split(row.query_lengths, dim=1)
        for tensor in (query, key, value)
    )
    outputs = []
    with torch.autocast(query.device.type, enabled=False):
        for index, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
            if row.prefix and index:
                k, v = torch.cat([keys[0], k], dim=1), torch.cat([values[0], v], dim=1)
            output = _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), options)
            outputs.append(output.transpose(1, 2))
    return (torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()).to(dtype)


def attend_to_past(
    query: Tensor, key: Tensor, value: Tensor, lengths: list[int], options: AttentionOptions
) -> Tensor:
    """While generating. A row for each example, padded on the left; key and value have the earlier tokens too."""
    output = value.new_zeros(*query.shape[:3], value.shape[-1])
    bias = options.key_bias
    alone = dataclasses.replace(options, key_bias=None if bias is None else bias[:1])
    for row, length in enumerate(lengths):
        own = (slice(row, row + 1), slice(None), slice(-length, None))
        output[own] = _attend(query[own].to(value.dtype), key[own].to(value.dtype), value[own], alone)
    return output.transpose(1, 2).contiguous()


def _suits_blocks(row: Segments, options: AttentionOptions, dtype: torch.dtype) -> bool:
    longest = max(row.key_lengths)
    is_plain = options.softcap is None and options.key_bias is None and not options.dropout
    return is_plain and longest <= min(options.window or longest, _BLOCKWISE_UP_TO[dtype])


def _attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """One example, whose queries are its last positions."""
    if options.softcap is not None:
        # No fused kernel caps scores, and the unfused ones are too large to keep for the backward pass.
        return checkpoint(_attend_capped, query, key, value, options, use_reentrant=False)
    keys = key.shape[2]
    is_plain = query.shape[2] == keys and options.key_bias is None and keys <= (options.window or keys)
    if query.device.type != "cpu":
        # CUDA's memory-efficient kernel takes no grouped heads, and would give way to the unfused one.
        key, value = _repeat_heads(key, query, dim=1), _repeat_heads(value, query, dim=1)
    return F.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=None if is_plain else _score_bias(query, keys, options),
        is_causal=is_plain,
        dropout_p=options.dropout,
        scale=options.scale,
        enable_gqa=key.shape[1] != query.shape[1],
    )


def _attend_capped(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    assert options.softcap is not None
    scores = query @ _repeat_heads(key, query, dim=1).mT * (options.scale / options.softcap)
    scores = scores.tanh() * options.softcap + _score_bias(query, key.shape[2], options)
    weights = F.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), options.dropout)
    return weights @ _repeat_heads(value, query, dim=1)


def _score_bias(query: Tensor, keys: int, options: AttentionOptions) -> Tensor:
    """[1, 1 or heads, queries, keys]"""
    positions = torch.arange(keys, device=query.device, dtype=torch.int32)
    distance = positions[keys - query.shape[2] :, None] - positions
    hidden = (distance < 0) | (distance >= (options.window or keys))
    bias = query.new_zeros(()) if options.key_bias is None else options.key_bias[..., :keys]
    return torch.where(hidden[None, None], -torch.inf, bias.to(query.dtype))


def fits_varlen_kernel(query: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    dim = query.shape[-1]
    has_extras = options.softcap is not None or options.key_bias is not None or options.dropout > 0
    return value.dtype != torch.float32 and dim == value.shape[-1] <= 256 and dim % 8 == 0 and not has_extras


def attend_varlen(
    query: Tensor, key: Tensor, value: Tensor, row: Segments, options: AttentionOptions
) -> Tensor:
    """The same as `attend_per_example`, in one call of CUDA's variable-length kernel."""
    from torch.nn.attention.varlen import varlen_attn

    q, k, v = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    if row.prefix:
        k, v = k.index_select(0, row.key_index), v.index_select(0, row.key_index)
    output = varlen_attn(
        q,
        _repeat_heads(k, q, dim=1),  # torch 2.11's kernel takes no grouped heads
        _repeat_heads(v, q, dim=1),
        row.bounds[0],
        row.bounds[1],
        max(row.query_lengths),
        max(row.key_lengths),
        scale=options.scale,
        window_size=(options.window - 1 if options.window else -1, 0),
    )
    assert isinstance(output, Tensor)
    return output[None]


def _repeat_heads(tensor: Tensor, query: Tensor, dim: int) -> Tensor:
    repeats = query.shape[dim] // tensor.shape[dim]
    return tensor if repeats == 1 else tensor.repeat_interleave(repeats, dim=dim)
