"""Settings of `qlora-dist sweep`."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from qlora_dist.config.fields import REQUIRED, flag
from qlora_dist.errors import InputError

_MOST_TRIALS = 256
_OF_THE_WHOLE_SWEEP = (
    *(
        "grid",
        "check",
        "config",
        "print_config",
        "output_dir",
        "resume",
        "resume_from_checkpoint",
        "time_limit",
    ),
    *("merge", "push_to_hub", "hub_model_id", "eval_metric", "metric_for_best_model", "greater_is_better"),
)


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    """Sweep"""

    grid: dict[str, Any] = flag(
        REQUIRED, "Flags with a list of values each: {learning_rate: [1e-4, 3e-4], lora_r: [8, 32]}."
    )
    check: bool = flag(
        False, "Only check each trial's settings and tokenise its data, with no device and no weights."
    )

    def __post_init__(self) -> None:
        if not self.grid:
            raise InputError("--grid is empty.", "Write it like '{learning_rate: [1e-4, 3e-4]}'.")
        for name, values in self.grid.items():
            if name in _OF_THE_WHOLE_SWEEP:
                raise InputError(
                    f"--grid varies {name}, which holds for the whole sweep.", f"Give it as --{name}."
                )
            if not (isinstance(values, list) and values):
                raise InputError(
                    f"In --grid, {name} has no list of values.", f"Write {name}: [FIRST, SECOND]."
                )
        if (count := math.prod(map(len, self.grid.values()))) > _MOST_TRIALS:
            raise InputError(
                f"--grid has {count:,} combinations, over the limit of {_MOST_TRIALS}.", "Split it."
            )

    @property
    def points(self) -> list[dict[str, object]]:
        return [
            dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values())
        ]
