"""The start-up comparison of the fast path with the reference implementation."""

import dataclasses
import types
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from qlora_dist.config.model import AdapterSettings, ModelSettings
from qlora_dist.engine.checks.kernels import find_kernel_faults, find_kv_cache_fault
from qlora_dist.engine.checks.small_model import CPU, PROBE_EXAMPLES, TinyModelCopy, min_representative_blocks
from qlora_dist.engine.forward import MicroBatch
from qlora_dist.kernels import registry
from qlora_dist.kernels.registry import Kernel
from qlora_dist.models import patching
from qlora_dist.models.attention import find_unpackable_layers
from qlora_dist.models.block_wrappers import checkpoint_blocks
from qlora_dist.models.lora import lora_config
from qlora_dist.models.quant_formats import set_dequant_cache
from qlora_dist.models.skeleton import build_empty_model, find_decoder_blocks, unwrap_peft
from tests.families import FAMILIES, takes_fast_step
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

ON_A_CPU = frozenset(Kernel) - {Kernel.VARLEN_ATTENTION, Kernel.RECURRENT}


def small_copy(config, **adapter):
    settings = AdapterSettings(**adapter)
    source = types.SimpleNamespace(
        config=config, settings=ModelSettings(base_model="unused", dtype="float32")
    )
    if settings.is_full_finetune:
        return TinyModelCopy(source, lambda _: None, "none")
    return TinyModelCopy(source, lambda model: lora_config(model, settings), "nf4")


def faults_of(config, **adapter):
    return find_kernel_faults(small_copy(config, **adapter), ON_A_CPU, CPU, torch.float32)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_to_16_bits_switches_nothing_off(family, dtype):
    model_type, shape = FAMILIES[family]
    assert (
        find_kernel_faults(small_copy(AutoConfig.for_model(model_type, **shape)), ON_A_CPU, CPU, dtype) == {}
    )


def test_only_the_kernels_that_are_wrong_in_the_runs_type_are_named(monkeypatch):
    def wrong_in_16_bits(function):
        return lambda inputs, *others: function(inputs if inputs.itemsize == 4 else 1.2 * inputs, *others)

    monkeypatch.setattr(patching, "gated_mlp", wrong_in_16_bits(patching.gated_mlp))
    monkeypatch.setattr(registry, "attend_blockwise", wrong_in_16_bits(registry.attend_blockwise))
    copy = small_copy(AutoConfig.for_model("llama", **FAMILIES["llama"][1]))
    assert find_kernel_faults(copy, ON_A_CPU, CPU, torch.float32) == {}
    assert set(find_kernel_faults(copy, ON_A_CPU, CPU, torch.bfloat16)) == {
        Kernel.MLP,
        Kernel.BLOCKWISE_ATTENTION,
    }


@pytest.mark.parametrize(("family", "adapter"), [("llama", {"use_dora": True}), ("mixtral", {})])
def test_the_fused_layers_obey_disable_adapter(family, adapter):
    model_type, shape = FAMILIES[family]
    copy = small_copy(AutoConfig.for_model(model_type, **shape), **adapter)
    fast, plain = copy.build(ON_A_CPU), copy.build(frozenset())
    batch = MicroBatch(PROBE_EXAMPLES, loss_chunk_tokens=16)
    adapted = fast(batch)
    with fast.model.disable_adapter(), plain.model.disable_adapter():
        torch.testing.assert_close(fast(batch), plain(batch), atol=1e-4, rtol=0)
        assert (fast(batch) - adapted).abs().max() > 1e-2
    assert fast(batch).equal(adapted)


def test_a_second_forward_pass_leaves_the_first_ones_recomputation_alone():
    scorer = small_copy(AutoConfig.for_model("llama", **FAMILIES["llama"][1])).build(ON_A_CPU)
    trainable = [tensor for tensor in scorer.parameters() if tensor.requires_grad]
    first, second = (
        MicroBatch(examples, loss_chunk_tokens=16) for examples in (PROBE_EXAMPLES[:2], PROBE_EXAMPLES[1::-1])
    )
    expected = torch.autograd.grad(scorer(first).sum(), trainable)
    checkpoint_blocks(find_decoder_blocks(unwrap_peft(scorer.model)))
    loss = scorer(first).sum()
    scorer(second)
    torch.testing.assert_close(torch.autograd.grad(loss, trainable), expected)


