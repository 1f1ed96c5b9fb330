"""A run's schedule: its length, its learning rates, and when it logs, evaluates, saves and stops early."""

import dataclasses
import json
import logging
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import torch
from torch.optim.lr_scheduler import LRScheduler
from transformers import get_scheduler
from transformers.integrations import get_available_reporting_integrations

from qlora_dist.checkpoint.format import RunRecord
from qlora_dist.checkpoint.resume import RUN_LENGTH_FLAGS, ResumeState
from qlora_dist.config.retain import RETAIN_KL
from qlora_dist.config.settings import FLAG_FIELDS, EvaluationSettings, Settings
from qlora_dist.config.training import OptimizerSettings
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.errors import InputError
from qlora_dist.eval.eval_set import ScoredCompletions
from qlora_dist.losses import objective_metric_names

logger = logging.getLogger(__name__)

_BEST_MODEL_FLAGS = ("metric_for_best_model", "load_best_model_at_end", "early_stopping_patience")

EVALUATIONS_FILE = "evaluations.json"


@dataclass(frozen=True)
class Intervals:
    """How many updates a run takes, and after which it logs, evaluates and saves."""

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
    def of(cls, settings: Settings, batches_per_epoch: int, has_eval: bool) -> "Intervals":
        run, optimizer = settings.run, settings.optimizer
        steps_per_epoch = batches_per_epoch * settings.grpo.num_iterations
        total = (
            optimizer.max_steps
            if optimizer.max_steps > 0
            else _round_up_steps(optimizer.num_epochs * steps_per_epoch)
        )

        def interval(steps: float | None) -> Fraction:
            if steps is None:
                return Fraction(steps_per_epoch)
            return Fraction(steps).limit_denominator(10**9) * (total if steps < 1 else 1)

        retains = settings.retain.retain_dataset is not None
        has_eval = has_eval or retains
        evaluates = has_eval and run.eval_strategy != "no"
        saves = run.save_strategy != "no"
        return cls(
            total_steps=total,
            steps_per_epoch=steps_per_epoch,
            log_every=interval(run.logging_steps),
            eval_every=interval(run.eval_steps) if evaluates else None,
            save_every=interval(run.save_steps) if saves else None,
            evaluates_at_start=has_eval and settings.evaluation.evaluates_on_start,
            evaluates_at_end=evaluates
            or retains
            or run.max_eval_loss is not None
            or (has_eval and settings.evaluation.scores_completions),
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

    def evaluations_after(self, step: int) -> int:
        """How many evaluations are still to come once this update has had its own."""
        before_last = self.total_steps - 1
        if step > before_last:
            return 0
        crossed = before_last // self.eval_every - step // self.eval_every if self.eval_every else 0
        return min(crossed, before_last - step) + self.evaluates_at_end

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


@dataclass(frozen=True)
class LRSchedule:
    """One of transformers' learning rate schedules, over a run of a given length."""

    settings: OptimizerSettings
    warmup_steps: int
    total_steps: int

    @classmethod
    def of(cls, settings: OptimizerSettings, intervals: Intervals) -> "LRSchedule":
        """Refuses a schedule that can't be made."""
        schedule = cls(settings, _count_warmup_steps(settings, intervals), intervals.total_steps)
        try:
            schedule.learning_rates(0)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The {settings.lr_scheduler_type} schedule can't be made: {error}",
                "Correct --lr_scheduler_kwargs.",
            ) from None
        return schedule

    def make_scheduler(self, optimizer: torch.optim.Optimizer, step: int) -> LRScheduler:
        """Builds the scheduler, set to the learning rate that follows `step` finished updates."""
        name = self.settings.lr_scheduler_type
        extra = self.settings.lr_scheduler_kwargs or {}
        if extra and name.startswith("constant"):
            raise TypeError("it takes no arguments")
        scheduler = get_scheduler(name, optimizer, self.warmup_steps, self.total_steps, extra)
        if step:
            # Each of our schedules is a function of the step alone.
            scheduler.last_epoch = step - 1
            with warnings.catch_warnings(action="ignore"):  # Of a step before the optimizer's first.
                scheduler.step()
        return scheduler

    def learning_rates(self, updates: int) -> list[float]:
        """The learning rate of each of the first `updates`."""
        stand_in = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=self.settings.learning_rate)
        scheduler = self.make_scheduler(stand_in, 0)
        rates = []
        # It warns that the stand-in hasn't stepped, which would call the process's optimizer hooks.
        with warnings.catch_warnings(action="ignore"):
            for _ in range(updates):
                rates.append(float(scheduler.get_last_lr()[0]))
                scheduler.step()
        return rates


