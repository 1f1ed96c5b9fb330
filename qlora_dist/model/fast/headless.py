"""A model's own forward pass up to its head, so that the head can then run in chunks."""

import math
from dataclasses import dataclass

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from qlora_dist.model.skeleton import causal_lm

# One logit that no soft cap bends, and one that any cap flattens.
_SMALL = 2.0**-20
_LARGE = 2.0**30


@dataclass(frozen=True)
class LogitCurve:
    """What a model does to its head's output: softcap * tanh(scale * logits / softcap)."""

    scale: float = 1.0
    softcap: float | None = None


class _StandIn(nn.Module):
    """Takes the head's input, and answers with two logits on the host."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self._weight_of_head = lambda: head.weight
        self.hidden: Tensor

    @property
    def weight(self) -> object:
        """Some models ask for its type. With trained rows, peft makes a whole copy to answer."""
        return self._weight_of_head()

    def forward(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return torch.tensor([[[_SMALL, _LARGE]]], dtype=torch.float64)


def run_to_head(
    model: PeftModel | PreTrainedModel, head_name: str, **inputs: object
) -> tuple[Tensor, LogitCurve, ModelOutput]:
    """Return the head's input [rows, tokens, width], what would follow the head, and the model's other outputs.

    Configs name scales and caps in many ways, so the curve is read from what the model makes of two logits. The
    start-up check shows if it does anything else.
    """
    core = causal_lm(model)
    head = core.get_submodule(head_name)
    stand_in = _StandIn(head)
    core.set_submodule(head_name, stand_in)
    try:
        output = model(**inputs)
    finally:
        core.set_submodule(head_name, head)
    small, large = output.logits.flatten().tolist()
    scale = small / _SMALL
    curve = LogitCurve(
        1.0 if math.isclose(scale, 1) else scale, large if large < scale * _LARGE / 2 else None
    )
    return stand_in.hidden, curve, output
