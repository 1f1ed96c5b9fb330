"""What is applied to a finished model: the fast step, compiling, and recomputation."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qlora_dist.model.fast import fused_layers
from qlora_dist.model.fast.attention import use_packed_attention
from qlora_dist.model.fast.embeddings import fuse_head, widen_embedding
from qlora_dist.model.skeleton import causal_lm, find_blocks


def use_fast_step(
    model: Any, dtype: torch.dtype, *, head_chunk_tokens: int, varlen: bool, fuse_lora: bool = True
) -> None:
    """Afterwards the decoder takes a packed row, and the head takes targets and gives their summed loss."""
    core = causal_lm(model)
    row = use_packed_attention(core, varlen=varlen)
    fused_layers.fuse_norms(core)
    if fuse_lora:
        fused_layers.fuse_adapters(core, dtype)
        fused_layers.fuse_attention(find_blocks(core), dtype)
        fused_layers.fuse_mlps(find_blocks(core), dtype, row)
    fuse_head(core, dtype, head_chunk_tokens)
    widen_embedding(core, dtype)


def compile_blocks(model: Any) -> None:
    """One program for all blocks and lengths. Only `forward` is replaced, so no tensor changes its name."""
    for block in find_blocks(model):
        block.forward = functools.partial(_with_open_length, torch.compile(block.forward, dynamic=True))


def _with_open_length(forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    # By default the compiler takes two sizes for one when they first happen to be equal, and starts again later.
    with torch.fx.experimental._config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        return forward(hidden, *args, **kwargs)


def recompute_blocks(model: Any, count: int, *, reentrant: bool) -> None:
    """Keep only the input of the first `count` blocks, and run them again in the backward pass."""
    for block in find_blocks(model)[:count]:
        block.forward = functools.partial(_recomputed, block.forward, reentrant)


def _recomputed(
    forward: Callable[..., Any], reentrant: bool, hidden: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(hidden, *args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), hidden, *args, use_reentrant=reentrant)
