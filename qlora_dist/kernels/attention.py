"""The layout of a packed sequence or prefix tree, and the reference implementation of attention over it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from qlora_dist.kernels.layers import AutogradContext

NO_PARENT = -1
MAX_PADDING_FRACTION = 0.25
"""The most padding in `padded_groups`, as a fraction of an example's length."""

# The fused kernels need a head size that is a multiple of this.
SINK_COLUMNS = 8


@dataclass(frozen=True)
class SegmentRun:
    """Consecutive segments whose attention is one call of a kernel."""

    queries: slice
    key_index: Tensor
    """[keys]: for one segment after another, the positions that it sees."""
    bounds: Tensor
    """[2, segments + 1], int32: where each segment's queries and keys start within the run."""
    longest_query: int
    longest_key: int


@dataclass(frozen=True)
class PaddedGroups:
    """A packed sequence's examples as a few batches, each padded on the right."""

    batches: list[Tensor]
    """[examples, longest] each: positions in the packed sequence."""
    unpad_index: Tensor
    """[tokens]: where each position lies once the batches are flattened and joined."""


class Segments:
    """The layout of a packed sequence or prefix tree: runs of tokens end to end, each after its parent.

    A token attends to its own segment and to its ancestors. A leaf and its ancestors make one example.
    """

    def __init__(self, lengths: Sequence[int], parents: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.paths: list[list[slice]] = []
        """For each segment, the spans that it attends to: its ancestors' from the root on, then its own."""
        for stop, length, parent in zip(itertools.accumulate(lengths), lengths, parents, strict=True):
            ancestors = [] if parent == NO_PARENT else self.paths[parent]
            self.paths.append([*ancestors, slice(stop - length, stop)])
        self.key_lengths = [sum(span.stop - span.start for span in path) for path in self.paths]
        self.shares_tokens = any(parent != NO_PARENT for parent in parents)
        self._device = device

    def positions(self, segment: int) -> np.ndarray:
        """Return where the tokens of the segment's ancestors, and its own, lie in the packed sequence."""
        return np.concatenate([np.arange(span.start, span.stop) for span in self.paths[segment]])

    @functools.cached_property
    def per_segment_runs(self) -> list[SegmentRun]:
        """One `SegmentRun` for each segment."""
        return [self._run(segment, segment + 1) for segment in range(len(self.lengths))]

    @functools.cached_property
    def merged_runs(self) -> list[SegmentRun]:
        """The fewest `SegmentRun`s of which none sees more keys than the packed sequence has tokens."""
        tokens = sum(self.lengths)
        starts = [0]
        keys = 0
        for segment, length in enumerate(self.key_lengths):
            if keys + length > tokens:
                starts.append(segment)
                keys = 0
            keys += length
        return [self._run(*ends) for ends in itertools.pairwise([*starts, len(self.lengths)])]

    @functools.cached_property
    def padded_groups(self) -> PaddedGroups:
        """The examples as padded batches of like length, for layers that can't take a packed sequence."""
        assert not self.shares_tokens
        groups: list[list[int]] = []
        for segment in sorted(range(len(self.lengths)), key=lambda segment: -self.lengths[segment]):
            if not groups or self.lengths[segment] * (1 + MAX_PADDING_FRACTION) < self.lengths[groups[-1][0]]:
                groups.append([])
            groups[-1].append(segment)
        batches = []
        unpad_index = np.empty(sum(self.lengths), dtype=np.int64)
        start = 0
        for group in groups:
            longest = self.lengths[group[0]]
            positions = [self.positions(segment) for segment in group]
            for own in positions:
                unpad_index[own] = np.arange(start, start + len(own))
                start += longest
            batches.append(np.stack([np.pad(own, (0, longest - len(own)), "edge") for own in positions]))
        return PaddedGroups(
            [to_device(it, self._device) for it in batches], to_device(unpad_index, self._device)
        )

    @functools.cached_property
    def segment_ids(self) -> Tensor:
        """Each position's segment, as int32 [1, tokens]."""
        numbers = np.arange(len(self.lengths), dtype=np.int32)
        return to_device(np.repeat(numbers, self.lengths)[None], self._device)

    def _run(self, first: int, stop: int) -> SegmentRun:
        queries = self.lengths[first:stop]
        keys = self.key_lengths[first:stop]
        key_index = np.concatenate([self.positions(segment) for segment in range(first, stop)])
        return SegmentRun(
            queries=slice(self.paths[first][-1].start, self.paths[stop - 1][-1].stop),
            key_index=to_device(key_index, self._device),
            bounds=to_device(np.cumsum([[0, *queries], [0, *keys]], axis=1, dtype=np.int32), self._device),
            longest_query=max(queries),
            longest_key=max(keys),
        )


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device's queue, as a copy from pageable memory would."""
    tensor = torch.as_tensor(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


AttendRun = Callable[[Tensor, Tensor, Tensor, SegmentRun], Tensor]


def attend_with_shared_prefixes(
    query: Tensor, key: Tensor, value: Tensor, runs: Sequence[SegmentRun], attend: AttendRun
) -> Tensor:
    """Attend over a prefix tree with a kernel that knows no trees. All tensors are [tokens, heads, dim].

    Such a kernel needs a copy of a shared prefix for each example. Those copies are made for one run of segments at a
    time and dropped, and the backward pass makes them again.
    """
    return _SharedPrefixAttention.apply(query, key, value, runs, attend)


class _SharedPrefixAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        runs: Sequence[SegmentRun],
        attend: AttendRun,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.runs = runs
        ctx.attend = attend
        return torch.cat([attend(*_gather_qkv(query, key, value, run), run) for run in runs])

    @staticmethod
    def backward(ctx: AutogradContext, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        query_grad = torch.empty_like(query)
        # In bfloat16, a sum over many examples would lose the later ones.
        key_grad, value_grad = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value))
        for run in ctx.runs:
            inputs = [tensor.detach().requires_grad_() for tensor in _gather_qkv(query, key, value, run)]
            with torch.enable_grad():
                output = ctx.attend(*inputs, run)
            grads = torch.autograd.grad(output, inputs, output_grads[0][run.queries])
            query_grad[run.queries] = grads[0]
            key_grad.index_add_(0, run.key_index, grads[1].float())
            value_grad.index_add_(0, run.key_index, grads[2].float())
        return query_grad, key_grad, value_grad, None, None


def _gather_qkv(query: Tensor, key: Tensor, value: Tensor, run: SegmentRun) -> tuple[Tensor, Tensor, Tensor]:
    return query[run.queries], key.index_select(0, run.key_index), value.index_select(0, run.key_index)


@dataclass(frozen=True)
class AttentionOptions:
    """A layer's variant of attention: its scale, sliding window, soft cap, dropout, ALiBi, sinks and chunks."""

    scale: float
    window: int | None = None
    """A token sees this many tokens, itself included."""
    softcap: float | None = None
    dropout: float = 0.0
    key_bias: Tensor | None = None
    """[1, heads, 1, tokens]: ALiBi, added to the scaled score by the key's position in its example."""
    has_sinks: bool = False
    """The query comes from `append_attention_sinks`."""
    chunk: int | None = None
    """An example is cut into parts of this many tokens, and a token sees only its own."""

    @property
    def needs_reference_kernel(self) -> bool:
        """Whether it asks for more than a sliding window, which only the reference implementation offers."""
        return bool(self.softcap or self.dropout or self.has_sinks or self.chunk) or self.key_bias is not None


def append_attention_sinks(query: Tensor, sinks: Tensor, scale: float) -> Tensor:
    """Extend the query [batch, heads, tokens, dim] by a column with each head's sink [heads].

    A sink is a score that takes weight from the keys and adds no value. One more key, which reads only the new
    column, has that score, so the fused kernels serve.
    """
    column = (sinks / scale).to(query.dtype)[:, None, None].expand(*query.shape[:3], 1)
    return F.pad(torch.cat([query, column], dim=-1), (0, SINK_COLUMNS - 1))


def attend_per_segment(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Causal attention by SDPA, one segment at a time: the reference implementation, for any device.

    All tensors are [tokens, heads, dim]. Key and value may have fewer heads.
    """

    def attend(query: Tensor, key: Tensor, value: Tensor, _run: SegmentRun | None = None) -> Tensor:
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        return _attend_one_sequence(query, key, value, options).squeeze(0).transpose(0, 1)

    if segments.shares_tokens:
        assert not options.dropout, "Examples with dropout share no tokens."
        return attend_with_shared_prefixes(query, key, value, segments.per_segment_runs, attend)
    examples = zip(*(tensor.split(segments.lengths) for tensor in (query, key, value)), strict=True)
    if options.softcap is None:
        outputs = [attend(*example) for example in examples]
    else:
        # No fused kernel caps scores, and the unfused ones are too large to keep for the backward pass.
        outputs = [checkpoint(attend, *example, use_reentrant=False) for example in examples]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous()


def attend_left_padded(
    query: Tensor, key: Tensor, value: Tensor, lengths: list[int], options: AttentionOptions
) -> Tensor:
    """Causal attention over a left-padded batch, for generation. Key and value have the past tokens too.

    [batch, heads, tokens, dim] each -> [batch, tokens, heads, dim].
    """
    if query.shape[2] == 1 and options.key_bias is None and not options.chunk:
        # Then a mask takes little room, and one call serves the whole batch.
        is_token = torch.arange(-key.shape[2], 0) >= -torch.tensor(lengths)[:, None, None, None]
        return attend_with_mask(query, key, value, to_device(is_token, query.device), options)
    output = value.new_zeros(*query.shape[:3], value.shape[-1])
    bias = options.key_bias
    alone = dataclasses.replace(options, key_bias=None if bias is None else bias[:1])
    for row, length in enumerate(lengths):
        own = (slice(row, row + 1), slice(None), slice(-length, None))
        output[own] = _attend_one_sequence(
            query[own].to(value.dtype), key[own].to(value.dtype), value[own], alone
        )
    return output.transpose(1, 2).contiguous()


def attend_with_mask(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions
) -> Tensor:
    """Attend under the model's own mask [batch, 1 or heads, queries, keys]. Shapes as in `attend_left_padded`."""
    bias = torch.where(mask, 0.0, torch.finfo(value.dtype).min) if mask.dtype == torch.bool else mask
    options = dataclasses.replace(options, key_bias=bias)
    return (
        _attend_one_sequence(query.to(value.dtype), key.to(value.dtype), value, options)
        .transpose(1, 2)
        .contiguous()
    )


def repeat_kv_heads(tensor: Tensor, query: Tensor) -> Tensor:
    """Give keys or values as many heads as the query has. The heads are the second dimension."""
    repeats = query.shape[1] // tensor.shape[1]
    return _materialize_kv_heads(tensor) if repeats == 1 else tensor.repeat_interleave(repeats, dim=1)


def _materialize_kv_heads(tensor: Tensor) -> Tensor:
    """Copy keys or values whose heads are one head expanded.

    Given such keys and values and no gradient, CUDA's memory-efficient kernel reads the mask's first row for a last
    block of one query (pytorch#191937).
    """
    is_expanded = tensor.ndim == 4 and tensor.stride(1) == 0
    return tensor.clone(memory_format=torch.contiguous_format) if is_expanded else tensor


class MaterializeKVHeadsMode(TorchFunctionMode):
    """A mode in which SDPA never gets expanded heads, which transformers makes of a single KV head."""

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            args = (*args[:1], *map(_materialize_kv_heads, args[1:3]), *args[3:])
            kwargs = kwargs | {
                it: _materialize_kv_heads(kwargs[it]) for it in kwargs.keys() & {"key", "value"}
            }
        return func(*args, **kwargs)


def _attend_one_sequence(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Attend within one example, [1, heads, tokens, dim], whose queries are its last positions."""
    keys = key.shape[2]
    if options.softcap is not None:
        assert not options.has_sinks
        scores = query @ repeat_kv_heads(key, query).mT * (options.scale / options.softcap)
        scores = scores.tanh() * options.softcap + _attention_bias(query, keys, options)
        weights = F.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), options.dropout)
        return weights @ repeat_kv_heads(value, query)
    is_plain = (
        query.shape[2] == keys
        and options.key_bias is None
        and keys <= (options.window or options.chunk or keys)
    )
    bias = None if is_plain else _attention_bias(query, keys, options)
    if not options.has_sinks:
        return _call_sdpa(query, key, value, bias, options)
    key, value = (F.pad(tensor, (0, SINK_COLUMNS, 1, 0)) for tensor in (key, value))
    key[:, :, 0, -SINK_COLUMNS].fill_(1)
    if bias is not None:
        return _call_sdpa(query, key, value, F.pad(bias, (1, 0)), options)[..., :-SINK_COLUMNS]
    # The causal kernel needs as many queries as keys.
    return _call_sdpa(F.pad(query, (0, 0, 1, 0)), key, value, None, options)[:, :, 1:, :-SINK_COLUMNS]


def _call_sdpa(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, options: AttentionOptions
) -> Tensor:
    """Call SDPA. It is causal, unless `bias` says what is masked."""
    if not query.is_cpu:
        # CUDA's memory-efficient kernel takes no grouped heads, and would give way to the unfused one.
        key = repeat_kv_heads(key, query)
        value = repeat_kv_heads(value, query)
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


def _attention_bias(query: Tensor, keys: int, options: AttentionOptions) -> Tensor:
    """Return the additive mask, with any ALiBi: [1, 1 or heads, queries, keys]."""
    positions = torch.arange(keys, device=query.device, dtype=torch.int32)
    distance = positions[keys - query.shape[2] :, None] - positions
    hidden = (distance < 0) | (distance >= (options.window or keys))
    if options.chunk:
        hidden |= positions[keys - query.shape[2] :, None] // options.chunk != positions // options.chunk
    bias = query.new_zeros(()) if options.key_bias is None else options.key_bias[..., :keys]
    return torch.where(hidden[None, None], -torch.inf, bias.to(query.dtype))


class BidirectionalSpan(NamedTuple):
    """An image's tokens, which also attend to the later tokens of that image."""

    row: int
    queries: slice
    keys: Tensor
    """Where in the sequence its example lies, from the first token to the span's last."""


def attend_bidirectional(
    causal: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Sequence[BidirectionalSpan],
    options: AttentionOptions,
) -> Tensor:
    """Replace the images' spans in a `causal` result [batch, tokens, heads, dim] by bidirectional attention.

    The other tensors are [batch, heads, tokens, dim]. Only an image's own outputs differ from causal ones, so every
    fused kernel still serves the rest.
    """
    if options.softcap or options.has_sinks:
        raise ValueError("two-way attention has neither a soft cap nor sinks")
    result = causal.clone()
    for row, queries, keys in spans:
        own = query[row : row + 1, :, queries].to(value.dtype)
        seen_keys, seen_values = (
            repeat_kv_heads(it[row : row + 1].index_select(2, keys).to(value.dtype), own)
            for it in (key, value)
        )
        mask = None
        if options.window and len(keys) > options.window:
            positions = torch.arange(len(keys), device=keys.device)
            mask = positions[-own.shape[2] :, None] - positions < options.window
        mixed = F.scaled_dot_product_attention(
            own, seen_keys, seen_values, mask, options.dropout, scale=options.scale
        )
        result[row, queries] = mixed[0].transpose(0, 1)
    return result
