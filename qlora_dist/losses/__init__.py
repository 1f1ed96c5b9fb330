"""The training objectives: from each supervised token's log-probability to a loss."""

from qlora_dist.config.settings import Settings
from qlora_dist.losses.base import Objective, ReferenceLogProbs, SFTObjective
from qlora_dist.losses.dpo import DPOObjective
from qlora_dist.losses.grpo import GRPOObjective
from qlora_dist.losses.kto import KTOObjective


def make_objective(settings: Settings, reference: ReferenceLogProbs, context: int | None) -> Objective:
    """Build the objective that the settings name.

    `reference` may still be empty. `context` is the model's context length, in tokens.
    """
    wanted = settings.objective
    if wanted.objective == "dpo":
        return DPOObjective(
            wanted,
            reference,
            learns_prompts=not settings.data.completion_only,
            learns_image_delimiters=settings.data.has_legacy_rules,
        )
    if wanted.objective == "kto":
        return KTOObjective(wanted, reference, settings.optimizer.seed, context)
    if wanted.objective == "grpo":
        return GRPOObjective(wanted, settings.grpo)
    return SFTObjective()


def objective_metric_names(settings: Settings) -> list[str]:
    """The names of the metrics that the objective reports beside its held-out loss."""
    if settings.objective.samples:
        return settings.grpo.eval_metric_names
    objective = make_objective(settings, ReferenceLogProbs(), None)
    return list(objective.conclude(dict.fromkeys(objective.measured, 0.0)))
