"""The evaluations that a run remembers: its first, its best and its last. Each checkpoint has a copy."""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path

from qlora_dist.config.evaluation import EvaluationSettings
from qlora_dist.scoring.exam import Marks

STANDING_FILE = "evaluations.json"


@dataclass
class Evaluation:
    step: int
    measured: dict[str, float]
    """The loss, and the objective's other figures."""
    marks: Marks | None = None
    samples: list[list[int]] | None = None
    """The answers to the report's prompts, if these weights may be the run's."""

    @property
    def figures(self) -> dict[str, float]:
        return self.measured | (self.marks.means if self.marks else {})

    @property
    def loss(self) -> float | None:
        return self.measured["loss"] if math.isfinite(self.measured["loss"]) else None

    @property
    def metrics(self) -> dict[str, float]:
        """All but the loss."""
        return {name: it for name, it in self.figures.items() if name != "loss" and math.isfinite(it)}

    @property
    def logged(self) -> dict[str, float]:
        return {f"eval_{name}": value for name, value in self.figures.items()}


@dataclass
class Standing:
    first: Evaluation | None = None
    """Before the first update. It never counts as the best."""
    best: Evaluation | None = None
    last: Evaluation | None = None
    since_best: int = 0

    def add(self, evaluation: Evaluation, settings: EvaluationSettings) -> None:
        if evaluation.step == 0:
            self.first = evaluation
            return
        self.last = evaluation
        name = settings.deciding_figure
        value = evaluation.figures.get(name, math.nan)
        is_sound = math.isfinite(value) and evaluation.loss is not None
        if is_sound and (self.best is None or settings.is_better(value, self.best.figures[name])):
            self.best = evaluation
            self.since_best = 0
        else:
            self.since_best += 1

    def has_run_out(self, settings: EvaluationSettings) -> bool:
        return self.since_best >= (settings.early_stopping_patience or math.inf)

    def delivered(self, settings: EvaluationSettings) -> Evaluation | None:
        """That of the weights that a finished run leaves."""
        return self.best if settings.load_best_model_at_end and self.best else self.last

    def to_bytes(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    @classmethod
    def read(cls, checkpoint: Path | None) -> "Standing":
        """Empty for a checkpoint that has none, as those of the first release."""
        if not (checkpoint and (path := checkpoint / STANDING_FILE).exists()):
            return cls()
        stored = json.loads(path.read_bytes())
        for name in ("first", "best", "last"):
            if fields := stored[name]:
                stored[name] = Evaluation(**fields | {"marks": fields["marks"] and Marks(**fields["marks"])})
        return cls(**stored)


def marks_of(evaluation: Evaluation | None) -> Marks | None:
    return evaluation.marks if evaluation else None
