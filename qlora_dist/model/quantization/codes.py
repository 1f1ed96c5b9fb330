"""The 4-bit codes and their nested scales, the same on every device: those that bitsandbytes gives on a CPU.

Its GPU kernels round some of both otherwise, so a merge on a CPU wouldn't be into the base that was trained.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

ReadRange = Callable[[int, int], Tensor]
"""Gives the elements from one index to another of a flattened tensor."""

BLOCK_SIZE = 64
_NESTED_BLOCK_SIZE = 256
_SMALLEST_SCALE = 1e-38


def as_shardable(octets: Tensor) -> Tensor:
    """View bytes as flat float32, which every strategy shards and copies bit for bit. It must never be cast.

    FSDP1, and FSDP2 before torch 2.12, shard no integers. A 16-bit float won't do: CUDA copies those by way of
    float32, which gives all that look like a NaN one value.
    """
    return octets.reshape(-1).view(torch.float32)


def encode_blocks(values: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Return the codes of the flat `values`, two in a byte, and each block's largest magnitude.

    It runs where `values` are, in operations that every device must round alike.
    """
    from bitsandbytes import functional as bnb

    if values.numel() % BLOCK_SIZE:
        # A last block that isn't full is rounded by another rule. Few tensors have one.
        packed, state = bnb.quantize_4bit(values.cpu(), blocksize=BLOCK_SIZE, quant_type=kind)
        return packed.view(-1), state.absmax
    table = bnb.get_4bit_type(kind, device="cpu")
    ascending = table.argsort()
    borders = (table[ascending[1:]] + table[ascending[:-1]]) / 2
    blocks = values.view(-1, BLOCK_SIZE).float()
    scales = blocks.abs().amax(dim=1)
    scaled = blocks * scales.clamp(min=_SMALLEST_SCALE).reciprocal()[:, None]
    nearest = torch.bucketize(scaled.view(-1), borders.to(values.device), out_int32=True)
    pairs = ascending.to(values.device, torch.uint8)[nearest].view(-1, 2)
    return pairs[:, 0] * 16 + pairs[:, 1], scales


def nested_state(scales: Tensor, shape: torch.Size, kind: str, dtype: torch.dtype) -> "QuantState":
    """Quantise the blocks' scales to 8 bits. There is one for 64 weights, so the host can afford to."""
    from bitsandbytes import functional as bnb

    on_host = scales.cpu()
    mean = _mean_in_one_thread(on_host)
    small_scales, nested = bnb.quantize_blockwise(on_host - mean, blocksize=_NESTED_BLOCK_SIZE)
    table = bnb.get_4bit_type(kind, device="cpu")
    state = bnb.QuantState(small_scales, shape, table, BLOCK_SIZE, kind, dtype, offset=mean, state2=nested)
    state.to(scales.device)
    return state


def _mean_in_one_thread(values: Tensor) -> Tensor:
    """The order of summing, and so the last bit, would depend on the number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return values.mean()
    finally:
        torch.set_num_threads(threads)
