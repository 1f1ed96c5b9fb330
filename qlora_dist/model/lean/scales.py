"""A 4-bit weight's scales as a parameter beside it, so that a strategy shards and gathers them together."""

import copy
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import nn

from qlora_dist.model.quantization.codes import as_shardable
from qlora_dist.model.quantization.int8 import Int8State

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState


def scales_as_parameters(unit: nn.Module) -> None:
    """For a loaded unit on the fast step. bitsandbytes' own layers can't run afterwards."""
    for module in unit.modules():
        own: dict[str, Any] = {"weight": module.quant_state} if hasattr(module, "quant_state") else {}
        for name, state in (own | getattr(module, "expert_states", {})).items():
            if isinstance(state, Int8State):
                continue  # It has only one for each row.
            octets = state.absmax.view(torch.uint8)
            packed = as_shardable(F.pad(octets, (0, -len(octets) % 4)))
            module.register_parameter(f"{name}_scales", nn.Parameter(packed, requires_grad=False))
            state.absmax = state.absmax.new_empty(0)


def whole_state(module: nn.Module, name: str, state: "QuantState | Int8State") -> "QuantState | Int8State":
    """The state of `module`'s tensor `name`, with the scales that are gathered now. Don't keep it."""
    if isinstance(state, Int8State) or state.absmax.numel():
        return state
    whole = copy.copy(state)
    blocks = -(-state.shape.numel() // state.blocksize)
    whole.absmax = getattr(module, f"{name}_scales").detach().view(state.absmax.dtype)[:blocks]
    return whole
