"""`evaluate` and `generate`, against plain transformers and peft and against the run's own evaluation."""

import json
import math

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from qlora_dist.cli import run
from tests import ranks, reference, tiny
from tests.export.adapters import peft_adapter

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

TABLES = ["embed_tokens", "lm_head"]


@pytest.fixture
def data(base):
    return {"dataset": base["eval_dataset"], "cache_dir": base["cache_dir"]}


def plain_loss(model, base):
    with torch.no_grad():
        return reference.mean_loss(model, reference.encode(base["base_model"], base["eval_dataset"])).item()


def greedy_answer(model, tokenizer, system, question, limit):
    """No cache, no padding, and ChatML written out."""
    turns = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n"
    prompt = f"{turns}<|im_start|>assistant\n"
    ids, answer = tokenizer.encode(prompt), []
    with torch.no_grad():
        while len(answer) < limit and tokenizer.eos_token_id not in answer:
            answer.append(model(input_ids=torch.tensor([ids + answer])).logits[0, -1].argmax().item())
    stopped = answer[-1] == tokenizer.eos_token_id
    return {
        "prompt": prompt,
        "answer": tokenizer.decode(answer[:-1] if stopped else answer),
        "stopped": stopped,
    }


@pytest.mark.parametrize("quantization", [None, "none"])
def test_a_base_models_loss(call, base, data, quantization):
    [result] = call(
        "evaluate", base_model=base["base_model"], dtype="float32", quantization=quantization, **data
    )
    expected = plain_loss(reference.load_base(base["base_model"], quantization=quantization or "nf4"), base)
    assert result["eval_loss"] == pytest.approx(expected, abs=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)
    assert (result["examples"], result["held_out"]) == (5, False)


@pytest.mark.parametrize(
    ("flag", "inside"), [("adapter", ""), ("adapter", "checkpoint-12"), ("base_model", "merged")]
)
def test_what_a_run_left_gives_its_eval_loss_with_no_flag_repeated(call, trained, data, flag, inside):
    [result] = call("evaluate", **{flag: trained.folder / inside}, **data)
    assert result["eval_loss"] == pytest.approx(trained.result["eval_loss"], abs=1e-5)


@pytest.mark.exhaustive
def test_the_runs_config_file_evaluates_its_held_out_rows(call, trained):
    flags = {"config": trained.folder / "run_config.yaml"}
    [result] = call("evaluate", adapter=trained.folder, **flags)
    assert (result["eval_loss"], result["held_out"]) == (
        pytest.approx(trained.result["eval_loss"], abs=1e-5),
        True,
    )
    console = call("evaluate", 3, base_model=trained.folder / "merged", max_eval_loss=0.01, **flags)
    assert "not the model that was trained" in console


@pytest.mark.parametrize(
    ("strategy", "flag", "inside"),
    [("fsdp", "adapter", ""), ("zero3", "adapter", ""), ("zero3", "base_model", "merged")],
)
def test_sharded_evaluation(trained, data, strategy, flag, inside):
    flags = {flag: trained.folder / inside, "strategy": strategy, "per_device_batch_size": 1, "json": True}
    result = json.loads(ranks.command("evaluate", 2, **flags, **data).succeeded().stdout)
    assert (result["strategy"], result["world_size"]) == (strategy, 2)
    assert result["eval_loss"] == pytest.approx(trained.result["eval_loss"], abs=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("tied", "lora"),
    [
        (False, {"use_dora": True, "rank_pattern": {"q_proj": 2}}),
        (True, {"modules_to_save": TABLES}),
        (True, {"vocabulary": 280, "trainable_token_indices": [2, 279]}),
        (False, {"vocabulary": 280, "modules_to_save": TABLES}),
        (True, {"target_modules": [*TABLES, "v_proj"]}),
    ],
)
def test_an_adapter_from_plain_peft(call, base, data, tmp_path, tied, lora):
    model = peft_adapter(
        tmp_path / "adapter", tiny.save_tiny_model(tmp_path / "base", tie_word_embeddings=tied), **lora
    )
    [result] = call("evaluate", adapter=tmp_path / "adapter", dtype="float32", **data)
    assert result["eval_loss"] == pytest.approx(plain_loss(model, base), abs=1e-5)


def test_a_flag_of_the_run_that_fits_no_row_is_left_out_aloud(call, trained, data, tmp_path):
    text = tiny.write_jsonl(tmp_path / "text.jsonl", [{"text": "1+1=2"}])
    assert (
        call("evaluate", adapter=trained.folder, eval_dataset=text, cache_dir=data["cache_dir"])[0][
            "examples"
        ]
        == 1
    )
    assert "The run's --system_prompt doesn't apply" in call.console


