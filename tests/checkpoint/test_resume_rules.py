"""Running again in the same output_dir, whatever the first run left there."""

import shutil
import signal

import pytest

from tests import tiny
from tests.ranks import train
from tests.runtime import faults
from tests.runtime.outcomes import (
    assert_fails_with,
    assert_same_run,
    assert_stopped,
    checkpoints,
    contents,
    flip_last_bit,
)

pytestmark = pytest.mark.slow

KILL = faults.send("SIGKILL")


@pytest.fixture(scope="module")
def unbroken(base, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), **base).succeeded()


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken.folder, tmp_path / "run")


def test_an_ended_run_trains_nothing_and_exits_as_it_did(base, tmp_path):
    assert train(tmp_path, **base, max_eval_loss=0.1).codes == [3]
    before = contents(tmp_path)
    again = train(tmp_path, **base, max_eval_loss=0.1, save_steps=1)
    assert again.codes == [3]
    assert "nothing is trained" in again.console
    assert contents(tmp_path) == before


def test_another_result_is_refused_with_each_difference(base, finished, tmp_path):
    before = contents(finished)
    changes = {
        "learning_rate": 0.01,
        "dataset": tiny.write_jsonl(tmp_path / "other.jsonl", tiny.sums(23, seed=5)),
        "base_model": tiny.save_tiny_model(tmp_path / "other", seed=1),
    }
    words = ["--learning_rate was 0.003, and is now 0.01", "training data", "base model's", "--resume never"]
    assert_fails_with(train(finished, **{**base, **changes}), 2, *words, f"--init_adapter {finished}")
    assert contents(finished) == before


def test_a_damaged_checkpoint_gives_way_to_the_one_before(base, unbroken, finished, tmp_path):
    for name in ("result.json", "adapter_model.safetensors", "adapter_config.json"):
        (finished / name).unlink()
    flip_last_bit(finished / "checkpoint-6" / "optimizer.safetensors")
    moved = {
        "dataset": shutil.copy(base["dataset"], tmp_path),
        "base_model": shutil.copytree(base["base_model"], tmp_path / "model"),
    }
    resumed = train(finished, **{**base, **moved})
    assert "Warning: checkpoint-6 is damaged: optimizer.safetensors fails its checksum" in resumed.console
    assert checkpoints(finished / "damaged-1") == [6]
    assert_same_run(resumed, unbroken)


def test_resume_never_keeps_the_earlier_run_whole_and_is_obeyed_once(base, unbroken, finished):
    before = contents(finished)
    options = {**base, "resume": "never", "env": {"QLORA_DIST_LAUNCH_ID": "one launch"}}
    in_the_move = faults.at_file_operation("rename .*earlier-run", KILL, skip=3)
    assert train(finished, **options, before=in_the_move).codes == [-signal.SIGKILL]
    assert_stopped(train(finished, **options, before=faults.stop_in_update(3)), "SIGTERM", 2)
    restarted = train(finished, **options)
    assert "checkpoint-2, saved by" in restarted.console
    assert_same_run(restarted, unbroken)
    assert [contents(path) for path in finished.glob("earlier-run-*")] == [before]


def test_a_named_checkpoint_sets_the_run_back_and_keeps_what_came_later(base, unbroken, finished):
    assert_same_run(train(finished, **base, resume=finished / "checkpoint-4"), unbroken)
    assert checkpoints(finished / "earlier-run-1") == [6]
    assert (finished / "earlier-run-1" / "adapter_model.safetensors").exists()


def test_a_checkpoint_from_elsewhere_is_saved_here_even_by_an_immediate_stop(base, unbroken, tmp_path):
    stopped = train(
        tmp_path, **base, resume=unbroken.folder / "checkpoint-4", before=faults.stop_in_update(5)
    )
    assert_stopped(stopped, "SIGTERM", 4)
    assert "With --resume auto, the same command" in stopped.console


def test_kills_before_the_first_checkpoint_in_pruning_and_in_the_export(base, unbroken, tmp_path):
    flags = {**base, "save_steps": 2}
    for kill in [
        faults.kill_in_update(2),
        faults.at_file_operation(r"os.remove .*safetensors", KILL),
        faults.at_file_operation(r"rename .*final.partial", KILL, skip=1),
        faults.at_file_operation(r"rename .*result.json", KILL),
    ]:
        assert train(tmp_path, **flags, before=kill).codes == [-signal.SIGKILL]
    assert_same_run(train(tmp_path, **flags), unbroken)
    assert checkpoints(tmp_path) == [4, 6]
    assert not list(tmp_path.glob(".*.partial"))
