"""The schedulers and their KV caches, against whole passes of plain transformers."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from qlora_dist.generation.decode import make_scheduler
from qlora_dist.generation.sampling import Request
from qlora_dist.generation.scheduler import DecodingPlan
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


def scheduler_of(model, method="padded", *, stops=(), context=None, **limit):
    if method == "paged":
        apply_kernels(model, FusedLayerConfig(torch.float32, ON_A_CPU))
    limit = GenerationLimits(**{"rows": 64, "pass_tokens": 999, "cached_tokens": 9999, **limit})
    forward = scorer_of(model, ON_A_CPU if method == "paged" else None)
    return make_scheduler(forward, DecodingPlan(method, limit, stops, context), torch.device("cpu"))


def complete(scheduler, requests):
    for request in requests:
        scheduler.add(request)
    while scheduler.has_work:
        scheduler.step()
    return [request.token_ids for request in requests]


def answer(model, prompts, **options):
    return complete(scheduler_of(model, **options), [Request(prompt, 12) for prompt in prompts])


def count_tokens(model):
    counts = []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    return counts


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


@pytest.mark.parametrize("limit", [{}, {"pass_tokens": 21}, {"rows": 3}, {"cached_tokens": 90}], ids=str)
@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {}),
        ("gemma2", {"sliding_window": 16, "head_dim": 16, "attn_logit_softcapping": 2.0}),
        ("gpt_oss", {"sliding_window": 16, "head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 2}),
    ],
    ids=["attention", "windows and caps", "sinks"],
)
def test_the_paged_cache_gives_each_prompts_own_answer_however_it_is_cut(model_type, config, limit):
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
    assert answer(model, prompts, method="paged", stops=stops, context=40, **limit) == expected


def test_a_shared_prefix_and_a_whole_prompt_are_computed_and_kept_once():
    prompts = [[*range(3, 99), last, 7] for last in range(4) for _ in range(2)]
    model = tiny("llama")
    expected = [answer_plainly(model, prompt) for prompt in prompts]
    counts = count_tokens(model)
    # The prefix's six pages and one for each sequence: too little for two, if each had the prefix.
    assert answer(model, prompts, method="paged", cached_tokens=14 * 16) == expected
    assert counts == [96 + 4 * 2, *[4] * 11]


@pytest.mark.parametrize("length", [5, 15, 16, 17])
def test_samples_share_a_row_until_they_part(length):
    def samples():
        return [Request(list(range(3, 3 + length)), 20 - seed, 0.15, seed=seed) for seed in range(8)]

    model = tiny("llama")
    expected = complete(scheduler_of(model), samples())
    counts = count_tokens(model)
    # The room that is promised to eight samples that part at once, and no more.
    scheduler = scheduler_of(model, "paged", cached_tokens=8 * 3 * 16)
    assert complete(scheduler, samples()) == expected
    distinct = [len({tuple(it[:read]) for it in expected if len(it) > read}) for read in range(1, 20)]
    assert counts == [length, *distinct]
    assert distinct[0] < max(distinct)
    assert not scheduler._allocator.users


def test_a_finished_sequence_makes_room_at_once_and_an_aborted_one_too():
    model = tiny("llama")
    counts = count_tokens(model)
    scheduler = scheduler_of(model, "paged", rows=2)
    long, short, left, last = (Request([5, 6, 7 + n], room) for n, room in enumerate((20, 2, 20, 3)))
    for request in (long, short, left, last):
        scheduler.add(request)
    for _ in range(4):
        scheduler.step()
    scheduler.abort(left)
    complete(scheduler, [])
    assert counts == [6, 2, 3, 2, 3, 2, 2, *[1] * 15]
    assert [(len(it.token_ids), it.finish_reason) for it in (long, left)] == [(20, "length"), (2, "abort")]


def test_a_conversations_next_turn_reads_only_what_is_new():
    model = tiny("llama")
    first = list(range(3, 40))
    second = [*first, *answer_plainly(model, first), 9, 9]
    expected = answer_plainly(model, second)
    counts = count_tokens(model)
    scheduler = scheduler_of(model, "paged")
    complete(scheduler, [Request(first, 12)])
    counts.clear()
    assert complete(scheduler, [Request(second, 12)]) == [expected]
    assert counts[0] == len(second) - 48


def test_random_arrivals_in_a_small_cache_keep_to_its_budget_and_change_no_completion():
    rng = random.Random(0)
    model = tiny("llama")
    stems = [[rng.randrange(3, 272) for _ in range(70)] for _ in range(3)]
    requests = [
        Request(
            rng.choice(stems)[: rng.choice([1, 16, 17, 32, 50, 70])] + [9] * rng.randrange(2),
            rng.randint(1, 20),
        )
        for _ in range(40)
    ]
    expected = [answer_plainly(model, it.prompt, room=it.max_new_tokens) for it in requests]
    scheduler = scheduler_of(model, "paged", rows=6, pass_tokens=40, cached_tokens=12 * 16)
    for request in requests:
        scheduler.add(request)
        for _ in range(rng.randrange(4)):
            scheduler.step()
    complete(scheduler, [])
    assert [it.token_ids for it in requests] == expected
    assert scheduler._allocator.cache.pages == 13 and not scheduler._allocator.users


def test_the_cache_grows_under_running_sequences_and_long_prompts_attend_in_parts():
    model = tiny("llama", max_position_embeddings=2048)
    prompts = [[3 + (n * it) % 250 for it in range(700 + n)] for n in (1, 2, 3, 5)]
    expected = [answer_plainly(model, prompt, room=3) for prompt in prompts]
    scheduler = scheduler_of(model, "paged", pass_tokens=600)
    assert complete(scheduler, [Request(prompt, 3) for prompt in prompts]) == expected
    assert scheduler._allocator.cache.pages > 129


def test_a_sequence_that_overflows_spoils_no_later_one():
    model = tiny("llama", tie_word_embeddings=False)
    expected = answer_plainly(model, PROMPTS[1])
    model.model.embed_tokens.weight.data[271] = torch.nan
    scheduler = scheduler_of(model, "paged", cached_tokens=32)
    complete(scheduler, [Request([271] * 30, 2)])
    assert complete(scheduler, [Request(PROMPTS[1], 12)]) == [expected]
