"""`generate` as a batch job: samples, scores, and an --output file that is resumed, and that sft learns."""

import csv
import os
import signal

import pytest
from transformers import AutoTokenizer

import qlora_dist
from qlora_dist.errors import InputError
from qlora_dist.tools.generate.output import OutputFile, open_output_file
from tests import tiny
from tests.ranks import command
from tests.sweeps import sweep
from tests.vision.runs import image_index, seeing  # noqa: F401

pytestmark = pytest.mark.slow

CHECKER = "def digit(answer, row):\n    return int(answer.strip() or 0) + row.get('bonus', 0)\n"
DIGIT = {"type": "integer", "minimum": 1, "maximum": 9}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def job(llama, tmp_path):
    (tmp_path / "check.py").write_text(CHECKER)
    rows = [{"id": number, "prompt": f"Pick {number % 5}.\né", "bonus": 10 * number} for number in range(7)]
    return {
        "base_model": llama,
        "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", rows),
        "eval_metric": f"{tmp_path}/check.py:digit",
        "json_schema": DIGIT,
        "num_samples": 3,
        "temperature": 1.0,
        "max_new_tokens": 5,
        "dtype": "float32",
    }


@pytest.fixture
def examples(call, tmp_path):
    """What sft makes of a file with no flag: each example's prompt, and the text that is learned."""

    def examples(model, path):
        [shown] = call("inspect", base_model=model, dataset=path, limit=99, cache_dir=tmp_path / "cache")
        assert "WARNING" not in call.console
        tokenizer = AutoTokenizer.from_pretrained(model)
        found = []
        for example in shown["examples"]:
            start = next(place for place, it in enumerate(example["labels"]) if it != -100)
            learned = [it for it in example["labels"] if it != -100]
            found.append((example["input_ids"][:start], tokenizer.decode(learned[:-1])))
        return found

    return examples


def test_each_sample_is_scored_and_the_best_are_kept(call, job):
    lines = call("generate", **job)
    assert [(it["id"], it["sample"]) for it in lines] == [(row, it) for row in range(7) for it in range(3)]
    scores = [int(it["answer"]) + it["bonus"] for it in lines]
    assert [it["scores"] for it in lines] == [{"digit": it} for it in scores]
    assert f"digit: {sum(scores) / 21:.4f} over 21 samples" in call.console
    # Rows 0 and 5 have one prompt, and fall into different portions.
    assert [it["answer"] for it in lines[:3]] != [it["answer"] for it in lines[15:18]]
    best = [max(lines[it : it + 3], key=lambda it: int(it["answer"])) for it in range(0, 21, 3)]
    assert call("generate", **job, keep="best", min_score=20, batch_size=1) == best[2:]


def test_a_built_in_metric_needs_the_rows_own_answer(call, job, tmp_path):
    flags = job | {"eval_metric": "exact_match", "json_schema": {"const": 7}, "num_samples": 1}
    assert "prompt 1 has none" in call("generate", 2, **flags)
    rows = [
        {"question": "a", "answer": "7"},
        {"messages": [user("a"), assistant("7"), user("b"), assistant("8")]},
    ]
    flags["dataset"] = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    lines = call("generate", **flags | {"temperature": 0})
    assert [it["scores"]["exact_match"] for it in lines] == [1, 0]
    tiny.write_jsonl(tmp_path / "rows.jsonl", [{"messages": [user("a"), assistant("7"), user("b")]}])
    assert "prompt 1 has none" in call("generate", 2, **flags)


