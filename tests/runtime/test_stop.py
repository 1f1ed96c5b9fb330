"""Whichever rank is asked, and whenever, all stop together with the last finished update saved."""

import pytest

from tests import reference as plain
from tests.ranks import train
from tests.runtime import faults
from tests.runtime.outcomes import assert_stopped, checkpoints

pytestmark = pytest.mark.slow


def test_one_run_is_stopped_in_every_way_and_still_ends_right(base, tmp_path):
    folder, status = tmp_path / "run", tmp_path / "status"
    status.mkdir()
    options = {**base, "strategy": "zero2", "env": {"QLORA_DIST_STATUS_DIR": status}}
    stop_file, time_file = folder / "STOP", status / "time_limit"
    for fault, reason, steps in [
        (faults.in_loading(faults.send("SIGINT")), "SIGINT", 0),
        (faults.in_update(3, faults.touch(stop_file), micro_batch=1), "stop_file", 2),
        (faults.in_update(4, faults.send("SIGUSR1"), evaluating=True), "SIGUSR1", 4),
        (faults.in_update(6, faults.touch(time_file), evaluating=True, micro_batch=1), "time_limit", 6),
    ]:
        assert_stopped(train(folder, 2, **options, before=faults.on_rank(1, fault)), reason, steps)
        assert [(status / f"rank-{rank}").read_text() for rank in (0, 1)] == [f"75 {reason}\n"] * 2
        assert not stop_file.exists()
    time_file.unlink()
    finished = train(folder, 2, **options).succeeded()
    plain.train_plainly(base).check(finished)
    assert [line["step"] for line in finished.metrics if "eval_loss" in line] == [4, 6]
    assert (status / "rank-0").read_text() == "0 -\n"


def test_a_time_limit_that_allows_no_update_says_so(base, tmp_path):
    outcome = train(tmp_path, **base, time_limit="0.001s")
    assert_stopped(outcome, "time_limit", 0)
    assert "Give the job more time" in outcome.console


def test_a_stop_file_that_comes_during_preemption_is_kept_for_the_requeued_job(base, tmp_path):
    late = faults.at_file_operation("mkdir .*checkpoint-1", faults.touch(tmp_path / "STOP"))
    outcome = train(
        tmp_path, **base, save_strategy="no", before=faults.together(faults.stop_in_update(2), late)
    )
    assert_stopped(outcome, "SIGTERM", 1)
    assert (tmp_path / "STOP").exists()


def test_the_clock_of_any_one_rank_makes_all_save(base, tmp_path):
    train(tmp_path, 2, **base, save_total_limit=0, nodes=[[], ["--save_minutes", 1e-9]]).succeeded()
    assert checkpoints(tmp_path) == [1, 2, 3, 4, 5, 6]
