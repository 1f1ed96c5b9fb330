"""A run with a retained set is one run on any layout, and over a resume."""

import functools
import json
import shutil

import pytest

from tests import tiny
from tests.distill.test_same_run import ALL_LAYOUTS
from tests.ranks import command, train
from tests.retain.conftest import chat_rows, written_answers
from tests.runtime import faults
from tests.sweeps import sweep

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unbroken(variants, tmp_path_factory):
    return functools.cache(
        lambda name: train(tmp_path_factory.mktemp("unbroken"), **variants[name]).succeeded()
    )


def assert_same_run(outcome, expected):
    assert written_answers(outcome.succeeded()) == written_answers(expected)
    for name in ("loss", "retain_kl", "grad_norm", "eval_loss", "eval_retain_kl"):
        assert outcome.column(name) == pytest.approx(expected.column(name), rel=1e-4, abs=1e-6), name
    assert expected.column("retain_kl")[-1] > 1e-3


@pytest.mark.parametrize(
    ("layout", "variant"),
    sweep(
        [(layout, "lora") for layout in ALL_LAYOUTS]
        + [
            (layout, name)
            for layout in ("ddp", "fsdp", "fsdp1", "zero2", "zero3")
            for name in ("adapter", "full")
        ],
        usual=[("zero3", "adapter")],
    ),
)
def test_two_ranks_give_the_run_of_one_process(variants, unbroken, tmp_path, layout, variant):
    outcome = train(tmp_path, 2, **variants[variant] | {"per_device_batch_size": 3}, **ALL_LAYOUTS[layout])
    assert_same_run(outcome, unbroken(variant))
    assert outcome.result["strategy"] == ALL_LAYOUTS[layout]["strategy"]


@pytest.mark.exhaustive
def test_it_goes_on_after_a_kill_only_with_its_own_reference_and_rows(variants, unbroken, tmp_path):
    first = shutil.copytree(variants["adapter"]["init_adapter"], tmp_path / "first")
    flags, folder = variants["adapter"] | {"save_steps": 2, "init_adapter": first}, tmp_path / "run"
    assert train(folder, **flags, before=faults.in_update(4, faults.send("SIGKILL"))).codes == [-9]

    moved = first.rename(tmp_path / "moved")
    gone = train(folder, **flags)
    assert gone.codes == [2] and "first is gone" in gone.console and "Running" not in gone.console
    flags["init_adapter"] = moved
    changed = train(
        folder, **flags | {"retain_dataset": tiny.write_jsonl(tmp_path / "more.jsonl", chat_rows(31))}
    )
    assert changed.codes == [2] and "--retain_dataset gives other tokens" in changed.console

    flags["retain_dataset"] = shutil.copy(flags["retain_dataset"], tmp_path / "copy.jsonl")
    resumed = train(folder, 2, **flags, strategy="fsdp")
    assert "checkpoint-2" in resumed.console
    assert_same_run(resumed, unbroken("adapter"))


@pytest.mark.exhaustive
def test_a_sweep_over_the_weight_shows_each_trials_drift_and_may_rank_by_it(flags, unbroken, tmp_path):
    grid = {"retain_weight": [0, 3]}
    own = {
        "retain_weight": None,
        "grid": grid,
        "metric_for_best_model": "eval_retain_kl",
        "output_dir": tmp_path,
    }
    assert "eval_retain_kl" in command("sweep", **flags | own).succeeded().stdout.splitlines()[0]
    table = json.loads((tmp_path / "sweep.json").read_text())
    free, held = (it["result"]["eval_metrics"]["retain_kl"] for it in table["trials"])
    assert free > held == unbroken("lora").result["eval_metrics"]["retain_kl"]
    assert table["best"] == table["trials"][1]["folder"]
