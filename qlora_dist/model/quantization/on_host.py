"""A base weight as a run's quantisation rounds it, worked out on the host by other code than the loader's.

The start-up check's reference computes with these.
"""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from qlora_dist.model.quantization.codes import ReadRange

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

LARGEST_LAYER = 2**30
"""In weights. The reference holds one layer at a time in float32, and leaves out a block with a larger one."""
_CHUNK_ELEMENTS = 2**20


def largest_layer(block: nn.Module) -> int:
    """The most weights of a block that are dense at once. Experts with transformers' interface run one by one."""
    return max(
        sum(
            tensor.shape[1:].numel() if hasattr(layer, "has_gate") else tensor.numel()
            for tensor in layer.parameters(recurse=False)
        )
        for layer in block.modules()
    )


def rounded(read: ReadRange, shape: torch.Size, kind: str, dtype: torch.dtype) -> ReadRange:
    """Return a reader of the rounded values, in float32. It holds no more than the 4-bit codes."""
    if kind == "int8":
        return functools.partial(_through_int8, read, shape[-1])
    from bitsandbytes import functional as bnb

    # One call would take about 20 bytes of scratch for each element. An expert is read whole for any part of it.
    run = -(-shape[1:].numel() // _CHUNK_ELEMENTS) * _CHUNK_ELEMENTS
    runs = (read(start, min(start + run, shape.numel())) for start in range(0, shape.numel(), run))
    chunks = (chunk.to(dtype) for values in runs for chunk in values.split(_CHUNK_ELEMENTS))
    parts = [bnb.quantize_4bit(chunk, blocksize=64, quant_type=kind) for chunk in chunks]
    state = parts[0][1]
    scales = torch.cat([it.absmax for _, it in parts])
    state.offset = scales.mean()
    state.absmax, state.state2 = bnb.quantize_blockwise(scales - state.offset, blocksize=256)
    state.nested = True
    return _four_bit_reader(torch.cat([codes for codes, _ in parts]), state)


def unpacked(codes: Tensor, parts: dict[str, Tensor]) -> ReadRange:
    """Likewise for a weight that the checkpoint holds in bitsandbytes' 4 bits."""
    from bitsandbytes import functional as bnb

    return _four_bit_reader(codes, bnb.QuantState.from_dict(parts, torch.device("cpu")))


def _four_bit_reader(codes: Tensor, state: "QuantState") -> ReadRange:
    from bitsandbytes import functional as bnb

    octets = codes.reshape(-1).view(torch.uint8)
    scales = (
        bnb.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    )
    size = state.blocksize

    def read(start: int, stop: int) -> Tensor:
        first, last = start // size, -(-stop // size)
        own = octets[first * size // 2 : last * size // 2, None]
        # As one row: with AVX-512, bitsandbytes takes the wrong scale for a block that lies across two.
        shape = torch.Size([1, 2 * len(own)])
        part = bnb.QuantState(
            scales[first:last].float(), shape, state.code, size, state.quant_type, torch.float32
        )
        return bnb.dequantize_4bit(own, part).view(-1)[start - first * size : stop - first * size]

    return read


def _through_int8(read: ReadRange, width: int, start: int, stop: int) -> Tensor:
    """For whole rows."""
    rows = read(start, stop).view(-1, width).half().float()
    largest = torch.linalg.vector_norm(rows, torch.inf, dim=1, keepdim=True)
    return rows.mul_(127 / largest).nan_to_num_().round_().mul_(largest / 127).view(-1)
