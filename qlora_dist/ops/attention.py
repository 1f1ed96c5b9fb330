"""Causal attention over a packed row by torch's general kernel, one segment at a time. It runs anywhere."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from qlora_dist.ops.gathered_attention import attend_gathered
from qlora_dist.ops.segments import SegmentRun, Segments, to_device

# The fused kernels need a head size that is a multiple of this.
SINK_COLUMNS = 8


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window: int | None = None
    """A token sees this many tokens, itself included."""
    softcap: float | None = None
    dropout: float = 0.0
    key_bias: Tensor | None = None
    """[1, heads, 1, tokens]: ALiBi, added to the scaled score by the key's position in its example."""
    has_sinks: bool = False
    """The query comes from `with_sinks`."""
    chunk: int | None = None
    """An example is cut into parts of this many tokens, and a token sees only its own."""

    @property
    def has_extras(self) -> bool:
        """Whether it asks for more than a window, which only the general kernel offers."""
        return bool(self.softcap or self.dropout or self.has_sinks or self.chunk) or self.key_bias is not None


def with_sinks(query: Tensor, sinks: Tensor, scale: float) -> Tensor:
    """Widen the query [rows, heads, tokens, dim] by each head's sink [heads].

    A sink is a score that takes weight from the keys and adds no value. One more key, which reads only the new
    column, has that score, so the fused kernels serve.
    """
    column = (sinks / scale).to(query.dtype)[:, None, None].expand(*query.shape[:3], 1)
    return F.pad(torch.cat([query, column], dim=-1), (0, SINK_COLUMNS - 1))


def attend_per_segment(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """[tokens, heads, dim] each, with fewer heads allowed in key and value -> [tokens, heads, dim]."""

    def attend(query: Tensor, key: Tensor, value: Tensor, _run: SegmentRun | None = None) -> Tensor:
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        return _attend(query, key, value, options).squeeze(0).transpose(0, 1)

    if segments.shares_tokens:
        assert not options.dropout, "Examples with dropout share no tokens."
        return attend_gathered(query, key, value, segments.single_runs, attend)
    examples = zip(*(tensor.split(segments.lengths) for tensor in (query, key, value)), strict=True)
    if options.softcap is None:
        outputs = [attend(*example) for example in examples]
    else:
        # No fused kernel caps scores, and the unfused ones are too large to keep for the backward pass.
        outputs = [checkpoint(attend, *example, use_reentrant=False) for example in examples]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous()


def attend_to_past(
    query: Tensor, key: Tensor, value: Tensor, lengths: list[int], options: AttentionOptions
) -> Tensor:
    """While generating: [rows, heads, tokens, dim], padded on the left -> [rows, tokens, heads, dim].

    Key and value have the earlier tokens too.
    """
    if query.shape[2] == 1 and options.key_bias is None and not options.chunk:
        # Then a mask takes little room, and one call serves all rows.
        is_token = torch.arange(-key.shape[2], 0) >= -torch.tensor(lengths)[:, None, None, None]
        return attend_under_mask(query, key, value, to_device(is_token, query.device), options)
    output = value.new_zeros(*query.shape[:3], value.shape[-1])
    bias = options.key_bias
    alone = dataclasses.replace(options, key_bias=None if bias is None else bias[:1])
    for row, length in enumerate(lengths):
        own = (slice(row, row + 1), slice(None), slice(-length, None))
        output[own] = _attend(query[own].to(value.dtype), key[own].to(value.dtype), value[own], alone)
    return output.transpose(1, 2).contiguous()


def attend_under_mask(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions
) -> Tensor:
    """For a model that says which pairs meet, by a mask [rows, 1 or heads, queries, keys]. Shapes as above."""
    bias = torch.where(mask, 0.0, torch.finfo(value.dtype).min) if mask.dtype == torch.bool else mask
    options = dataclasses.replace(options, key_bias=bias)
    return _attend(query.to(value.dtype), key.to(value.dtype), value, options).transpose(1, 2).contiguous()


def repeat_heads(tensor: Tensor, query: Tensor) -> Tensor:
    """Give keys or values as many heads as the query has. The heads are the second dimension."""
    repeats = query.shape[1] // tensor.shape[1]
    return _with_real_heads(tensor) if repeats == 1 else tensor.repeat_interleave(repeats, dim=1)


def _with_real_heads(tensor: Tensor) -> Tensor:
    """A copy, if the heads are one head expanded.

    Given such keys and values and no gradient, CUDA's memory-efficient kernel reads the mask's first row for a last
    block of one query (pytorch#191937).
    """
    is_expanded = tensor.ndim == 4 and tensor.stride(1) == 0
    return tensor.clone(memory_format=torch.contiguous_format) if is_expanded else tensor


class RealKeyHeads(TorchFunctionMode):
    """Within this mode no call of SDPA gets expanded heads, which transformers makes of a single key head."""

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            args = (*args[:1], *map(_with_real_heads, args[1:3]), *args[3:])
            kwargs = kwargs | {it: _with_real_heads(kwargs[it]) for it in kwargs.keys() & {"key", "value"}}
        return func(*args, **kwargs)


def _attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """One example, [1, heads, tokens, dim], whose queries are its last positions."""
    keys = key.shape[2]
    if options.softcap is not None:
        assert not options.has_sinks
        scores = query @ repeat_heads(key, query).mT * (options.scale / options.softcap)
        scores = scores.tanh() * options.softcap + _score_bias(query, keys, options)
        weights = F.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), options.dropout)
        return weights @ repeat_heads(value, query)
    is_plain = (
        query.shape[2] == keys
        and options.key_bias is None
        and keys <= (options.window or options.chunk or keys)
    )
    bias = None if is_plain else _score_bias(query, keys, options)
    if not options.has_sinks:
        return _fused(query, key, value, bias, options)
    key, value = (F.pad(tensor, (0, SINK_COLUMNS, 1, 0)) for tensor in (key, value))
    key[:, :, 0, -SINK_COLUMNS].fill_(1)
    if bias is not None:
        return _fused(query, key, value, F.pad(bias, (1, 0)), options)[..., :-SINK_COLUMNS]
    # The causal kernel needs as many queries as keys.
    return _fused(F.pad(query, (0, 0, 1, 0)), key, value, None, options)[:, :, 1:, :-SINK_COLUMNS]


def _fused(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, options: AttentionOptions
) -> Tensor:
    """Causal, unless `bias` says what is hidden."""
    if not query.is_cpu:
        # CUDA's memory-efficient kernel takes no grouped heads, and would give way to the unfused one.
        key = repeat_heads(key, query)
        value = repeat_heads(value, query)
    return F.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=bias,
        is_causal=bias is None,
        dropout_p=options.dropout,
        scale=options.scale,
        enable_gqa=key.shape[1] != query.shape[1],
    )


def _score_bias(query: Tensor, keys: int, options: AttentionOptions) -> Tensor:
    """[1, 1 or heads, queries, keys]"""
    positions = torch.arange(keys, device=query.device, dtype=torch.int32)
    distance = positions[keys - query.shape[2] :, None] - positions
    hidden = (distance < 0) | (distance >= (options.window or keys))
    if options.chunk:
        hidden |= positions[keys - query.shape[2] :, None] // options.chunk != positions // options.chunk
    bias = query.new_zeros(()) if options.key_bias is None else options.key_bias[..., :keys]
    return torch.where(hidden[None, None], -torch.inf, bias.to(query.dtype))
