import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from qlora_dist.data.batch import pack_best_fit


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=80).map(np.array), st.integers(0, 5))
def test_packing_keeps_every_token_once(lengths, seed):
    rows = pack_best_fit(lengths, 50, seed)
    assert sorted(example for row in rows for example in row) == list(range(len(lengths)))
    loads = sorted(lengths[row].sum() for row in rows)
    assert loads[-1] <= 50
    assert len(loads) == 1 or loads[0] + loads[1] > 50


def test_rows_are_nearly_full():
    lengths = np.random.default_rng(0).integers(20, 400, 2000)
    assert lengths.sum() / (1024 * len(pack_best_fit(lengths, 1024, 0))) > 0.98
