"""A rank's copy of the model is the model that trains, and no layout or batch size changes a sample."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import qlora_dist
from qlora_dist.models.replica import DecodingLinear, _LinearWeights
from tests.engine.loops import SHARED, make_examples, run_script
from tests.families import save_family
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

PROMPTS = [SHARED, [*SHARED[:33], 7], [5, 6, 7], list(range(100, 170)), [9]]


def sample_after_training(flags, form="dense", rows=64):
    """Returns the samples' tokens, and how many collectives there were for so many tokens."""
    engine = qlora_dist.Engine(**flags, dtype="float32", optim="sgd", learning_rate=0.3)
    core = engine._core
    assert (core.plan.decoding.method, core.plan.decoding.replica) == ("paged", "dense")
    core.plan.decoding = dataclasses.replace(core.plan.decoding, replica=form).with_at_most(rows)
    found = []
    for _ in range(2):  # The second round must see the second step.
        engine.forward_backward(make_examples(3))
        engine.optim_step()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as meetings:
            samples = engine.sample(PROMPTS, num_samples=3, max_new_tokens=24, seed=3, top_p=0.95)
        pairs = [(prompt, it) for prompt, own in zip(PROMPTS, samples, strict=True) for it in own]
        scored = engine.log_probs([{"input_ids": prompt + it.token_ids} for prompt, it in pairs])
        for (prompt, sample), log_probs in zip(pairs, scored, strict=True):
            assert sample.log_probs == pytest.approx(log_probs[len(prompt) :].tolist(), abs=1e-4)
        found.append([sample.token_ids for _, sample in pairs])
    assert found[0] != found[1]
    return found, meetings.call_count


ADAPTERS = {
    "lora": ("llama", {}),
    "dora on some layers": ("qwen2", {"use_dora": True, "lora_targets": "q_proj,v_proj,up_proj"}),
    "trained rows": ("llama", {"train_tokens": "<|im_end|>,<|new|>"}),
    "saved modules": ("qwen3", {"lora_modules_to_save": "lm_head,norm", "quantization": "int8"}),
    "soft caps": ("gemma2", {"quantization": "none"}),
    "conv1d": ("gpt2", {}),
    "full": ("llama", {"lora_r": 0}),
}


@pytest.mark.parametrize("kind", sweep(ADAPTERS, usual=["trained rows"]))
def test_each_form_of_the_copy_and_each_batch_size_give_the_same_samples(tmp_path, kind):
    family, flags = ADAPTERS[kind]
    flags = {"base_model": save_family(tmp_path, family), **flags}
    ways = [("dense", 64), ("stored", 4), *([(None, 64), ("dense", 1)] if kind == "lora" else [])]
    first, *others = (sample_after_training(flags, form, rows)[0] for form, rows in ways)
    assert all(other == first for other in others)


LAYOUTS = [
    ("fsdp", "dense", "trained rows"),
    ("zero3", "stored", "dora on some layers"),
    ("fsdp", None, "lora"),
    *((name, "dense", "lora") for name in ("ddp", "fsdp1", "zero2", "zero3")),
    *((name, "dense", "full") for name in ("fsdp", "fsdp1", "zero3")),
    *((name, "stored", kind) for name in ("fsdp", "zero3") for kind in ("trained rows", "saved modules")),
    ("zero3", None, "lora"),
]


@pytest.mark.parametrize(
    ("strategy", "form", "kind"), sweep(LAYOUTS, usual=[("fsdp", "dense", "trained rows")])
)
def test_two_ranks_give_the_samples_of_one_and_meet_for_each_token_only_if_they_stay_sharded(
    tmp_path, strategy, form, kind
):
    family, flags = ADAPTERS[kind]
    flags = {"base_model": save_family(tmp_path, family), **flags}
    expected, _ = sample_after_training(flags)
    outcome, returned = run_script(sample_after_training, 2, {**flags, "strategy": strategy}, form, 5)
    assert f"Running {strategy} on 2" in outcome.console and "fails its check" not in outcome.console
    for found, meetings in returned:
        assert found == expected
        assert (meetings >= 24) == (form is None)


def test_in_16_bits_an_adapter_below_the_weights_rounding_is_not_lost():
    weight, down, up = torch.ones(8, 64).bfloat16(), torch.ones(1, 64), torch.full((8, 1), 1e-3)
    assert (weight + up @ down).bfloat16().equal(weight)
    weight[:, ::2] = -1  # So that the base's product is 0, and the output's rounding hides nothing.
    layer = DecodingLinear(
        [_LinearWeights(lambda: weight, None, 8, None, down, up)], torch.bfloat16, "dense", False
    )
    torch.testing.assert_close(
        layer(torch.ones(1, 3, 64)).float(), torch.full((1, 3, 8), 0.064), atol=1e-3, rtol=0
    )
