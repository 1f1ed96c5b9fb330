"""The migration of what earlier releases stored."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qlora_dist.config.settings import FLAG_FIELDS, Settings

FORMER_DEFAULTS: dict[int, dict[str, Any]] = {
    3: {
        "exact_context": False,
        "router_aux_loss_coef": 0.0,
    },
}
"""For each number of `DATA_RULES_VERSION`: the flags whose default changed with it, and what runs did before.

A new flag belongs here too, unless its default gives what runs did without it.
"""


@dataclass
class TrainingState:
    step: int = 0
    """Finished updates. With the seed it fixes the data, the learning rate and all random state."""
    tokens: int = 0
    train_seconds: float = 0.0
    loss_sum: float = 0.0
    loss_count: int = 0
    unlogged_losses: list[float] = field(default_factory=list)
    skipped_updates: int = 0
    failures_in_a_row: int = 0
    loss_scale: float | None = None
    loss_scale_good_updates: int = 0
    eval_step: int | None = None
    eval_loss: float | None = None
    best_eval_loss: float | None = None
    world_size: int = 1
    strategy: str = "single"
    micro_batch: list[int | None] = field(default_factory=list)
    """Its most tokens and examples, which with the ranks fix dropout's masks."""
    resumed_at: list[int] = field(default_factory=list)

    def count_update(self, loss: float, tokens: int) -> None:
        self.step += 1
        self.tokens += tokens
        if math.isfinite(loss):
            self.loss_sum += loss
            self.loss_count += 1
            self.unlogged_losses.append(loss)

    def count_evaluation(self, loss: float) -> None:
        self.eval_step, self.eval_loss = self.step, loss if math.isfinite(loss) else None
        if self.eval_loss is not None:
            self.best_eval_loss = min(loss, math.inf if self.best_eval_loss is None else self.best_eval_loss)

    @property
    def mean_loss(self) -> float | None:
        return self.loss_sum / self.loss_count if self.loss_count else None


def former_defaults(rules: int) -> dict[str, Any]:
    """The defaults of a run begun under `rules`, where they aren't today's."""
    defaults: dict[str, Any] = {}
    for number, changed in sorted(FORMER_DEFAULTS.items(), reverse=True):
        defaults |= changed if number > rules else {}
    return defaults


def stored_value(name: str, stored: Mapping[str, Any], rules: int) -> Any:
    """A flag's value in a stored run, which may be older than the flag."""
    return stored.get(name, former_defaults(rules).get(name, FLAG_FIELDS[name].default))


def as_begun(settings: Settings, stored: Mapping[str, Any], rules: int) -> Settings:
    """The settings by which a stored run goes on: its rules, and its release's default for each flag left open."""
    given = settings.to_flat()
    former = {
        name: value
        for name, value in former_defaults(rules).items()
        if given[name] == FLAG_FIELDS[name].default != stored_value(name, stored, rules)
    }
    return settings.replace(**former, rules=rules)


def adapts_misnamed_layers(rules: int) -> bool:
    """Whether `all-linear` takes in the layers whose adapters peft can't load again, as in the first release."""
    return rules == 1


def may_have_had_damaged_base(stored: Mapping[str, Any], rules: int, progress: TrainingState) -> bool:
    """Whether FSDP2 rewrote the run's packed weights, if it ran on GPUs. A checkpoint doesn't name its devices."""
    is_packed_in_16_bits = stored["quantization"] != "none" and stored["dtype"] != "float32"
    return (
        rules < 3
        and is_packed_in_16_bits
        and progress.strategy in ("fsdp", "hsdp")
        and progress.world_size > 1
    )
