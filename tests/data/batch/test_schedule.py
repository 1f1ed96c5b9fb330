import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qlora_dist.data.batch.collate import pack_row, shared_prefix
from qlora_dist.data.batch.schedule import MicroBatchLimit, Schedule, split_update
from qlora_dist.data.cache.store import Example

seeded = settings(derandomize=True, max_examples=150, deadline=None)
lengths = st.lists(st.integers(2, 64), min_size=1, max_size=60).map(np.array)
limits = st.builds(MicroBatchLimit, st.integers(64, 300), st.none() | st.integers(1, 5), st.booleans())


@seeded
@given(lengths, st.integers(1, 20), st.integers(1, 9), limits, st.booleans(), st.integers(0, 2))
def test_an_epoch_uses_each_example_once_on_any_number_of_ranks(lengths, size, ranks, limit, packs, epoch):
    schedule = Schedule(lengths, size, seed=3, pack_to=64 if packs else None)
    used = []
    for step in range(epoch * schedule.steps_per_epoch, (epoch + 1) * schedule.steps_per_epoch):
        examples = schedule.examples(step)
        by_rank = split_update(lengths[examples].tolist(), ranks, limit)
        assert len(by_rank) == ranks and len({len(parts) for parts in by_rank}) == 1
        for part in (part for parts in by_rank for part in parts if part):
            sizes = [lengths[examples[position]] for position in part]
            assert (len(sizes) * max(sizes) if limit.padded else sum(sizes)) <= limit.tokens
            assert len(part) <= (limit.examples or len(part))
            used += [examples[position] for position in part]
    assert sorted(used) == list(range(len(lengths)))


def test_the_seed_and_the_epoch_change_the_order_and_nothing_else_does():
    def order(seed, step):
        return Schedule(np.full(30, 5), 30, seed).examples(step)

    assert order(1, 0) == order(1, 0) != order(2, 0)
    assert order(1, 0) != order(1, 1)


def test_ranks_get_equal_work():
    sizes = [100, 90, 60, 50, 40, 30, 20, 10]
    by_rank = split_update(sizes, 2, MicroBatchLimit(1000))
    assert [sum(sizes[position] for position in parts[0]) for parts in by_rank] == [200, 200]


@seeded
@given(
    st.integers(0, 20),
    st.lists(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=2), min_size=1),
)
def test_a_packed_row_predicts_each_supervised_token_from_the_one_before_it(common, tails):
    examples = []
    for tail in tails:
        ids, supervised = np.array([(7, True)] * common + tail).T
        examples.append(Example(ids, np.where(supervised, ids, -100)))
    row = pack_row(examples, shared_prefix(examples), torch.device("cpu"))
    seen = zip(
        row.input_ids[0, row.predict_from].tolist(),
        row.position_ids[0, row.predict_from].tolist(),
        row.targets.tolist(),
        strict=True,
    )
    assert list(seen) == [
        (example.input_ids[at], at, label)
        for example in examples
        for at, label in enumerate(example.labels[1:])
        if label != -100
    ]
    if common >= 8:
        assert row.input_ids.numel() <= sum(len(example.input_ids) for example in examples) - common * (
            len(tails) - 1
        )
