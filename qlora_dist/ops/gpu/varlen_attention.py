"""Causal attention over many segments in one call of torch's variable-length kernel, which is FlashAttention 2."""

import inspect

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from qlora_dist.ops.attention import AttentionOptions, repeat_heads
from qlora_dist.ops.gathered_attention import attend_gathered
from qlora_dist.ops.segments import SegmentRun, Segments

TAKES_GROUPED_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters
"""Else keys and values are repeated for each query head, as torch 2.11 needs them."""


def fits_varlen(query: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    """Whether the kernel takes this type, this head size and these options."""
    dim = query.shape[-1]
    has_head_size = dim == value.shape[-1] <= 256 and dim % 8 == 0
    return value.dtype != torch.float32 and has_head_size and not options.has_extras


def attend_varlen(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """[tokens, heads, dim] each, with fewer heads allowed in key and value -> [tokens, heads, dim]."""

    def attend(query: Tensor, key: Tensor, value: Tensor, run: SegmentRun) -> Tensor:
        keywords: dict = {"scale": options.scale, "window_size": ((options.window or 0) - 1, 0)}
        if TAKES_GROUPED_HEADS:
            keywords["enable_gqa"] = True
        else:
            key = repeat_heads(key, query)
            value = repeat_heads(value, query)
        output = varlen_attn(
            query, key, value, run.bounds[0], run.bounds[1], run.longest_query, run.longest_key, **keywords
        )
        assert isinstance(output, Tensor)
        return output

    if segments.shares_tokens:
        return attend_gathered(query, key, value, segments.long_runs, attend)
    return attend(query, key, value, segments.long_runs[0])
