"""The trainer: the loop of updates on the engine, with its logs, evaluations and checkpoints."""

import json
import logging
import math
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass

from torch.optim.lr_scheduler import LRScheduler

from qlora_dist.checkpoint.format import TrainingState, checkpoint_name
from qlora_dist.checkpoint.write import CheckpointWriter
from qlora_dist.config.retain import RETAIN_KL
from qlora_dist.engine.core import EngineCore
from qlora_dist.losses.base import detect_chosen_logp_collapse
from qlora_dist.result import METRICS_FILE, MetricsFile
from qlora_dist.runtime.files import json_bytes
from qlora_dist.training.callbacks import Callbacks, ProgressDisplay, ThroughputMeter, TimeLeftEstimate
from qlora_dist.training.evaluator import Evaluator
from qlora_dist.training.grpo import SAMPLING_DIFFERENCE_KEY
from qlora_dist.training.prepare import RunPlan
from qlora_dist.training.schedule import EVALUATIONS_FILE, Evaluation
from qlora_dist.training.session import Session
from qlora_dist.training.updates import UpdateSource

logger = logging.getLogger(__name__)

_MAX_FAILURES_IN_A_ROW = 5
_UNLOGGED_FILE = "unlogged.json"


class Diverged(Exception):
    """Raised on all ranks when the gradient stays non-finite."""


