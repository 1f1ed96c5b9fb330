"""The loop of updates."""

import json
import logging
import math
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

from torch.optim.lr_scheduler import LRScheduler

from qlora_dist.checkpoint.format import TrainingState, checkpoint_name
from qlora_dist.checkpoint.write import CheckpointWriter
from qlora_dist.engine.checks.real_model import LoadedModelCheck
from qlora_dist.engine.step import LossScale, RetryableOutOfMemory, StepEngine
from qlora_dist.losses.base import detect_chosen_logp_collapse
from qlora_dist.memory.step_plan import StepPlan, plan_after_oom
from qlora_dist.models.block_wrappers import checkpoint_blocks
from qlora_dist.models.skeleton import find_decoder_blocks, unwrap_peft
from qlora_dist.result import METRICS_FILE, MetricsFile
from qlora_dist.runtime.files import json_bytes
from qlora_dist.training.callbacks import Callbacks, ProgressDisplay, ThroughputMeter
from qlora_dist.training.evaluator import Evaluator
from qlora_dist.training.intervals import EVALUATIONS_FILE, Intervals
from qlora_dist.training.prepare import DataPlan
from qlora_dist.training.session import Session

logger = logging.getLogger(__name__)

_MOST_FAILURES_IN_A_ROW = 5
_UNLOGGED_FILE = "unlogged.json"


class Diverged(Exception):
    pass


