"""Supervised fine-tuning: the mean cross-entropy over an update's supervised tokens."""

from collections.abc import Sequence

from torch import Tensor

from qlora_dist.data.cache.store import TokenStore
from qlora_dist.objectives.base import Group, Objective


class SupervisedFineTuning(Objective):
    weighs_tokens_alike = True

    def groups(self, store: TokenStore, indices: Sequence[int]) -> list[Group]:
        return [Group((index,), (store[index],)) for index in indices]

    def denominators(self, groups: Sequence[Group]) -> dict[str, float]:
        return {"cross_entropy": sum(group.supervised for group in groups)}

    def sums(self, log_probs: Tensor, groups: Sequence[Group]) -> dict[str, Tensor]:
        return {"cross_entropy": -log_probs.sum()}
