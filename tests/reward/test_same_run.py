"""A reward run on real ranks: the same on every layout, and over a resume on another."""

import json

import pytest

from tests import tiny
from tests.ranks import command
from tests.reward.conftest import train
from tests.runtime import faults
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

FIGURES = (
    "loss",
    "grad_norm",
    "accuracy",
    "margin",
    "min_reward",
    "max_reward",
    "eval_loss",
    "eval_max_reward",
)
HEAD = "base_model.model.score.weight"
LAYOUTS = {
    **{name: {"strategy": name} for name in ("ddp", "fsdp1", "zero1", "zero2")},
    "sequence parallel": {"strategy": "fsdp", "sequence_parallel": 2},
    "offloaded and checkpointed": {"strategy": "fsdp", "offload": True, "gradient_checkpointing": True},
    "the reference implementation": {"strategy": "zero3", "fast_path": False},
}


def assert_same_run(outcome, expected):
    for name in FIGURES:
        assert outcome.column(name) == pytest.approx(expected.column(name), abs=1e-4) and outcome.column(
            name
        ), name


def share_held(outcome, whole):
    """Without the fast path, and under fsdp1, the embedding is held in float32 and not as it is stored."""
    result = outcome.result
    is_widened = result["strategy"] == "fsdp1" or not result["fast_path"]
    wider = 2 * tiny.SHAPE["vocab_size"] * tiny.SHAPE["hidden_size"] * is_widened
    return result["ranks"][0]["base_weight_bytes"] / (whole.result["ranks"][0]["base_weight_bytes"] + wider)


@pytest.mark.parametrize(
    ("first", "second"), sweep([("fsdp", "zero3"), ("zero3", "fsdp")], [("fsdp", "zero3")])
)
def test_a_resume_on_another_layout_and_other_micro_batches_change_nothing(
    flags, trained, tmp_path, first, second
):
    one_pair = flags | {"per_device_batch_size": 1}
    stopped = train(tmp_path, 2, **one_pair, strategy=first, before=faults.stop_in_update(3))
    assert stopped.codes == [75, 75] and share_held(stopped, trained) < 0.6
    resumed = train(tmp_path, 2, **flags, strategy=second).succeeded()
    assert share_held(resumed, trained) < 0.6 and "Resuming from" in resumed.console
    assert "the head against plain transformers" in resumed.console
    assert_same_run(resumed, trained)
    assert resumed.weights[HEAD] == pytest.approx(trained.weights[HEAD], abs=1e-5)


@pytest.mark.parametrize("name", sweep(LAYOUTS, usual=[]))
def test_every_layout_gives_the_same_run(flags, trained, tmp_path, name):
    run = train(tmp_path, 2, **flags, **LAYOUTS[name]).succeeded()
    assert_same_run(run, trained)
    assert run.result["strategy"] == LAYOUTS[name]["strategy"] and "Switched off" not in run.console
    assert (share_held(run, trained) < 0.6) == (run.result["strategy"] in ("fsdp", "fsdp1", "zero3"))


@pytest.mark.exhaustive
def test_a_changed_margin_is_other_data(flags, tmp_path):
    train(tmp_path, **flags | {"max_steps": 1}).succeeded()
    again = train(tmp_path, **flags | {"max_steps": 1}, ignore_columns="margin")
    assert again.codes == [2] and "training data gives other" in again.console


@pytest.mark.exhaustive
def test_inspect_plan_and_sweep_take_the_objective(flags, trained, tmp_path):
    own = flags | {"objective": "reward"}
    shown = command("inspect", **own, check=True).succeeded().stdout
    assert "Pair 1, rejected" in shown and "pairs (prompt, chosen, rejected, margin)" in shown
    plan = json.loads(command("plan", **own, gpus=1, gpu_memory="16GiB", json=True).succeeded().stdout)
    assert plan["command"].startswith("qlora-dist reward ") and plan["time"]["updates"] == 6
    grid = {"center_rewards_coefficient": [1.0, 0.01]}
    own |= {"center_rewards_coefficient": None, "metric_for_best_model": "accuracy"}
    command("sweep", **own, output_dir=tmp_path, grid=grid).succeeded()
    trial = json.loads((tmp_path / "center_rewards_coefficient=0.01" / "result.json").read_text())
    assert trial["eval_loss"] == pytest.approx(trained.result["eval_loss"], abs=1e-5)
    assert json.loads((tmp_path / "sweep.json").read_text())["best"]
