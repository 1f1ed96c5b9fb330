"""Packed rows and the split of an update, on random trees of examples."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qlora_dist.data.batch import MicroBatchLimit, collate_packed, split_into_micro_batches
from qlora_dist.data.cache import Example
from tests.trees import random_trees

seeded = settings(derandomize=True, max_examples=100, deadline=None)
CPU = torch.device("cpu")


def computed_tokens(sequences):
    return collate_packed([Example(ids, ids) for ids in sequences], CPU, share=True).input_ids.numel()


@seeded
@given(random_trees(), st.booleans())
def test_a_packed_row_predicts_each_supervised_token_from_all_that_came_before_it(examples, share):
    row = collate_packed(examples, CPU, share=share)
    ids, positions = row.input_ids[0].tolist(), row.position_ids[0].tolist()
    contexts = {}
    for segment in range(len(row.segments.lengths)):
        path = row.segments.positions(segment).tolist()
        assert [positions[at] for at in path] == list(range(len(path)))
        contexts |= {at: [ids[before] for before in path[: count + 1]] for count, at in enumerate(path)}
    pairs = torch.stack([row.predict_from, row.targets], dim=1)
    assert len(pairs) <= len(ids) + len(examples)
    assert [
        (contexts[at], target)
        for at, target in (pairs if row.repeats is None else pairs[row.repeats]).tolist()
    ] == [
        (example.input_ids[: at + 1].tolist(), label)
        for example in examples
        for at, label in enumerate(example.labels[1:])
        if label != -100
    ]
    distinct = {tuple(it.input_ids[: end + 1]) for it in examples for end in range(len(it.input_ids))}
    assert not share or len(ids) <= len(distinct) + 8 * (len(examples) - 1)


@seeded
@given(random_trees(most=24), st.integers(1, 4), st.integers(20, 200), st.none() | st.integers(1, 5))
def test_no_micro_batch_of_a_tree_passes_its_limit(examples, ranks, tokens, count):
    sequences = [example.input_ids for example in examples]
    by_rank = split_into_micro_batches(
        [[ids] for ids in sequences], ranks, MicroBatchLimit(tokens, count), share=True
    )
    parts = [part for own in by_rank for part in own]
    assert len(by_rank) == ranks and len({len(own) for own in by_rank}) == 1
    assert sorted(position for part in parts for position in part) == list(range(len(examples)))
    for part in (part for part in parts if len(part) > 1):
        assert computed_tokens([sequences[position] for position in part]) <= tokens
        assert len(part) <= (count or len(part))


@pytest.mark.parametrize(("ranks", "copies"), [(1, 1), (2, 1), (4, 1), (8, 2)])
def test_examples_that_share_a_prompt_stay_together_unless_ranks_would_idle(ranks, copies):
    rng = np.random.default_rng(0)
    prompts = [np.r_[1, 2, 3, rng.integers(10, 900, 500)] for _ in range(4)]
    sequences = [np.r_[prompts[number % 4], 1000 + number, rng.integers(10, 900, 99)] for number in range(32)]
    by_rank = split_into_micro_batches([[ids] for ids in sequences], ranks, MicroBatchLimit(2000), share=True)
    work = [sum(computed_tokens([sequences[at] for at in part]) for part in own if part) for own in by_rank]
    assert work == [(4 * copies * 503 + 32 * 100) // ranks] * ranks


def test_ranks_get_equal_work():
    sizes = [100, 90, 60, 50, 40, 30, 20, 10]
    by_rank = split_into_micro_batches([[np.zeros(size)] for size in sizes], 2, MicroBatchLimit(1000))
    assert [sum(sizes[position] for position in parts[0]) for parts in by_rank] == [200, 200]
