"""int8 matmuls with a frozen weight: the reference implementation, and oneDNN's kernel for x86 CPUs.

Both factors are rotated along the axis that is summed over, in blocks of 64, which spreads outliers and leaves the
product as it is. Each row is then rounded with a scale of its own: one for each token, and one for each output channel.
The sums are integers, so no other token and no order of summing changes a token's result.
"""

import functools
import platform
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from qlora_dist.kernels.layers import Activation, matmul

ROTATION_BLOCK = 64
LARGEST_CODE = 127
SMALLEST_MAGNITUDE = 1e-30
"""Stands for the largest magnitude in a row of zeros."""

# What is rounded at a time stays in a core's caches through all its passes. With less, the calls' own cost shows.
_CPU_CHUNK_ELEMENTS = 2**18
_CHUNK_ELEMENTS = 2**24
# Bounds the float32 sums that stand beside a result.
_PRODUCT_ROWS = 1024
_UNSIGNED_ZERO = 128
_ROTATES_IN_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()

ThinFactors = tuple[Tensor, Tensor]
"""[tokens, rank] and [rank, out]: an adapter's product, which is added in the compute dtype."""


class Int8Matrix(NamedTuple):
    """Rotated and rounded rows. A row's values are its codes times its scale."""

    codes: Tensor
    """In the form that the kernels which made them multiply by."""
    scales: Tensor
    """float32 [rows]"""


class FourBitWeight(NamedTuple):
    """An NF4 or FP4 weight as it is stored."""

    pairs: Tensor
    """uint8 [out, in / 2]. The high half of a byte comes first."""
    scales: Tensor
    """float32, one for each 64 values."""
    table: Tensor
    """float32 [16]: each code's value."""


class FrozenWeight(Protocol):
    """A frozen [out, in] weight. Each call reads the layer's parameter anew."""

    @property
    def dtype(self) -> torch.dtype:
        """The compute dtype."""

    def dense(self) -> Tensor: ...

    def four_bit(self) -> FourBitWeight | None:
        """None if it is stored in another format."""


class RoundingGate(Protocol):
    """A gated MLP's activation(gate) * value, whose results are also rounded for the matmuls that follow."""

    def forward(self, gate: Tensor, value: Tensor) -> tuple[Tensor, Int8Matrix]: ...

    def backward(self, gate: Tensor, value: Tensor, grad: Tensor) -> Sequence[Int8Matrix]:
        """Overwrite `gate` and `value` with their gradients, and `grad` with the output. Return those two rounded."""


@functools.cache
def _rotation_signs(dtype: torch.dtype, device: torch.device) -> Tensor:
    """A symmetric Hadamard matrix of 1 and -1. Over 8 it is a rotation.

    Its rows all have one sum, so a block of equal values stays flat. Sylvester's matrix would make one spike of it.
    """
    four = torch.ones(4, 4, device="cpu") - 2 * torch.eye(4, device="cpu")
    return torch.kron(four, torch.kron(four, four)).to(device, dtype)


