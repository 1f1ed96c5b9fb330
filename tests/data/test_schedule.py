import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from qlora_dist.data.batch import GlobalBatchSampler, MicroBatchLimit, split_into_micro_batches

seeded = settings(derandomize=True, max_examples=150, deadline=None)
lengths = st.lists(st.integers(2, 64), min_size=1, max_size=60).map(np.array)
limits = st.builds(MicroBatchLimit, st.integers(64, 300), st.none() | st.integers(1, 5), st.booleans())


@seeded
@given(lengths, st.integers(1, 20), st.integers(1, 9), limits, st.booleans(), st.integers(0, 2))
def test_an_epoch_uses_each_example_once_on_any_number_of_ranks(lengths, size, ranks, limit, packs, epoch):
    schedule = GlobalBatchSampler(lengths, size, seed=3, pack_to=64 if packs else None)
    used = []
    for step in range(epoch * schedule.steps_per_epoch, (epoch + 1) * schedule.steps_per_epoch):
        examples = schedule.examples(step)
        by_rank = split_into_micro_batches([[np.zeros(length)] for length in lengths[examples]], ranks, limit)
        assert len(by_rank) == ranks and len({len(parts) for parts in by_rank}) == 1
        for part in (part for parts in by_rank for part in parts if part):
            sizes = [lengths[examples[position]] for position in part]
            assert (len(sizes) * max(sizes) if limit.padded else sum(sizes)) <= limit.tokens
            assert len(part) <= (limit.examples or len(part))
            used += [examples[position] for position in part]
    assert sorted(used) == list(range(len(lengths)))


def test_the_seed_and_the_epoch_change_the_order_and_nothing_else_does():
    def order(seed, step):
        return GlobalBatchSampler(np.full(30, 5), 30, seed).examples(step)

    assert order(1, 0) == order(1, 0) != order(2, 0)
    assert order(1, 0) != order(1, 1)
