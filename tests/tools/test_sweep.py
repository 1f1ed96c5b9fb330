"""A sweep's trials are the runs that they would be alone."""

import gc
import json
import shutil

import pytest

from qlora_dist.engine.forward import LogProbModel
from qlora_dist.models import load
from qlora_dist.tools import sweep as sweep_run
from tests import tiny
from tests.ranks import Outcome, command, train
from tests.runtime import faults
from tests.training.browser import chromium
from tests.training.test_report import HOSTILE, texts

pytestmark = pytest.mark.slow

GRID = {"learning_rate": [1e-4, 1e-2], "lora_r": [2, 4]}
LAST = "learning_rate=0.01,lora_r=4"


def count_loads_and_models():
    """The start-up check reads some blocks in every trial, but not through the loader."""
    run_in_session, read = sweep_run.run_in_session, load.load_quantized_weight

    def noted(reader, name, *others):
        if name.endswith("layers.1.mlp.up_proj.weight") and not reader._in_memory:
            print("read a block's weight", flush=True)
        return read(reader, name, *others)

    def reported(*arguments):
        gc.collect()
        print("models alive:", sum(type(it) is LogProbModel for it in gc.get_objects()), flush=True)
        return run_in_session(*arguments)

    load.load_quantized_weight, sweep_run.run_in_session = noted, reported


@pytest.fixture(scope="module")
def alone(base, tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), **base | {"learning_rate": 1e-2}).succeeded()


def trial(folder, name=LAST):
    return Outcome([0], "", "", folder / name)


def test_each_trial_equals_its_run_alone_and_the_best_is_named_and_merged(base, alone, tmp_path):
    flags = {**base, "cache_dir": tmp_path / "cache", "output_dir": tmp_path / "sweep", "merge": True}
    outcome = command("sweep", **flags, grid=GRID, before=count_loads_and_models).succeeded()
    last = trial(tmp_path / "sweep")
    assert last.column("loss") == alone.column("loss")
    assert all(tensor.equal(alone.weights[name]) for name, tensor in last.weights.items())
    assert ["read a block" in part for part in outcome.stdout.split("models alive")[1:4]] == [
        True,
        False,
        False,
    ]
    assert outcome.stdout.count("models alive: 0") == 4
    assert sum(path.is_dir() for path in (tmp_path / "cache").iterdir()) == 1

    summary = json.loads((tmp_path / "sweep" / "sweep.json").read_text())
    best = min(summary["trials"], key=lambda it: it["result"]["eval_loss"])
    assert summary["best"] == best["folder"] and outcome.stdout.strip().endswith(best["folder"])
    assert [path.parent.name for path in tmp_path.glob("sweep/*/merged")] == [best["folder"]]

    worst = max(summary["trials"], key=lambda it: it["result"]["eval_loss"])
    shutil.rmtree(tmp_path / "sweep" / best["folder"] / "merged")
    fewer = {name: [value] for name, value in worst["values"].items()}
    for listed in (summary["trials"], [{**it, "tests": {}} for it in summary["trials"]]):
        (tmp_path / "sweep" / "sweep.json").write_text(json.dumps(summary | {"trials": listed}))
        assert command("sweep", **flags, grid=fewer).succeeded().stdout.strip().endswith(best["folder"])
        assert json.loads((tmp_path / "sweep" / "sweep.json").read_text()) == summary
    assert [path.parent.name for path in tmp_path.glob("sweep/*/merged")] == [best["folder"]]


def test_trials_are_ranked_by_a_metric_that_measures_the_same_in_all(base, tmp_path):
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(4))
    flags = {**base, "dataset": pairs, "eval_dataset": pairs, "max_steps": 1, "objective": "dpo"}
    (tmp_path / "sweep.json").write_text("the user's")
    command("sweep", **flags, output_dir=tmp_path, grid={"beta": [0.1, 5]}).succeeded()
    assert json.loads((tmp_path / "sweep.json").read_text())["metric"] == "eval_rewards/accuracies"
    assert (tmp_path / "replaced-1" / "sweep.json").read_text() == "the user's"


@pytest.mark.exhaustive
def test_it_goes_on_after_a_kill_on_other_ranks(base, alone, tmp_path):
    flags = {**base, "output_dir": tmp_path, "grid": {"learning_rate": [1e-4, 1e-3, 1e-2], "lora_r": [4]}}
    kill = faults.at_file_operation(r"open .*=0\.001,.*checkpoint-6", faults.send("SIGKILL"))
    assert command("sweep", **flags, before=kill).codes == [-9]
    resumed = command("sweep", 2, **flags, strategy="zero3", before=count_loads_and_models).succeeded()
    assert resumed.console.count("has ended already") == resumed.console.count("Resuming from") == 1
    assert resumed.stdout.count("models alive: 0") == 6
    assert trial(tmp_path).result["strategy"] == "zero3"
    assert trial(tmp_path).column("loss") == pytest.approx(alone.column("loss"), abs=1e-4)


@pytest.mark.exhaustive
def test_a_stop_file_stops_it_and_its_page_shows_values_as_text(base, tmp_path):
    flags = {
        **base,
        "max_steps": 2,
        "output_dir": tmp_path / "sweep",
        "grid": {"system_prompt": [HOSTILE, "../x"]},
    }
    stopped = command("sweep", **flags, before=faults.in_update(2, faults.touch(tmp_path / "sweep" / "STOP")))
    assert stopped.codes == [75] and "not begun" in stopped.stdout
    assert "The best is trial" in command("sweep", **flags).succeeded().stdout
    assert len(list(tmp_path.glob("sweep/*/result.json"))) == 2
    with chromium(tmp_path / "profile") as browser:
        browser.get((tmp_path / "sweep" / "sweep.html").as_uri())
        assert browser.get_log("browser") == [] and texts(browser, "main img") == []
        assert texts(browser, "td:nth-child(2)") == [HOSTILE, "../x"] and len(texts(browser, "tr.best")) == 1
        assert browser.execute_script(
            "return [...document.querySelectorAll('.chart')].map(it => it.data.length)"
        ) == [2]
        browser.find_element("css selector", "td a").click()
        assert browser.title.endswith(": finished")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": {"lr": [1e-4]}}, "Did you mean --learning_rate"),
        ({"grid": {"lora_r": 8}}, "has no list of values"),
        ({"grid": {"lora_r": [8, 8]}}, "twice"),
        ({"grid": {"lora_targets": ["q_proj", "nowhere"]}}, "In the trial lora_targets=nowhere"),
        ({"grid": {"completion_only": [True, False]}}, "so it can't rank them"),
        ({"grid": {"lora_r": [2]}, "eval_dataset": None, "check": True}, "on held-out data"),
    ],
)
def test_a_bad_grid_is_refused_before_any_trial_trains(base, tmp_path, changes, message):
    outcome = command("sweep", **base | changes, output_dir=tmp_path)
    assert outcome.codes == [2] and message in outcome.console and not list(tmp_path.glob("*/metrics.jsonl"))
