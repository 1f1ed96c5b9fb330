"""The start-up checks of the int8 kernels, before a weight is read: their results and their speed, at real sizes."""

import collections
import functools
import logging
import math
import time
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from qlora_dist.kernels.int8 import Int8Kernels
from qlora_dist.kernels.layers import Activation
from qlora_dist.kernels.lora import LoraWeights, gated_mlp
from qlora_dist.kernels.registry import Kernels, choose_gated_activation
from qlora_dist.models.base_matmul import BaseMatmul, fits_int8_matmul
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.patching import mlp_activation
from qlora_dist.models.quant_formats import (
    BLOCK_SIZE,
    DequantCacheLevel,
    dense_weight,
    double_quantize_scales,
    quantized_linear,
    view_bytes_as_float32,
)
from qlora_dist.models.skeleton import find_linear_layers
from qlora_dist.runtime.logs import summarize_error

logger = logging.getLogger(__name__)

# More than one tile of the matmul, and no whole number of them.
_CHECKED_TOKENS = 131
# Rounding random values costs about 0.01 in each matmul, and an MLP's two passes chain several.
_TOKEN_TOLERANCE = 0.12
_RANK = 16
# The arithmetics take turns, so that a busy moment slows both. The first round of a turn fills the cache.
_TIMED_TURNS, _ROUNDS_IN_A_TURN = 2, 2
# A CPU's kernels are the same for all sizes, and no faster past this.
_WIDEST_ON_A_CPU = 4096


def int8_layer_shapes(meta_model: MetaModel) -> list[torch.Size]:
    """List the shape of each linear layer that --base_matmul int8 applies to."""
    layers = find_linear_layers(meta_model.bare).items()
    shapes = (
        it.get_parameter("weight").shape
        for name, it in layers
        if f"{name}.weight" in meta_model.storage.quantized
    )
    return list(filter(fits_int8_matmul, shapes))


class TrialMLP:
    """A gated MLP with adapters on random NF4 weights, which calls every int8 kernel in both passes."""

    def __init__(self, sides: tuple[int, int], meta_model: MetaModel, device: torch.device) -> None:
        self._width, inner = sides
        self._dtype, self._device = meta_model.storage.compute, device
        self._kernels: Kernels = meta_model.kernels
        self._activation: Activation = next(
            filter(None, map(mlp_activation, meta_model.bare.modules())), "silu"
        )
        self._generator = torch.Generator().manual_seed(0)
        shapes = [torch.Size(it) for it in ((inner, self._width), (inner, self._width), (self._width, inner))]
        self._layers = nn.ModuleList(map(self._random_layer, shapes))
        self._adapters = [
            (self._random(_RANK, width) / width**0.5, self._random(height, _RANK) / _RANK)
            for height, width in shapes
        ]
        self._base_matmul = BaseMatmul()

    def select(self, kernels: Int8Kernels | None, kept: DequantCacheLevel = "nothing") -> None:
        self._base_matmul.select(kernels, self._layers, kept)

    def inputs(self, tokens: int) -> list[Tensor]:
        """Make an input and its output's gradient."""
        return [self._random(tokens, self._width).to(self._dtype) for _ in range(2)]

    def run(self, inputs: Tensor, output_grad: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, and the input's gradient."""
        inputs = inputs.detach().requires_grad_()
        layers = [
            LoraWeights(
                functools.partial(dense_weight, layer, self._dtype),
                None,
                *adapter,
                int8=self._base_matmul.int8_layer(layer, self._dtype),
            )
            for layer, adapter in zip(self._layers, self._adapters, strict=True)
        ]
        output = gated_mlp(inputs, layers, choose_gated_activation(self._activation, inputs, self._kernels))
        return output.detach(), torch.autograd.grad(output, inputs, output_grad)[0]

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device)

    def _random_layer(self, shape: torch.Size) -> nn.Module:
        words = torch.randint(-(2**63), 2**63 - 1, (shape.numel() // 16,), generator=self._generator)
        scales = (1 + torch.rand(shape.numel() // BLOCK_SIZE, generator=self._generator)) / shape[1] ** 0.5
        state = double_quantize_scales(scales.to(self._device), shape, "nf4", self._dtype)
        return quantized_linear(view_bytes_as_float32(words.to(self._device)).view(-1, 1), state, None)


def _trials(meta_model: MetaModel, device: torch.device) -> Iterator[tuple[TrialMLP, int]]:
    """Yield a trial for each size of layer, with the number of layers that it stands for."""
    widest = _WIDEST_ON_A_CPU if device.type == "cpu" else math.inf
    shapes = int8_layer_shapes(meta_model)
    sides = collections.Counter((int(min(*it, widest)), int(min(max(it), widest))) for it in shapes)
    return ((TrialMLP(it, meta_model, device), count) for it, count in sides.items())


def find_int8_kernel_fault(kernels: Int8Kernels, meta_model: MetaModel, device: torch.device) -> str | None:
    """Describe how some token's result strays from the exact one by more than rounding explains. None if none does."""
    try:
        for trial, _ in _trials(meta_model, device):
            inputs = trial.inputs(_CHECKED_TOKENS)
            expected = trial.run(*inputs)
            trial.select(kernels)
            for name, found, exact in zip(("output", "gradient"), trial.run(*inputs), expected, strict=True):
                error = ((found - exact).float().norm(dim=1) / exact.float().norm(dim=1)).max().item()
                if not error <= _TOKEN_TOLERANCE:
                    return (
                        f"at the model's own size, a token's {name} differs from the exact one by {error:.1e}"
                    )
    except Exception as error:
        logger.debug("The int8 kernels failed:", exc_info=True)
        return f"the device can't run them ({summarize_error(error)})"
    return None


def measure_int8_speedup(
    kernels: Int8Kernels,
    meta_model: MetaModel,
    device: torch.device,
    tokens: int,
    kept: tuple[DequantCacheLevel, DequantCacheLevel],
) -> float:
    """Time the model's sizes of layer in both passes. `kept` is what the exact run would cache, and the int8 run."""
    totals = [0.0, 0.0]
    for trial, count in _trials(meta_model, device):
        inputs = trial.inputs(tokens)
        fastest = [math.inf, math.inf]
        for index, arithmetic in list(enumerate((None, kernels))) * _TIMED_TURNS:
            trial.select(arithmetic, kept[index])
            for _ in range(_ROUNDS_IN_A_TURN):
                started = time.perf_counter()
                trial.run(*inputs)[1][0, 0].item()  # Waits for the device.
                fastest[index] = min(fastest[index], time.perf_counter() - started)
        totals = [total + count * seconds for total, seconds in zip(totals, fastest, strict=True)]
    return totals[0] / totals[1]
