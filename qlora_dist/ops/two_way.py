"""Attention in which a picture's tokens also see the later ones of that picture."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qlora_dist.ops.attention import AttentionOptions, repeat_heads


class TwoWaySpan(NamedTuple):
    row: int
    queries: slice
    keys: Tensor
    """Where in the row its example lies, from the first token to the span's last."""


def attend_two_way(
    causal: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Sequence[TwoWaySpan],
    options: AttentionOptions,
) -> Tensor:
    """Replace the spans in a `causal` result [rows, tokens, heads, dim]. The others are [rows, heads, tokens, dim].

    Only a picture's own outputs differ from causal ones, so every fast kernel still serves the rest.
    """
    if options.softcap or options.has_sinks:
        raise ValueError("two-way attention has neither a soft cap nor sinks")
    result = causal.clone()
    for row, queries, keys in spans:
        own = query[row : row + 1, :, queries].to(value.dtype)
        seen_keys, seen_values = (
            repeat_heads(it[row : row + 1].index_select(2, keys).to(value.dtype), own) for it in (key, value)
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
