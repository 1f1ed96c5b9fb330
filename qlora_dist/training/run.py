"""A run in progress: what the trainer's overrides hand over to."""

import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any

from qlora_dist.checkpoint.progress import Progress
from qlora_dist.checkpoint.stored import checkpoint_name
from qlora_dist.checkpoint.write import CheckpointWriter
from qlora_dist.data.batch.schedule import Schedule
from qlora_dist.data.prepare import PreparedData
from qlora_dist.reporting.metrics import METRICS_FILE, MetricsFile
from qlora_dist.step.engine import StepEngine
from qlora_dist.step.loss_scale import LossScale
from qlora_dist.training.cadence import Cadence
from qlora_dist.training.session import Session

logger = logging.getLogger(__name__)

_MOST_FAILURES_IN_A_ROW = 5


class Diverged(Exception):
    pass


@dataclass
class Run:
    session: Session
    engine: StepEngine
    data: PreparedData
    schedule: Schedule
    cadence: Cadence
    progress: Progress
    loss_scale: LossScale
    metrics: MetricsFile
    checkpoints: CheckpointWriter
    _timed_save_is_due: bool = False
    _update_seconds: float = 0.0
    _saved_step: int = field(init=False)
    _unlogged: list[float] = field(default_factory=lambda: [0, 0.0])
    """Tokens and seconds since the last line of metrics."""

    def __post_init__(self) -> None:
        step, session = self.progress.step, self.session
        # A checkpoint that --resume named may lie elsewhere, and then this folder has none yet.
        is_here = all(session.ranks.gather((session.folder.path / checkpoint_name(step)).exists()))
        self._saved_step = step if is_here else 0
        self._clock = self._last_save = time.monotonic()

    def start_clock(self) -> None:
        self._clock = time.monotonic()

    def count_time(self) -> None:
        now = time.monotonic()
        self.progress.train_seconds += now - self._clock
        self._clock = now

    def agree(self) -> None:
        # Save after this update if the one after it might end too late.
        next_chance = time.monotonic() + 2 * self._update_seconds
        self._timed_save_is_due = self.session.agree(
            next_chance - self._last_save >= self.cadence.save_seconds
        )

    def accumulate(self) -> None:
        self._update_started = time.monotonic()
        step = self.progress.step
        self._examples = self.schedule.examples(step)
        self._loss = self.engine.accumulate(
            self.data.train, self._examples, step, self.loss_scale.value, self.agree
        )

    def finish_update(self) -> None:
        progress, scale = self.progress, self.loss_scale
        self._grad_norm = self.engine.strategy.finish_update(scale.value)
        loss, tokens = self._loss.item(), int(self.data.train.lengths[self._examples].sum())
        progress.count_update(loss, tokens)
        self._update_seconds = time.monotonic() - self._update_started
        self._unlogged[0] += tokens
        self._unlogged[1] += self._update_seconds

        skipped = not math.isfinite(self._grad_norm)
        # A float16 run finds its loss scale by overflowing, which is no failure.
        is_probing = scale.can_shrink and math.isfinite(loss)
        scale.record(overflowed=skipped)
        progress.skipped_updates += skipped
        if not skipped:
            progress.failures_in_a_row = 0
        elif is_probing:
            logger.info(
                f"Update {progress.step} overflowed float16 and is skipped;"
                f" the loss scale is now {scale.value:g}."
            )
        else:
            progress.failures_in_a_row += 1
            logger.warning(f"Update {progress.step} has a non-finite gradient, and is skipped.")
        if self._has_diverged:
            self.log_update(self.engine.strategy.optimizer.param_groups[0]["lr"])
            raise Diverged

    @property
    def _has_diverged(self) -> bool:
        progress = self.progress
        if progress.step < self.cadence.total_steps:
            return progress.failures_in_a_row >= _MOST_FAILURES_IN_A_ROW
        # At the end there are no more updates to wait for.
        return progress.failures_in_a_row > 1 or progress.skipped_updates == progress.step

    def log_update(self, learning_rate: float) -> dict[str, Any]:
        losses, self.progress.unlogged_losses = self.progress.unlogged_losses, []
        (tokens, seconds), self._unlogged = self._unlogged, [0, 0.0]
        line = {
            "step": self.progress.step,
            "loss": sum(losses) / len(losses) if losses else math.nan,
            "grad_norm": self._grad_norm,
            "learning_rate": learning_rate,
            "tokens_per_s": tokens / seconds,
            "peak_memory_bytes": self.session.ranks.device.peak_memory,
        }
        self.metrics.append(line)
        return line

    @property
    def evaluation_is_due(self) -> bool:
        return self.cadence.evaluates(self.progress.step) and self.progress.eval_step != self.progress.step

    def evaluate(self) -> float:
        assert self.data.eval is not None
        loss = self.engine.evaluate(self.data.eval, self.agree)
        self.progress.count_evaluation(loss)
        self.metrics.append({"step": self.progress.step, "eval_loss": loss})
        level = logging.INFO if math.isfinite(loss) else logging.WARNING
        logger.log(level, f"step {self.progress.step}: eval loss {loss:.4f}")
        return loss

    @property
    def save_is_due(self) -> bool:
        return self.cadence.saves(self.progress.step) or self._timed_save_is_due

    def save(self) -> None:
        """The last finished update, unless it is saved already."""
        progress = self.progress
        if progress.step == self._saved_step:
            return
        self.count_time()
        progress.loss_scale, progress.loss_scale_good_updates = (
            self.loss_scale.value,
            self.loss_scale.good_updates,
        )
        path = self.checkpoints.save(progress, {METRICS_FILE: self.metrics.content()})
        self._saved_step, self._last_save, self._timed_save_is_due = progress.step, time.monotonic(), False
        logger.info(f"Saved {path}")
