"""Checkpoints as the hub ships them, on a GPU."""

import pytest

from tests.distributed.test_todays_checkpoints import NAMES, assert_comes_back_intact, flags_for
from tests.gpu.checks import SYNCS_IN_AN_UPDATE, TOLERANCES, assert_whole_fast_step
from tests.hub_layouts import WRAPPERS
from tests.sweeps import sweep

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("name", sweep(NAMES, usual=["qwen3_5"]))
def test_it_trains_in_bfloat16_and_comes_back_intact(gpus, base, tmp_path, name):
    flags = {**flags_for(base, tmp_path, name), "dtype": "bfloat16", "learning_rate": 1e-2}
    # In bfloat16 a near tie sends the odd token to another expert. Among few rows, one such token would show.
    flags |= {"eval_dataset": base["dataset"]}
    outcome = gpus.train(**flags, merge=True).succeeded()
    assert_whole_fast_step(outcome)
    if name in WRAPPERS:
        assert outcome.events.syncs(2).total() == SYNCS_IN_AN_UPDATE, outcome.events.syncs(2)
    assert_comes_back_intact(outcome, flags, name, TOLERANCES["bfloat16"][0])
