"""best/, stopping early and --extend, through kills and changes of layout."""

import json
import shutil

import pytest
from peft import PeftModel
from safetensors.torch import load_file

from tests import reference as plain
from tests import tiny
from tests.ranks import command, train
from tests.runtime import faults
from tests.sweeps import sweep

pytestmark = pytest.mark.slow


def best_of(folder):
    step = json.loads((folder / "best" / "evaluation.json").read_text())["step"]
    return step, load_file(folder / "best" / "adapter_model.safetensors")


def assert_same_best(folder, other):
    (step, weights), (expected_step, expected) = best_of(folder), best_of(other)
    assert step == expected_step and weights.keys() == expected.keys()
    assert max((weights[name] - it).abs().max() for name, it in expected.items()) < 2e-4


@pytest.fixture(scope="module")
def overfits(base, tmp_path_factory):
    """It learns four rows by heart, and the held-out ones have other answers."""
    folder = tmp_path_factory.mktemp("overfits")
    rows = [{"prompt": f"Say {number}.", "completion": "xxxxxxab"} for number in range(4)]
    held_out = [{"prompt": "Say 5.", "completion": "xxxqwert"}]
    return {
        **base,
        "dataset": tiny.write_jsonl(folder / "train.jsonl", rows),
        "eval_dataset": tiny.write_jsonl(folder / "eval.jsonl", held_out),
        "global_batch_size": 4,
        "learning_rate": 5e-3,
        "lr_scheduler_type": "constant",
        "warmup_steps": None,
        "max_steps": 40,
        "eval_steps": 1,
        "save_steps": 3,
        "save_total_limit": 1,
        "early_stopping_patience": 4,
    }


@pytest.fixture(scope="module")
def unbroken(overfits, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), **overfits).succeeded()


def test_it_stops_early_and_keeps_the_best_whole(overfits, unbroken):
    result, losses = unbroken.result, unbroken.column("eval_loss")
    best = 1 + losses.index(min(losses))
    assert (result["status"], result["stop_reason"]) == ("finished", "early_stopping")
    assert best > 3 and (result["best_step"], result["steps"]) == (best, best + 4)
    assert f"The last adapter is worse than that of update {best}" in unbroken.console
    folder = unbroken.folder
    assert [path.name for path in folder.glob("checkpoint-*")] == [f"checkpoint-{best + 4}"]
    assert not list(folder.glob(".best*"))
    model = PeftModel.from_pretrained(plain.load_base(overfits["base_model"]), folder / "best")
    assert plain.held_out_loss(model, overfits) == pytest.approx(min(losses), abs=1e-4)
    assert set(json.loads((folder / ".written.json").read_text())) < {
        it.name for it in (folder / "best").iterdir()
    }
    measured = command(
        "evaluate", adapter=folder / "best", dataset=overfits["eval_dataset"], json=True
    ).succeeded()
    assert json.loads(measured.stdout)["eval_loss"] == pytest.approx(min(losses), abs=1e-4)


@pytest.mark.parametrize(
    "moment",
    sweep(
        ["just after the best", "as best/ is replaced", "as patience runs out"], usual=["just after the best"]
    ),
)
def test_a_kill_and_another_layout_change_neither(overfits, unbroken, tmp_path, moment):
    best = unbroken.result["best_step"]
    kill = {
        "just after the best": faults.in_update(best + 1, faults.send("SIGKILL")),
        "as best/ is replaced": faults.at_file_operation(
            r"os.rename .*best.partial", faults.send("SIGKILL"), skip=best - 1
        ),
        "as patience runs out": faults.in_update(best + 4, faults.send("SIGKILL")),
    }[moment]
    assert train(tmp_path, **overfits, before=kill).codes == [-9]
    strategy = "zero3" if "patience" in moment else "fsdp"
    resumed = train(tmp_path, 2, **overfits, strategy=strategy).succeeded()
    assert "Resuming from" in resumed.console and "not beside" not in resumed.console
    assert [resumed.result[name] for name in ("strategy", "steps", "best_step")] == [strategy, best + 4, best]
    assert resumed.column("eval_loss") == pytest.approx(unbroken.column("eval_loss"), abs=1e-4)
    assert_same_best(tmp_path, unbroken.folder)


def test_the_best_that_a_checkpoint_knows_comes_back(overfits, tmp_path):
    """Update 4 replaces the best of update 2, and is lost in a kill."""
    flags = {**overfits, "early_stopping_patience": None, "max_steps": 30, "eval_steps": 2, "save_steps": 3}
    assert train(tmp_path, **flags, before=faults.in_update(5, faults.send("SIGKILL"))).codes == [-9]
    assert best_of(tmp_path)[0] == 4
    second = load_file(tmp_path / ".best-2" / "adapter_model.safetensors")
    stopped = train(tmp_path, **flags, before=faults.stop_in_update(4))
    step, weights = best_of(tmp_path)
    assert stopped.result["best_step"] == step == 2 and all(
        it.equal(second[name]) for name, it in weights.items()
    )


