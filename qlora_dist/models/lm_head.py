"""Runs a model's own forward pass up to its LM head, so that the head can be computed apart."""

import math
from dataclasses import dataclass

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from qlora_dist.models.skeleton import unwrap_peft

# One logit that no soft cap bends, and one that any cap flattens.
_SMALL_PROBE_LOGIT = 2.0**-20
_LARGE_PROBE_LOGIT = 2.0**30


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: softcap * tanh(scale * logits / softcap)."""

    scale: float = 1.0
    softcap: float | None = None


class _LMHeadProbe(nn.Module):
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
        return torch.tensor([[[_SMALL_PROBE_LOGIT, _LARGE_PROBE_LOGIT]]], dtype=torch.float64)


def forward_without_lm_head(
    model: PeftModel | PreTrainedModel, head_name: str, **inputs: object
) -> tuple[Tensor, LogitTransform, ModelOutput]:
    """Return the head's input [rows, tokens, width], what would follow the head, and the model's other outputs.

    Configs name scales and caps in many ways, so the curve is read from what the model makes of two logits. The
    start-up check shows if it does anything else.
    """
    core = unwrap_peft(model)
    head = core.get_submodule(head_name)
    stand_in = _LMHeadProbe(head)
    core.set_submodule(head_name, stand_in)
    try:
        output = model(**inputs)
    finally:
        core.set_submodule(head_name, head)
    small, large = output.logits.flatten().tolist()
    scale = small / _SMALL_PROBE_LOGIT
    curve = LogitTransform(
        1.0 if math.isclose(scale, 1) else scale, large if large < scale * _LARGE_PROBE_LOGIT / 2 else None
    )
    return stand_in.hidden, curve, output
