"""Storage formats of quantised weights: NF4 and FP4 codes with their scales, int8, and 4-bit lookup tables.

Its GPU kernels round some of both otherwise, so a merge on a CPU wouldn't be into the base that was trained.

bitsandbytes' own 8-bit layer also quantises the activations, by outliers that it finds across the batch. The
micro-batch would then change the run, and FSDP can't shard that layer. So only the weights are 8-bit here.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

ReadRange = Callable[[int, int], Tensor]
"""Gives the elements from one index to another of a flattened tensor."""

BLOCK_SIZE = 64
_NESTED_BLOCK_SIZE = 256
_SMALLEST_SCALE = 1e-38

_CHUNK_ELEMENTS = 2**22

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
"""The values of MXFP4's and NVFP4's codes."""
INT4 = tuple(map(float, range(-8, 8)))


def view_bytes_as_float32(octets: Tensor) -> Tensor:
    """View bytes as flat float32, which every strategy shards and copies bit for bit. It must never be cast.

    FSDP1, and FSDP2 before torch 2.12, shard no integers. A 16-bit float won't do: CUDA copies those by way of
    float32, which gives all that look like a NaN one value.
    """
    return octets.reshape(-1).view(torch.float32)


def quantize_4bit_blocks(values: Tensor, kind: str) -> tuple[Tensor, Tensor]:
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


def double_quantize_scales(scales: Tensor, shape: torch.Size, kind: str, dtype: torch.dtype) -> "QuantState":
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
    return view_bytes_as_float32(torch.cat(codes)).view(-1, 1), Int8State(steps, shape, dtype)


class Int8Linear(nn.Module):
    def __init__(self, packed: Tensor, state: Int8State, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias, self.quant_state = nn.Parameter(packed, requires_grad=False), bias, state

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.quant_state.dequantize(self.weight), self.bias)


class Native4BitCodes(NamedTuple):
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
class Native4BitState(Int8State):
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


def pack_native_4bit(
    pieces: Iterable[Native4BitCodes], shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Native4BitState]:
    """Return the bytes and the state of the weight whose rows these are, one piece after another."""
    first, *_ = pieces = list(pieces)
    parts = [it.pairs for it in pieces] + [it.scales for it in pieces]
    parts += [it.zeros for it in pieces if it.zeros is not None]
    size = sum(part.nbytes for part in parts)
    octets = torch.zeros(size + -size % 4, dtype=torch.uint8, device=device)
    for place, part in zip(octets[:size].split([it.nbytes for it in parts]), parts, strict=True):
        place.copy_(part.contiguous().view(-1).view(torch.uint8))
    table, each = torch.tensor(first.table, dtype=dtype), torch.arange(256)
    return view_bytes_as_float32(octets).view(-1, 1), Native4BitState(
        torch.stack([table[each % 16], table[each // 16]], dim=1).to(device),
        shape,
        dtype,
        2 * first.pairs.numel() // first.scales.numel(),
        first.scales.dtype,
        first.zeros is not None,
        first.is_transposed,
    )


def make_quant_scales_shardable(unit: nn.Module) -> None:
    """For a loaded unit on the fast step. bitsandbytes' own layers can't run afterwards."""
    for module in unit.modules():
        own: dict[str, Any] = {"weight": module.quant_state} if hasattr(module, "quant_state") else {}
        for name, state in (own | getattr(module, "expert_states", {})).items():
            if isinstance(state, Int8State):
                continue  # It has only one for each row.
            octets = state.absmax.view(torch.uint8)
            packed = view_bytes_as_float32(F.pad(octets, (0, -len(octets) % 4)))
            module.register_parameter(f"{name}_scales", nn.Parameter(packed, requires_grad=False))
            state.absmax = state.absmax.new_empty(0)


def gathered_quant_state(
    module: nn.Module, name: str, state: "QuantState | Int8State"
) -> "QuantState | Int8State":
    """The state of `module`'s tensor `name`, with the scales that are gathered now. Don't keep it."""
    if isinstance(state, Int8State) or state.absmax.numel():
        return state
    whole = copy.copy(state)
    blocks = -(-state.shape.numel() // state.blocksize)
    whole.absmax = getattr(module, f"{name}_scales").detach().view(state.absmax.dtype)[:blocks]
    return whole
