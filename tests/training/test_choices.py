"""A run with --choices, and the commands after it, against plain transformers and scikit-learn."""

import csv
import json
import random

import pytest
from peft import PeftModel
from sklearn.metrics import accuracy_score, f1_score, precision_recall_fscore_support

import qlora_dist
from qlora_dist.errors import InputError
from tests import reference as plain
from tests import tiny
from tests.ranks import command, train
from tests.runtime import faults
from tests.training.browser import chromium
from tests.training.test_report import texts

pytestmark = pytest.mark.slow

LABELS = ["<b>c", "=1+a", "=1+b", "=2,d"]
TOKENIZER = tiny.tiny_tokenizer()


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def scores_of(expected, answers):
    return {
        "accuracy": accuracy_score(expected, answers),
        "macro_f1": f1_score(expected, answers, average="macro"),
    }


@pytest.fixture(scope="module")
def flags(base, tmp_path_factory):
    """A CSV file that is sorted by label. A ticket mostly repeats its label's last letter."""
    rng, path = random.Random(0), tmp_path_factory.mktemp("tickets") / "tickets.csv"
    labels = [label for label, count in zip(LABELS, (24, 16, 12, 8), strict=True) for _ in range(count)]
    rows = [(f"{n} {(it if n % 5 else rng.choice(LABELS))[-1] * 6}", it) for n, it in enumerate(labels)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "category"), *rows])
    changes = {"dataset": path, "eval_dataset": None, "eval_fraction": 0.25, "choices": "auto"}
    return base | changes | {"learning_rate": 1e-2, "max_steps": 14, "metric_for_best_model": "macro_f1"}


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), **flags).succeeded()


@pytest.fixture(scope="module")
def truth(flags, run):
    """For before and after training, plain transformers' probabilities of each held-out row."""
    prompts, found = [it["text"] for it in lines_of(run.folder / "predictions.jsonl")], {}
    model = plain.load_base(flags["base_model"])
    for when in ("before", "after"):
        model = model if when == "before" else PeftModel.from_pretrained(model, run.folder)
        found[when] = {it: plain.choice_probabilities(model, TOKENIZER, it, LABELS) for it in prompts}
    return found


def check_run(outcome, truth):
    rows = lines_of(outcome.folder / "predictions.jsonl")
    expected = [it["category"] for it in rows]
    assert [expected.count(it) for it in LABELS] == [6, 4, 3, 2]
    for field, when in (("base_metrics", "before"), ("eval_metrics", "after")):
        theirs = [truth[when][it["text"]] for it in rows]
        answers = [max(it, key=it.get) for it in theirs]
        assert [it[f"probabilities_{when}"] for it in rows] == [pytest.approx(it, abs=1e-4) for it in theirs]
        assert [it[f"answer_{when}"] for it in rows] == answers
        assert outcome.result[field] == pytest.approx(scores_of(expected, answers))


def test_the_probabilities_are_plain_transformers_and_the_scores_scikit_learns(run, truth):
    check_run(run, truth)
    result, scores = run.result, run.column("eval_macro_f1")
    assert all(low < result["eval_metrics"][name] < high for name, (low, high) in result["intervals"].items())
    assert list(result["intervals"]) == list(result["change_intervals"]) == ["accuracy", "macro_f1"]
    best = json.loads((run.folder / "best" / "evaluation.json").read_text())
    assert best["eval_macro_f1"] == max(scores[1:]) > scores[0]
    assert "Always answering '<b>c', the commonest label, would have accuracy 0.400" in run.console


LAYOUTS = [
    ({"strategy": "fsdp"}, {"strategy": "zero3"}),
    ({"strategy": "ddp", "sequence_parallel": 2}, {"strategy": "fsdp1"}),
    ({"strategy": "zero2"}, {"strategy": "fsdp", "sequence_parallel": 2}),
]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("first", "second"), LAYOUTS)
def test_so_are_they_on_two_ranks_and_after_a_resume(flags, truth, tmp_path, first, second):
    assert train(tmp_path, 2, **flags, **first, before=faults.stop_in_update(9)).codes == [75, 75]
    check_run(train(tmp_path, 2, **flags, **second).succeeded(), truth)


