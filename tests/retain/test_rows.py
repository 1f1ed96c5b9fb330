"""What a retained set may hold, how it is held out, and what is refused before any weight loads."""

import json
import logging

import pytest

import qlora_dist
from qlora_dist.cli import run
from qlora_dist.config.retain import RetainSettings
from qlora_dist.data.cache import IGNORE_LABEL
from qlora_dist.errors import InputError
from qlora_dist.training.retain import retained_batch_size
from tests import tiny
from tests.ranks import as_argv
from tests.retain.conftest import chat_rows, retained_set


def texts(rows):
    """Each example's text, and its supervised part."""
    decode = tiny.tiny_tokenizer().decode
    examples = (rows.store[place] for place in range(len(rows.store)))
    return [(decode(ids), decode(ids[labels != IGNORE_LABEL])) for ids, labels in examples]


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def test_each_source_is_read_by_its_own_columns_in_the_runs_template(base, tmp_path):
    said = [("human", "a"), ("gpt", "b"), ("human", "c"), ("gpt", "d")]
    chats = [{"conversations": [{"from": who, "value": it} for who, it in said[:end]]} for end in (4, 3)]
    alpaca = [
        {"instruction": "e", "input": "", "output": "f"},
        {"instruction": "g", "input": "h", "output": ""},
    ]
    (tmp_path / "own.csv").write_text("asked,told\ni,j\n")
    sources = [
        tiny.write_jsonl(tmp_path / "chats.jsonl", chats),
        tiny.write_jsonl(tmp_path / "alpaca.jsonl", alpaca),
        {"path": str(tmp_path / "own.csv"), "prompt_column": "asked", "completion_column": "told"},
        tiny.write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "k", "chosen": "l", "rejected": "m"}]),
        tiny.write_jsonl(tmp_path / "text.jsonl", [{"text": "Plain text."}]),
    ]
    task = tiny.write_jsonl(tmp_path / "task.jsonl", [{"q": "1", "a": "2"}])
    own = {"dataset": task, "eval_dataset": None, "prompt_column": "q", "completion_column": "a"}
    rows = retained_set(base | own | {"system_prompt": "S", "retain_dataset": sources})

    system, asks = turn("system", "S"), "<|im_start|>assistant\n"
    opening = system + turn("user", "a") + turn("assistant", "b") + turn("user", "c")
    assert texts(rows) == [
        (opening + turn("assistant", "d"), "b<|im_end|>d<|im_end|>"),
        (opening + asks, ""),
        (system + turn("user", "e") + turn("assistant", "f"), "f<|im_end|>"),
        (system + turn("user", "g\n\nh") + asks, ""),
        (system + turn("user", "i") + turn("assistant", "j"), "j<|im_end|>"),
        (system + turn("user", "k") + asks, ""),
        ("Plain text.<|im_end|>", "Plain text.<|im_end|>"),
    ]
    assert rows.new_tokens.tolist() == [0, 128, 0, 128, 0, 128, 0]


def test_held_out_prompts_are_never_trained_on_whatever_the_weights_and_the_seed(base, tmp_path):
    path = tiny.write_jsonl(tmp_path / "twice.jsonl", 2 * tiny.sums(500))
    flags = base | {"retain_dataset": {"path": path, "weight": 2}}
    rows = retained_set(flags)
    shown = texts(rows)
    assert (len(rows.held_out), len(rows.trained)) == (64, 2 * 936)
    assert not {shown[it] for it in rows.held_out} & {shown[it] for it in rows.trained}
    assert retained_set(flags | {"seed": 1, "max_length": 100}).fingerprint == rows.fingerprint


def test_an_update_retains_a_quarter_of_its_own_tokens():
    assert [retained_batch_size(RetainSettings(), own, 100, 50) for own in (100, 3900, 1e6)] == [2, 10, 50]


