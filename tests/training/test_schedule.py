import math

import pytest

from qlora_dist.config.settings import Settings
from qlora_dist.training.callbacks import TimeLeftEstimate
from qlora_dist.training.schedule import Intervals


def intervals(total, **run):
    return Intervals.of(
        Settings.from_flat({"base_model": "-", "dataset": "-", "max_steps": total, **run}), 4, has_eval=True
    )


def steps_of(is_due, total):
    return [step for step in range(1, total + 1) if is_due(step)]


@pytest.mark.parametrize(
    ("run", "expected"),
    [({}, [4, 8, 10]), ({"save_steps": 3}, [3, 6, 9, 10]), ({"save_strategy": "no"}, [])],
)
def test_saves_come_by_epoch_or_by_step_and_at_the_end(run, expected):
    assert steps_of(intervals(10, **run).saves, 10) == expected


@pytest.mark.parametrize("total", [5, 6, 11, 23, 30, 1001])
def test_a_fifth_of_the_run_gives_five_evenly_spread(total):
    fifths = intervals(total, save_steps=0.2, eval_steps=0.2)
    expected = [math.ceil(total * count / 5) for count in range(1, 6)]
    assert steps_of(fifths.saves, total) == steps_of(fifths.evaluates, total) == expected


def test_checkpoints_that_cannot_be_resumed_are_not_taken_by_the_clock():
    assert intervals(10).save_seconds == 15 * 60
    assert intervals(10, save_only_model=True).save_seconds == math.inf


@pytest.mark.parametrize("flags", [{}, {"eval_steps": 3}, {"eval_steps": 0.01}, {"eval_strategy": "no"}])
def test_the_time_left_counts_evaluations_apart_from_updates(flags):
    settings = Settings.from_flat({"base_model": "m", "dataset": "d", "max_steps": 12, **flags})
    intervals = Intervals.of(settings, 5, has_eval=True)
    estimate = TimeLeftEstimate(intervals)
    for seconds in (60, 2, 2):  # The first one compiled.
        estimate.record_update(seconds)
    estimate.record_evaluation(100)
    for step in range(1, 13):
        evaluations = sum(map(intervals.evaluates, range(step + 1, 13)))
        assert estimate.seconds_after(step) == 2 * (12 - step) + 100 * evaluations
