"""Putting tables that are divided among the ranks in the place of a frozen embedding's and head's weights."""

import functools
from collections.abc import Callable

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from qlora_dist.ops.sliced_head import Table


def frozen_ends(model: PreTrainedModel) -> list[nn.Module]:
    """The embedding's and the head's own layers, if both are plain and frozen. Some rows may be trained."""
    embedding, head = (
        end.token_adapter.base_layer if isinstance(end, TrainableTokensWrapper) else end
        for end in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    is_plain = isinstance(embedding, nn.Embedding) and type(head) is nn.Linear
    is_frozen = not any(tensor.requires_grad for end in (embedding, head) for tensor in end.parameters())
    return [embedding, head] if is_plain and is_frozen else []


def use_tables(model: PreTrainedModel, make_table: Callable[[Tensor], Table], device: torch.device) -> None:
    """Before the model is loaded. Each of the two gets the attribute `table`, and its weight is no parameter."""
    embedding, _head = ends = frozen_ends(model)
    tables = {
        weight: make_table(weight) for weight in dict.fromkeys(end.get_parameter("weight") for end in ends)
    }
    for end in ends:
        weight = end.get_parameter("weight")
        del end.weight
        # Some models ask for its shape or type. One that computes with it fails the start-up check.
        stand_in = torch.full((), torch.nan, dtype=weight.dtype, device=device).expand(weight.shape)
        vars(end).update(table=tables[weight], weight=stand_in)
    embedding.forward = functools.partial(_embed, embedding)


@torch.compiler.disable
def _embed(embedding: nn.Module, input_ids: Tensor) -> Tensor:
    """The class may scale its rows, so its own code runs, on a table of just those that were asked for."""
    attributes = vars(embedding)
    rows = attributes["table"].look_up(input_ids.flatten())
    places = torch.arange(len(rows), device=rows.device).view(input_ids.shape)
    usual = {name: attributes[name] for name in ("weight", "padding_idx")}
    attributes.update(weight=rows, padding_idx=None)
    try:
        return type(embedding).forward(embedding, places)
    finally:
        attributes.update(usual)
