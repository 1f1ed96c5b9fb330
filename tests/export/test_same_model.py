"""The merged folder, under plain transformers, against the model that peft holds."""

import pytest
import torch

from qlora_dist.export.merge import merge_adapter
from tests import tiny
from tests.export.adapters import load_merged, logits, peft_adapter

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj", "gate.weight"]}
FAMILIES = {
    "mistral": ({}, {}),
    "mixtral": ({"num_local_experts": 4}, EXPERTS),
    "qwen2": ({}, {"bias": "all"}),
    "qwen3": ({"head_dim": 16}, {}),
    "qwen3_moe": ({"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, EXPERTS),
    "gemma2": ({"head_dim": 16}, {"trainable_token_indices": [1, 2]}),
    "gemma3_text": ({"head_dim": 16}, {"target_modules": ["embed_tokens", "q_proj"]}),
    "phi3": ({}, {}),
    "falcon": ({}, {}),
    "gpt2": ({}, {"use_dora": True}),
    "gpt_neox": ({}, {"lora_bias": True}),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, {}),
    "jamba": (
        {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
        {"target_modules": ["in_proj", "x_proj", "q_proj"]},
    ),
}
TABLES = ["embed_tokens", "lm_head"]
# What peft is asked for, and whether a tied model is still tied afterwards.
OPTIONS = {
    "rslora": ({"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}}, True),
    "dora": ({"use_dora": True}, True),
    "saved norms": ({"modules_to_save": ["norm", "input_layernorm"]}, True),
    "saved tables": ({"modules_to_save": TABLES}, False),
    "saved head": ({"modules_to_save": ["lm_head"]}, False),
    "saved tables kept tied": ({"modules_to_save": TABLES, "ensure_weight_tying": True}, True),
    "some tokens": ({"trainable_token_indices": [1, 2, 270]}, True),
    "lora on the embedding": ({"target_modules": ["embed_tokens", "v_proj"]}, False),
    "lora on the head": ({"target_modules": ["lm_head", "v_proj"]}, False),
    "lora on both kept tied": ({"target_modules": TABLES, "ensure_weight_tying": True}, True),
    "added tokens": ({"vocabulary": 280}, True),
    "added tokens in saved tables": ({"vocabulary": 280, "modules_to_save": TABLES}, False),
    "added tokens trained alone": ({"vocabulary": 280, "trainable_token_indices": [270, 279]}, True),
}


def merged_like(model, folder, **options):
    result = merge_adapter(folder / "adapter", folder / "merged", dtype="float32", **options)
    merged = load_merged(folder / "merged")
    torch.testing.assert_close(logits(merged), logits(model), atol=1e-4, rtol=0)
    assert result.difference < 1e-5
    assert result.adapter_effect > 0.01
    return merged


@pytest.fixture(scope="module")
def tied_llama(tmp_path_factory):
    return tiny.save_tiny_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family, tmp_path):
    config, lora = FAMILIES[family]
    base = tiny.save_tiny_model(tmp_path / "base", family, **config)
    merged_like(peft_adapter(tmp_path / "adapter", base, **lora), tmp_path)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("name", OPTIONS)
def test_each_kind_of_adapter(name, tied, llama, tied_llama, tmp_path):
    lora, stays_tied = OPTIONS[name]
    merged = merged_like(peft_adapter(tmp_path / "adapter", tied_llama if tied else llama, **lora), tmp_path)
    is_tied = merged.lm_head.weight is merged.model.embed_tokens.weight
    assert is_tied == merged.config.tie_word_embeddings == (tied and stays_tied)


@pytest.mark.parametrize(("family", "kind"), [("llama", "nf4"), ("llama", "fp4"), ("gpt2", "nf4")])
def test_a_quantised_base(family, kind, tmp_path):
    base = tiny.save_tiny_model(tmp_path / "base", family)
    merged_like(peft_adapter(tmp_path / "adapter", base, quantization=kind), tmp_path, quantization=kind)
