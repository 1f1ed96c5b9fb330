import signal
from types import SimpleNamespace

import pytest

from qlora_dist.runtime import launch


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(launch, "time", SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now))
    return clock


@pytest.mark.parametrize("time_limit", [3600, None], ids=["flag", "slurm"])
def test_the_time_limit_leaves_room_for_two_micro_batches_and_a_save(
    clock, monkeypatch, tmp_path, time_limit
):
    monkeypatch.setenv("SLURM_JOB_END_TIME", "99999" if time_limit else "4600")
    listener = launch.StopListener()
    listener.watch(tmp_path, time_limit)
    while not (reason := listener.local_reason()):
        clock.now += 100
    assert (reason, 4600 - clock.now) == ("time_limit", 200)


def test_a_users_stop_is_never_taken_for_preemption(tmp_path):
    with launch.StopListener().catching_signals() as listener:
        listener.watch(tmp_path, None)
        signal.raise_signal(signal.SIGTERM)
        assert listener.local_reason() == "SIGTERM"
        (tmp_path / "STOP").touch()
        assert listener.local_reason() == "stop_file"


def test_only_a_later_second_ctrl_c_quits(clock):
    with launch.StopListener().catching_signals() as listener:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        assert listener.local_reason() == "SIGINT"
        clock.now += 2
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
