"""Attention over a packed row, offered to transformers under a name of its own."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from qlora_dist.model.towers import find_decoder
from qlora_dist.ops.attention import AttentionOptions, attend_to_past, attend_under_mask, with_sinks
from qlora_dist.ops.kernels import Kernels, attend
from qlora_dist.ops.key_cache import KeyCache
from qlora_dist.ops.segments import Segments
from qlora_dist.ops.two_way import TwoWaySpan, attend_two_way

# No mask function has the first name, so transformers builds no mask for it.
_PACKED = "qlora_dist_packed"
_ALIBI = "qlora_dist_alibi"


class Sharers(Protocol):
    """Ranks that each hold a part of the row."""

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        tokens: int,
        kernel: Callable[[Tensor, Tensor, Tensor], Tensor],
    ) -> Tensor: ...


@dataclass(frozen=True)
class Row:
    """What the layers must know of the micro-batch in a forward pass."""

    segments: Segments | list[int]
    """While generating, only how many tokens each padded row has so far."""
    needed: Tensor
    """The positions whose output is used."""
    kernels: Kernels
    cache: KeyCache | None = None
    sharers: Sharers | None = None
    """With them, `segments` are the whole row's, and `needed` counts within this rank's part."""
    two_way: Sequence[TwoWaySpan] = ()
    two_way_needs_window: bool = False
    """Whether only the layers with a window attend both ways."""


# Not every model hands extra arguments down to its layers.
ROW_IN_PASS: ContextVar[Row | None] = ContextVar("row", default=None)


@contextlib.contextmanager
def passing(row: Row | None) -> Iterator[None]:
    """Run the decoder, or some of its blocks again, on `row`."""
    token = ROW_IN_PASS.set(row)
    try:
        yield
    finally:
        ROW_IN_PASS.reset(token)


def current_row() -> Row:
    row = ROW_IN_PASS.get()
    assert row is not None, "A model on the fast step runs only inside `passing`."
    return row


def use_packed_attention(model: PreTrainedModel) -> None:
    # A wrapper may have given its decoder a copy of the config.
    for config in (model.config.get_text_config(), find_decoder(model).config):
        config._attn_implementation = _ALIBI if getattr(config, "alibi", False) else _PACKED


@torch.compiler.disable
def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [rows, heads, tokens, dim] each -> [rows, tokens, heads, dim]."""
    scale = scaling or query.shape[-1] ** -0.5
    config = getattr(module, "config", None)
    alibi = attention_mask if getattr(config, "alibi", False) else None
    # Llama 4 has chunks in the layers that rotate.
    chunk = getattr(config, "attention_chunk_size", None) if getattr(module, "use_rope", False) else None
    options = AttentionOptions(scale, sliding_window, softcap, dropout, alibi, s_aux is not None, chunk)
    row = current_row()
    if row.cache:
        if attention_mask is not alibi and attention_mask is not None:
            raise ValueError("its attention makes a mask of its own")
        if not row.cache.reads_prompts:
            return row.cache.attend(query, key, value, options, s_aux), None
        row.cache.store(key, value)
    if s_aux is not None:
        query = with_sinks(query, s_aux, scale)
    if attention_mask is not alibi and attention_mask is not None:
        if isinstance(row.segments, Segments) and len(row.segments.lengths) > 1:
            raise ValueError("its attention makes a mask of its own, which knows nothing of examples")
        return attend_under_mask(query, key, value, attention_mask, options), None
    kernel = functools.partial(_attend_in_row, row, options)
    if row.sharers and isinstance(row.segments, Segments):
        return row.sharers.attend(query, key, value, sum(row.segments.lengths), kernel), None
    return kernel(query, key, value), None


def _attend_in_row(row: Row, options: AttentionOptions, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if isinstance(row.segments, list):
        causal = attend_to_past(query, key, value, row.segments, options)
    else:
        causal = attend(query, key, value, row.segments, options, row.kernels)
    if row.two_way and (options.window or not row.two_way_needs_window):
        return attend_two_way(causal, query, key, value, row.two_way, options)
    return causal


def _open_mask(*_: object, dtype: torch.dtype, device: torch.device, **__: object) -> Tensor:
    """Falcon adds ALiBi to the mask. Given one that hides nothing, it passes on a bias for each key alone."""
    return torch.zeros(1, 1, 1, 1, dtype=dtype, device=device)


AttentionMaskInterface.register(_ALIBI, _open_mask)
AttentionInterface.register(_ALIBI, packed_attention)
AttentionInterface.register(_PACKED, packed_attention)