@dataclass(kw_only=True)
class Trainer:
    session: Session
    engine: StepEngine
    check: LoadedModelCheck
    evaluator: Evaluator
    step_plan: StepPlan
    data: DataPlan
    intervals: Intervals
    progress: TrainingState
    scheduler: LRScheduler
    loss_scale: LossScale
    trackers: Callbacks
    metrics: MetricsFile
    pace: ThroughputMeter
    checkpoints: CheckpointWriter
    base_weight_bytes: int
    """What this rank holds."""
    unlogged_figures: list[dict[str, float]]
    """The objective's, of each update since the last line."""
    _has_warned_of_collapse: bool = False
    _timed_save_is_due: bool = False
    _callback_ends_run: bool = False
    _update_seconds: float = 0.0
    _clock: float = field(default_factory=time.monotonic)
    _last_save: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        step = self._first_step = self._checked_step = self.progress.step
        # A checkpoint that --resume named may lie elsewhere, and then this folder has none yet.
        is_here = all(self.session.ranks.gather((self.session.folder.path / checkpoint_name(step)).exists()))
        self._saved_step = step if is_here else 0
        self.trackers.note_best(self.evaluator.best_state.best, self.evaluator.settings.best_metric_name)

    def train(self) -> str | None:
        """Take the remaining updates, and say why if it ends early. Raises StopRequested or Diverged, on all ranks."""
        progress, intervals, trackers = self.progress, self.intervals, self.trackers
        with (
            trackers.training(progress.step),
            ProgressDisplay(progress.step, intervals.total_steps) as display,
        ):
            self._clock = time.monotonic()
            try:
                if self._evaluation_is_due:
                    self.evaluate()  # The first one, or one that the last start was stopped in.
                while progress.step < intervals.total_steps and not self._reason_to_end:
                    figures = self.update()
                    display.advance()
                    trackers.end_step(progress.step)
                    asks_log, asks_evaluation, asks_save = self._ask_callbacks()
                    if intervals.logs(progress.step) or asks_log:
                        display.show(self._log(figures))
                    if self._evaluation_is_due or (asks_evaluation and self.data.examples.eval):
                        self.evaluate()
                    is_last = bool(self._reason_to_end and intervals.save_every)
                    if intervals.saves(progress.step) or self._timed_save_is_due or asks_save or is_last:
                        self._check_weights()
                        self.save()
                        trackers.send("on_save")
                    trackers.end_epoch_if_due()
            finally:
                self._count_time()
            self._check_weights()
            trackers.log({"train_loss": progress.mean_loss or 0.0, "train_runtime": progress.train_seconds})
        return self._reason_to_end if progress.step < intervals.total_steps else None

    def update(self) -> dict[str, float]:
        """One update: the gradient over its examples, then the optimizer's step."""
        started = time.monotonic()
        image_tokens = self.engine.image_tokens
        store = self.data.examples.train
        indices = self.data.schedule.examples(self.progress.step)
        is_last = self.progress.step + 1 == self.intervals.total_steps
        upcoming = (
            [] if is_last or not store.image_store else self.data.schedule.examples(self.progress.step + 1)
        )
        self.trackers.send("on_step_begin")
        self.engine.strategy.waits.begin()
        while True:
            try:
                totals = self.engine.accumulate(
                    store, indices, self.progress.step, self.loss_scale.value, self.pause, upcoming
                )
                break
            except RetryableOutOfMemory:
                self._take_leaner_step()
        self.trackers.send("on_pre_optimizer_step")
        figures = {"learning_rate": float(self.scheduler.get_last_lr()[0])}
        figures["grad_norm"] = self.engine.strategy.finish_update(self.loss_scale.value)
        self.trackers.send("on_optimizer_step")
        self.scheduler.step()
        if self.progress.step == self._first_step:
            self.check.after_first_update()

        means = totals.read()
        mean_loss = means.pop("loss")
        tokens = int(store.lengths[indices].sum())
        self.progress.count_update(mean_loss, tokens)
        self.unlogged_figures += [means] if means and math.isfinite(mean_loss) else []
        self._update_seconds = time.monotonic() - started
        waited = self.engine.strategy.waits.end()
        self.pace.count(
            store,
            indices,
            self._update_seconds,
            waited,
            shares=self.engine.shares_prefixes,
            image_tokens=self.engine.image_tokens - image_tokens,
        )
        if self._has_diverged(mean_loss, figures["grad_norm"]):
            self._log(figures)
            raise Diverged
        return figures

    def evaluate(self) -> None:
        evaluation = self.evaluator.evaluate(self.progress.step, self.pause)
        if evaluation.step:
            self.progress.count_evaluation(evaluation.measured["loss"])
        self.metrics.append({"step": evaluation.step, **evaluation.logged})
        self.trackers.log(evaluation.logged)
        self._watch_for_collapse()
        self.trackers.send("on_evaluate", evaluation.logged)
        # Only now, as in transformers' trainer: its callback for stopping early compares with the earlier best.
        self.trackers.note_best(self.evaluator.best_state.best, self.evaluator.settings.best_metric_name)
        self._ask_callbacks()

    def save(self) -> None:
        """Write the last finished update's checkpoint, unless it is there already."""
        progress = self.progress
        if progress.step == self._saved_step:
            return
        self._count_time()
        progress.loss_scale = self.loss_scale.value
        progress.loss_scale_good_updates = self.loss_scale.good_updates
        files = {METRICS_FILE: self.metrics.content()}
        if self.data.examples.eval is not None:
            files[EVALUATIONS_FILE] = self.evaluator.best_state.to_bytes()
        if self.unlogged_figures:
            files[_UNLOGGED_FILE] = json_bytes(self.unlogged_figures)
        path = self.checkpoints.save(progress, files)
        self.evaluator.forget_unneeded_weights()
        self._saved_step = progress.step
        self._last_save = time.monotonic()
        self._timed_save_is_due = False
        logger.info(f"Saved {path}")

    def _check_weights(self) -> None:
        """Before what was trained is saved. Not on a request to stop, which may leave no time for a pass."""
        if self._checked_step != self.progress.step:
            self.check.compare_weights()
            self._checked_step = self.progress.step

    def pause(self) -> None:
        """Before each micro-batch, the ranks agree whether to stop now, and whether to save after this update."""
        # Save if the update after this one might end too late.
        next_chance = time.monotonic() + 2 * self._update_seconds
        self._timed_save_is_due = self.session.agree(
            next_chance - self._last_save >= self.intervals.save_seconds
        )

    @property
    def _evaluation_is_due(self) -> bool:
        step, intervals = self.progress.step, self.intervals
        if step == 0:
            return intervals.evaluates(0) and not self.evaluator.best_state.first
        is_asked = intervals.evaluates(step) or (self._callback_ends_run and intervals.evaluates_at_end)
        return is_asked and self.progress.eval_step != step

    @property
    def _reason_to_end(self) -> str | None:
        if self.evaluator.best_state.has_run_out(self.evaluator.settings):
            return "early_stopping"
        return "callback" if self._callback_ends_run else None

    def _ask_callbacks(self) -> list[int]:
        """Whether a callback on any rank wants a log line, an evaluation or a checkpoint. Notes a wish to end."""
        control = self.trackers.control
        wishes = (
            control.should_log,
            control.should_evaluate,
            control.should_save,
            control.should_training_stop,
        )
        *others, ends = self.session.ranks.max(*map(int, wishes))
        self._callback_ends_run |= bool(ends)
        return others

    def _take_leaner_step(self) -> None:
        recomputed = self.step_plan.memory_plan.choices.recomputed_blocks
        self.step_plan = plan_after_oom(self.step_plan)
        choices = self.step_plan.memory_plan.choices
        self.engine.limit = self.step_plan.limit
        self.engine.loss_chunk_tokens = choices.loss_chunk_tokens
        self.engine.keep(choices.kept)
        checkpoint_blocks(
            find_decoder_blocks(unwrap_peft(self.engine.scorer.model))[recomputed : choices.recomputed_blocks]
        )

    def _has_diverged(self, loss: float, grad_norm: float) -> bool:
        """Also counts an update that was skipped, and moves float16's loss scale."""
        progress = self.progress
        skipped = not math.isfinite(grad_norm)
        # A float16 run finds its loss scale by overflowing, which is no failure.
        is_probing = self.loss_scale.can_shrink and math.isfinite(loss)
        self.loss_scale.record(overflowed=skipped)
        progress.skipped_updates += skipped
        if not skipped:
            progress.failures_in_a_row = 0
        elif is_probing:
            logger.info(
                f"Update {progress.step} overflowed float16 and is skipped;"
                f" the loss scale is now {self.loss_scale.value:g}."
            )
        else:
            progress.failures_in_a_row += 1
            logger.warning(f"Update {progress.step} has a non-finite gradient, and is skipped.")
        if progress.step < self.intervals.total_steps:
            return progress.failures_in_a_row >= _MOST_FAILURES_IN_A_ROW
        # At the end there are no more updates to wait for.
        return progress.failures_in_a_row > 1 or progress.skipped_updates == progress.step

    def _log(self, figures: dict[str, float]) -> dict[str, float]:
        losses = self.progress.unlogged_losses
        tokens_per_s, shares = self.pace.take_figures()
        line = {
            "step": self.progress.step,
            "loss": sum(losses) / len(losses) if losses else math.nan,
            "grad_norm": figures["grad_norm"],
            "learning_rate": figures["learning_rate"],
            "tokens_per_s": tokens_per_s,
            "peak_memory_bytes": self.session.ranks.device.peak_memory,
        }
        for name in dict.fromkeys(name for means in self.unlogged_figures for name in means):
            line[name] = statistics.fmean(means[name] for means in self.unlogged_figures if name in means)
        self.unlogged_figures = []
        self.progress.unlogged_losses = []
        self.metrics.append(line)
        # Not in the file: programs compare two runs' lines, and know which of their fields are timings.
        line |= shares
        self.trackers.log(line)
        self._watch_for_collapse()
        return line

    def _watch_for_collapse(self) -> None:
        lines = self.trackers.state.log_history
        if not self._has_warned_of_collapse and (
            warning := detect_chosen_logp_collapse(lines[:2] + lines[2:][-8:])
        ):
            self._has_warned_of_collapse = True
            logger.warning(warning)

    def _count_time(self) -> None:
        now = time.monotonic()
        self.progress.train_seconds += now - self._clock
        self._clock = now


def read_unlogged_figures(checkpoint: Path | None) -> list[dict[str, float]]:
    return (
        json.loads(path.read_bytes()) if checkpoint and (path := checkpoint / _UNLOGGED_FILE).exists() else []
    )
