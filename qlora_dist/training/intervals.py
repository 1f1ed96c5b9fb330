"""When a run logs, evaluates, saves and stops early."""

import dataclasses
import json
import logging
import math
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from qlora_dist.config.settings import EvaluationSettings, Settings
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.errors import InputError
from qlora_dist.eval.eval_set import ScoredCompletions
from qlora_dist.losses import objective_metric_names

logger = logging.getLogger(__name__)

_BEST_MODEL_FLAGS = ("metric_for_best_model", "load_best_model_at_end", "early_stopping_patience")

EVALUATIONS_FILE = "evaluations.json"


@dataclass(frozen=True)
class Intervals:
    total_steps: int
    steps_per_epoch: int
    log_every: Fraction
    """In updates. A share of the run need not be a whole number of them."""
    eval_every: Fraction | None
    save_every: Fraction | None
    evaluates_at_start: bool
    evaluates_at_end: bool
    save_seconds: float

    @classmethod
    def of(cls, settings: Settings, steps_per_epoch: int, has_eval: bool) -> "Intervals":
        run, optimizer = settings.run, settings.optimizer
        total = (
            optimizer.max_steps
            if optimizer.max_steps > 0
            else _round_up_steps(optimizer.num_epochs * steps_per_epoch)
        )

        def interval(steps: float | None) -> Fraction:
            if steps is None:
                return Fraction(steps_per_epoch)
            return Fraction(steps).limit_denominator(10**9) * (total if steps < 1 else 1)

        evaluates = has_eval and run.eval_strategy != "no"
        saves = run.save_strategy != "no"
        return cls(
            total_steps=total,
            steps_per_epoch=steps_per_epoch,
            log_every=interval(run.logging_steps),
            eval_every=interval(run.eval_steps) if evaluates else None,
            save_every=interval(run.save_steps) if saves else None,
            evaluates_at_start=settings.evaluation.evaluates_on_start,
            evaluates_at_end=evaluates or run.max_eval_loss is not None or bool(settings.evaluation.metrics),
            save_seconds=60 * run.save_minutes if saves and not run.save_only_model else math.inf,
        )

    def logs(self, step: int) -> bool:
        return _crosses_interval(step, self.log_every) or step == self.total_steps

    def evaluates(self, step: int) -> bool:
        if step == 0:
            return self.evaluates_at_start
        if step == self.total_steps:
            return self.evaluates_at_end
        return self.eval_every is not None and _crosses_interval(step, self.eval_every)

    def saves(self, step: int) -> bool:
        return self.save_every is not None and (
            _crosses_interval(step, self.save_every) or step == self.total_steps
        )


def _crosses_interval(step: int, interval: Fraction) -> bool:
    """Whether this update reaches another multiple of `interval`."""
    return step // interval > (step - 1) // interval


def _round_up_steps(steps: float) -> int:
    # 0.1 x 30 is a hair above 3.
    return max(1, math.ceil(round(steps, 6)))


def refuse_idle_flags(settings: Settings, *, has_eval: bool) -> None:
    flags = settings.to_flat()
    asked = [
        name for name in ("eval_steps", "eval_metric", "eval_on_start", *_BEST_MODEL_FLAGS) if flags[name]
    ]
    asked += ["max_eval_loss"] * (flags["max_eval_loss"] is not None)
    asked += ["eval_strategy"] * (flags["eval_strategy"] in ("epoch", "steps"))
    if asked and not has_eval:
        raise InputError(
            f"--{asked[0]} needs held-out data, and there is none.",
            "Add --eval_dataset; or --eval_fraction, whose rows are then not trained on.",
        )
    if flags["eval_strategy"] == "no" and (
        name := next((it for it in asked if it in _BEST_MODEL_FLAGS), None)
    ):
        raise InputError(
            f"--{name} needs evaluations to choose from, but --eval_strategy is no.", "Remove one of them."
        )


def validate_best_model_metric(settings: Settings) -> None:
    evaluation = settings.evaluation
    names = ["loss", *objective_metric_names(settings), *evaluation.metrics]
    if evaluation.best_metric_name not in names:
        raise InputError(
            f"--metric_for_best_model {evaluation.metric_for_best_model} is no figure of this run.",
            f"Give one of {', '.join(f'eval_{name}' for name in names)}; or add it to --eval_metric.",
        )


def warn_if_patience_unreachable(settings: Settings, intervals: Intervals) -> None:
    if patience := settings.evaluation.early_stopping_patience:
        count = sum(map(intervals.evaluates, range(1, intervals.total_steps)))
        if count <= patience:
            logger.warning(
                f"With {count} evaluation(s) before its end, --early_stopping_patience {patience} can't stop this run."
                "\nFix: Evaluate more often, with --eval_steps."
            )


def warn_of_kto_imbalance(settings: Settings, examples: TokenizedDataset) -> None:
    wanted = settings.objective
    bad = int(examples.is_bad.sum())
    good = len(examples) - bad
    if not (wanted.desirable_weight and wanted.undesirable_weight and good and bad):
        return
    ratio = good * wanted.desirable_weight / (bad * wanted.undesirable_weight)
    if not 0.5 <= ratio <= 2:
        logger.warning(
            f"With their weights, the {good:,} good answers count {ratio:.2g} times as much as the {bad:,} bad ones."
            f"\nFix: To balance them, give --desirable_weight {wanted.desirable_weight / ratio:.2g}."
        )


@dataclass
class Evaluation:
    step: int
    measured: dict[str, float]
    """The loss, and the objective's other figures."""
    marks: ScoredCompletions | None = None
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
class BestMetricState:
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
        name = settings.best_metric_name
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
    def read(cls, checkpoint: Path | None) -> "BestMetricState":
        """Empty for a checkpoint that has none, as those of the first release."""
        if not (checkpoint and (path := checkpoint / EVALUATIONS_FILE).exists()):
            return cls()
        stored = json.loads(path.read_bytes())
        for name in ("first", "best", "last"):
            if fields := stored[name]:
                stored[name] = Evaluation(
                    **fields | {"marks": fields["marks"] and ScoredCompletions(**fields["marks"])}
                )
        return cls(**stored)


def generation_scores_of(evaluation: Evaluation | None) -> ScoredCompletions | None:
    return evaluation.marks if evaluation else None
