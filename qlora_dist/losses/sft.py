"""Supervised fine-tuning: the mean cross-entropy over an update's supervised tokens."""

from collections.abc import Sequence

from torch import Tensor

from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.losses.base import ExampleGroup, Objective


class SFTObjective(Objective):
    """Next-token cross-entropy, in which every supervised token of an update counts alike."""

    has_uniform_token_weights = True

    def groups(self, store: TokenizedDataset, indices: Sequence[int]) -> list[ExampleGroup]:
        return [ExampleGroup((index,), (store[index],)) for index in indices]

    def denominators(self, groups: Sequence[ExampleGroup]) -> dict[str, float]:
        return {"cross_entropy": sum(group.supervised for group in groups)}

    def sums(self, log_probs: Tensor, groups: Sequence[ExampleGroup]) -> dict[str, Tensor]:
        return {"cross_entropy": -log_probs.sum()}