def _count_warmup_steps(settings: OptimizerSettings, intervals: Intervals) -> int:
    """The warm-up in updates. At least one comes after it, since the first has a learning rate of 0."""
    given = settings.warmup
    if given is None:
        given = math.ceil((settings.warmup_epochs or 0) * intervals.steps_per_epoch)
    updates = int(given) if given >= 1 else math.ceil(given * intervals.total_steps)
    if updates >= intervals.total_steps:
        logger.info(
            f"The run has {intervals.total_steps} update(s), so the warm-up is cut to {intervals.total_steps - 1}."
        )
    return min(updates, intervals.total_steps - 1)


def asks_for_extension(settings: Settings, record: RunRecord | None) -> bool:
    now = settings.to_flat()
    return bool(
        settings.run.extend
        and record
        and any(now[name] != it for name, it in _run_length_flags(record).items())
    )


def check_extension(
    settings: Settings, earlier: ResumeState, intervals: Intervals, lr_schedule: LRSchedule
) -> None:
    """Refuses an --extend that would train nothing more, and says what becomes of the learning rate."""
    assert earlier.record
    planned = settings.replace(**_run_length_flags(earlier.record))
    old = Intervals.of(planned, intervals.steps_per_epoch // settings.grpo.num_iterations, has_eval=False)
    step = earlier.progress.step if earlier.progress else 0
    if intervals.total_steps < old.total_steps or intervals.total_steps <= step:
        raise InputError(
            f"--extend makes a run longer, but it was planned for {old.total_steps:,} updates, has taken {step:,},"
            f" and these settings give {intervals.total_steps:,}.",
            "Raise --num_epochs, or --max_steps if the run has that.",
        )
    if BestMetricState.read(earlier.checkpoint).is_out_of_patience(settings.evaluation):
        raise InputError(
            f"The run stopped early, after {step:,} updates, and would stop there again.",
            "Raise --early_stopping_patience too, or remove it.",
        )
    taken = LRSchedule.of(planned.optimizer, old).learning_rates(step)
    *as_if_planned, upcoming = lr_schedule.learning_rates(step + 1)
    schedule = "The schedule is unchanged so far, so this gives the run that was planned that long."
    if taken != as_if_planned:
        schedule = (
            f"From here the learning rate is that of a {settings.optimizer.lr_scheduler_type} schedule of"
            f" {intervals.total_steps:,} updates: it goes from {taken[-1]:.3g} to {upcoming:.3g}. The earlier updates"
            " had other rates, so this is not the run that was planned that long."
        )
    logger.info(
        f"Extending the run from update {step:,} to {intervals.total_steps:,}, with its optimizer's state"
        f" and its order of the data. {schedule}"
    )


def _run_length_flags(record: RunRecord) -> dict[str, object]:
    return {name: record.settings.get(name, FLAG_FIELDS[name].default) for name in RUN_LENGTH_FLAGS}


def refuse_idle_flags(settings: Settings, *, has_eval: bool) -> None:
    flags = settings.to_flat()
    asked = [
        name for name in ("eval_steps", "eval_metric", "eval_on_start", *_BEST_MODEL_FLAGS) if flags[name]
    ]
    asked += ["max_eval_loss"] * (flags["max_eval_loss"] is not None)
    asked += ["eval_strategy"] * (flags["eval_strategy"] in ("epoch", "steps"))
    # A retained set has held-out rows of its own, though they give no loss.
    allowed = ("eval_steps", "eval_on_start", "eval_strategy") if settings.retain.retain_dataset else ()
    if not has_eval and (idle := [name for name in asked if name not in allowed]):
        raise InputError(
            f"--{idle[0]} needs held-out data, and there is none.",
            "Add --eval_dataset; or --eval_fraction, whose rows are then not trained on.",
        )
    if flags["eval_strategy"] == "no" and (
        name := next((it for it in asked if it in _BEST_MODEL_FLAGS), None)
    ):
        raise InputError(
            f"--{name} needs evaluations to choose from, but --eval_strategy is no.", "Remove one of them."
        )


def refuse_missing_trackers(names: Sequence[str]) -> None:
    installed = get_available_reporting_integrations() if names else []
    if missing := [name for name in names if name not in installed]:
        raise InputError(
            f"--report_to {missing[0]} is not an installed tracker (installed: {', '.join(installed) or 'none'}).",
            "Check the name, and install its package, such as tensorboard, wandb or mlflow.",
        )


def validate_best_model_metric(settings: Settings, source_losses: Iterable[str]) -> None:
    evaluation = settings.evaluation
    names = ["loss", *source_losses, *objective_metric_names(settings), *evaluation.metrics]
    names += [RETAIN_KL] * bool(settings.retain.retain_dataset)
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
    """The metrics of one evaluation during training."""

    step: int
    measured: dict[str, float]
    """The loss, and the objective's other figures."""
    marks: ScoredCompletions | None = None
    samples: list[list[int]] | None = None
    """The completions of the report's prompts, if these weights may be the run's."""

    @property
    def figures(self) -> dict[str, float]:
        return self.measured | (self.marks.means if self.marks else {})

    @property
    def loss(self) -> float | None:
        """None also if only a retained set was evaluated."""
        return loss if math.isfinite(loss := self.measured.get("loss", math.nan)) else None

    @property
    def metrics(self) -> dict[str, float]:
        """The finite metrics beside the loss."""
        return {name: it for name, it in self.figures.items() if name != "loss" and math.isfinite(it)}

    @property
    def logged(self) -> dict[str, float]:
        return {f"eval_{name}": value for name, value in self.figures.items()}


@dataclass
class BestMetricState:
    """A run's first, best and last evaluation. Each checkpoint has a copy."""

    first: Evaluation | None = None
    """Before the first update. It never counts as the best."""
    best: Evaluation | None = None
    last: Evaluation | None = None
    since_best: int = 0
    teacher: Evaluation | None = None
    """In distillation, the teacher's scored completions."""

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

    def is_out_of_patience(self, settings: EvaluationSettings) -> bool:
        return self.since_best >= (settings.early_stopping_patience or math.inf)

    def of_final_model(self, settings: EvaluationSettings) -> Evaluation | None:
        """The evaluation of the weights that a finished run leaves."""
        return self.best if settings.load_best_model_at_end and self.best else self.last

    def to_bytes(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    @classmethod
    def read(cls, checkpoint: Path | None) -> "BestMetricState":
        """Reads a checkpoint's state, which is empty if it has none."""
        if not (checkpoint and (path := checkpoint / EVALUATIONS_FILE).exists()):
            return cls()
        stored = json.loads(path.read_bytes())
        for name in ("first", "best", "last", "teacher"):
            if fields := stored.get(name):
                stored[name] = Evaluation(
                    **fields | {"marks": fields["marks"] and ScoredCompletions(**fields["marks"])}
                )
        return cls(**stored)


def generation_scores_of(evaluation: Evaluation | None) -> ScoredCompletions | None:
    return evaluation.marks if evaluation else None
