"""Running a block, or tiles of its MLP and norms, again in the backward pass."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qlora_dist.model.fast.attention import ROW_IN_PASS, Row, passing
from qlora_dist.model.lean.host_copies import HostCopies

MLP_NAMES = ("mlp", "feed_forward")
Forward = Callable[..., Tensor | tuple]


def recompute_blocks(blocks: Sequence[nn.Module], host: HostCopies | None = None) -> None:
    """Keep only the input of each of `blocks`, with `host` in the host's memory."""
    for block in blocks:
        block.forward = functools.partial(_recomputed, block.forward, host, block is blocks[0])


def _tiled_layers(block: nn.Module) -> list[nn.Module]:
    """The MLP and the norms. If a model can run packed rows, these mix no positions."""
    return [
        layer for name, layer in block.named_children() if name in MLP_NAMES or "Norm" in type(layer).__name__
    ]


def tile_blocks(blocks: Sequence[nn.Module], tokens: int) -> None:
    """Give those layers this many tokens at a time, so that only attention sees a whole example."""
    for block in blocks:
        for layer in _tiled_layers(block):
            layer.forward = functools.partial(_tiled, layer.forward, tokens)


def _recomputed(
    forward: Forward, host: HostCopies | None, is_first: bool, hidden: Tensor, *args: object, **kwargs: object
) -> object:
    if not torch.is_grad_enabled():
        return forward(hidden, *args, **kwargs)
    on_this_row = functools.partial(_run_on, ROW_IN_PASS.get(), forward, kwargs)
    with host.keeping(hidden, begins_pass=is_first) if host else contextlib.nullcontext():
        return checkpoint(on_this_row, hidden, *args, use_reentrant=False)


def _run_on(row: Row | None, forward: Forward, kwargs: dict[str, object], *args: object) -> Tensor | tuple:
    with passing(row):
        return forward(*args, **kwargs)


@torch.compiler.disable
def _tiled(forward: Forward, tokens: int, *args: Tensor, **kwargs: object) -> Tensor | tuple:
    if kwargs or len(args) != 1 or args[0].ndim != 3 or args[0].shape[1] <= tokens:
        return forward(*args, **kwargs)
    # The row's own facts, such as which positions are needed, don't hold for a tile.
    on_tile = functools.partial(_run_on, None, forward, {})
    results = [checkpoint(on_tile, tile, use_reentrant=False) for tile in args[0].split(tokens, dim=1)]
    if isinstance(results[0], Tensor):
        return torch.cat(results, dim=1)
    # The rest are a router's scores, which no objective uses.
    return torch.cat([result[0] for result in results], dim=1), *[None] * (len(results[0]) - 1)