@pytest.mark.exhaustive
def test_the_best_follows_a_checkpoint_to_another_folder_and_is_delivered(overfits, unbroken, tmp_path):
    flags = {**overfits, "load_best_model_at_end": True, "report_prompts": 1}
    best = unbroken.result["best_step"]
    assert train(tmp_path / "first", **flags, before=faults.stop_in_update(best + 3)).codes == [75]
    run = train(
        tmp_path / "second", **flags, resume=tmp_path / "first" / f"checkpoint-{best + 2}", merge=True
    )
    assert (
        run.succeeded().result["eval_loss"] == unbroken.result["best_eval_loss"]
        and "worse" not in run.console
    )
    assert all(it.equal(run.weights[name]) for name, it in best_of(unbroken.folder)[1].items())
    merged = plain.load_base(run.folder / "merged", quantization="none")
    assert plain.held_out_loss(merged, flags) == pytest.approx(run.result["eval_loss"], abs=0.02)


@pytest.mark.exhaustive
def test_a_full_fine_tune_keeps_its_best_and_a_users_folder(overfits, tmp_path):
    (tmp_path / "best").mkdir()
    (tmp_path / "best" / "notes.txt").write_text("mine")
    flags = {**overfits, "lora_r": 0, "learning_rate": 1e-3, "early_stopping_patience": 2}
    run = train(tmp_path, 2, **flags, load_best_model_at_end=True).succeeded()
    assert run.result["best_step"] == run.result["steps"] - 2
    for folder in (tmp_path, tmp_path / "best"):
        loss = plain.held_out_loss(plain.load_base(folder, quantization="none"), flags)
        assert loss == pytest.approx(min(run.column("eval_loss")), abs=1e-4)
    assert (tmp_path / "replaced-1" / "best" / "notes.txt").read_text() == "mine"


def test_one_epoch_extended_to_two_equals_two(base, tmp_path):
    flags = {**base, "max_steps": None, "warmup_steps": None, "lr_scheduler_type": "constant"}
    two = train(tmp_path / "two", **flags, num_epochs=2).succeeded()
    one = train(tmp_path / "run", **flags, num_epochs=1).succeeded().weights
    refused = train(tmp_path / "run", **flags, num_epochs=2)
    assert refused.codes == [2] and "add --extend true" in refused.console
    other = train(tmp_path / "run", **flags | {"seed": 1}, num_epochs=2, extend=True)
    assert other.codes == [2] and "--seed was 42" in other.console and "--init_adapter" in other.console
    assert "makes a run longer" in train(tmp_path / "run", **flags, num_epochs=0.5, extend=True).console

    extended = train(tmp_path / "run", **flags, num_epochs=2, extend=True).succeeded()
    assert "this gives the run that was planned that long" in extended.console
    assert [extended.column(name) == two.column(name) for name in ("loss", "eval_loss")] == [True, True]
    assert all(tensor.equal(two.weights[name]) for name, tensor in extended.weights.items())
    kept = load_file(tmp_path / "run" / "earlier-run-1" / "adapter_model.safetensors")
    assert all(tensor.equal(one[name]) for name, tensor in kept.items())
    assert (
        "has ended already" in train(tmp_path / "run", **flags, num_epochs=2, extend=True).succeeded().console
    )


@pytest.mark.exhaustive
def test_an_extension_says_what_becomes_of_the_schedule_and_survives_a_stop(base, tmp_path):
    train(tmp_path, **base).succeeded()
    longer = {**base, "max_steps": 11, "extend": True}
    stopped = train(tmp_path, **longer, before=faults.stop_in_update(7))
    assert stopped.codes == [75] and "it goes from 0.0006 to 0.0015" in stopped.console
    rates = train(tmp_path, 2, **longer).succeeded().column("learning_rate")
    assert rates[5:] == pytest.approx([6e-4, 15e-4, 12e-4, 9e-4, 6e-4, 3e-4])


def test_an_early_stop_is_extended_only_with_more_patience(overfits, unbroken, tmp_path):
    folder = shutil.copytree(unbroken.folder, tmp_path / "run")
    assert "would stop there again" in train(folder, **overfits | {"max_steps": 50}, extend=True).console
    run = train(folder, **overfits | {"early_stopping_patience": 5}, extend=True).succeeded()
    assert run.result["steps"] == unbroken.result["steps"] + 1
    assert_same_best(folder, unbroken.folder)
