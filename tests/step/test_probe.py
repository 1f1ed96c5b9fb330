"""The start-up comparison of the fast step with the plain path."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from qlora_dist.config.model import AdapterSettings
from qlora_dist.model.adapters.lora import lora_config
from qlora_dist.step.probe import fast_step_obstacle, generation_obstacle
from tests.families import FAMILIES, takes_fast_step


def obstacle(config, **adapter):
    settings = AdapterSettings(**adapter)
    return fast_step_obstacle(
        config, lambda model: lora_config(model, settings) if settings.lora_r else None, False
    )


@pytest.mark.parametrize("model_type", sorted({kind for kind, _ in FAMILIES.values()} - {"qwen3_5_text"}))
def test_each_family_fits_at_its_published_size(model_type):
    assert (obstacle(AutoConfig.for_model(model_type)) is None) == takes_fast_step(model_type)


def test_a_multimodal_checkpoint_trains_its_decoder():
    assert obstacle(AutoConfig.for_model("gemma3")) is None


def test_a_full_fine_tune_fits():
    assert obstacle(LlamaConfig(), lora_r=0) is None


def test_recurrent_state_would_leak_between_examples():
    model_type, shape = FAMILIES["hybrid"]
    assert "differs" in obstacle(AutoConfig.for_model(model_type, **shape))


class OddConfig(LlamaConfig):
    model_type = "odd"


class OddForCausalLM(LlamaForCausalLM):
    """Bends its logits after the head, by a rule that no config field announces."""

    config_class = OddConfig

    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = output.logits * 1.01
        return output


def test_an_odd_model_is_caught():
    AutoConfig.register("odd", OddConfig, exist_ok=True)
    AutoModelForCausalLM.register(OddConfig, OddForCausalLM, exist_ok=True)
    assert "differs" in obstacle(OddConfig())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_answers_padded_prompts_from_a_cache(family):
    model_type, shape = FAMILIES[family]
    config, settings = AutoConfig.for_model(model_type, **shape), AdapterSettings()
    assert (
        generation_obstacle(config, lambda it: lora_config(it, settings), False, takes_fast_step(family))
        is None
    )


def test_a_model_whose_answers_would_be_wrong_is_caught():
    AutoConfig.register("odd", OddConfig, exist_ok=True)
    AutoModelForCausalLM.register(OddConfig, OddForCausalLM, exist_ok=True)
    assert "prediction differs" in generation_obstacle(OddConfig(), lambda _: None, False, fast=True)


def test_the_random_state_is_untouched():
    before = torch.get_rng_state()
    assert obstacle(LlamaConfig()) is None
    assert torch.get_rng_state().equal(before)
