"""A frozen layer's dense weight, and what the layer keeps of it so that the next pass has less to do."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qlora_dist.model.lean.scales import whole_state
from qlora_dist.model.quantization.int8 import Int8State
from qlora_dist.model.quantization.quantize import dequantize, with_plain_scales

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

Kept = Literal["nothing", "scales", "weights"]
"""Decoded scales take an eighth of the 4-bit codes' memory, and 16-bit weights four times it. No value changes."""


@dataclass
class _Keeper:
    """It fills in the first pass, when a sharded weight has been gathered."""

    kept: Kept
    state: "QuantState | None" = None
    dense: Tensor | None = None

    def dequantize(self, packed: Tensor, state: "QuantState | Int8State") -> Tensor:
        if self.kept == "weights":
            self.dense = dequantize(packed, state) if self.dense is None else self.dense
            return self.dense
        if isinstance(state, Int8State) or not state.nested:
            return dequantize(packed, state)
        self.state = self.state or with_plain_scales(state)
        return dequantize(packed, self.state)


def keep_dequantized(model: nn.Module, kept: Kept) -> None:
    """For a loaded model. Whatever it kept before is dropped."""
    for layer in model.modules():
        if hasattr(layer, "quant_state"):
            vars(layer)["keeper"] = None if kept == "nothing" else _Keeper(kept)


def cached_and_fresh(layer: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """What a gathered layer has cached, each beside the same worked out anew."""
    if not (keeper := vars(layer).get("keeper")):
        return []
    state = whole_state(layer, "weight", vars(layer)["quant_state"])
    if keeper.dense is not None:
        return [(keeper.dense, dequantize(cast(Tensor, layer.weight), state))]
    return [(keeper.state.absmax, with_plain_scales(state).absmax)] if keeper.state else []


def dense_weight(layer: nn.Linear | Conv1D, dtype: torch.dtype) -> Tensor:
    """[out, in], which the caller must not change."""
    if state := getattr(layer, "quant_state", None):
        keeper = vars(layer).get("keeper")
        return (keeper.dequantize if keeper else dequantize)(
            layer.weight, whole_state(layer, "weight", state)
        )
    return (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).to(dtype)
