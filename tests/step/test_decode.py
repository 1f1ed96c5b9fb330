"""The loop that answers prompts, against transformers' own `generate`."""

import functools

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from qlora_dist.parallel.ddp import Replicate
from qlora_dist.parallel.strategy import Layout
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.step.decode import Continuations, decode, likeliest, sampled
from tests.tiny import SHAPE
from tests.trees import scorer_of

LONG_ROPE = {
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8},
    "original_max_position_embeddings": 10,
}
PROMPTS = [[5, 9, 30, 41, 7, 8], [11, 12, 13]]


def tiny(model_type, **config):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{**SHAPE, "initializer_range": 0.3, **config})
    return AutoModelForCausalLM.from_config(config).eval()


def answer(model, prompts, choose=likeliest, use_cache=True):
    strategy = Replicate(Layout("single"), Ranks.alone())
    strategy.start(scorer_of(model, None), None)
    return decode(strategy, Continuations(prompts, use_cache=use_cache), [], 12, choose)


@pytest.mark.parametrize(
    ("model_type", "config", "prompts"),
    [("llama", {}, PROMPTS), ("mamba", {}, PROMPTS), ("phi3", LONG_ROPE, PROMPTS[:1])],
    ids=["attention", "recurrent", "past LongRoPE's switch"],
)
def test_a_cache_and_padding_change_no_answer(model_type, config, prompts):
    model = tiny(model_type, **config)
    expected = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        for _ in range(12):
            ids = torch.cat([ids, model(input_ids=ids, use_cache=False).logits[:, -1:].argmax(-1)], dim=1)
        expected.append(ids[0, len(prompt) :].tolist())
    assert answer(model, prompts) == expected
    assert answer(model, prompts[:1], use_cache=False) == expected[:1]


def test_a_seed_samples_what_transformers_samples():
    model = tiny("llama", eos_token_id=None)
    torch.manual_seed(3)
    sampling = {"do_sample": True, "temperature": 1.5, "top_p": 0.9, "top_k": 0}
    expected = model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=12, **sampling)[:, 6:].tolist()
    torch.manual_seed(3)
    assert (
        answer(model, PROMPTS[:1], functools.partial(sampled, 1.5, 0.9))
        == expected
        != answer(model, PROMPTS[:1])
    )
