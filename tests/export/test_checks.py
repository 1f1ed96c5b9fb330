"""What a merge refuses, warns about, and catches when it is sabotaged."""

import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from peft.tuners import lora
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.export import merge
from qlora_dist.export.fold import MergeCheckError
from qlora_dist.export.merge import merge_adapter
from qlora_dist.models import save
from tests import tiny
from tests.export.adapters import load_merged, logits, peft_adapter
from tests.reference import load_base

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def saved(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    peft_adapter(folder, llama)
    return folder


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


@pytest.fixture
def fails(adapter, tmp_path):
    def fails(message, error=InputError, **options):
        with pytest.raises(error, match=message):
            merge_adapter(adapter, tmp_path / "out" / "merged", **options)
        assert not list(tmp_path.glob("out/*"))

    return fails


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def after_writing(monkeypatch, sabotage):
    companions = merge.copy_auxiliary_files
    monkeypatch.setattr(
        merge, "copy_auxiliary_files", lambda folder, *it: (companions(folder, *it), sabotage(folder))
    )


@pytest.mark.parametrize(
    "name", ["model.embed_tokens", "model.layers.1.mlp.up_proj", "model.norm", "lm_head"]
)
def test_one_wrong_value_in_the_files_is_caught(name, fails, monkeypatch):
    def nudge(tensors):
        tensors[f"{name}.weight"].view(-1)[-1] *= 1.02

    after_writing(monkeypatch, lambda folder: edit_tensors(folder / "model.safetensors", nudge))
    fails(f"{name}.weight reads back", MergeCheckError)


def test_a_tensor_missing_from_the_files_is_caught(fails, monkeypatch):
    after_writing(
        monkeypatch, lambda it: edit_tensors(it / "model.safetensors", lambda t: t.pop("lm_head.weight"))
    )
    fails("lack lm_head.weight", MergeCheckError)


def test_a_wrong_config_is_caught(fails, monkeypatch):
    after_writing(monkeypatch, lambda folder: edit_json(folder / "config.json", hidden_act="tanh"))
    fails("as written, block 0", MergeCheckError)


@pytest.mark.parametrize("factor", [0.0, 0.9])
def test_wrong_arithmetic_is_caught_even_below_the_rounding(factor, adapter, llama, fails, monkeypatch):
    peft_adapter(adapter, llama, size=1e-3)
    delta = lora.Linear.get_delta_weight
    monkeypatch.setattr(lora.Linear, "get_delta_weight", lambda *args: factor * delta(*args))
    fails("before rounding, block 0", MergeCheckError)


def test_the_default_type_is_the_narrowest_that_keeps_the_fine_tune(adapter, llama, tmp_path, caplog):
    untrained = logits(load_base(llama, quantization="none"))
    for size, dtype in [(0.05, "bfloat16"), (7e-4, "float16"), (2e-6, "float32")]:
        model = peft_adapter(adapter, llama, size=size)
        assert merge_adapter(adapter, tmp_path / dtype).dtype == dtype
        assert json.loads((tmp_path / dtype / "config.json").read_text())["dtype"] == dtype
        error = logits(load_merged(tmp_path / dtype)) - logits(model)
        assert error.norm() < 0.25 * (logits(model) - untrained).norm()
    assert "blurs" not in caplog.text
    model = peft_adapter(adapter, llama, size=5e-5)
    result = merge_adapter(adapter, tmp_path / "narrow", dtype="bfloat16")
    assert (result.dtype, "blurs this fine-tune" in caplog.text) == ("bfloat16", True)
    effect = (logits(model) - logits(load_base(llama, quantization="none"))).norm()
    assert (logits(load_merged(tmp_path / "narrow")) - logits(model)).norm() > 0.25 * effect


def test_float16_is_not_chosen_for_a_model_that_would_overflow_in_it(adapter, llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    edit_tensors(base / "model.safetensors", lambda it: it["model.norm.weight"].mul_(2**15))
    peft_adapter(adapter, str(base), size=7e-4)
    assert merge_adapter(adapter, tmp_path / "merged").dtype == "float32"


def test_the_merged_model_has_a_card_with_no_local_path(adapter, llama, tmp_path):
    merge_adapter(adapter, tmp_path / "merged")
    card = ModelCard.load(tmp_path / "merged" / "README.md")
    assert (card.data.library_name, card.data.pipeline_tag) == ("transformers", "text-generation")
    assert "LlamaForCausalLM" in card.text and "bfloat16" in card.text and llama not in card.content


def test_the_original_base_is_merged_into_and_its_difference_measured(adapter, llama, tmp_path):
    on_original = peft_adapter(adapter, llama)
    result = merge_adapter(
        adapter, tmp_path / "merged", merge_base="original", quantization="nf4", dtype="float32"
    )
    torch.testing.assert_close(
        logits(load_merged(tmp_path / "merged")), logits(on_original), atol=1e-4, rtol=0
    )
    assert result.difference < 1e-5 < 0.05 < result.difference_from_trained


def test_a_base_that_is_stored_in_four_bits(adapter, llama, fails, tmp_path):
    load_base(llama).save_pretrained(tmp_path / "base")
    tiny.tiny_tokenizer().save_pretrained(tmp_path / "base")
    model = peft_adapter(adapter, llama, quantization="nf4")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    merge_adapter(adapter, tmp_path / "merged", dtype="float32")
    torch.testing.assert_close(logits(load_merged(tmp_path / "merged")), logits(model), atol=1e-4, rtol=0)
    fails("no original weights", merge_base="original")


def test_shards_and_the_adapters_tokenizer_are_written(adapter, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(save, "_SHARD_BYTES", 2**16)
    model, tokenizer = peft_adapter(adapter, llama, vocabulary=280), tiny.tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|done|>"]})
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("<|im_end|>", "<|done|>")
    tokenizer.save_pretrained(adapter)
    leftover = tmp_path / ".merged.partial"
    leftover.mkdir()
    (leftover / "model.safetensors").write_text("from a merge that was killed")
    merge_adapter(adapter, tmp_path / "merged")
    merged, kept = load_merged(tmp_path / "merged"), AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert len(list(tmp_path.glob("merged/model-*.safetensors"))) > 2
    torch.testing.assert_close(logits(merged), logits(model), atol=0.05, rtol=0)
    assert kept.chat_template == tokenizer.chat_template
    assert merged.generation_config.eos_token_id == kept.convert_tokens_to_ids(["<|done|>", "<|im_end|>"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "merged"]


def test_the_wrong_base_is_refused(fails, tmp_path):
    fails("differs in its weights", base_model=tiny.save_tiny_model(tmp_path / "a", seed=1))
    fails("differs in its config.json", base_model=tiny.save_tiny_model(tmp_path / "b", rms_norm_eps=0.1))
    fails("left unused", base_model=tiny.save_tiny_model(tmp_path / "c", num_hidden_layers=1))
    fails("has the shape", base_model=tiny.save_tiny_model(tmp_path / "e", intermediate_size=64))
    fails("doesn't fit this model", base_model=tiny.save_tiny_model(tmp_path / "f", "gpt2"))


def test_a_tensor_that_the_config_doesnt_ask_for_is_an_error(adapter, fails):
    edit_json(adapter / "adapter_config.json", target_modules=["q_proj"])
    fails("24 of the adapter's tensors would be left unused")


def test_a_lacking_tensor_is_an_error(adapter, fails):
    edit_tensors(adapter / "adapter_model.safetensors", dict.popitem)
    fails("lacks .*lora_")


def test_an_adapter_that_cant_be_merged_is_refused(adapter, fails):
    weights, config = adapter / "adapter_model.safetensors", adapter / "adapter_config.json"
    edit_tensors(weights, lambda tensors: next(iter(tensors.values())).fill_(torch.nan))
    fails("aren't finite")
    weights.write_bytes(weights.read_bytes()[:-10])
    fails("is damaged")
    edit_json(config, init_lora_weights="pissa_niter_4")
    fails("changes the base's weights")
    edit_json(config, peft_type="IA3")
    fails("uses IA3")
    weights.rename(adapter / "adapter_model.bin")
    fails("pickle")


def test_a_grown_head_that_wasnt_saved_is_refused(adapter, llama, fails):
    peft_adapter(adapter, llama, vocabulary=280, target_modules=["embed_tokens"])
    fails("didn't save lm_head.weight")


def test_too_little_room_is_no_bad_input(adapter, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ExplainedError, match="Make room") as raised:
        merge_adapter(adapter, tmp_path / "out" / "merged")
    assert raised.value.exit_code == 1 and not list(tmp_path.glob("out/*"))


def test_nothing_is_overwritten(adapter):
    before = sorted(adapter.iterdir())
    with pytest.raises(InputError, match="exists already"):
        merge_adapter(adapter, adapter)
    assert sorted(adapter.iterdir()) == before
