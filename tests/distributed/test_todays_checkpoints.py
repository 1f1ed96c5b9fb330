"""Checkpoints as the hub ships them, on real ranks. Plain peft and transformers judge what comes back."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from tests import reference as plain
from tests.hub_layouts import PROCESSOR, SHIPPED, WRAPPERS, load_own_class, save_checkpoint
from tests.ranks import train
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

NAMES = [*WRAPPERS, "gpt_oss", "granitemoehybrid", "lfm2", *SHIPPED]


def flags_for(base, folder, name):
    """The others' weights lose nothing in NF4, so that transformers' unquantised model is their reference."""
    # A base that ships in 4 bits keeps its values by default.
    quantization = "none" if "fp8" in name else "nf4"
    model = save_checkpoint(folder, name)
    return {
        **base,
        "base_model": model,
        "quantization": quantization,
        "max_steps": 3,
        "per_device_batch_size": 4,
    }


def assert_comes_back_intact(outcome, flags, name, tolerance):
    base, merged = Path(flags["base_model"]), outcome.folder / "merged"
    trained = outcome.result["eval_loss"]
    assert abs(plain.held_out_loss(load_own_class(base, name), flags) - trained) > 5 * tolerance
    for model in (
        PeftModel.from_pretrained(load_own_class(base, name), outcome.folder),
        load_own_class(merged, name),
    ):
        assert plain.held_out_loss(model, flags) == pytest.approx(trained, abs=tolerance)

    before, after = (json.loads((folder / "config.json").read_text()) for folder in (base, merged))
    assert after["architectures"] == before["architectures"] and "quantization_config" not in after
    if name in WRAPPERS:
        before, after = (load_file(folder / "model.safetensors") for folder in (base, merged))
        assert after.keys() == before.keys()
        outside = [
            key for key in before if not any(it in key for it in ("language_model", "text_model", "lm_head"))
        ]
        assert len(outside) > 5
        assert all(after[key].dtype == before[key].dtype and after[key].equal(before[key]) for key in outside)
        assert json.loads((merged / "preprocessor_config.json").read_text()) == PROCESSOR
        own = json.loads((base / "config.json").read_text())["architectures"][0]
        assert f"`{own}`" in outcome.console and f"`{own}`" in (outcome.folder / "README.md").read_text()


@pytest.mark.parametrize("name", sweep(NAMES, usual=["qwen3_5", "gemma3", "gpt_oss", "fp8"]))
def test_it_trains_on_two_fsdp_ranks_and_comes_back_intact(base, tmp_path, name):
    flags = flags_for(base, tmp_path / "model", name)
    outcome = train(tmp_path / "run", 2, **flags, strategy="fsdp", merge=True).succeeded()
    assert outcome.result["fast_path"] and "Switched off" not in outcome.console
    assert outcome.result["strategy"] == "fsdp"
    assert ("weights are not loaded" in outcome.console) == (name in WRAPPERS)
    assert_comes_back_intact(outcome, flags, name, 1e-4)

    config = json.loads((outcome.folder / "adapter_config.json").read_text())
    targets = {key: config[key] for key in ("target_modules", "target_parameters", "exclude_modules")}
    plain.train_plainly(flags, model=load_own_class(flags["base_model"], name), **targets).check(
        outcome, 2e-4
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "strategy", "others"),
    [
        ("qwen3_5", "zero3", {"gradient_checkpointing": True}),
        ("qwen3_5", "fsdp1", {}),
        ("gemma4", "zero3", {"gradient_checkpointing": True, "fast_path": False}),
        ("gemma4", "fsdp", {"gradient_checkpointing": True}),
        ("gpt_oss", "zero3", {}),
    ],
    ids=str,
)
def test_other_layouts_give_the_plain_run_of_one_process(base, tmp_path, name, strategy, others):
    flags = flags_for(base, tmp_path / "model", name)
    expected = train(tmp_path / "plain", **flags, fast_path=False).succeeded()
    outcome = train(tmp_path / "run", 2, **flags, **others, strategy=strategy).succeeded()
    assert (
        outcome.result["ranks"][0]["base_weight_bytes"]
        < 0.6 * expected.result["ranks"][0]["base_weight_bytes"]
    )
    for column in ("loss", "grad_norm"):
        assert outcome.column(column) == pytest.approx(expected.column(column), abs=1e-4, rel=1e-4)
    assert ("Running without packed sequences" in outcome.console) == (strategy == "fsdp1")


def test_a_full_fine_tune_keeps_its_towers(base, tmp_path):
    flags = {**flags_for(base, tmp_path / "model", "gemma3"), "lora_r": 0, "quantization": "none"}
    outcome = train(tmp_path / "run", 2, **flags).succeeded()
    before = load_file(tmp_path / "model" / "model.safetensors")
    assert outcome.weights.keys() == before.keys()
    unchanged = {key for key, tensor in outcome.weights.items() if torch.equal(tensor, before[key])}
    assert unchanged == {key for key in before if not key.startswith("language_model")}
    loss = plain.held_out_loss(load_own_class(outcome.folder, "gemma3"), flags)
    assert loss == pytest.approx(outcome.result["eval_loss"], abs=1e-4)


def test_a_grown_vocabulary_loads_as_the_card_says_or_is_refused(base, tmp_path):
    tokens = ",".join(f"<new{number}>" for number in range(14))
    flags = flags_for(base, tmp_path / "qwen", "qwen3_5")
    outcome = train(tmp_path / "run", **flags, train_tokens=tokens).succeeded()
    card = (outcome.folder / "README.md").read_text()
    assert "`resize_token_embeddings(273)`" in card and "gives `Qwen3_5ForCausalLM`" in card
    model = load_own_class(flags["base_model"], "qwen3_5")
    model.resize_token_embeddings(273)
    loss = plain.held_out_loss(PeftModel.from_pretrained(model, outcome.folder), flags)
    assert loss == pytest.approx(outcome.result["eval_loss"], abs=1e-4)

    refused = train(tmp_path / "other", **flags_for(base, tmp_path / "gemma", "gemma4"), train_tokens=tokens)
    assert refused.codes == [2] and "vocabulary can't grow" in refused.console


def test_new_tokens_and_saved_modules_stay_out_of_the_towers(base, tmp_path):
    """Pixtral's blocks have a `q_proj` too, and the projector a `norm`."""
    flags = {**flags_for(base, tmp_path / "model", "mistral3"), "lora_modules_to_save": "norm"}
    outcome = train(tmp_path / "run", **flags, train_tokens="<|im_end|>", merge=True).succeeded()
    assert_comes_back_intact(outcome, flags, "mistral3", 1e-4)