@dataclass(kw_only=True)
class Trainer:
    """Takes a run's updates. `build_trainer` makes it, with the model where the run's checkpoint left it."""

    run: RunPlan
    session: Session
    engine: EngineCore
    updates: UpdateSource
    evaluator: Evaluator
    progress: TrainingState
    scheduler: LRScheduler
    callbacks: Callbacks
    metrics_file: MetricsFile
    checkpoints: CheckpointWriter

    def __post_init__(self) -> None:
        run, ranks, step = self.run, self.session.ranks, self.progress.step
        assert run.engine.speeds
        self._throughput = ThroughputMeter(
            ranks, run.engine.step.sizes, run.engine.speeds.matrix, run.engine.lengths.teacher
        )
        self._time_left = TimeLeftEstimate(run.intervals)
        self._clock = self._last_save = time.monotonic()
        self._update_seconds = 0.0
        self._timed_save_is_due = self._callback_ends_run = self._has_warned_of_collapse = False
        # The objective's metrics of each update since the last log line.
        unlogged = run.resume.checkpoint and run.resume.checkpoint / _UNLOGGED_FILE
        self._unlogged: list[dict[str, float]] = (
            json.loads(unlogged.read_bytes()) if unlogged and unlogged.exists() else []
        )
        self._verified_step = step
        # A checkpoint that --resume named may lie elsewhere, and then this folder has none yet.
        is_here = all(ranks.gather((self.session.folder.path / checkpoint_name(step)).exists()))
        self._saved_step = step if is_here else 0
        self._report_best()

    def train(self) -> str | None:
        """Takes the remaining updates, and says why if it ends early. May raise StopRequested or Diverged."""
        progress, intervals, callbacks = self.progress, self.run.intervals, self.callbacks
        with (
            callbacks.training(progress.step),
            ProgressDisplay(progress.step, intervals.total_steps) as display,
        ):
            self._clock = time.monotonic()
            try:
                if self._evaluation_is_due:
                    self.evaluate()  # The first one, or one that the last start was stopped in.
                while progress.step < intervals.total_steps and not self._reason_to_end:
                    metrics = self.train_step()
                    display.advance(self._time_left.seconds_after(progress.step))
                    callbacks.end_step(progress.step)
                    asks_log, asks_evaluation, asks_save = self._poll_callbacks()
                    if intervals.logs(progress.step) or asks_log:
                        display.show(self._log(metrics))
                    if self._evaluation_is_due or (asks_evaluation and self.run.has_evaluation):
                        self.evaluate()
                    is_last = bool(self._reason_to_end and intervals.save_every)
                    if intervals.saves(progress.step) or self._timed_save_is_due or asks_save or is_last:
                        self._verify_weights()
                        self.save_checkpoint()
                        callbacks.call_event("on_save")
                    callbacks.end_epoch_if_due()
            finally:
                self._count_time()
            self._verify_weights()
            callbacks.log({"train_loss": progress.mean_loss or 0.0, "train_runtime": progress.train_seconds})
        return self._reason_to_end if progress.step < intervals.total_steps else None

    def train_step(self) -> dict[str, float]:
        """One update: the gradient over its examples, then the optimizer's step."""
        engine, progress = self.engine, self.progress
        started, image_tokens = time.monotonic(), engine.encoded_image_tokens
        self.callbacks.call_event("on_step_begin")
        engine.strategy.waits.begin()

        update = self.updates.next_update(self.callbacks.state, self.before_pass)
        second = update.retained
        losses = engine.forward_backward(
            update.objective,
            update.groups,
            self.before_pass,
            ends_update=not second,
            upcoming=update.upcoming,
        )
        drift = second and engine.forward_backward(second.objective, second.groups, self.before_pass)

        self.callbacks.call_event("on_pre_optimizer_step")
        learning_rate = float(self.scheduler.get_last_lr()[0])
        could_shrink_scale = engine.loss_scale.can_shrink
        output = engine.optim_step()
        self.callbacks.call_event("on_optimizer_step")
        self.scheduler.step()

        means = losses.to_dict() | self.updates.finish_update(update)
        means |= {RETAIN_KL: drift.to_dict()[RETAIN_KL]} if drift else {}
        loss = means.pop("loss")
        progress.count_update(loss, update.tokens)
        self._unlogged += [means] if means and math.isfinite(loss) else []
        self._update_seconds = time.monotonic() - started
        self._time_left.record_update(self._update_seconds)
        self._throughput.record_update(
            update,
            self._update_seconds,
            engine.strategy.waits.end(),
            shares_prefixes=engine.shares_prefixes,
            image_tokens=engine.encoded_image_tokens - image_tokens,
        )
        if second:
            self._throughput.record_update(second, 0, 0, shares_prefixes=engine.shares_prefixes)
        metrics = {"grad_norm": output.grad_norm, "learning_rate": learning_rate}
        # A float16 run finds its loss scale by overflowing, which is no failure.
        if self._has_diverged(output.skipped, is_overflow=could_shrink_scale and math.isfinite(loss)):
            self._log(metrics)
            raise Diverged
        return metrics

    def evaluate(self) -> None:
        started = time.monotonic()
        evaluation = Evaluation(
            self.progress.step, *self.updates.evaluate(self.callbacks.state, self.before_pass)
        )
        best_state = self.evaluator.best_state
        if not (best_state.teacher and best_state.teacher.marks):
            marks = self.updates.score_teacher(self.before_pass)
            best_state.teacher = Evaluation(0, {}, marks) if marks else None
        self.evaluator.record(evaluation, self.before_pass)
        self._time_left.record_evaluation(time.monotonic() - started)
        if evaluation.step:
            self.progress.count_evaluation(evaluation.measured.get("loss", math.nan))
        self.metrics_file.append({"step": evaluation.step, **evaluation.logged})
        self.callbacks.log(evaluation.logged)
        self._warn_of_collapse()
        self.callbacks.call_event("on_evaluate", evaluation.logged)
        # Only now, as in transformers' trainer: its callback for stopping early compares with the earlier best.
        self._report_best()
        self._poll_callbacks()

    def save_checkpoint(self) -> None:
        """Writes the last finished update's checkpoint, unless it is there already."""
        progress = self.progress
        if progress.step == self._saved_step:
            return
        self._count_time()
        progress.loss_scale = self.engine.loss_scale.value
        progress.loss_scale_good_updates = self.engine.loss_scale.good_updates
        files = {METRICS_FILE: self.metrics_file.content(), **self.updates.checkpoint_files()}
        if self.run.has_evaluation:
            files[EVALUATIONS_FILE] = self.evaluator.best_state.to_bytes()
        if self._unlogged:
            files[_UNLOGGED_FILE] = json_bytes(self._unlogged)
        path = self.checkpoints.save(progress, files)
        self.session.remote.upload_and_rotate()
        self.evaluator.prune_best_weights()
        self._saved_step = progress.step
        self._last_save = time.monotonic()
        self._timed_save_is_due = False
        logger.info(f"Saved {path}")

    def before_pass(self) -> None:
        """Before each micro-batch, the ranks agree whether to stop now, and whether to save after this update."""
        # Save if the update after this one might end too late.
        next_chance = time.monotonic() + 2 * self._update_seconds
        self._timed_save_is_due = self.session.check_for_stop(
            next_chance - self._last_save >= self.run.intervals.save_seconds
        )

    def _verify_weights(self) -> None:
        """Checks the weights before they are saved. Not on a request to stop, which may leave no time for a pass."""
        if self._verified_step != self.progress.step:
            self.engine.verify_weights()
            self._verified_step = self.progress.step

    @property
    def _evaluation_is_due(self) -> bool:
        step, intervals = self.progress.step, self.run.intervals
        if step == 0:
            return intervals.evaluates(0) and not self.evaluator.best_state.first
        is_asked = intervals.evaluates(step) or (bool(self._reason_to_end) and intervals.evaluates_at_end)
        return is_asked and self.progress.eval_step != step

    @property
    def _reason_to_end(self) -> str | None:
        if self.evaluator.best_state.is_out_of_patience(self.evaluator.settings):
            return "early_stopping"
        if (no_signal := self.updates.no_signal) and no_signal.ends_run:
            return "no_signal"
        return "callback" if self._callback_ends_run else None

    def _poll_callbacks(self) -> list[int]:
        """Whether a callback on any rank wants a log line, an evaluation or a checkpoint. Notes a wish to end."""
        control = self.callbacks.control
        wishes = (
            control.should_log,
            control.should_evaluate,
            control.should_save,
            control.should_training_stop,
        )
        *others, ends = self.session.ranks.max(*map(int, wishes))
        self._callback_ends_run |= bool(ends)
        return others

    def _report_best(self) -> None:
        self.callbacks.set_best(self.evaluator.best_state.best, self.evaluator.settings.best_metric_name)

    def _has_diverged(self, skipped: bool, *, is_overflow: bool) -> bool:
        """Counts an update that was skipped, and says whether too many in a row were."""
        progress = self.progress
        progress.skipped_updates += skipped
        if not skipped:
            progress.failures_in_a_row = 0
        elif is_overflow:
            logger.info(
                f"Update {progress.step} overflowed float16 and is skipped;"
                f" the loss scale is now {self.engine.loss_scale.value:g}."
            )
        else:
            progress.failures_in_a_row += 1
            logger.warning(f"Update {progress.step} has a non-finite gradient, and is skipped.")
        if progress.step < self.run.intervals.total_steps:
            return progress.failures_in_a_row >= _MAX_FAILURES_IN_A_ROW
        # At the end there are no more updates to wait for.
        return progress.failures_in_a_row > 1 or progress.skipped_updates == progress.step

    def _log(self, last_update: Mapping[str, float]) -> dict[str, float]:
        """Writes one line for the updates since the last, to metrics.jsonl and to the callbacks."""
        progress = self.progress
        line = {
            "step": progress.step,
            "epoch": progress.step / self.run.intervals.steps_per_epoch,
            "loss": statistics.fmean(progress.unlogged_losses) if progress.unlogged_losses else math.nan,
            **last_update,
            **self._throughput.pop_metrics(),
            "peak_memory_bytes": self.session.ranks.device.peak_memory,
        }
        for name in dict.fromkeys(name for means in self._unlogged for name in means):
            values = [means[name] for means in self._unlogged if name in means]
            line[name] = max(values) if name == SAMPLING_DIFFERENCE_KEY else statistics.fmean(values)
        self._unlogged, progress.unlogged_losses = [], []
        self.metrics_file.append(line)
        self.callbacks.log(line)
        self._warn_of_collapse()
        return line

    def _warn_of_collapse(self) -> None:
        lines = self.callbacks.state.log_history
        if not self._has_warned_of_collapse and (
            warning := detect_chosen_logp_collapse(lines[:2] + lines[2:][-8:])
        ):
            self._has_warned_of_collapse = True
            logger.warning(warning)

    def _count_time(self) -> None:
        now = time.monotonic()
        self.progress.train_seconds += now - self._clock
        self._clock = now