@pytest.mark.parametrize("model_type", sorted({kind for kind, _ in FAMILIES.values()} - {"qwen3_5_text"}))
def test_each_family_fits_at_its_published_size(model_type):
    assert (not faults_of(AutoConfig.for_model(model_type))) == takes_fast_step(model_type)


def test_a_multimodal_checkpoint_trains_its_decoder():
    assert not faults_of(AutoConfig.for_model("gemma3"))


def test_a_full_fine_tune_fits():
    assert not faults_of(LlamaConfig(), lora_r=0)


def test_the_small_copy_reaches_a_part_that_only_later_blocks_have():
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=8, decoder_sparse_step=5)
    depth = min_representative_blocks(build_empty_model(config, torch.float32))
    copy = dataclasses.replace(small_copy(config), least_blocks=depth)
    assert depth == 5 and any(".experts." in name for name in copy.expected[1])


def test_an_encoder_is_told_from_a_decoder():
    assert faults_of(AutoConfig.for_model("bert")) == {"the model": "its tokens see the ones after them"}


class OddConfig(LlamaConfig):
    model_type = "odd"


class OddForCausalLM(LlamaForCausalLM):
    """Bends its logits after the head, by neither a scale nor a cap."""

    config_class = OddConfig

    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = output.logits + 0.01 * output.logits.square()
        return output


def test_an_odd_head_costs_only_the_chunked_loss():
    AutoConfig.register("odd", OddConfig, exist_ok=True)
    AutoModelForCausalLM.register(OddConfig, OddForCausalLM, exist_ok=True)
    assert set(faults_of(OddConfig())) == {Kernel.HEAD}


@pytest.mark.parametrize("family", sweep(FAMILIES, usual=["llama", "gemma2", "hybrid"]))
def test_each_family_answers_padded_prompts_from_a_cache(family):
    model_type, shape = FAMILIES[family]
    copy = small_copy(AutoConfig.for_model(model_type, **shape))
    assert find_kv_cache_fault(copy, ON_A_CPU if takes_fast_step(family) else frozenset()) is None
    if (
        takes_fast_step(family)
        and not find_unpackable_layers(copy.build(frozenset()).model)
        and "alibi" not in family
    ):
        assert find_kv_cache_fault(copy, ON_A_CPU, is_paged=True) is None


def test_a_model_whose_answers_would_be_wrong_is_caught():
    AutoConfig.register("odd", OddConfig, exist_ok=True)
    AutoModelForCausalLM.register(OddConfig, OddForCausalLM, exist_ok=True)
    assert "prediction differs" in find_kv_cache_fault(small_copy(OddConfig(), lora_r=0), ON_A_CPU)


def test_the_random_state_is_untouched():
    before = torch.get_rng_state()
    assert not faults_of(LlamaConfig())
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(("kept", "decoded", "dequantised"), [("scales", 1, 2), ("weights", 1, 1)])
def test_what_is_kept_dequantised_changes_no_bit_and_is_not_done_again(kept, decoded, dequantised):
    from bitsandbytes import functional as bnb

    scorer = small_copy(AutoConfig.for_model("llama", **FAMILIES["llama"][1])).build(ON_A_CPU)
    batch = MicroBatch(PROBE_EXAMPLES, loss_chunk_tokens=16)
    expected = scorer(batch)
    layers = sum(hasattr(module, "quant_state") for module in scorer.modules())
    set_dequant_cache(scorer, kept)
    with (
        mock.patch.object(bnb, "dequantize_blockwise", wraps=bnb.dequantize_blockwise) as scales,
        mock.patch.object(bnb, "dequantize_4bit", wraps=bnb.dequantize_4bit) as weights,
    ):
        assert scorer(batch).equal(expected) and scorer(batch).equal(expected)
    assert (scales.call_count, weights.call_count) == (decoded * layers, dequantised * layers)
