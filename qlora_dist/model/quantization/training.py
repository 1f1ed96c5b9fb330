"""torchao's quantised training of the blocks' linear layers, never of the head."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PADDED_MODES = ("int8_mixed", "bitnet")
"""On a GPU these use torchao's Triton product, which tunes itself for many seconds at each new number of rows."""
_MOST_ELEMENTS = 2**31
"""Of a matrix in that product, whose offsets are int32."""


def padded_rows(rows: int) -> int:
    """The next of a few sizes: powers of two from 64 to 1,024, and then four sizes for each doubling."""
    power = max(64, 2 ** (rows - 1).bit_length())
    step = power if power <= 1024 else power // 8
    return -(-rows // step) * step


def train_quantized(
    block: nn.Module, layers: set[nn.Module], mode: str, dtype: torch.dtype, device: torch.device
) -> None:
    """For a block that is loaded and not yet sharded.

    Only `int8_weights` changes how a weight is held. The other modes keep plain float32 masters, which every
    strategy can shard and every checkpoint can store.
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
        layer.forward = functools.partial(_forward, layer, mode, dtype)  # type: ignore[method-assign]


def as_trained(weight: Tensor, mode: str, dtype: torch.dtype) -> Tensor:
    """The dense weight that the layer's products used. BitNet's master is only the source of a ternary one."""
    if mode != "bitnet":
        return weight
    from torchao.prototype.quantized_training.bitnet import get_bitnet_scale, quantize_bitnet_weight

    scale = get_bitnet_scale(weight.to(dtype))
    return quantize_bitnet_weight(weight.to(dtype), scale) * scale


@torch.compiler.disable
def _forward(layer: nn.Linear, mode: str, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    if mode not in PADDED_MODES or inputs.is_cpu:
        return _multiply(layer, mode, dtype, inputs)
    rows = inputs.shape[:-1].numel()
    # A power of two, so that padding never passes it.
    most_rows = _MOST_ELEMENTS >> (max(layer.in_features, layer.out_features) - 1).bit_length()
    if rows > most_rows:
        parts = [_forward(layer, mode, dtype, part) for part in inputs.reshape(rows, -1).split(most_rows)]
        return torch.cat(parts).view(*inputs.shape[:-1], -1)
    if padded_rows(rows) == rows:
        return _multiply(layer, mode, dtype, inputs)
    # Rows of zeros change no scale and no sum.
    padded = F.pad(inputs.to(dtype).reshape(rows, inputs.shape[-1]), (0, 0, 0, padded_rows(rows) - rows))
    return _multiply(layer, mode, dtype, padded)[:rows].view(*inputs.shape[:-1], -1)


def _multiply(layer: nn.Linear, mode: str, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    # torchao's functions ignore autocast in their backward pass, and view their inputs and gradients as matrices.
    with torch.autocast(inputs.device.type, enabled=False):
        inputs = inputs.to(dtype).contiguous()
        if mode == "int8_mixed":
            outputs = type(layer).forward(layer, inputs)
        else:
            weight = _AsBitNet.apply(layer.weight.to(dtype)) if mode == "bitnet" else layer.weight
            outputs = F.linear(inputs, weight, layer.bias)
    if outputs.requires_grad:
        outputs.register_hook(Tensor.contiguous)
    return outputs.to(dtype)


class _AsBitNet(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, weight: Tensor) -> Tensor:
        from torchao.prototype.quantized_training import BitNetTrainingLinearWeight

        return BitNetTrainingLinearWeight(weight.detach())

    @staticmethod
    def backward(ctx: object, *output_grads: Tensor) -> Tensor:
        return output_grads[0]
