"""What every objective offers. Its loss is each of its sums over that sum's denominator, added up.

Sums add over micro-batches and ranks, and denominators come from the whole update, so no layout changes the loss.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from qlora_dist.data.cache.store import IGNORE_LABEL, Example, TokenStore


@dataclass(frozen=True)
class Group:
    """Examples that must stay in one micro-batch: one example, or a pair."""

    indices: tuple[int, ...]
    """Of the examples in their store."""
    examples: tuple[Example, ...]

    @property
    def supervised(self) -> int:
        """How many log-probabilities the group gets."""
        return sum(map(count_supervised, self.examples))


def count_supervised(example: Example) -> int:
    """Nothing predicts an example's first token."""
    return int((example.labels[1:] != IGNORE_LABEL).sum())


Score = Callable[[Sequence[Group]], list[Tensor]]
"""For each group, its supervised tokens' log-probabilities, with no gradient. All ranks must call it together."""


class Objective(Protocol):
    weighs_tokens_alike: bool
    """Whether every log-probability always gets the same gradient. A trained head then needs only one pass."""
    measured: tuple[str, ...] = ()
    """Those of its sums that are only logged, and are no part of the loss."""

    def groups(self, store: TokenStore, indices: Sequence[int]) -> list[Group]:
        """Group the examples of an update."""

    def referenced(self, store: TokenStore, indices: Sequence[int]) -> list[Group]:
        """What the reference must have scored before these examples can be trained on or evaluated."""
        return []

    def prepare(self, groups: list[Group], score: Score, step: int) -> list[Group]:
        """Add to the groups what only the whole update can tell, such as a baseline."""
        return groups

    def denominators(self, groups: Sequence[Group]) -> dict[str, float]:
        """Count what each sum is divided by, over the whole update."""

    def sums(self, log_probs: Tensor, groups: Sequence[Group]) -> dict[str, Tensor]:
        """Sum each term over one micro-batch. `log_probs` [supervised] has one example after another."""

    def conclude(self, means: dict[str, float]) -> dict[str, float]:
        """Add the figures that follow from the means of the others."""
        return means