def test_evaluate_takes_the_runs_choices_and_its_held_out_rows_under_any(flags, run, capsys):
    given = {name: flags[name] for name in ("dataset", "eval_fraction", "cache_dir")}
    measured = qlora_dist.evaluate(run.folder, **given)
    assert (
        measured.eval_metrics == run.result["eval_metrics"] and measured.intervals == run.result["intervals"]
    )
    assert measured.classification.floor.label == "<b>c"
    generated = qlora_dist.evaluate(
        run.folder, **given, choices="none", eval_metric="accuracy", max_new_tokens=2
    )
    assert generated.eval_loss == pytest.approx(run.result["eval_loss"], abs=1e-5)
    assert "15 of 15 answers are none of the 4 labels" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_a_run_without_choices_keeps_its_split_and_its_labels_for_later(flags, tmp_path, capsys):
    changes = {"choices": None, "metric_for_best_model": None, "max_steps": 1, "eval_metric": "exact_match"}
    outcome = train(tmp_path, **flags | changes).succeeded()
    assert "The answers are 4 labels" in outcome.console
    assert "After, 15 of 15 answers are none of the 4 labels" in outcome.console
    given = {name: flags[name] for name in ("dataset", "eval_fraction", "cache_dir")}
    measured = qlora_dist.evaluate(tmp_path, **given, choices="auto")
    assert measured.eval_loss == pytest.approx(outcome.result["eval_loss"], abs=1e-5)
    qlora_dist.generate(tmp_path, "Hi", max_new_tokens=3)
    assert "1 of 1 answers are none of the 4 labels" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_generate_writes_a_table_whose_labels_stay_text_and_goes_on_with_it(flags, run, truth, tmp_path):
    path, journal = tmp_path / "out.csv", tmp_path / ".out.csv.journal"
    job = {"adapter": run.folder, "dataset": flags["dataset"], "output": path, "eval_metric": "accuracy"}
    command("generate", 2, **job).succeeded()
    whole = path.read_bytes()
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = {row["row_text"]: row for row in csv.DictReader(file)}
    assert len(rows) == 60 and not any(
        it.startswith("=") for row in rows.values() for it in (*row, *row.values())
    )
    for text, theirs in truth["after"].items():
        row = rows[text]
        assert {it: float(row[f"probabilities.{it}"]) for it in LABELS} == pytest.approx(theirs, abs=1e-4)
        assert row["answer"].removeprefix("'") == max(theirs, key=theirs.get)
        assert float(row["confidence"]) == pytest.approx(max(theirs.values()), abs=1e-4)
        assert float(row["scores.accuracy"]) == (row["answer"] == row["category"])

    noted = journal.read_bytes().splitlines(keepends=True)
    path.write_bytes(whole[: len(whole) // 2])
    journal.write_bytes(b"".join(noted[:41]) + noted[41][:30])
    answers = qlora_dist.generate(**job)
    assert path.read_bytes().splitlines()[:41] == whole.splitlines()[:41]
    assert len(path.read_bytes().splitlines()) == 61
    assert [it.answer for it in answers] == [it["answer"].removeprefix("'") for it in rows.values()]
    for choices in ("none", [*LABELS, "other"]):
        with pytest.raises(InputError, match="the set of choices has changed"):
            qlora_dist.generate(**job, choices=choices)
    with pytest.raises(InputError, match="--temperature is for answers that are generated"):
        qlora_dist.generate(run.folder, "Hi", temperature=1.0)
    again = command("inspect", base_model=flags["base_model"], dataset=path, cache_dir=tmp_path, json=True)
    counts = json.loads(again.succeeded().stdout)["summary"]["labels"]["train"]
    assert counts == {it: sum(answer.answer == it for answer in answers) for it in counts}


@pytest.mark.exhaustive
def test_a_merged_model_keeps_the_choices(run, truth, tmp_path):
    qlora_dist.merge(run.folder, tmp_path / "merged", dtype="float32")
    text, theirs = next(iter(truth["after"].items()))
    [answer] = qlora_dist.generate(base_model=tmp_path / "merged", prompt=text)
    assert answer.probabilities == pytest.approx(theirs, abs=1e-4)


@pytest.mark.exhaustive
def test_macro_f1_stops_a_run_early_and_ranks_a_sweep(flags, tmp_path):
    changes = {"learning_rate": None, "eval_steps": 4, "early_stopping_patience": 2, "output_dir": tmp_path}
    command("sweep", **flags | changes, grid={"learning_rate": [1e-9, 1e-2]}).succeeded()
    table = json.loads((tmp_path / "sweep.json").read_text())
    idle, learning = (it["result"] for it in table["trials"])
    assert (idle["stop_reason"], idle["steps"]) == ("early_stopping", 12)
    assert table["metric"] == "eval_macro_f1" and table["best"] == "learning_rate=0.01"
    assert learning["eval_metrics"]["macro_f1"] > idle["eval_metrics"]["macro_f1"]


@pytest.mark.exhaustive
def test_each_row_has_the_choices_of_its_column_in_a_run_and_after_it(base, tmp_path):
    rows = [
        {"prompt": f"Pick {n}.", "completion": "ab", "teams": ["ab", "ac", f"a{n}"][: 2 + n % 2]}
        for n in range(8)
    ]
    flags = base | {"dataset": rows, "eval_dataset": rows[:3], "max_steps": 1, "choices": "teams"}
    result = qlora_dist.finetune(output_dir=tmp_path / "run", **flags)
    model = PeftModel.from_pretrained(plain.load_base(base["base_model"]), result.output_dir)
    theirs = [plain.choice_probabilities(model, TOKENIZER, it["prompt"], it["teams"]) for it in rows[:3]]
    unanswered = [{name: it[name] for name in ("prompt", "teams")} for it in rows[:3]]
    answers = qlora_dist.generate(result.output_dir, dataset=unanswered, output=tmp_path / "out.csv")
    for ours in (
        [it.probabilities for it in answers],
        [it["probabilities_after"] for it in lines_of(result.output_dir / "predictions.jsonl")],
    ):
        assert ours == [pytest.approx(it, abs=1e-4) for it in theirs]
    with pytest.raises(InputError, match="only the rows of --dataset have any"):
        qlora_dist.generate(result.output_dir, "Pick one.")


@pytest.mark.exhaustive
def test_options_are_scored_in_the_form_that_the_run_learned(base, tmp_path):
    question = {"question": "How far?", "options": ["32400", "6000", "600"]}
    spelled, lettered = ([question | {"answer": it}] * 2 for it in ("32400", "A"))
    flags = base | {"dataset": spelled, "eval_dataset": None, "max_steps": 1, "choices": "options"}
    run = qlora_dist.finetune(output_dir=tmp_path / "run", **flags).output_dir
    first, _ = qlora_dist.generate(run, dataset=spelled, eval_metric="accuracy")
    assert list(first.probabilities) == question["options"]
    assert first.scores == {"accuracy": first.answer == "32400"}
    with pytest.raises(InputError, match="The run answers with an option's text"):
        qlora_dist.evaluate(run, lettered)
    with pytest.raises(InputError, match="'A' of prompt 1 is none of its choices"):
        qlora_dist.generate(run, dataset=lettered, eval_metric="accuracy")


@pytest.mark.exhaustive
def test_the_report_shows_each_label_as_text(run, tmp_path):
    rows = lines_of(run.folder / "predictions.jsonl")
    expected, answers = ([it[name] for it in rows] for name in ("category", "answer_after"))
    with chromium(tmp_path / "profile") as browser:
        browser.get((run.folder / "report.html").as_uri())
        assert browser.get_log("browser") == [] and texts(browser, "td *, #label-figures b ~ *") == []
        cells = texts(browser, "#labels td")
        theirs = precision_recall_fscore_support(expected, answers, labels=cells[::6], zero_division=0)
        assert sorted(cells[::6]) == LABELS
        assert [cells[it::6] for it in (3, 4, 5)] == [[f"{it:.3f}" for it in own] for own in theirs[:3]]
        wrong = sum(a != b for a, b in zip(expected, answers, strict=True))
        assert sum(map(int, texts(browser, "#confused td:last-child"))) == wrong > 0
        assert sum(map(int, texts(browser, "#calibration td:nth-child(2)"))) == 15
        assert texts(browser, "#kept td")[:3:2] == ["100% (15)", f"{1 - wrong / 15:.3f}"]
