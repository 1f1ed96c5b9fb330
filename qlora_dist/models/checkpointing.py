"""Gradient checkpointing of blocks and of MLP tiles, with optional offload of their inputs to the host."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qlora_dist.models.attention import FORWARD_CONTEXT, ForwardContext, set_forward_context

MLP_NAMES = ("mlp", "feed_forward")
Forward = Callable[..., Tensor | tuple]


@dataclass
class _OffloadedActivation:
    on_host: Tensor
    on_device: Tensor | None
    earlier: "_OffloadedActivation | None"
    """The input of the block before."""


class ActivationOffloader:
    """All device memory belongs to the main stream, which waits for a copy before it frees or reads its tensor."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams = torch.get_device_module(device.type)
        self._side = self._streams.Stream()
        self._latest: _OffloadedActivation | None = None

    @contextlib.contextmanager
    def offloading(self, hidden: Tensor, *, begins_pass: bool) -> Iterator[None]:
        """Within this, if autograd saves `hidden`, it goes to the host."""
        if begins_pass:
            self._wait_for_copies()
            self._latest = None
        # Autograd keeps the hooks, so they must not refer to the tensor.
        own = id(hidden)

        def pack(tensor: Tensor) -> Tensor | _OffloadedActivation:
            return self._send(tensor.detach()) if id(tensor) == own else tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
            yield

    def _send(self, tensor: Tensor) -> _OffloadedActivation:
        if self._latest:
            self._wait_for_copies()
            self._latest.on_device = None
        on_host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        self._copy(on_host, tensor)
        self._latest = _OffloadedActivation(on_host, tensor, self._latest)
        return self._latest

    def _unpack(self, saved: Tensor | _OffloadedActivation) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        tensor = self._fetch(saved)
        self._wait_for_copies()
        saved.on_device = None
        if saved.earlier:
            self._fetch(saved.earlier)
        return tensor

    def _fetch(self, saved: _OffloadedActivation) -> Tensor:
        if saved.on_device is None:
            saved.on_device = torch.empty_like(saved.on_host, device=self._device, pin_memory=False)
            self._copy(saved.on_device, saved.on_host)
        return saved.on_device

    def _copy(self, target: Tensor, source: Tensor) -> None:
        self._side.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._side):
            target.copy_(source, non_blocking=True)

    def _wait_for_copies(self) -> None:
        self._streams.current_stream().wait_stream(self._side)


def checkpoint_blocks(blocks: Sequence[nn.Module], host: ActivationOffloader | None = None) -> None:
    """Keep only the input of each of `blocks`, with `host` in the host's memory."""
    for block in blocks:
        block.forward = functools.partial(_checkpointed_forward, block.forward, host, block is blocks[0])


def _tileable_layers(block: nn.Module) -> list[nn.Module]:
    """The MLP and the norms. If a model can run packed rows, these mix no positions."""
    return [
        layer for name, layer in block.named_children() if name in MLP_NAMES or "Norm" in type(layer).__name__
    ]


def tile_mlps_and_norms(blocks: Sequence[nn.Module], tokens: int) -> None:
    """Give those layers this many tokens at a time, so that only attention sees a whole example."""
    for block in blocks:
        for layer in _tileable_layers(block):
            layer.forward = functools.partial(_tiled_forward, layer.forward, tokens)


def _checkpointed_forward(
    forward: Forward,
    host: ActivationOffloader | None,
    is_first: bool,
    hidden: Tensor,
    *args: object,
    **kwargs: object,
) -> object:
    if not torch.is_grad_enabled():
        return forward(hidden, *args, **kwargs)
    on_this_row = functools.partial(_run_in_forward_context, FORWARD_CONTEXT.get(), forward, kwargs)
    with host.offloading(hidden, begins_pass=is_first) if host else contextlib.nullcontext():
        return checkpoint(on_this_row, hidden, *args, use_reentrant=False)


def _run_in_forward_context(
    row: ForwardContext | None, forward: Forward, kwargs: dict[str, object], *args: object
) -> Tensor | tuple:
    with set_forward_context(row):
        return forward(*args, **kwargs)


@torch.compiler.disable
def _tiled_forward(forward: Forward, tokens: int, *args: Tensor, **kwargs: object) -> Tensor | tuple:
    if kwargs or len(args) != 1 or args[0].ndim != 3 or args[0].shape[1] <= tokens:
        return forward(*args, **kwargs)
    # The row's own facts, such as which positions are needed, don't hold for a tile.
    on_tile = functools.partial(_run_in_forward_context, None, forward, {})
    results = [checkpoint(on_tile, tile, use_reentrant=False) for tile in args[0].split(tokens, dim=1)]
    if isinstance(results[0], Tensor):
        return torch.cat(results, dim=1)
    # The rest are a router's scores, which no objective uses.
    return torch.cat([result[0] for result in results], dim=1), *[None] * (len(results[0]) - 1)
