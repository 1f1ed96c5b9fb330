"""--extend: a run goes on for longer than it was planned to."""

import dataclasses
import logging

import torch

from qlora_dist.checkpoint.record import RunRecord
from qlora_dist.checkpoint.resume import LENGTH_FLAGS, ResumeState
from qlora_dist.config.settings import FLAGS, Settings
from qlora_dist.errors import InputError
from qlora_dist.training.cadence import Cadence
from qlora_dist.training.evaluation.standing import Standing
from qlora_dist.training.optimizer import OptimizerPlan, count_warmup

logger = logging.getLogger(__name__)


def asks_for_extension(settings: Settings, record: RunRecord | None) -> bool:
    now = settings.to_flat()
    return bool(
        settings.run.extend and record and any(now[name] != it for name, it in _length_of(record).items())
    )


def check_extension(
    settings: Settings, earlier: ResumeState, cadence: Cadence, optimizer: OptimizerPlan
) -> None:
    """Refuse one that would train nothing more, and say what becomes of the learning rate."""
    assert earlier.record
    planned = settings.replace(**_length_of(earlier.record))
    old = Cadence.of(planned, cadence.steps_per_epoch, has_eval=False)
    step = earlier.progress.step if earlier.progress else 0
    if cadence.total_steps < old.total_steps or cadence.total_steps <= step:
        raise InputError(
            f"--extend makes a run longer, but it was planned for {old.total_steps:,} updates, has taken {step:,},"
            f" and these settings give {cadence.total_steps:,}.",
            "Raise --num_epochs, or --max_steps if the run has that.",
        )
    if Standing.read(earlier.checkpoint).has_run_out(settings.evaluation):
        raise InputError(
            f"The run stopped early, after {step:,} updates, and would stop there again.",
            "Raise --early_stopping_patience too, or remove it.",
        )
    former = dataclasses.replace(
        optimizer, warmup_steps=count_warmup(planned.optimizer, old), total_steps=old.total_steps
    )
    taken = _learning_rates(former, step)
    *as_if_planned, upcoming = _learning_rates(optimizer, step + 1)
    schedule = "The schedule is unchanged so far, so this gives the run that was planned that long."
    if taken != as_if_planned:
        schedule = (
            f"From here the learning rate is that of a {settings.optimizer.lr_scheduler_type} schedule of"
            f" {cadence.total_steps:,} updates: it goes from {taken[-1]:.3g} to {upcoming:.3g}. The earlier updates"
            " had other rates, so this is not the run that was planned that long."
        )
    logger.info(
        f"Extending the run from update {step:,} to {cadence.total_steps:,}, with its optimizer's state"
        f" and its order of the data. {schedule}"
    )


def _length_of(record: RunRecord) -> dict[str, object]:
    return {name: record.settings.get(name, FLAGS[name].default) for name in LENGTH_FLAGS}


def _learning_rates(plan: OptimizerPlan, updates: int) -> list[float]:
    stand_in = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=plan.settings.learning_rate)
    scheduler = plan.make_scheduler(stand_in, 0)
    stand_in.step()  # Or the scheduler warns.
    rates = []
    for _ in range(updates):
        rates.append(float(scheduler.get_last_lr()[0]))
        scheduler.step()
    return rates
