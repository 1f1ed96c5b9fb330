"""An int8 base: bitsandbytes' codes with a scale for each row, dequantised for each product.

bitsandbytes' own 8-bit layer also quantises the activations, by outliers that it finds across the batch. The
micro-batch would then change the run, and FSDP can't shard that layer. So only the weights are 8-bit here.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qlora_dist.model.quantization.codes import as_shardable

_CHUNK_ELEMENTS = 2**22


@dataclass(frozen=True)
class Int8State:
    steps: Tensor
    """For each row, the value of the code 1."""
    shape: torch.Size
    dtype: torch.dtype

    def dequantize(self, packed: Tensor, rows: range | None = None) -> Tensor:
        """`rows` count along the first dimension."""
        part = slice(rows.start, rows.stop) if rows else slice(None)
        codes = packed.detach().view(torch.int8).view(self.shape)[part]
        return (codes * self.steps.view(*self.shape[:-1], 1)[part]).to(self.dtype)


def quantize_int8(
    read: Callable[[int, int], Tensor], shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Int8State]:
    """Return the codes that bitsandbytes gives on a CPU, on any device. Its CUDA kernel rounds otherwise."""
    width = shape[-1]
    chunk = max(1, _CHUNK_ELEMENTS // width) * width
    codes, maxima = [], []
    for start in range(0, shape.numel(), chunk):
        rows = read(start, min(start + chunk, shape.numel())).view(-1, width).to(device, torch.float16)
        maxima.append(rows.abs().amax(dim=1).float())
        scaled = rows * (maxima[-1].reciprocal() * 127)[:, None]
        codes.append(scaled.nan_to_num().round().to(torch.int8).flatten())
    # On the host: CUDA divides by a number by multiplying with its reciprocal, which may change the last bit.
    steps = (torch.cat(maxima).cpu() / 127).to(device)
    return as_shardable(torch.cat(codes)).view(-1, 1), Int8State(steps, shape, dtype)


class Int8Linear(nn.Module):
    def __init__(self, packed: Tensor, state: Int8State, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias, self.quant_state = nn.Parameter(packed, requires_grad=False), bias, state

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.quant_state.dequantize(self.weight), self.bias)
