"""Decides which weights are quantised and quantises them on all ranks together; also torchao's quantised training.

bitsandbytes is needed only where a weight really is quantised.
"""

import contextlib
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from qlora_dist.config.model import PREQUANTIZED_FORMATS, ModelSettings
from qlora_dist.errors import InputError
from qlora_dist.models.quant_formats import (
    BLOCK_SIZE,
    ReadRange,
    double_quantize_scales,
    quantize_4bit_blocks,
    view_bytes_as_float32,
)
from qlora_dist.models.skeleton import find_fused_experts, find_linear_layers
from qlora_dist.models.weight_files import checkpoint_quant_method, native_4bit_format, quantization_config
from qlora_dist.runtime.logs import log_only_errors

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

# bitsandbytes' optimizer kernels take a size as a 32-bit integer, and round it up to whole blocks.
BNB_MAX_OPTIMIZER_ELEMENTS = 2**31 - 2**16
_ZERO3_GROUP_ELEMENTS = 10**9
# On a CPU, quantising takes about 20 bytes of scratch for each element.
_CHUNK_ELEMENTS = 2**20
_GPU_CHUNK_ELEMENTS = 2**24

# Their parents multiply by the weight without calling the layer: in Mamba, and in Gemma 3n.
_UNQUANTIZABLE_SUFFIXES = (".dt_proj", ".correction_coefs", ".prediction_coefs")

PADDED_MODES = ("int8_mixed", "bitnet")
"""On a GPU these use torchao's Triton matmul, which tunes itself for many seconds at each new number of rows."""
_TRITON_MAX_ELEMENTS = 2**31
"""The largest matrix in that matmul, whose offsets are int32."""


