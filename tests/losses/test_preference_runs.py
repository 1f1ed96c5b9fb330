"""Preference runs on real ranks: the same on any layout, with a reference that is scored once."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel

from qlora_dist.losses.base import ReferenceLogProbs
from qlora_dist.training import evaluator
from tests import reference as plain
from tests import tiny
from tests.export.adapters import peft_adapter
from tests.export.test_checks import edit_json
from tests.ranks import Job, as_argv, command
from tests.runtime import faults
from tests.sweeps import sweep
from tests.training.browser import chromium
from tests.training.test_report import texts

pytestmark = pytest.mark.slow

OBJECTIVES = {
    "dpo": ("dpo", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.2]}),
    "orpo and simpo": ("dpo", {"loss_type": ["orpo", "simpo"]}),
    "kto": ("kto", {}),
}
FIGURES = ("loss", "grad_norm", "rewards/margins", "rewards/accuracies", "eval_loss", "eval_rewards/margins")


def train(objective, folder, ranks=1, before=None, **flags):
    return Job([objective, *as_argv(output_dir=folder, **flags)], ranks, before=before, folder=folder).wait()


@pytest.fixture(scope="module")
def data(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("preferences")
    return {
        objective: {
            **base,
            "dataset": tiny.write_jsonl(folder / f"{objective}.jsonl", make(23)),
            "eval_dataset": tiny.write_jsonl(folder / f"{objective}-eval.jsonl", make(5, seed=1)),
            "per_device_batch_size": None,
        }
        for objective, make in (("dpo", tiny.pairs), ("kto", tiny.labelled_answers))
    }


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    @functools.cache
    def run(name):
        objective, own = OBJECTIVES[name]
        return train(objective, tmp_path_factory.mktemp("unbroken"), **data[objective], **own).succeeded()

    return run


def assert_same_run(outcome, expected):
    for name in FIGURES:
        assert outcome.column(name) == pytest.approx(expected.column(name), abs=1e-4) and outcome.column(
            name
        ), name


def never_score():
    def refuse(*_):
        raise AssertionError("The reference is scored again.")

    ReferenceLogProbs.add = refuse


@torch.no_grad()
def answer_log_probs(model, flags, side, folder):
    rows = [json.loads(line) for line in Path(flags["eval_dataset"]).read_text().splitlines()]
    path = tiny.write_jsonl(
        folder / "side.jsonl", [{"prompt": it["prompt"], "completion": it[side]} for it in rows]
    )
    examples = plain.encode(flags["base_model"], path)
    return torch.stack([-plain.mean_loss(model.eval(), [it]) * (len(it[0]) - it[1]) for it in examples])


def plain_margins(policy, reference, flags, folder):
    chosen, rejected = (
        answer_log_probs(policy, flags, side, folder) - answer_log_probs(reference, flags, side, folder)
        for side in ("chosen", "rejected")
    )
    return 0.1 * (chosen - rejected)


@pytest.mark.parametrize("name", sweep(OBJECTIVES, usual=["dpo"]))
def test_a_kill_other_layouts_and_other_micro_batches_change_nothing(data, unbroken, tmp_path, name):
    objective, own = OBJECTIVES[name]
    flags = {**data[objective], **own, "save_steps": 2}
    kill = faults.in_update(4, faults.send("SIGKILL"))
    one_group = flags | {"per_device_batch_size": 1}
    assert train(objective, tmp_path, 2, **one_group, strategy="fsdp", before=kill).codes == [-9, -9]
    (tmp_path / "reference.npz").unlink(missing_ok=True)  # The checkpoint has its own.
    resumed = train(objective, tmp_path, 2, **flags, strategy="zero3", before=never_score).succeeded()
    whole = unbroken(name).result["ranks"][0]["base_weight_bytes"]
    assert resumed.result["ranks"][0]["base_weight_bytes"] < 0.6 * whole and "checkpoint-2" in resumed.console
    assert_same_run(resumed, unbroken(name))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OBJECTIVES)
def test_zero3_scores_the_reference_and_fsdp_goes_on(data, unbroken, tmp_path, name):
    objective, own = OBJECTIVES[name]
    flags = {**data[objective], **own}
    one_group = flags | {"per_device_batch_size": 1}
    assert train(
        objective, tmp_path, 2, **one_group, strategy="zero3", before=faults.stop_in_update(3)
    ).codes == [75, 75]
    assert_same_run(train(objective, tmp_path, 2, **flags, strategy="fsdp").succeeded(), unbroken(name))


def stop_in_the_third_portion():
    evaluator._SCORED_TOGETHER = 16
    add, calls = ReferenceLogProbs.add, iter(range(9))

    def add_after_signal(*arguments):
        if next(calls) == 2:
            faults.send("SIGTERM")()
        add(*arguments)

    ReferenceLogProbs.add = add_after_signal


def test_a_stop_while_scoring_keeps_the_scores_so_far(data, unbroken, tmp_path):
    flags = {**data["dpo"], **OBJECTIVES["dpo"][1]}
    stopped = train("dpo", tmp_path, **flags, before=stop_in_the_third_portion)
    assert stopped.codes == [75] and stopped.result["steps"] == 0
    resumed = train("dpo", tmp_path, **flags).succeeded()
    assert "An earlier start scored 26." in resumed.console  # The 10 held-out ones, and a portion.
    assert_same_run(resumed, unbroken("dpo"))


def test_scores_that_are_stale_or_damaged_are_computed_again(base, data, tmp_path):
    first, folder = tmp_path / "first", tmp_path / "dpo"
    peft_adapter(first, base["base_model"])
    flags = {**data["dpo"], "init_adapter": first, "max_steps": 1, "lora_r": None, "eval_dataset": None}
    assert train("dpo", folder, **flags, before=faults.kill_in_update(1)).codes == [-9]
    stored = (folder / "reference.npz").read_bytes()
    edit_json(first / "adapter_config.json", alpha_pattern={"up_proj": 32})
    assert train("dpo", folder, **flags).succeeded().column("loss") == pytest.approx([0.69315], abs=1e-5)

    # The directory asks for a version of zip that there isn't.
    place = stored.index(b"PK\x01\x02") + 6
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "reference.npz").write_bytes(stored[:place] + b"\xff" + stored[place + 1 :])
    (folder / "qlora_dist.json").touch()
    assert train("dpo", folder, **flags).succeeded().column("loss") == pytest.approx([0.69315], abs=1e-5)


@pytest.mark.exhaustive
def test_after_sft_the_first_adapter_is_the_reference_through_an_extension_and_a_merge(base, data, tmp_path):
    first = train("sft", tmp_path / "sft", **base, lora_dropout=0.1).succeeded().folder
    flags = {**data["dpo"], "init_adapter": first, "lr_scheduler_type": "constant", "warmup_steps": None}
    short = train("dpo", tmp_path / "dpo", **flags | {"max_steps": 2}).succeeded()
    assert short.column("loss")[0] == pytest.approx(0.69315, abs=1e-5) and "Dropout is off" in short.console
    run = train("dpo", tmp_path / "dpo", 2, **flags, extend=True, merge=True, strategy="zero3").succeeded()
    whole = train("dpo", tmp_path / "whole", **flags).succeeded()
    assert run.column("loss") == pytest.approx(whole.column("loss"), abs=1e-4)

    policy, reference = (
        PeftModel.from_pretrained(plain.load_base(base["base_model"]), it) for it in (run.folder, first)
    )
    margins = plain_margins(policy, reference, flags, tmp_path)
    assert run.result["eval_loss"] == pytest.approx(F.softplus(-margins).mean().item(), abs=1e-4)
    assert run.result["eval_metrics"]["rewards/accuracies"] == pytest.approx(
        (margins > 0).float().mean().item()
    )
    measured = command(
        "evaluate", 2, adapter=run.folder, dataset=flags["eval_dataset"], json=True
    ).succeeded()
    assert json.loads(measured.stdout)["eval_loss"] == pytest.approx(run.result["eval_loss"], abs=1e-4)
    merged = plain.load_base(run.folder / "merged", quantization="none")
    assert plain_margins(merged, reference, flags, tmp_path) == pytest.approx(margins, abs=0.05)

    shutil.rmtree(first)
    gone = command("evaluate", adapter=run.folder, dataset=flags["eval_dataset"])
    assert gone.codes == [2] and "Give it as --init_adapter" in gone.console


def test_a_full_fine_tunes_reference_is_its_first_weights(data, tmp_path):
    flags = {**data["dpo"], "lora_r": 0, "learning_rate": 1e-3, "eval_metric": "chrf", "report_prompts": 1}
    assert train("dpo", tmp_path, 2, **flags, before=faults.stop_in_update(3)).codes == [75, 75]
    run = train("dpo", tmp_path, **flags).succeeded()
    policy, reference = (plain.load_base(it, quantization="none") for it in (tmp_path, flags["base_model"]))
    margins = plain_margins(policy, reference, flags, tmp_path)
    assert run.result["eval_metrics"]["rewards/margins"] == pytest.approx(margins.mean().item(), abs=1e-4)
    predictions = [json.loads(line) for line in (tmp_path / "predictions.jsonl").read_text().splitlines()]
    assert [line["expected"] for line in predictions] == [line["chosen"] for line in predictions]


@pytest.mark.exhaustive
def test_the_report_the_card_and_the_warning_of_a_collapse(data, unbroken, tmp_path):
    assert "collapsed" not in unbroken("dpo").console
    flags = {**data["dpo"], "loss_type": "apo_down", "learning_rate": 0.1, "beta": 0.01}
    run = train("dpo", tmp_path / "run", **flags, metric_for_best_model="rewards/margins").succeeded()
    assert (
        run.console.count("probability has collapsed") == 1 and "Accuracy: in" in run.console.splitlines()[-1]
    )
    margins = run.column("eval_rewards/margins")
    assert run.result["best_step"] == (4, 6)[margins.index(max(margins))] and run.result["objective"] == "dpo"
    card = (run.folder / "README.md").read_text()
    assert "- dpo" in card and "| pairs | 23 |" in card and "held-out rewards/accuracies" in card
    with chromium(tmp_path / "profile") as browser:
        browser.get((run.folder / "report.html").as_uri())
        assert browser.get_log("browser") == [] and any(
            "collapsed" in it for it in texts(browser, ".warning.run")
        )
        drawn = browser.execute_script("return [...document.querySelectorAll('.chart')].map(it => it.data)")
        assert [[trace["y"] for trace in chart] for chart in drawn[1:3]] == [
            [run.column(name), run.column(f"eval_{name}")]
            for name in ("rewards/accuracies", "rewards/margins")
        ]


def test_plan_holds_a_whole_pair_and_names_the_command(data):
    flags = {name: data["dpo"][name] for name in ("base_model", "dataset")}
    asked = {"max_length": 400, "gpus": 1, "gpu_memory": "16GiB", "global_batch_size": 1, "json": True}
    plan = json.loads(
        command("plan", objective="dpo", learning_rate=2e-4, **flags, **asked).succeeded().stdout
    )
    assert plan["micro_batch_tokens"] == 800 and plan["time"]["updates"] == 3 * 23
    assert plan["command"].startswith("qlora-dist dpo ") and "--learning_rate 0.0002" in plan["command"]
