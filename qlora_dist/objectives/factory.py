"""From the settings to their objective."""

from qlora_dist.config.settings import Settings
from qlora_dist.objectives.base import Objective
from qlora_dist.objectives.dpo import PairPreference
from qlora_dist.objectives.kto import Kto
from qlora_dist.objectives.reference import Reference
from qlora_dist.objectives.sft import SupervisedFineTuning


def make_objective(settings: Settings, reference: Reference, context: int | None) -> Objective:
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
    objective = make_objective(settings, Reference(), None)
    return list(objective.conclude(dict.fromkeys(objective.measured, 0.0)))
