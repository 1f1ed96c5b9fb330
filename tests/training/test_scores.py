"""Scores of generated answers in a run, in `evaluate` and in `generate`, against transformers' own `generate`."""

import json

import pytest
from peft import PeftModel

from tests import reference as plain
from tests import tiny
from tests.ranks import command, train
from tests.runtime import faults
from tests.training.browser import chromium
from tests.training.test_report import HOSTILE, texts

pytestmark = pytest.mark.slow

HELD_OUT = tiny.labelled(21, seed=1)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def flags(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    (folder / "own.py").write_text(
        "def odd_and_short(answer, row):\n    return row['id'] % 2 and len(answer) < 2\n"
    )
    return {
        **base,
        "dataset": tiny.write_jsonl(folder / "train.jsonl", tiny.labelled(48)),
        "eval_dataset": tiny.write_jsonl(folder / "eval.jsonl", HELD_OUT),
        "eval_metric": ["exact_match", f"{folder}/own.py:odd_and_short"],
        "max_new_tokens": 5,
        "global_batch_size": 8,
        "per_device_batch_size": None,
        "learning_rate": 1e-2,
        "max_steps": 12,
    }


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), **flags).succeeded()


def test_answers_and_scores_are_those_of_plain_transformers(flags, run):
    prompts = [row["prompt"] for row in HELD_OUT]
    model = plain.load_base(flags["base_model"])
    before = plain.greedy_answers(model, flags["base_model"], prompts, 5)
    after = plain.greedy_answers(
        PeftModel.from_pretrained(model, run.folder), flags["base_model"], prompts, 5
    )
    predictions = lines_of(run.folder / "predictions.jsonl")
    assert [{name: line[name] for name in HELD_OUT[0]} for line in predictions] == HELD_OUT
    for field, when, answers in (("base_metrics", "before", before), ("eval_metrics", "after", after)):
        assert [line[f"answer_{when}"] for line in predictions] == answers
        pairs = list(zip(answers, HELD_OUT, strict=True))
        assert run.result[field] == {
            "exact_match": sum(answer.strip() == row["completion"] for answer, row in pairs) / 21,
            "odd_and_short": sum(row["id"] % 2 and len(answer) < 2 for answer, row in pairs) / 21,
        }
    scores = run.column("eval_exact_match")
    assert len(scores) == 3 and scores[0] == 0 < scores[-1] == run.result["eval_metrics"]["exact_match"]
    notes, first, second = run.console.splitlines()[-3:]
    assert notes.startswith("Before is the base quantised to nf4.")
    assert first.startswith("exact_match: 0.000 before") and "95% interval" in second


def test_scoring_changes_no_loss_and_no_weight(flags, run, tmp_path):
    alone = train(tmp_path, **flags | {"eval_metric": None, "max_new_tokens": None}).succeeded()
    assert (
        alone.column("loss") == run.column("loss")
        and alone.column("eval_loss") == run.column("eval_loss")[1:]
    )
    assert all(tensor.equal(run.weights[name]) for name, tensor in alone.weights.items())
    assert alone.result["eval_metrics"] == {} and not (tmp_path / "predictions.jsonl").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("first", "second"), [("fsdp", "zero3"), ("zero3", "fsdp1")])
def test_ranks_share_the_rows_and_a_resume_keeps_the_first_answers(flags, run, tmp_path, first, second):
    stopped = train(tmp_path, 2, **flags, strategy=first, before=faults.stop_in_update(8))
    assert stopped.codes == [75, 75] and stopped.result["strategy"] == first
    resumed = train(tmp_path, 2, **flags, strategy=second).succeeded()
    assert resumed.result["ranks"][0]["base_weight_bytes"] < 0.9 * run.result["ranks"][0]["base_weight_bytes"]
    assert lines_of(tmp_path / "predictions.jsonl") == lines_of(run.folder / "predictions.jsonl")
    assert resumed.column("eval_exact_match") == run.column("eval_exact_match")


