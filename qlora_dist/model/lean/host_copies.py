"""The blocks' inputs in host memory between the two passes. A second stream copies one while a block computes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class _Copy:
    on_host: Tensor
    on_device: Tensor | None
    earlier: "_Copy | None"
    """The input of the block before."""


class HostCopies:
    """All device memory belongs to the main stream, which waits for a copy before it frees or reads its tensor."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams = torch.get_device_module(device.type)
        self._side = self._streams.Stream()
        self._latest: _Copy | None = None

    @contextlib.contextmanager
    def keeping(self, hidden: Tensor, *, begins_pass: bool) -> Iterator[None]:
        """Within this, if autograd saves `hidden`, it goes to the host."""
        if begins_pass:
            self._wait_for_copies()
            self._latest = None
        # Autograd keeps the hooks, so they must not refer to the tensor.
        own = id(hidden)

        def pack(tensor: Tensor) -> Tensor | _Copy:
            return self._send(tensor.detach()) if id(tensor) == own else tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
            yield

    def _send(self, tensor: Tensor) -> _Copy:
        if self._latest:
            self._wait_for_copies()
            self._latest.on_device = None
        on_host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        self._copy(on_host, tensor)
        self._latest = _Copy(on_host, tensor, self._latest)
        return self._latest

    def _unpack(self, saved: Tensor | _Copy) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        tensor = self._fetch(saved)
        self._wait_for_copies()
        saved.on_device = None
        if saved.earlier:
            self._fetch(saved.earlier)
        return tensor

    def _fetch(self, saved: _Copy) -> Tensor:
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
