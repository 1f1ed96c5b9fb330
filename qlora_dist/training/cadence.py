"""After which updates a run logs, evaluates and saves."""

import math
from dataclasses import dataclass
from fractions import Fraction

from qlora_dist.config.settings import Settings


@dataclass(frozen=True)
class Cadence:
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
    def of(cls, settings: Settings, steps_per_epoch: int, has_eval: bool) -> "Cadence":
        run, optimizer = settings.run, settings.optimizer
        total = (
            optimizer.max_steps if optimizer.max_steps > 0 else _ceil(optimizer.num_epochs * steps_per_epoch)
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
            evaluates_at_start=settings.evaluation.starts_with_one,
            evaluates_at_end=evaluates or run.max_eval_loss is not None or bool(settings.evaluation.metrics),
            save_seconds=60 * run.save_minutes if saves and not run.save_only_model else math.inf,
        )

    def logs(self, step: int) -> bool:
        return _passes(step, self.log_every) or step == self.total_steps

    def evaluates(self, step: int) -> bool:
        if step == 0:
            return self.evaluates_at_start
        if step == self.total_steps:
            return self.evaluates_at_end
        return self.eval_every is not None and _passes(step, self.eval_every)

    def saves(self, step: int) -> bool:
        return self.save_every is not None and (_passes(step, self.save_every) or step == self.total_steps)


def _passes(step: int, interval: Fraction) -> bool:
    """Whether this update reaches another multiple of `interval`."""
    return step // interval > (step - 1) // interval


def _ceil(steps: float) -> int:
    # 0.1 x 30 is a hair above 3.
    return max(1, math.ceil(round(steps, 6)))
