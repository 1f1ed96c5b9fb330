"""A frozen layer with its adapter, and the adapters of layers that share an input as their products take them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Layer(NamedTuple):
    weight: Callable[[], Tensor]
    """Gives the frozen [out, in] weight, dequantised. It reads the layer's parameter anew in each pass: under
    ZeRO-3 a view of its data, kept for the backward pass, would keep every gathered block alive."""
    bias: Tensor | None = None
    down: Tensor | None = None
    """[r, in], float32"""
    up: Tensor | None = None
    """[out, r], float32"""
    scale: float = 1.0


class Stack(NamedTuple):
    """In the compute type."""

    downs: Tensor
    """[all ranks, in], scaled: one product then serves every adapter that reads the same input."""
    ups: list[Tensor]


class Stacks:
    """Makes each stack when it is asked for or, while the adapters don't change, only once."""

    def __init__(self) -> None:
        self._kept: dict[tuple[int, ...], Stack] | None = None

    @contextlib.contextmanager
    def while_unchanged(self) -> Iterator[None]:
        """Only for adapters that each rank holds whole."""
        self._kept = {}
        try:
            yield
        finally:
            self._kept = None

    def of(self, layers: Sequence[Layer], dtype: torch.dtype) -> Stack:
        """Of those layers that have an adapter. At least one must."""
        if self._kept is None:
            return _stack(layers, dtype)
        key = tuple(id(layer.down) for layer in layers)
        if key not in self._kept:
            self._kept[key] = _stack(layers, dtype)
        return self._kept[key]


def adapter_tensors(layers: Sequence[Layer]) -> list[Tensor]:
    """For one layer after another, `down` and then `up`."""
    return [tensor for layer in layers for tensor in (layer.down, layer.up) if tensor is not None]


def adapter_scales(layers: Sequence[Layer]) -> list[float]:
    return [layer.scale for layer in layers if layer.down is not None]


@torch.no_grad()
def _stack(layers: Sequence[Layer], dtype: torch.dtype) -> Stack:
    """In two launches on a card, however many layers there are."""
    tensors = adapter_tensors(layers)
    downs, ups = tensors[::2], tensors[1::2]
    stacked = downs[0].new_empty(sum(map(len, downs)), downs[0].shape[1], dtype=dtype)
    targets = list(stacked.split([len(down) for down in downs]))
    sources = list(torch._foreach_mul(downs, adapter_scales(layers)))
    if ups[0].dtype != dtype:
        sources += ups
        ups = [torch.empty_like(up, dtype=dtype) for up in ups]
        targets += ups
    torch._foreach_copy_(targets, sources)
    return Stack(stacked, ups)
