"""Supervised fine-tuning."""

from collections.abc import Sequence

from torch import Tensor

from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.losses.base import ExampleGroup, Objective, ReferenceLogProbs
from qlora_dist.losses.dpo import DPOObjective
from qlora_dist.losses.kto import KTOObjective


class SFTObjective(Objective):
    has_uniform_token_weights = True

    def groups(self, store: TokenizedDataset, indices: Sequence[int]) -> list[ExampleGroup]:
        return [ExampleGroup((index,), (store[index],)) for index in indices]

    def denominators(self, groups: Sequence[ExampleGroup]) -> dict[str, float]:
        return {"cross_entropy": sum(group.supervised for group in groups)}

    def sums(self, log_probs: Tensor, groups: Sequence[ExampleGroup]) -> dict[str, Tensor]:
        return {"cross_entropy": -log_probs.sum()}


def make_objective(settings: Settings, reference: ReferenceLogProbs, context: int | None) -> Objective:
    """`reference` may still be empty. `context` is the model's, in tokens."""
    wanted = settings.objective
    if wanted.objective == "dpo":
        return DPOObjective(
            wanted,
            reference,
            learns_prompts=not settings.data.completion_only,
            learns_frames=settings.data.rules < 3,
        )
    if wanted.objective == "kto":
        return KTOObjective(wanted, reference, settings.optimizer.seed, context)
    return SFTObjective()


def objective_metric_names(settings: Settings) -> list[str]:
    """Those that an evaluation gives beside the loss."""
    objective = make_objective(settings, ReferenceLogProbs(), None)
    return list(objective.conclude(dict.fromkeys(objective.measured, 0.0)))
