"""Supervised fine-tuning."""

from collections.abc import Sequence

from torch import Tensor

from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import TokenStore
from qlora_dist.losses.base import ExampleGroup, Objective, ReferenceLogProbs
from qlora_dist.losses.dpo import PairPreference
from qlora_dist.losses.kto import Kto


class SupervisedFineTuning(Objective):
    weighs_tokens_alike = True

    def groups(self, store: TokenStore, indices: Sequence[int]) -> list[ExampleGroup]:
        return [ExampleGroup((index,), (store[index],)) for index in indices]

    def denominators(self, groups: Sequence[ExampleGroup]) -> dict[str, float]:
        return {"cross_entropy": sum(group.supervised for group in groups)}

    def sums(self, log_probs: Tensor, groups: Sequence[ExampleGroup]) -> dict[str, Tensor]:
        return {"cross_entropy": -log_probs.sum()}


def make_objective(settings: Settings, reference: ReferenceLogProbs, context: int | None) -> Objective:
    """`reference` may still be empty. `context` is the model's, in tokens."""
    wanted = settings.objective
    if wanted.objective == "dpo":
        return PairPreference(
            wanted,
            reference,
            learns_prompts=not settings.data.completion_only,
            learns_frames=settings.data.rules < 3,
        )
    if wanted.objective == "kto":
        return Kto(wanted, reference, settings.optimizer.seed, context)
    return SupervisedFineTuning()


def figures_of(settings: Settings) -> list[str]:
    """Those that an evaluation gives beside the loss."""
    objective = make_objective(settings, ReferenceLogProbs(), None)
    return list(objective.conclude(dict.fromkeys(objective.measured, 0.0)))
