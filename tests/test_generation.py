"""The loop that answers prompts, against transformers' own `generate`."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from qlora_dist.distributed.ranks import Ranks
from qlora_dist.distributed.strategy import DDPStrategy, ParallelLayout
from qlora_dist.generation import DecodingPlan, Sampler, generate_tokens, greedy
from qlora_dist.kernels.registry import Kernel
from qlora_dist.memory.step_plan import GenerationLimits
from qlora_dist.models.patching import FusedLayerConfig, apply_kernels
from tests.tiny import SHAPE
from tests.trees import scorer_of

LONG_ROPE = {
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8},
    "original_max_position_embeddings": 10,
}
ON_A_CPU = frozenset(Kernel) - {Kernel.VARLEN_ATTENTION, Kernel.RECURRENT}
PROMPTS = [[5, 9, 30, 41, 7, 8], [11, 12, 13]]


def tiny(model_type, **config):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{**SHAPE, "initializer_range": 0.3, **config})
    return AutoModelForCausalLM.from_config(config).eval()


def answer(model, prompts, choose=greedy, method="padded", *, stops=(), context=None, **limit):
    strategy = DDPStrategy(ParallelLayout("single"), Ranks.alone())
    if method == "tree":
        apply_kernels(model, FusedLayerConfig(torch.float32, ON_A_CPU))
    strategy.start(scorer_of(model, ON_A_CPU if method == "tree" else None), None)
    limit = GenerationLimits(**{"rows": 64, "pass_tokens": 999, "cached_tokens": 9999, **limit})
    return generate_tokens(strategy, prompts, DecodingPlan(method, limit, stops, context), 12, choose)


@torch.no_grad()
def answer_plainly(model, prompt, stops=(), room=12):
    ids = list(prompt)
    while len(ids) < len(prompt) + room and (len(ids) == len(prompt) or ids[-1] not in stops):
        ids.append(int(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize(
    ("model_type", "config", "prompts"),
    [("llama", {}, PROMPTS), ("mamba", {}, PROMPTS), ("phi3", LONG_ROPE, PROMPTS[:1])],
    ids=["attention", "recurrent", "past LongRoPE's switch"],
)
def test_a_cache_and_padding_change_no_answer(model_type, config, prompts):
    model = tiny(model_type, **config)
    expected = [answer_plainly(model, prompt) for prompt in prompts]
    assert answer(model, prompts) == expected
    assert answer(model, prompts[:1], method="uncached") == expected[:1]


@pytest.mark.parametrize("limit", [{}, {"pass_tokens": 45}, {"rows": 3}, {"cached_tokens": 90}], ids=str)
@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {}),
        ("gemma2", {"sliding_window": 16, "head_dim": 16, "attn_logit_softcapping": 2.0}),
        ("gpt_oss", {"sliding_window": 16, "head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 2}),
    ],
    ids=["attention", "windows and caps", "sinks"],
)
def test_a_tree_gives_each_prompts_own_answer_however_it_is_cut(model_type, config, limit):
    rng = random.Random(0)

    def words(count):
        return [rng.randrange(3, 272) for _ in range(count)]

    common = words(11)
    systems = [common + words(12), common + words(9), common]
    prompts = [rng.choice(systems) + words(rng.randint(1, 14)) for _ in range(9)]
    prompts += [prompts[0], common]
    stops = set(range(3, 40))  # Rows end at different times, and leave the batch.
    model = tiny(model_type, **config, tie_word_embeddings=False)
    model.set_attn_implementation("eager")
    expected = [answer_plainly(model, prompt, stops, min(12, 40 - len(prompt))) for prompt in prompts]
    assert len(set(map(len, expected))) > 3
    assert answer(model, prompts, method="tree", stops=stops, context=40, **limit) == expected


def test_a_shared_prefix_is_computed_and_kept_once():
    prompts = [[*range(3, 103), last, 7] for last in range(8)]
    model = tiny("llama")
    counts = []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    # Too little for two rows, if each had the prefix.
    answer(model, prompts, method="tree", cached_tokens=220)
    assert counts == [100 + 8 * 2, *[8] * 11]


def test_a_seed_samples_what_transformers_samples_in_any_batch():
    model = tiny("llama", eos_token_id=None)
    sampling = {"do_sample": True, "temperature": 1.5, "top_p": 0.9, "top_k": 0}
    expected = []
    for seed, prompt in enumerate(PROMPTS):
        torch.manual_seed(seed)
        expected += model.generate(torch.tensor([prompt]), max_new_tokens=12, **sampling)[
            :, len(prompt) :
        ].tolist()
    assert answer(model, PROMPTS, Sampler(1.5, 0.9, [0, 1])) == expected != answer(model, PROMPTS)
