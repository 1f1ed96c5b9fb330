"""Kinds of adapter and of base, against plain peft."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import reference as plain
from tests import tiny
from tests.ranks import train
from tests.sweeps import sweep

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def short(base):
    return {**base, "max_steps": 3}


def check_reloaded(folder, flags, expected):
    base_model = plain.load_base(flags["base_model"], quantization=flags.get("quantization", "nf4"))
    reloaded = PeftModel.from_pretrained(base_model, folder)
    assert plain.held_out_loss(reloaded, flags) == pytest.approx(expected.eval_loss, abs=1e-4)


ROWS = {"trainable_token_indices": {"embed_tokens": [1, 2], "lm_head": [1, 2]}}
KINDS = {
    "fp4 and rslora": ({"quantization": "fp4", "use_rslora": True}, {"use_rslora": True}),
    "dora": ({"use_dora": True}, {"use_dora": True}),
    "dora, unquantised": ({"use_dora": True, "quantization": "none"}, {"use_dora": True}),
    "attention": (
        {"lora_targets": "attention"},
        {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]},
    ),
    "whole modules": (
        {"lora_modules_to_save": "embed_tokens,lm_head,input_layernorm"},
        {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]},
    ),
    "token rows": ({"train_tokens": "<|im_start|>,<|im_end|>"}, ROWS),
}


@pytest.mark.parametrize(
    ("kind", "strategy"),
    sweep(
        [(kind, "fsdp") for kind in KINDS]
        + [(kind, "zero3") for kind in ("dora", "whole modules", "token rows")],
        usual=[("dora", "fsdp"), ("token rows", "fsdp"), ("whole modules", "zero3")],
    ),
)
def test_a_kind_of_adapter_equals_plain_peft(short, tmp_path, kind, strategy):
    ours, theirs = KINDS[kind]
    # transformers exempts norms from weight decay by name, and the reference by shape; DoRA's magnitudes differ.
    flags = {**short, **ours, "weight_decay": 0.0}
    expected = plain.train_plainly(flags, **theirs)
    outcome = train(tmp_path, 2, **flags, strategy=strategy).succeeded()
    assert outcome.result["fast_path"]
    expected.check(outcome)
    check_reloaded(tmp_path, flags, expected)


@pytest.mark.exhaustive
def test_fsdp1_equals_the_plain_loop_and_resumes_as_fsdp2(base, tmp_path):
    expected = plain.train_plainly(base)
    first = train(tmp_path / "first", 2, **base, strategy="fsdp1").succeeded()
    expected.check(first)
    check_reloaded(tmp_path / "first", base, expected)
    # In float32 the whole base takes 73,728 / 2 bytes packed and 35,136 x 4 unpacked.
    assert max(rank["base_weight_bytes"] for rank in first.result["ranks"]) <= 0.6 * (36_864 + 140_544)
    resume = tmp_path / "first" / "checkpoint-4"
    expected.check(train(tmp_path / "second", 2, **base, strategy="fsdp", resume=resume).succeeded())
    expected.check(train(tmp_path / "third", 3, **base, strategy="fsdp1", resume=resume).succeeded())


def test_a_full_fine_tune_under_fsdp1_resumes_with_its_own_embedding_and_head(base, tmp_path):
    """With prompts to answer, the last pass before the checkpoint is read has no backward pass."""
    flags = {**base, "lora_r": 0, "max_steps": 3, "save_steps": 2, "report_prompts": 1, "strategy": "fsdp1"}
    first = train(tmp_path / "first", 2, **flags).succeeded()
    second = train(tmp_path / "second", 2, **flags, resume=first.folder / "checkpoint-2").succeeded()
    assert second.column("loss") == pytest.approx(first.column("loss"), abs=1e-6)


def test_tied_tables_stay_tied_when_trained_whole(short, tmp_path):
    flags = {**short, "base_model": tiny.save_tiny_model(tmp_path / "model", tie_word_embeddings=True)}
    expected = plain.train_plainly(flags, modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    expected.check(train(tmp_path / "run", 2, **flags, lora_modules_to_save="lm_head").succeeded())
    check_reloaded(tmp_path / "run", flags, expected)


@pytest.mark.parametrize(
    ("strategy", "extra"),
    sweep([("fsdp", {}), ("zero3", {}), ("ddp", {"fast_path": False})], usual=[("fsdp", {})]),
)
def test_an_int8_base(short, tmp_path, strategy, extra):
    model = plain.load_base(short["base_model"], quantization="none")
    for name, weight in model.named_parameters():
        if "_proj" in name:
            half = weight.data.half()
            top = half.abs().amax(dim=1, keepdim=True).float()
            weight.data = (half * (127 / top)).round() * (top / 127)
    outcome = train(tmp_path, 2, **short, quantization="int8", strategy=strategy, **extra).succeeded()
    plain.train_plainly(short, model=model).check(outcome)


def test_a_new_run_starts_from_an_adapter(short, tmp_path):
    first = train(tmp_path / "first", **short).succeeded()
    flags = {**short, "lora_r": None, "learning_rate": 0.0, "init_adapter": tmp_path / "first"}
    second = train(tmp_path / "second", 2, **flags, strategy="zero3").succeeded()
    assert second.result["eval_loss"] == pytest.approx(first.result["eval_loss"], abs=1e-5)
    torch.testing.assert_close(second.weights, first.weights, rtol=0, atol=0)
    refused = train(tmp_path / "third", **{**flags, "lora_r": 8})
    assert refused.codes == [2] and "--lora_r is 8" in refused.console


def test_a_base_model_learns_tokens_that_it_never_saw(short, tmp_path):
    folder = tiny.save_tiny_model(tmp_path / "model", tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data[2] = model.lm_head.weight.data[1]
    model.save_pretrained(folder)
    flags = {**short, "base_model": folder}
    outcome = train(tmp_path / "run", 2, **flags).succeeded()
    assert "never learned <|im_start|>, <|im_end|>" in outcome.console
    expected = plain.train_plainly(flags, trainable_token_indices=[1, 2])
    expected.check(outcome)
    check_reloaded(tmp_path / "run", flags, expected)


def test_a_templates_new_tokens_grow_the_vocabulary(short, tmp_path):
    model = tiny.save_tiny_model(tmp_path / "model", vocab_size=259, dtype=torch.float32)
    template = tiny.CHAT_TEMPLATE.replace("<|im_start|>", "<turn>").replace("<|im_end|>", "</turn>")
    flags = {**short, "base_model": model, "chat_template": template, "quantization": "none", "merge": True}
    outcome = train(tmp_path / "run", 2, **flags).succeeded()
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run")
    assert tokenizer.encode("<turn></turn>") == [259, 260]
    stops = json.loads((tmp_path / "run" / "merged" / "generation_config.json").read_text())["eos_token_id"]
    assert 260 in stops
    examples = [
        (torch.where(ids == 1, 259, torch.where(ids == 2, 260, ids)), prompt)
        for ids, prompt in plain.encode(model, flags["eval_dataset"])
    ]
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run", dtype=torch.float32)
    for reloaded in (adapted, AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "merged")):
        assert plain.mean_loss(reloaded, examples).item() == pytest.approx(
            outcome.result["eval_loss"], abs=1e-4
        )