def test_evaluate_and_generate_give_the_runs_answers_on_two_ranks(flags, run, tmp_path):
    asked = {"adapter": run.folder, "dataset": flags["eval_dataset"], "max_new_tokens": 5}
    target = tmp_path / "rows.jsonl"
    measured = command(
        "evaluate", 2, **asked, eval_metric=flags["eval_metric"], predictions=target, json=True
    )
    assert json.loads(measured.succeeded().stdout)["eval_metrics"] == run.result["eval_metrics"]
    expected = [line["answer_after"] for line in lines_of(run.folder / "predictions.jsonl")]
    assert [line["answer_given"] for line in lines_of(target)] == expected

    generated = command("generate", 2, **asked, strategy="zero3", batch_size=2).succeeded()
    lines = [json.loads(line) for line in generated.stdout.splitlines()]
    assert "Running zero3 on 2 rank(s)" in generated.console
    assert [line["answer"] for line in lines] == expected
    assert [(it["id"], it["row_prompt"], it["completion"]) for it in lines] == [
        tuple(it.values()) for it in HELD_OUT
    ]


@pytest.mark.exhaustive
def test_a_function_that_fails_late_loses_no_update(flags, run, tmp_path):
    own = tmp_path / "own.py"
    own.write_text("def mine(answer, row):\n    return 1 / (len(answer) != 1 or row['id'] < 9)\n")
    flags = {**flags, "eval_metric": f"{own}:mine", "save_strategy": "no", "eval_strategy": "no"}
    failed = train(tmp_path / "run", 2, **flags)
    assert (
        failed.codes == [2, 2]
        and "ZeroDivisionError" in failed.console
        and "eval.jsonl, line" in failed.console
    )
    own.write_text("def mine(answer, row):\n    return 0.25\n")
    mended = train(tmp_path / "run", **flags).succeeded()
    assert "checkpoint-12" in mended.console and mended.column("loss") == pytest.approx(
        run.column("loss"), abs=1e-4
    )
    assert mended.result["base_metrics"] == mended.result["eval_metrics"] == {"mine": 0.25}


def test_the_report_shows_hostile_rows_as_text(flags, tmp_path):
    classes = {
        "a": "a",
        "b": "<img src=x onerror=alert(1)>",
        "c": "</td></table><script>document.title=1</script>",
    }
    rows = [
        {**row, "prompt": f"{HOSTILE} {row['id']}", "completion": classes[row["completion"]]}
        for row in HELD_OUT
    ]
    own = tmp_path / "own.py"
    own.write_text("def brief(answer, row):\n    return answer.isascii() != (row['id'] < 4)\n")
    held_out = tiny.write_jsonl(tmp_path / "<i>held.jsonl", rows)
    outcome = train(
        tmp_path / "run", **flags | {"eval_dataset": held_out, "eval_metric": f"{own}:brief"}
    ).succeeded()
    predictions = lines_of(outcome.folder / "predictions.jsonl")
    changes = [line["scores_after"]["brief"] - line["scores_before"]["brief"] for line in predictions]
    assert 1 in changes and -1 in changes

    with chromium(tmp_path / "profile") as browser:
        browser.get((outcome.folder / "report.html").as_uri())
        assert browser.get_log("browser") == [] and browser.title.endswith(": finished")
        assert texts(browser, "main img, main script, main i, pre *, td *") == []
        name, before, after, change, _ = texts(browser, "#scores td")
        scores = (outcome.result[when]["brief"] for when in ("base_metrics", "eval_metrics"))
        assert [name, before, after] == [
            "brief",
            *(f"{it:.3f}" for it in scores),
        ] and "95% interval" in change
        assert "the base quantised to nf4" in texts(browser, "#scores .note")[0]
        for kind, sign in (("better", 1), ("worse", -1)):
            assert texts(browser, f"#{kind} summary")[0].startswith(
                f"{changes.count(sign)} row(s) got {kind}"
            )
            first = predictions[changes.index(sign)]
            prompt, _, _, expected = texts(browser, f"#{kind} pre")[:4]
            assert first["prompt"] in prompt and expected == first["completion"]
        names = sorted(classes.values())
        assert texts(browser, ".confusion:last-child tr:first-child th")[1:-1] == names
        counts = [
            sum(
                it["completion"] == wanted
                and (it["answer_after"] if it["answer_after"] in names else None) == given
                for it in predictions
            )
            for wanted in names
            for given in (*names, None)
        ]
        assert texts(browser, ".confusion:last-child td") == list(map(str, counts))
        drawn = browser.execute_script("return document.querySelectorAll('.chart')[1].data[0].y")
        assert drawn == outcome.column("eval_brief")
