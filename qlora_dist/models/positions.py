"""Positions for the models that don't simply take `position_ids` that count from 0.

RoBERTa and its kin count from past the padding token's id, and skip that token. BART and its kin take no positions,
and number a row's columns. The start-up check shows if a model does anything else.
"""

import inspect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qlora_dist.models.attention import get_forward_context
from qlora_dist.models.skeleton import find_decoder


def find_skipped_token(model: PreTrainedModel) -> int | None:
    """Return the padding token's id, if the model numbers its positions as RoBERTa does."""
    for module in find_decoder(model).modules():
        if hasattr(module, "create_position_ids_from_input_ids") and _takes_positions(module):
            return getattr(module, "padding_idx", None)
    return None


def positions_skipping(
    token: int, sequences: Sequence[np.ndarray], places: Sequence[np.ndarray], shape: torch.Size
) -> Tensor:
    """Number each sequence from `token + 1`. That token itself doesn't count, and its position is its id.

    `places` say where each sequence's last tokens lie in a pass of `shape`, counted through all rows.
    """
    positions = np.full(shape.numel(), token, dtype=np.int64)
    for ids, own in zip(sequences, places, strict=True):
        counts = ids != token
        positions[own] = (token + counts.cumsum() * counts)[len(ids) - len(own) :]
    return torch.from_numpy(positions).view(shape)


def patch_position_embeddings(model: PreTrainedModel) -> None:
    """Give the forward context's positions to each position embedding whose decoder would give it the columns."""
    for owner in find_decoder(model).modules():
        table = getattr(owner, "embed_positions", None)
        if isinstance(table, nn.Module) and _takes_positions(table) and not _takes_positions(owner):
            table.register_forward_pre_hook(_give_positions, with_kwargs=True)
            table.register_forward_hook(_split_into_rows)


def _takes_positions(module: nn.Module) -> bool:
    return "position_ids" in inspect.signature(type(module).forward).parameters


def _current_positions() -> Tensor:
    context = get_forward_context()
    positions = context.paged.inputs["position_ids"] if context.paged else context.positions
    assert positions is not None
    return positions


def _give_positions(_table: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """As one row, since these modules expect the same positions in all."""
    return args, kwargs | {"position_ids": _current_positions().flatten()}


def _split_into_rows(_table: nn.Module, _inputs: object, embedded: Tensor) -> Tensor:
    return embedded.view(*_current_positions().shape, -1)
