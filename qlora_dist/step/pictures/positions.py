"""Positions along time, height and width, for the models whose rotary encoding has those axes."""

import functools
from collections.abc import Mapping

import numpy as np
import torch
from transformers import PreTrainedModel

from qlora_dist.data.pictures.gallery import Picture


def picture_runs(ids: np.ndarray) -> list[slice]:
    """Each run of one key."""
    edges = np.flatnonzero(np.diff(np.minimum(ids, 0), prepend=0, append=0)).tolist()
    return [slice(start, stop) for start, stop in zip(edges, edges[1:], strict=False) if ids[start] < 0]  # noqa: RUF007


class AxisPositions:
    def __init__(self, model: PreTrainedModel, gallery: Mapping[int, Picture]) -> None:
        self._model = model
        self._gallery = gallery
        self._within = functools.lru_cache(1024)(self._ask_the_model)

    def of(self, ids: np.ndarray) -> np.ndarray:
        """[3, tokens]. The text after a picture goes on from the picture's highest position."""
        positions = np.tile(np.arange(len(ids)), (3, 1))
        for run in picture_runs(ids):
            picture = self._gallery[int(ids[run.start])]
            within = self._within(picture.tokens, picture.grid)
            count = run.stop - run.start
            positions[:, run] = positions[0, run.start] + within[:, :count]
            positions[:, run.stop :] += within.max() + 1 - count
        return positions

    def _ask_the_model(self, tokens: int, grid: tuple[int, ...]) -> np.ndarray:
        positions, _ = self._model.base_model.get_rope_index(
            input_ids=torch.full((1, tokens), self._model.config.image_token_id),
            mm_token_type_ids=torch.ones(1, tokens, dtype=torch.int32),
            image_grid_thw=torch.tensor([grid]),
        )
        return positions[:, 0].numpy()
