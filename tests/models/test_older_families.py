"""Packed sequences for models with positions or attention of their own, beside plain transformers and peft."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig

from benchmarks.census.configs import full_config
from qlora_dist.data.cache import Example
from qlora_dist.engine.checks.kernels import find_kernel_faults, find_kv_cache_fault
from qlora_dist.engine.checks.small_model import CPU
from qlora_dist.engine.forward import MicroBatch
from qlora_dist.kernels.registry import Kernel
from tests.engine.test_probe import ON_A_CPU, small_copy

UNSHARED = ON_A_CPU - {Kernel.PREFIX_TREE}
OWN_POSITIONS = ["roberta", "bart", "pegasus"]
OWN_ATTENTION = ["bloom", "mpt", "gpt_neo", "gpt_neox_japanese", "openai-gpt", "trocr"]
PAD = 1
PREFIX = [5, PAD, *range(10, 18)]
# Longer together than the small copy's table of positions. The last has as many tokens as the copy has heads.
TEXTS = [[*PREFIX, 7, PAD, PAD, 8, 9], [*PREFIX, 20, 21, 22], list(range(30, 55)), [PAD, 6, 7, 8]]


@pytest.mark.parametrize("texts", [TEXTS, TEXTS[:1], TEXTS[-1:] * 2], ids=["uneven", "alone", "short"])
@pytest.mark.parametrize("model_type", OWN_POSITIONS + OWN_ATTENTION)
def test_packed_examples_have_plain_pefts_log_probs_and_gradients(model_type, texts):
    copy = small_copy(full_config(model_type))
    fast = copy.build(ON_A_CPU if model_type in OWN_POSITIONS else UNSHARED)
    plain = copy.build(frozenset()).model
    examples = [Example(np.array(it), np.array(it)) for it in texts]
    found = fast(MicroBatch(examples, loss_chunk_tokens=16, share_prefixes=fast.can_share_prefixes))
    expected = torch.cat(
        [
            -F.cross_entropy(plain(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="none")
            for ids in map(torch.tensor, texts)
        ]
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradient(found, fast), gradient(expected, plain), atol=1e-3, rtol=1e-3)


def gradient(log_probs, model):
    trainable = [it for it in model.parameters() if it.requires_grad]
    return torch.autograd.grad(log_probs.sum(), trainable, materialize_grads=True)


@pytest.mark.parametrize(
    ("model_type", "kernels"),
    [("roberta", ON_A_CPU), ("roberta", frozenset()), ("bart", ON_A_CPU), ("bloom", UNSHARED)],
)
def test_padded_prompts_are_answered_from_a_cache(model_type, kernels):
    assert find_kv_cache_fault(small_copy(full_config(model_type)), kernels) is None


def test_the_paged_cache_serves_bart_and_not_roberta():
    assert find_kv_cache_fault(small_copy(full_config("bart")), ON_A_CPU, is_paged=True) is None
    assert "positions" in find_kv_cache_fault(small_copy(full_config("roberta")), ON_A_CPU, is_paged=True)


@pytest.mark.parametrize("model_type", ["roberta", "megatron-bert", "xlm"])
def test_an_encoder_is_refused_and_not_packed(model_type):
    faults = find_kernel_faults(small_copy(AutoConfig.for_model(model_type)), UNSHARED, CPU, torch.float32)
    assert faults == {"the model": "its tokens see the ones after them"}


def test_a_model_that_takes_no_row_longer_than_its_positions_is_not_packed():
    config = AutoConfig.for_model("big_bird", is_decoder=True, attention_type="original_full")
    assert set(find_kernel_faults(small_copy(config), UNSHARED, CPU, torch.float32)) == {Kernel.PACKING}