class Int8Kernels:
    """The reference implementation, for any device. It sums in float32, which is exact up to 2^24, and no faster."""

    is_accelerated = False

    def round_rows(self, rows: Tensor) -> Int8Matrix:
        """Rotate and round activations or their gradient, [tokens, width]. A row that isn't finite stays so."""
        return _rotate_and_round(rows, _largest_magnitudes)

    def round_weight(
        self, weight: FrozenWeight, *, transposed: bool, known_scales: Tensor | None = None
    ) -> Int8Matrix:
        """Rotate and round a weight for the forward pass or, `transposed`, the backward pass.

        `known_scales` are those of an earlier call, which save some kernels a pass.
        """
        dense = weight.dense()
        codes, scales = _rotate_and_round(dense.T if transposed else dense, _largest_pair_sums)
        del dense
        return Int8Matrix(self._pack(codes.bitwise_xor_(_UNSIGNED_ZERO).view(torch.int8)), scales)

    def product(
        self,
        rows: Int8Matrix,
        weight: Int8Matrix,
        dtype: torch.dtype,
        plus: Tensor | None = None,
        thin: ThinFactors | None = None,
    ) -> Tensor:
        """Return rows @ weight.T + plus + the `thin` product. `plus` is overwritten."""
        with torch.autocast(rows.scales.device.type, enabled=False):
            total = self._scaled_product(rows, weight, dtype, plus)
        return matmul(*thin, plus=total) if thin else total

    def rounding_gate(self, activation: Activation, gate: Tensor) -> RoundingGate | None:
        """None if no kernel computes a gated activation of this size and rounds it in one pass."""
        return None

    def _scaled_product(
        self, rows: Int8Matrix, weight: Int8Matrix, dtype: torch.dtype, plus: Tensor | None
    ) -> Tensor:
        count = len(rows.scales)
        if plus is None and dtype == torch.float32 and count:  # The sums themselves become the result.
            return self._scaled_sums(rows.codes, weight).mul_(rows.scales[:, None])
        total = rows.scales.new_empty(count, len(weight.scales), dtype=dtype) if plus is None else plus
        for start in range(0, count, _PRODUCT_ROWS):
            part = slice(start, start + _PRODUCT_ROWS)
            sums, scales = self._scaled_sums(rows.codes[part], weight), rows.scales[part, None]
            if plus is None:
                torch.mul(sums, scales, out=total[part])
            else:
                total[part].addcmul_(sums, scales)
        return total

    def _pack(self, codes: Tensor) -> Tensor:
        return codes

    def _scaled_sums(self, codes: Tensor, weight: Int8Matrix) -> Tensor:
        """float32 [tokens, out], with the weight's scales and not yet the tokens'."""
        signed = codes.float().sub_(_UNSIGNED_ZERO)
        channels = weight.codes.split(max(1, _CHUNK_ELEMENTS // codes.shape[1]))
        return torch.cat([signed @ it.float().T for it in channels], dim=1).mul_(weight.scales)


class OneDnnInt8Kernels(Int8Kernels):
    """oneDNN's integer matmul, which takes AMX, VNNI or AVX2, whichever the core has.

    `torch._int_mm` would be a plain loop without AVX-512, and lays the weight out anew in each call.
    """

    is_accelerated = True

    @staticmethod
    def is_available() -> bool:
        return torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")

    def _pack(self, codes: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_prepack(codes, [_PRODUCT_ROWS // 2, codes.shape[1]])

    def _scaled_sums(self, codes: Tensor, weight: Int8Matrix) -> Tensor:
        zero_points = torch.zeros_like(weight.scales, dtype=torch.long)
        operands = codes, 1.0, _UNSIGNED_ZERO, weight.codes, weight.scales, zero_points
        return torch.ops.onednn.qlinear_pointwise.default(
            *operands, None, 1.0, 0, torch.float32, "none", [], ""
        )


def _largest_magnitudes(rows: Tensor) -> Tensor:
    return rows.abs().amax(dim=1)


def _largest_pair_sums(rows: Tensor) -> Tensor:
    """Two neighbouring weights share the range of the codes, at the cost of half a bit.

    Without VNNI a core adds each two products in 16 bits, and would saturate. All devices round so, to give one run.
    """
    sizes = rows.abs().float()
    return (sizes[:, ::2] + sizes[:, 1::2]).amax(dim=1)


def _rotate_and_round(rows: Tensor, measure: Callable[[Tensor], Tensor]) -> Int8Matrix:
    """Return uint8 codes, in which 128 is zero. What `measure` finds in a rotated row becomes the largest code."""
    count, width = rows.shape
    # float16 might overflow in a rotated block.
    dtype = torch.bfloat16 if rows.dtype == torch.bfloat16 and _ROTATES_IN_BFLOAT16 else torch.float32
    signs = _rotation_signs(dtype, rows.device)
    codes = rows.new_empty(count, width, dtype=torch.uint8)
    largest = rows.new_empty(count, 1, dtype=torch.float32)
    # The cast to an integer then rounds down.
    offset = largest.new_full((1,), _UNSIGNED_ZERO + 0.5)
    # A transposed matrix is read by whole cache lines.
    least = 1 if rows.is_contiguous() else ROTATION_BLOCK
    step = max(least, (_CPU_CHUNK_ELEMENTS if rows.is_cpu else _CHUNK_ELEMENTS) // width)
    with torch.autocast(rows.device.type, enabled=False):
        for start in range(0, count, step):
            part = slice(start, start + step)
            # torch transposes in tiles only a matrix that has no gaps.
            own = rows[part] if rows.is_contiguous() else rows[part].T.contiguous().T.contiguous()
            rotated = matmul(own.to(dtype).view(-1, ROTATION_BLOCK), signs).view(-1, width)
            size = largest[part].copy_(measure(rotated)[:, None]).clamp_(min=SMALLEST_MAGNITUDE)
            # A CPU's cast from float32 to a byte has no vector form, and that to int32 has.
            codes[part] = rotated.float().mul_(LARGEST_CODE / size).add_(offset).int()
    return Int8Matrix(codes, largest.view(-1).div_(LARGEST_CODE * ROTATION_BLOCK**0.5))
