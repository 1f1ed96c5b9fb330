"""The Bradley-Terry loss of a reward model, as TRL defines it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qlora_dist.data.cache import IGNORE_LABEL, Example, TokenizedDataset
from qlora_dist.kernels.attention import to_device
from qlora_dist.losses.base import ExampleGroup, Objective


def as_scored_example(ids: np.ndarray, pad_token_id: int | None) -> Example:
    """The example that asks for a text's reward: the score of its last token that isn't padding, as in transformers.

    A token's score stands where the next one's log-probability would, so the one label lies past the last token.
    """
    length = 1 + np.flatnonzero(ids != pad_token_id).max(initial=0)
    return Example(ids[:length], np.append(np.full(length, IGNORE_LABEL), 0))


@dataclass(frozen=True)
class RewardPair(ExampleGroup):
    """A chosen and a rejected completion of one prompt."""

    margin: float
    """By how much the chosen one's reward should lead."""


class RewardObjective(Objective):
    """The mean over an update's pairs of -log sigmoid(chosen - rejected - margin), and of a term that centres them."""

    has_uniform_token_weights = False
    measured = ("accuracy", "margin", "mean_reward")
    extremes = ("min_reward", "max_reward")

    def __init__(self, center_coefficient: float, pad_token_id: int | None) -> None:
        self._center_coefficient = center_coefficient
        self._pad_token_id = pad_token_id
        self._rewards: list[Tensor] = []

    def groups(self, store: TokenizedDataset, indices: Sequence[int]) -> list[ExampleGroup]:
        return [
            RewardPair(
                own,
                tuple(as_scored_example(store[index].input_ids, self._pad_token_id) for index in own),
                float(store.margins[own[0]]),
            )
            for own in zip(indices[::2], indices[1::2], strict=True)
        ]

    def denominators(self, groups: Sequence[ExampleGroup]) -> dict[str, float]:
        return dict.fromkeys(("bradley_terry", "centering", *self.measured), len(groups))

    def sums(self, log_probs: Tensor, groups: Sequence[ExampleGroup]) -> dict[str, Tensor]:
        """A reward model gives each example's reward in place of its log-probabilities."""
        chosen, rejected = log_probs.view(-1, 2).unbind(1)
        margins = np.array([pair.margin for pair in cast(Sequence[RewardPair], groups)], np.float32)
        lead = chosen - rejected
        self._rewards.append(log_probs.detach())
        return {
            "bradley_terry": F.softplus(to_device(margins, lead.device) - lead).sum(),
            "centering": self._center_coefficient * (chosen + rejected).square().sum(),
            "accuracy": (lead > 0).float().sum(),
            "margin": lead.detach().sum(),
            "mean_reward": log_probs.detach().sum() / 2,
        }

    def pop_range(self) -> list[float]:
        rewards, self._rewards = self._rewards, []
        return torch.stack(torch.cat(rewards).aminmax()).tolist() if rewards else []
