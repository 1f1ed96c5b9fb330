"""The training objectives: from each supervised token's log-probability to a loss."""

from qlora_dist.config.settings import Settings
from qlora_dist.losses.base import Objective, ReferenceLogProbs, SFTObjective
from qlora_dist.losses.dpo import DPOObjective
from qlora_dist.losses.grpo import GRPOObjective
from qlora_dist.losses.kto import KTOObjective
from qlora_dist.losses.reward import RewardObjective


def make_objective(
    settings: Settings, reference: ReferenceLogProbs, context: int | None, pad_token_id: int | None = None
) -> Objective:
    """Build the objective that the settings name.

    `reference` may still be empty. `context` is the model's context length, in tokens. A reward model skips
    `pad_token_id` at a text's end. Distillation's needs its loaded teacher, and runs the model as SFT's does, which
    stands in for it here.
    """
    wanted = settings.objective
    match wanted.objective:
        case "sft" | "distill":
            return SFTObjective()
        case "dpo":
            return DPOObjective(
                wanted,
                reference,
                learns_prompts=not settings.data.completion_only,
                learns_image_delimiters=settings.data.has_legacy_rules,
            )
        case "kto":
            return KTOObjective(wanted, reference, settings.optimizer.seed, context)
        case "grpo":
            return GRPOObjective(wanted, settings.grpo)
        case "reward":
            return RewardObjective(wanted.center_rewards_coefficient or 0.0, pad_token_id)
    raise NotImplementedError(f"{wanted.objective} has no loss.")


def objective_metric_names(settings: Settings) -> list[str]:
    """The names of the metrics that the objective reports beside its held-out loss."""
    if settings.objective.has_rewards:
        return settings.grpo.eval_metric_names
    objective = make_objective(settings, ReferenceLogProbs(), None)
    return [*objective.conclude(dict.fromkeys(objective.measured, 0.0)), *objective.extremes]
