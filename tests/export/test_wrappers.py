"""Adapters for a model with towers: those that peft made on either class, and those of our first release."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from qlora_dist.export import fold
from qlora_dist.export.merge import merge_adapter
from qlora_dist.models.save import WeightWriter
from tests import reference as plain
from tests.checkpoint.test_folder import FORMAT_1
from tests.hub_layouts import CONFIGS, load_own_class, rewrite, save_checkpoint
from tests.ranks import command, train
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

STORED = FORMAT_1.with_name("format_1_wrapper")


def save_adapter(model, folder, *, trains_towers=False, **config):
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=4, **config))
    for name, tensor in model.named_parameters():
        if ".lora_B." in name and (trains_towers or "vision_tower" not in name):
            tensor.data.normal_(0, 0.2)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("name", "is_text_only"),
    sweep([("qwen3_5", True), ("qwen3_5", False), ("gemma3", False)], usual=[("qwen3_5", True)]),
)
def test_an_adapter_of_either_class_evaluates_merges_and_trains_on(base, tmp_path, name, is_text_only):
    flags = {**base, "base_model": save_checkpoint(tmp_path / "base", name), "quantization": "none"}
    folder = flags["base_model"]
    model = AutoModelForCausalLM.from_pretrained(folder) if is_text_only else load_own_class(folder, name)
    before = plain.held_out_loss(model, flags)
    expected = plain.held_out_loss(
        save_adapter(model, tmp_path / "a", target_modules=["q_proj", "up_proj"]), flags
    )
    assert abs(expected - before) > 1e-2

    merge_adapter(tmp_path / "a", tmp_path / "merged")
    command("rename", adapter=tmp_path / "a", output_dir=tmp_path / "renamed").succeeded()
    renamed = PeftModel.from_pretrained(load_own_class(folder, name), tmp_path / "renamed")
    for model in (load_own_class(tmp_path / "merged", name), renamed):
        assert plain.held_out_loss(model, flags) == pytest.approx(expected, abs=1e-4)

    flags |= {"init_adapter": tmp_path / "a", "max_steps": 1, "learning_rate": 1e-9}
    outcome = train(tmp_path / "run", **flags).succeeded()
    trained = PeftModel.from_pretrained(load_own_class(folder, name), outcome.folder)
    assert [outcome.result["eval_loss"], plain.held_out_loss(trained, flags)] == pytest.approx(
        [expected] * 2, abs=1e-4
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_each_usual_way_of_loading_gives_the_trained_model_or_raises(base, tmp_path, name, monkeypatch):
    text = {**CONFIGS["qwen3_5"]["text_config"], "num_experts": 4, "num_experts_per_tok": 2}
    text |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    monkeypatch.setitem(CONFIGS, "qwen3_5_moe", CONFIGS["qwen3_5"] | {"text_config": text})
    folder = save_checkpoint(tmp_path / "base", name)
    flags = {**base, "base_model": folder, "quantization": "none", "max_steps": 2}
    run = train(tmp_path / "run", **flags).succeeded()
    trained = pytest.approx(run.result["eval_loss"], abs=1e-4)
    assert plain.held_out_loss(load_own_class(folder, name), flags) != trained
    for adapter in (run.folder, run.folder / "checkpoint-2"):
        for model in (
            AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="float32"),
            PeftModel.from_pretrained(load_own_class(folder, name), adapter),
        ):
            assert plain.held_out_loss(model, flags) == trained
        with pytest.raises(ValueError, match=r"(?i)target|excluded"):
            PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), adapter)
        with pytest.raises(ValueError, match=r"(?i)target|excluded"):
            AutoModelForCausalLM.from_pretrained(adapter)
    merge_adapter(run.folder, tmp_path / "merged", dtype="float32")
    assert plain.held_out_loss(load_own_class(tmp_path / "merged", name), flags) == trained


def test_an_adapter_that_trained_a_tower_merges_there_too_and_is_not_trained_on(base, tmp_path):
    folder = save_checkpoint(tmp_path / "base", "gemma3")
    model = save_adapter(
        load_own_class(folder, "gemma3"), tmp_path / "a", trains_towers=True, target_modules=["q_proj"]
    )
    merge_adapter(tmp_path / "a", tmp_path / "merged")
    merged = load_own_class(tmp_path / "merged", "gemma3").state_dict()
    torch.testing.assert_close(merged, model.merge_and_unload().state_dict())
    refused = train(tmp_path / "run", **{**base, "base_model": folder}, init_adapter=tmp_path / "a")
    assert refused.codes == [2] and "also adapts a tower" in refused.console


def test_the_towers_keep_their_type_and_the_check_sees_them(tmp_path, monkeypatch):
    folder = save_checkpoint(tmp_path / "base", "gemma3")
    rewrite(folder, lambda tensors: {key: (1.1 * it).bfloat16() for key, it in tensors.items()})
    save_adapter(load_own_class(folder, "gemma3"), tmp_path / "a", target_modules=["q_proj"])
    merge_adapter(tmp_path / "a", tmp_path / "merged", quantization="nf4", dtype="float32")
    before, after = (load_file(tmp_path / it / "model.safetensors") for it in ("base", "merged"))
    towers = [key for key in before if not key.startswith("language_model")]
    assert all(after[key].dtype == torch.bfloat16 and after[key].equal(before[key]) for key in towers)

    queue = WeightWriter._buffer_tensors
    monkeypatch.setattr(
        WeightWriter,
        "_buffer_tensors",
        lambda self, it: queue(self, it | {key: -it[key] for key in it.keys() & towers[:1]}),
    )
    with pytest.raises(fold.MergeCheckError, match="not bit for bit the base's"):
        merge_adapter(tmp_path / "a", tmp_path / "damaged")


def test_a_run_that_the_first_release_made_on_the_text_only_class_resumes_and_is_renamed(tmp_path):
    checkpoint = STORED / "checkpoint-2"
    shutil.copytree(checkpoint, tmp_path / "run" / "checkpoint-2")
    assert not any("language_model" in key for key in load_file(checkpoint / "adapter_model.safetensors"))
    flags = {
        "base_model": STORED / "model",
        "dataset": FORMAT_1 / "train.jsonl",
        "cache_dir": tmp_path / "cache",
    }
    outcome = train(tmp_path / "run", config=STORED / "settings.yaml", **flags).succeeded()
    assert "Resuming from" in outcome.console
    for name, expected in json.loads((STORED / "unbroken.json").read_text()).items():
        assert outcome.column(name) == pytest.approx(expected, abs=1e-5, rel=1e-5)

    command(
        "rename", adapter=checkpoint, base_model=STORED / "model", output_dir=tmp_path / "new"
    ).succeeded()
    old = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(STORED / "model", dtype="float32"), checkpoint
    )
    new = PeftModel.from_pretrained(load_own_class(STORED / "model", "qwen3_5"), tmp_path / "new")
    ids = torch.arange(3, 40)[None]
    torch.testing.assert_close(new(input_ids=ids).logits, old(input_ids=ids).logits)
    with new.disable_adapter():
        assert (new(input_ids=ids).logits - old(input_ids=ids).logits).abs().max() > 1e-2
