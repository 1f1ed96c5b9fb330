import json

import pytest

from qlora_dist import cli
from qlora_dist.data.summary import decode_supervised_spans, describe_dataset
from tests.data.runs import Preparer, llama_like_tokenizer
from tests.tiny import save_tiny_model, sums


@pytest.fixture
def run(prepare, tmp_path, capsys):
    model = save_tiny_model(tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()

    def run(rows, *flags):
        places = ["--dataset", prepare.write("rows.jsonl", rows), "--cache_dir", str(tmp_path / "cache")]
        capsys.readouterr()
        assert cli.inspect_command(["--base_model", model, *places, *flags]) == 0
        return capsys.readouterr().out

    return run


def test_json_holds_the_first_examples_and_counts_for_all(run, prepare):
    printed = json.loads(run(sums(7), "--json", "--limit", "2"))
    train = prepare(sums(7)).train
    expected = [
        {"input_ids": train[n].input_ids.tolist(), "labels": train[n].labels.tolist()} for n in (0, 1)
    ]
    assert printed["examples"] == expected
    assert printed["summary"]["supervised_tokens"] == sum(len(row["completion"]) + 1 for row in sums(7))
    assert sum(it["examples"] for it in printed["summary"]["histogram"]) == 7


def test_json_holds_the_warnings(run):
    rows = [
        {**row, "train": keep, "id": 7, "note": "n"} for row, keep in zip(sums(2), (True, False), strict=True)
    ]
    summary = json.loads(run(rows, "--json", "--ignore_columns", "note"))["summary"]
    assert "the column 'train' marks them" in summary["warnings"][0]
    assert summary["sources"][0]["unused_columns"] == ["id", "note"]


def test_answers_are_coloured_and_the_data_stays_text(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    printed = run([{"prompt": "[/bold] :smile: \x1b[2J", "completion": "[red]a", "[/x]": ""}])
    assert "[/bold] :smile: \\x1b[2J" in printed
    assert "\x1b[32m⟦[red]a<|im_end|>⟧" in printed
    assert "not used: [/x]" in printed


def test_the_log_shows_counts_and_a_shortened_example(prepare):
    data = prepare([{"prompt": "q" * 5000, "completion": "yes"}])
    text = describe_dataset(data.summary, data.train, prepare.tokenizer)
    assert "4 supervised" in text
    assert text.endswith("assistant\n⟦yes<|im_end|>⟧")
    assert len(text) < 1500


def test_a_piece_keeps_its_leading_space(tmp_path):
    from tokenizers import decoders

    tokenizer = llama_like_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    example = Preparer(tmp_path, tokenizer)([{"prompt": "no", "completion": " yes"}]).train[0]
    assert decode_supervised_spans(example, tokenizer) == [("<s> no", False), (" yes</s>", True)]