def test_answers_are_those_of_plain_peft_in_any_batch(call, trained, base):
    model = PeftModel.from_pretrained(reference.load_base(base["base_model"]), trained.folder)
    tokenizer = AutoTokenizer.from_pretrained(trained.folder)
    questions = [row["prompt"] for row in tiny.sums(5, seed=1)]
    expected = [greedy_answer(model, tokenizer, "Sum.", question, 8) for question in questions]
    assert any(it["stopped"] for it in expected)
    flags = {"dataset": base["eval_dataset"], "max_new_tokens": 8}
    own = [{"row_prompt": row["prompt"], "completion": row["completion"]} for row in tiny.sums(5, seed=1)]
    lines = [row | answer for row, answer in zip(own, expected, strict=True)]
    assert call("generate", adapter=trained.folder, batch_size=3, **flags) == lines
    assert call("generate", base_model=trained.folder / "merged", **flags) == lines

    flags = {"base_model": trained.folder / "merged", "max_new_tokens": 8}
    assert call("generate", prompt=questions[0], **flags) == expected[:1]
    assert call("generate", messages=[{"role": "user", "content": questions[0]}], **flags) == expected[:1]
    other = greedy_answer(model, tokenizer, "No: [x]", "# 1", 1)
    assert call("generate", prompt="# 1", system_prompt="No: [x]", **flags | {"max_new_tokens": 1}) == [other]
    assert "reached --max_new_tokens" in call.console


def test_a_prompt_gets_its_bare_answer(call, trained, capsys):
    flags = {"adapter": trained.folder, "prompt": "Add 1, 2.", "max_new_tokens": 5}
    [expected] = call("generate", **flags)
    assert run(["generate", *ranks.as_argv(**flags)]) == 0
    assert capsys.readouterr().out == f"{expected['answer']}\n"


@pytest.mark.exhaustive
def test_sampling_follows_the_seed(call, llama):
    flags = {"base_model": llama, "prompt": "Hi", "max_new_tokens": 8, "temperature": 1.0, "dtype": "float32"}
    assert call("generate", **flags) == call("generate", **flags) != call("generate", seed=1, **flags)


@pytest.mark.exhaustive
def test_a_prompt_near_the_contexts_end_cuts_no_other_short(call, tmp_path):
    model = tiny.save_tiny_model(tmp_path / "gpt2", "gpt2", max_position_embeddings=48)
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a"}, {"prompt": "b" * 26}, {"prompt": "a"}])
    flags = {"base_model": model, "max_new_tokens": 12, "dtype": "float32"}
    first, long, last = call("generate", dataset=rows, **flags)
    assert first == last == {"row_prompt": "a", **call("generate", prompt="a", **flags)[0]}
    assert len(long["answer"]) <= 3 < len(first["answer"])
    assert "context is 48" in call("generate", 2, prompt="b" * 40, **flags)


def test_refusals(call, trained, data, tmp_path):
    other = tiny.save_tiny_model(tmp_path / "other", seed=1)
    assert "is not the base of" in call("evaluate", 2, adapter=trained.folder, base_model=other, **data)
    assert "Give it as --adapter" in call("generate", 2, base_model=trained.folder, prompt="Hi")
    assert "There is no model" in call("evaluate", 2, **data)
    assert "There is no data" in call("evaluate", 2, adapter=trained.folder)
    assert "There is no prompt" in call("generate", 2, adapter=trained.folder)
    assert "given together" in call(
        "generate", 2, adapter=trained.folder, prompt="Hi", dataset=data["dataset"]
    )


@pytest.mark.exhaustive
def test_a_run_whose_source_has_its_own_flags_is_evaluated_and_prompted_by_them(call, base, tmp_path):
    for name, seed in (("train.csv", 0), ("held.csv", 1)):
        rows = "".join(f'"{it["prompt"]}","{it["completion"]}"\n' for it in tiny.sums(7, seed=seed))
        (tmp_path / name).write_text("sum,result\n" + rows)
    own = {"path": str(tmp_path / "train.csv"), "prompt_template": "Q: {sum} A: {result}"}
    held = tmp_path / "held.csv"
    flags = {**base, "dataset": [base["dataset"], own], "eval_dataset": held, "max_steps": 2}
    outcome = ranks.train(tmp_path / "run", **flags).succeeded()
    [result] = call(
        "evaluate", adapter=outcome.folder, dataset=held, cache_dir=base["cache_dir"], dtype="float32"
    )
    assert result["eval_loss"] == pytest.approx(outcome.result["eval_loss"], abs=1e-5)
    answers = call("generate", adapter=outcome.folder, dataset=held, max_new_tokens=1)
    assert [it["prompt"].strip() for it in answers] == [
        f"Q: {it['prompt']} A:" for it in tiny.sums(7, seed=1)
    ]


@pytest.mark.exhaustive
def test_the_columns_that_a_run_ignored_stay_ignored(call, base, tmp_path):
    rows = [{**it, "image": "sum.png", "system": "Not for the model."} for it in tiny.sums(7)]
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = {**base, "dataset": path, "eval_dataset": path, "ignore_columns": "image,system", "max_steps": 1}
    outcome = ranks.train(tmp_path / "run", **flags).succeeded()
    [result] = call(
        "evaluate", adapter=outcome.folder, dataset=path, cache_dir=base["cache_dir"], dtype="float32"
    )
    assert result["eval_loss"] == pytest.approx(outcome.result["eval_loss"], abs=1e-5)
    answers = call("generate", adapter=outcome.folder, dataset=path, max_new_tokens=1)
    assert ["Not for the model." in it["prompt"] for it in answers] == [False] * 7