def test_a_long_answer_is_cut_and_one_document_is_held_out_in_pieces(base, tmp_path, caplog):
    (tmp_path / "book.txt").write_text(" ".join(map(str, range(250))))
    flags = base | {"retain_dataset": str(tmp_path / "book.txt"), "retain_max_length": 45}
    rows = retained_set(flags)
    assert (len(rows.trained), len(rows.held_out), rows.lengths.max()) == (18, 2, 45)

    long = [{"prompt": str(n), "completion": "word " * 30} for n in range(10)]
    with caplog.at_level(logging.WARNING):
        rows = retained_set(flags | {"retain_dataset": tiny.write_jsonl(tmp_path / "long.jsonl", long)})
    assert rows.lengths.tolist() == [45] * 10 and "See --retain_max_length" in rows.warnings[0]


NEW_TEMPLATE = tiny.CHAT_TEMPLATE.replace("<|im_start|>", "<|turn|>")


@pytest.mark.parametrize(
    ("rows", "more", "said"),
    [
        (chat_rows(1), {}, "none can be held out"),
        ([{"left": "a", "right": "b"}] * 3, {}, "keys of its source"),
        ([{"prompt": "a", "image": "a.png"}] * 3, {}, "(?s)--retain_dataset: .*an image.*is text alone"),
        (chat_rows(9), {"chat_template": NEW_TEMPLATE}, r"'<\|turn\|>', which the model .* never learned"),
        (chat_rows(9), {"lora_r": 0, "train_tokens": ["<new>"]}, "loaded apart, lacks that token"),
        (chat_rows(9), {"retain_weight": -1}, "at least 0"),
        (chat_rows(9), {"objective": "dpo"}, "is for sft"),
        (chat_rows(9), {"eval_dataset": None, "load_best_model_at_end": True}, "needs held-out data"),
        (None, {"retain_weight": 2}, "would be ignored"),
    ],
)
def test_inspect_refuses_what_training_would(base, tmp_path, capsys, rows, more, said):
    flags = base | more | {"retain_dataset": rows and tiny.write_jsonl(tmp_path / "rows.jsonl", rows)}
    assert run(["inspect", *as_argv(**flags, check=True)]) == 2
    with pytest.raises(InputError, match=said) as refusal:
        qlora_dist.finetune(
            **{name: it for name, it in flags.items() if it is not None}, output_dir=tmp_path / "run"
        )
    assert refusal.value.cause.splitlines()[0] in capsys.readouterr().err


def test_inspect_counts_the_rows(flags, capsys):
    assert run(["inspect", *as_argv(**flags, json=True)]) == 0
    counts = json.loads(capsys.readouterr().out)["summary"]["retained"]
    assert counts == {"rows": 27, "held_out_rows": 3, "bare_prompts": 10}


def test_plan_counts_the_retained_term_and_a_second_model(flags, capsys):
    def plan(**more):
        assert run(["plan", *as_argv(**flags | more, gpu_memory="24GiB", json=True)]) == 0
        return json.loads(capsys.readouterr().out)

    free = plan(**{name: None for name in flags if "retain" in name})
    measured, held, full = plan(retain_weight=0), plan(), plan(lora_r=0, max_length=100)
    assert (measured["per_rank_bytes"], measured["time"]) == (free["per_rank_bytes"], free["time"])
    assert 1.25 < held["time"]["seconds"][0] / free["time"]["seconds"][0] < 2
    assert full["per_rank_bytes"]["teacher"] > 200_000 and full["micro_batch_tokens"] >= 512
    assert "--retain_dataset" in json.dumps(held)


def test_an_engine_and_a_bare_base_have_no_start_to_compare_with(flags):
    with pytest.raises(InputError, match="retain_dataset"):
        qlora_dist.Engine(flags["base_model"], retain_dataset=flags["retain_dataset"])
    with pytest.raises(InputError, match="no record of a run"):
        qlora_dist.evaluate(base_model=flags["base_model"], retain_dataset=flags["retain_dataset"])
