"""An int8 base: bitsandbytes' codes with a scale for each row, dequantised for each product.

bitsandbytes' own 8-bit layer also quantises the activations, by outliers that it finds across the batch. The
micro-batch would then change the run, and FSDP can't shard that layer. So only the weights are 8-bit here.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CHUNK_ELEMENTS = 2**22


@dataclass(frozen=True)
class Int8State:
    absmax: Tensor
    shape: torch.Size
    dtype: torch.dtype
    nested = False

    def dequantize(self, packed: Tensor) -> Tensor:
        codes = packed.detach().view(torch.int8).view(len(self.absmax), -1)
        return (codes * (self.absmax[:, None] / 127)).to(self.dtype).view(self.shape)


def quantize_int8(
    read: Callable[[int, int], Tensor], shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Int8State]:
    """The codes are viewed as `dtype`, like 4-bit ones, and must never be cast."""
    from bitsandbytes.functional import int8_vectorwise_quant

    width = shape[-1]
    step = max(1, _CHUNK_ELEMENTS // width) * width
    codes, scales = [], []
    for start in range(0, shape.numel(), step):
        rows = read(start, min(start + step, shape.numel())).view(-1, width)
        row_codes, row_scales, _ = int8_vectorwise_quant(rows.to(device, torch.float16))
        codes.append(row_codes.flatten())
        scales.append(row_scales)
    return torch.cat(codes).view(dtype).view(-1, 1), Int8State(torch.cat(scales).float(), shape, dtype)


class Int8Linear(nn.Module):
    def __init__(self, packed: Tensor, state: Int8State, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias, self.quant_state = nn.Parameter(packed, requires_grad=False), bias, state

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.quant_state.dequantize(self.weight), self.bias)