class QuantizationGroup(Protocol):
    """The ranks that quantise a weight together."""

    @property
    def rank(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    def concatenate(self, tensor: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class SingleRankGroup:
    rank: int = 0
    world_size: int = 1

    def concatenate(self, tensor: Tensor) -> Tensor:
        return tensor


def quantizable_weight_names(model: PreTrainedModel) -> set[str]:
    """Return the names of the weights that a quantised run quantises, in a model without adapters."""
    tensors = {
        f"{name}.weight": layer.get_parameter("weight")
        for name, layer in find_linear_layers(model).items()
        if not name.endswith(_UNQUANTIZABLE_SUFFIXES)
    }
    # Eight 4-bit values fill one float32, as which they are held.
    return {name for name, tensor in (tensors | find_fused_experts(model)).items() if tensor.numel() % 8 == 0}


def stored_bnb_quant_type(config: PreTrainedConfig, settings: ModelSettings) -> str | None:
    """Return `nf4` or `fp4` for a bitsandbytes 4-bit checkpoint. Refuse a --quantization that doesn't fit the base."""
    if settings.quantization in PREQUANTIZED_FORMATS and settings.quantization != native_4bit_format(config):
        raise InputError(
            f"--quantization {settings.quantization} holds a base that ships so, and {settings.base_model} doesn't.",
            "Remove the flag.",
        )
    if checkpoint_quant_method(config, settings.base_model) != "bitsandbytes":
        return None
    if settings.quantization not in ("nf4", "fp4"):
        raise InputError(
            f"{settings.base_model} is stored in 4 bits, and --quantization is {settings.quantization}.",
            "Give the unquantised model, or train LoRA with --quantization nf4.",
        )
    return quantization_config(config).get("bnb_4bit_quant_type", "fp4")


def quantize(
    read: ReadRange,
    shape: torch.Size,
    kind: str,
    dtype: torch.dtype,
    device: torch.device,
    peers: QuantizationGroup,
) -> tuple[Tensor, "QuantState"]:
    """Quantise a weight to NF4 or FP4, bit for bit as bitsandbytes' double quantisation does on a CPU.

    Each rank reads and quantises an equal run of blocks, and all get the whole packed weight and its state.
    """
    blocks = -(-shape.numel() // BLOCK_SIZE)
    own_blocks = -(-blocks // peers.world_size)
    packed = torch.zeros(own_blocks * BLOCK_SIZE // 2, dtype=torch.uint8, device=device)
    scales = torch.zeros(own_blocks, dtype=torch.float32, device=device)
    first = peers.rank * own_blocks * BLOCK_SIZE
    last = min(first + own_blocks * BLOCK_SIZE, shape.numel())
    step = _CHUNK_ELEMENTS if device.type == "cpu" else _GPU_CHUNK_ELEMENTS
    # A whole expert is read to get at any part of it, so read in runs of at least one.
    run = max(step, -(-shape[1:].numel() // step) * step)
    for run_start in range(first, last, run):
        values = read(run_start, min(run_start + run, last))
        for index, chunk in enumerate(values.split(step)):
            offset = run_start - first + index * step
            codes, maxima = quantize_4bit_blocks(chunk.to(device, dtype), kind)
            packed.narrow(0, offset // 2, codes.numel()).copy_(codes)
            scales.narrow(0, offset // BLOCK_SIZE, len(maxima)).copy_(maxima)
    packed, scales = peers.concatenate(packed)[: shape.numel() // 2], peers.concatenate(scales)[:blocks]
    return view_bytes_as_float32(packed).view(-1, 1), double_quantize_scales(scales, shape, kind, dtype)


def use_32bit_optimizer_state(modules: list[nn.Embedding]) -> None:
    """Give embeddings 32-bit moments in bitsandbytes' optimizers. 8 bits serve their sparse gradients badly."""
    from bitsandbytes.optim import GlobalOptimManager

    for module in modules:
        GlobalOptimManager.get_instance().register_module_override(module, "weight", {"optim_bits": 32})


def check_bnb_optimizer_size(model: nn.Module, optim: str, zero_stage: int, world_size: int) -> None:
    """Refuse a model of which bitsandbytes' optimizer would get a tensor that its GPU kernels can't count."""
    sizes = [tensor.numel() for tensor in model.parameters() if tensor.requires_grad]
    largest = max(sizes)
    if zero_stage:
        # ZeRO steps a rank's share as one flat tensor. Stage 3 begins another once one has grown large.
        share = sum(sizes) // world_size
        largest = min(share, _ZERO3_GROUP_ELEMENTS + largest // world_size) if zero_stage == 3 else share
    if largest > BNB_MAX_OPTIMIZER_ELEMENTS:
        raise InputError(
            f"{optim} would step {largest:,} values at once,"
            f" and bitsandbytes counts only to {BNB_MAX_OPTIMIZER_ELEMENTS:,}.",
            "Use more ranks with --strategy zero3, or --optim adamw_torch_fused, whose state isn't paged or 8-bit.",
        )


def padded_row_count(rows: int) -> int:
    """Round up to one of a few sizes: powers of two from 64 to 1,024, and then four sizes for each doubling."""
    power = max(64, 2 ** (rows - 1).bit_length())
    step = power if power <= 1024 else power // 8
    return -(-rows // step) * step


def apply_quantized_training(
    block: nn.Module, layers: set[nn.Module], mode: str, dtype: torch.dtype, device: torch.device
) -> None:
    """Apply torchao's quantised training to `layers`, in a block that is loaded and not yet sharded.

    Only `int8_weights` changes how a weight is held. The other modes keep plain float32 masters, which every strategy
    can shard and every checkpoint can store.
    """
    from torchao.prototype import quantized_training as ao
    from torchao.quantization import quantize_

    for layer in (module for module in block.modules() if module in layers and isinstance(module, nn.Linear)):
        if mode == "int8_weights":
            layer.weight = nn.Parameter(
                ao.Int8QuantizedTrainingLinearWeight.from_float(layer.weight.to(device, dtype))
            )
        elif mode == "int8_mixed":
            quantize_(layer, ao.Int8MixedPrecisionTrainingConfig(module_swap=True))
        layer.forward = functools.partial(_quantized_training_forward, layer, mode, dtype)  # type: ignore[method-assign]


def effective_trained_weight(weight: Tensor, mode: str, dtype: torch.dtype) -> Tensor:
    """Return the dense weight that a layer's matmuls used. BitNet's master is only the source of a ternary one."""
    if mode != "bitnet":
        return weight
    from torchao.prototype.quantized_training.bitnet import get_bitnet_scale, quantize_bitnet_weight

    scale = get_bitnet_scale(weight.to(dtype))
    return quantize_bitnet_weight(weight.to(dtype), scale) * scale


@torch.compiler.disable
def _quantized_training_forward(layer: nn.Linear, mode: str, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    if mode not in PADDED_MODES or inputs.is_cpu:
        return _torchao_linear(layer, mode, dtype, inputs)
    rows = inputs.shape[:-1].numel()
    # A power of two, so that padding never passes it.
    most_rows = _TRITON_MAX_ELEMENTS >> (max(layer.in_features, layer.out_features) - 1).bit_length()
    if rows > most_rows:
        parts = [
            _quantized_training_forward(layer, mode, dtype, part)
            for part in inputs.reshape(rows, -1).split(most_rows)
        ]
        return torch.cat(parts).view(*inputs.shape[:-1], -1)
    if padded_row_count(rows) == rows:
        return _torchao_linear(layer, mode, dtype, inputs)
    # Rows of zeros change no scale and no sum.
    padded = F.pad(inputs.to(dtype).reshape(rows, inputs.shape[-1]), (0, 0, 0, padded_row_count(rows) - rows))
    return _torchao_linear(layer, mode, dtype, padded)[:rows].view(*inputs.shape[:-1], -1)


def _torchao_linear(layer: nn.Linear, mode: str, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    # torchao's functions ignore autocast in their backward pass, and view their inputs and gradients as matrices.
    with torch.autocast(inputs.device.type, enabled=False):
        inputs = inputs.to(dtype).contiguous()
        if mode == "int8_mixed":
            outputs = type(layer).forward(layer, inputs)
        else:
            weight = (
                _BitNetStraightThrough.apply(layer.weight.to(dtype)) if mode == "bitnet" else layer.weight
            )
            outputs = F.linear(inputs, weight, layer.bias)
    if outputs.requires_grad:
        outputs.register_hook(Tensor.contiguous)
    return outputs.to(dtype)


class _BitNetStraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, weight: Tensor) -> Tensor:
        from torchao.prototype.quantized_training import BitNetTrainingLinearWeight

        return BitNetTrainingLinearWeight(weight.detach())

    @staticmethod
    def backward(ctx: object, *output_grads: Tensor) -> Tensor:
        return output_grads[0]


def import_bitsandbytes_quietly() -> None:
    """Import it, if it is there, before peft does: it warns about a hub kernel that we don't use."""
    with log_only_errors(), contextlib.suppress(ImportError):
        import bitsandbytes  # noqa: F401
