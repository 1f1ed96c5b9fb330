"""A base that ships in 4 bits, held in its own codes. Rounding it again, to NF4, would save next to no memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qlora_dist.model.quantization.codes import as_shardable
from qlora_dist.model.quantization.int8 import Int8State

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
"""The values of MXFP4's and NVFP4's codes."""
INT4 = tuple(map(float, range(-8, 8)))


class Codes(NamedTuple):
    """Rows of a weight. A value is its code's entry in the table, less its group's zero, times its group's scale."""

    table: tuple[float, ...]
    pairs: Tensor
    """uint8 [rows, width / 2]. The low half of a byte comes first."""
    scales: Tensor
    """[rows, groups]. In uint8 they are exponents of 2."""
    zeros: Tensor | None = None
    """int8 [rows, groups]"""
    is_transposed: bool = False
    """Whether the model has each matrix's rows as its columns."""


@dataclass(frozen=True)
class TableState(Int8State):
    """It is used as an int8 state is. Its scales lie behind the codes, so they are sharded together.

    Here `steps` has the two values of each byte.
    """

    group: int
    scale_type: torch.dtype
    has_zeros: bool
    is_transposed: bool

    def dequantize(self, packed: Tensor, rows: range | None = None) -> Tensor:
        count, *inner = self.shape
        groups = self.shape.numel() // self.group
        sizes = [self.shape.numel() // 2, groups * self.scale_type.itemsize, groups * self.has_zeros]
        octets = packed.detach().view(torch.uint8).view(-1)[: sum(sizes)].split(sizes)
        part = slice(rows.start, rows.stop) if rows else slice(None)
        pairs, scales, zeros = (it.view(count, len(it) // count)[part].flatten() for it in octets)
        values = F.embedding(pairs.int(), self.steps).view(-1, self.group)
        if self.has_zeros:
            values -= zeros.view(torch.int8)[:, None]
        if self.scale_type == torch.uint8:
            # The exponent's own bits. No device can round that otherwise.
            scales = (scales.int() << 23).view(torch.float32)
        else:
            # A shard's bytes may begin anywhere in a gathered buffer.
            scales = scales.clone().view(self.scale_type)
        values *= scales[:, None]
        if self.is_transposed:
            return values.view(-1, inner[1], inner[0]).mT.contiguous()
        return values.view(-1, *inner)


def hold_codes(
    pieces: Iterable[Codes], shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, TableState]:
    """Return the bytes and the state of the weight whose rows these are, one piece after another."""
    first, *_ = pieces = list(pieces)
    parts = [it.pairs for it in pieces] + [it.scales for it in pieces]
    parts += [it.zeros for it in pieces if it.zeros is not None]
    size = sum(part.nbytes for part in parts)
    octets = torch.zeros(size + -size % 4, dtype=torch.uint8, device=device)
    for place, part in zip(octets[:size].split([it.nbytes for it in parts]), parts, strict=True):
        place.copy_(part.contiguous().view(-1).view(torch.uint8))
    table, each = torch.tensor(first.table, dtype=dtype), torch.arange(256)
    return as_shardable(octets).view(-1, 1), TableState(
        torch.stack([table[each % 16], table[each // 16]], dim=1).to(device),
        shape,
        dtype,
        2 * first.pairs.numel() // first.scales.numel(),
        first.scales.dtype,
        first.zeros is not None,
        first.is_transposed,
    )