@pytest.mark.parametrize("name", sweep(["out.jsonl", "out.csv"], usual=["out.jsonl"]))
def test_a_file_cut_anywhere_is_completed(job, tmp_path, name):
    path, journal = tmp_path / name, tmp_path / f".{name}.journal"
    results = qlora_dist.generate(**job, output=path)
    whole, noted = path.read_bytes(), journal.read_bytes()
    lines = noted.splitlines(keepends=True)
    for size, kept in (
        (len(whole), noted),
        (len(whole) // 2, noted),
        (70, b"".join(lines[:4]) + lines[4][:9]),
    ):
        path.write_bytes(whole[:size])
        journal.write_bytes(kept)
        assert qlora_dist.generate(**job, output=path, batch_size=1) == results
        assert (path.read_bytes(), journal.read_bytes()) == (whole, noted)


def die_after_a_portion():
    append = OutputFile.append

    def appending(*arguments):
        append(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    OutputFile.append = appending


def test_a_killed_job_goes_on_under_another_layout(job, tmp_path):
    whole, broken = tmp_path / "whole.jsonl", tmp_path / "broken.jsonl"
    qlora_dist.generate(**job, output=whole)
    assert command("generate", **job, output=broken, batch_size=1, before=die_after_a_portion).codes == [-9]
    assert len(broken.read_bytes().splitlines()) == 9
    assert command("generate", 2, **job | {"seed": 1}, output=broken).codes == [2, 2]
    outcome = command("generate", 2, **job, output=broken).succeeded()
    assert "3 of 7 prompts from an earlier start" in outcome.console and not outcome.stdout
    assert broken.read_bytes() == whole.read_bytes()


@pytest.mark.exhaustive
def test_no_other_file_is_touched_and_no_weights_load(job, tmp_path, monkeypatch):
    path = tmp_path / "out.jsonl"
    results = qlora_dist.generate(**job, output=path)
    monkeypatch.setattr("qlora_dist.tools.generate.command.load_engine", None)

    def refuses(words, **changes):
        before = {it: it.read_bytes() for it in tmp_path.iterdir() if it.is_file()}
        with pytest.raises(InputError, match=words):
            qlora_dist.generate(**job | {"output": path} | changes)
        assert {it: it.read_bytes() for it in tmp_path.iterdir() if it.is_file()} == before

    refuses("--seed was 42, and is now 1", seed=1)
    refuses("--keep was all", keep="best")
    refuses("the JSON schema has changed", json_schema={"const": 1})
    refuses("the model has changed", base_model=tiny.save_tiny_model(tmp_path / "other", seed=1))
    refuses("the text of the prompts has changed", system_prompt="Be brief.")
    rows = (tmp_path / "rows.jsonl").read_text()
    (tmp_path / "other.jsonl").write_text(rows.replace('"id": 6', '"id": 8'))
    refuses("the data has changed", dataset=tmp_path / "other.jsonl")
    refuses("no journal", output=job["dataset"])
    refuses("can't write", output=tmp_path / "gone" / "out.jsonl")
    (tmp_path / "link.jsonl").symlink_to(path)
    with open_output_file(str(tmp_path / "link.jsonl")):
        refuses("Another job is writing")
    (tmp_path / "check.py").write_text(CHECKER.replace("+", "-"))
    refuses("scores its samples otherwise")
    (tmp_path / "check.py").write_text(f"{CHECKER}# Repaired.\n")
    assert qlora_dist.generate(**job, output=path) == results
    whole = path.read_bytes()
    for content in (whole + b"{}\n", whole.replace(b"Pick 3", b"Take 3"), b"mine"):
        path.write_bytes(content)
        refuses("has been changed")


ROWS = {
    "prompts": [{"id": 1, "prompt": "=1+1", "tests": "assert f(1) == 2 and f(2) == 3 and so on", "age": 3}],
    "answered": [{"question": "Why?", "answer": "old", "reasoning": "Old thoughts.", "is_correct": False}],
    "mixed": [
        {
            "prompt": "a",
            "completion": "old",
            "system": "Be brief.",
            "sample": "mine",
            "finish_reason": "length",
        },
        {"messages": [user("a"), assistant("earlier"), user("b"), assistant("old")]},
        {"conversations": [{"from": "human", "value": "c"}]},
        {"instruction": "Sum up.", "input": "A text.", "output": "old"},
        {"context": "Cats.", "question": "Who?", "choices": ["cats", "dogs"], "label": 1},
        {"prompt": "d", "chosen": "old", "rejected": "worse"},
    ],
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("kind", ROWS)
def test_sft_learns_each_new_answer_after_the_prompt_that_it_had(job, examples, tmp_path, kind, name):
    def fits_schema(answer, row):
        return len(answer)

    schema = {"anyOf": [{"enum": [-5, -0.5]}, {"type": "string", "pattern": "^[a-c,é]{3}$"}]}
    flags = job | {
        "dataset": ROWS[kind],
        "eval_metric": fits_schema,
        "json_schema": schema,
        "max_new_tokens": 12,
    }
    results = qlora_dist.generate(**flags, output=tmp_path / name)
    encode = tiny.tiny_tokenizer().encode
    assert len(results) == 3 * len(ROWS[kind])
    assert examples(job["base_model"], tmp_path / name) == [(encode(it.prompt), it.answer) for it in results]


def test_a_spreadsheet_gets_no_formula_and_sft_gets_the_text(job, examples, tmp_path, monkeypatch):
    texts = ["=SUM(A1)", "- item", "'=quoted", "@me", '+1,"2"\nthree', "-5", "'tis"]
    answers = iter(texts)
    monkeypatch.setattr("qlora_dist.tools.generate.command.completion_text", lambda *_: next(answers))
    flags = job | {"dataset": [{"id": 4, "prompt": "Hi"}], "eval_metric": None, "num_samples": len(texts)}
    qlora_dist.generate(**flags, output=tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["id", "prompt", "sample", "answer", "stopped"]
    assert [it["answer"] for it in rows] == [f"'{it}" for it in texts[:5]] + texts[5:]
    assert [text for _, text in examples(job["base_model"], tmp_path / "out.csv")] == texts


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_sft_trains_on_what_a_model_really_wrote(base, tmp_path, name):
    """A random model writes control characters, broken UTF-8 and special tokens, and is often cut off."""
    flags = {"base_model": base["base_model"], "dataset": base["eval_dataset"], "dtype": "float32"}
    asked = {"num_samples": 12, "temperature": 1.0, "max_new_tokens": 150, "output": tmp_path / name}
    results = qlora_dist.generate(**flags, **asked)
    assert 0 < sum(it.stopped for it in results) < len(results)
    run = qlora_dist.finetune(
        **base | {"dataset": tmp_path / name, "max_steps": 1}, output_dir=tmp_path / "run"
    )
    assert run.status == "finished"
    with pytest.raises(InputError, match="the model has changed"):
        qlora_dist.generate(run.output_dir, **flags, **asked)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_images_come_along_to_another_folder(job, seeing, image_index, examples, tmp_path, name):  # noqa: F811
    model = seeing("idefics3")["base_model"]
    flags = job | {
        "base_model": model,
        "dataset": image_index / "eval.jsonl",
        "num_samples": 1,
        "eval_metric": None,
    }
    results = qlora_dist.generate(**flags, output=tmp_path / name)
    found = examples(model, tmp_path / name)
    assert [text.strip() for _, text in found] == [it.answer.strip() for it in results]
    assert [ids for ids, _ in found] == [ids for ids, _ in examples(model, flags["dataset"])]
    # An image that has no file of its own is embedded.
    from PIL import Image

    row = {"prompt": "What?", "image": Image.open(image_index / "0.png")}
    qlora_dist.generate(**flags | {"dataset": [row]}, output=tmp_path / f"embedded-{name}")
    [(ids, _)] = examples(model, tmp_path / f"embedded-{name}")
    same = [row | {"image": str(image_index / "0.png"), "completion": "1"}]
    assert ids == examples(model, tiny.write_jsonl(tmp_path / "same.jsonl", same))[0][0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"temperature": 0}, "would all be the same"),
        ({"eval_metric": None, "keep": "best"}, "Add --eval_metric"),
        ({"output": "out.json"}, "no known format"),
        ({"json_schema": {"not": {}}}, "can't be enforced"),
        ({"eval_metric": lambda answer, row: row["gone"]}, "KeyError"),
    ],
)
def test_refusals_come_before_the_weights(job, monkeypatch, flags, words):
    monkeypatch.setattr("qlora_dist.tools.generate.command.load_engine", None)
    with pytest.raises(InputError, match=words):
        qlora_dist.generate(**job | flags)
