"""The kind of example that each objective learns from. Nothing else in `data/` goes by an objective's name."""

from dataclasses import dataclass
from typing import Literal

from qlora_dist.config.training import ObjectiveName


@dataclass(frozen=True)
class ExampleKind:
    """What a row must become."""

    objective: ObjectiveName
    """For messages."""
    unit: Literal["answer", "pair", "labelled answer", "prompt"]
    exact_context: bool | None = None
    """The default of --exact_context. See `PromptFormat`."""
    is_scored: bool = False
    """Whether the whole text gets one score, as from a reward model."""
    has_rewards: bool = False
    """Whether reward functions get the row's columns."""

    @property
    def compares_answers(self) -> bool:
        return self.unit in ("pair", "labelled answer")


ANSWERS = ExampleKind("sft", "answer", exact_context=True)
PAIRS = ExampleKind("dpo", "pair")
KIND_BY_OBJECTIVE: dict[str, ExampleKind] = {
    kind.objective: kind
    for kind in (
        ANSWERS,
        PAIRS,
        ExampleKind("kto", "labelled answer"),
        ExampleKind("reward", "pair", exact_context=False, is_scored=True),
        ExampleKind("grpo", "prompt", has_rewards=True),
        ExampleKind("distill", "prompt", exact_context=True),
    )
}
