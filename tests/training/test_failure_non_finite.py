"""Updates that aren't finite: skipped by all ranks, counted, and the end of the run if they keep coming."""

import functools
import itertools
import json

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests import reference as plain
from tests.ranks import train
from tests.runtime import faults
from tests.runtime.outcomes import assert_stopped
from tests.sweeps import sweep

pytestmark = pytest.mark.slow


def train_plainly_without(flags, skipped):
    numbers = itertools.count(1)

    def skip(optimizer, *_):
        if next(numbers) in skipped:
            optimizer.zero_grad()

    with register_optimizer_step_pre_hook(skip):
        return plain.train_plainly(flags)


def without(values, skipped):
    return [value for number, value in enumerate(values, start=1) if number not in skipped]


def gaps(values):
    return {number for number, value in enumerate(values, start=1) if value is None}


@pytest.fixture(scope="module")
def plainly_without(base):
    return functools.cache(lambda *skipped: train_plainly_without(base, skipped))


@pytest.mark.parametrize("strategy", sweep(["ddp", "fsdp", "zero2", "zero3"], usual=["fsdp", "zero3"]))
def test_a_nan_on_one_rank_is_skipped_by_all(base, plainly_without, tmp_path, strategy):
    nan = faults.on_rank(1, faults.in_update(3, faults.spoil_next_loss()))
    outcome = train(tmp_path, 2, **base, strategy=strategy, before=nan).succeeded()
    expected = plainly_without(3)
    for name, values in {"loss": expected.losses, "grad_norm": expected.grad_norms}.items():
        assert gaps(outcome.column(name)) == {3}
        assert without(outcome.column(name), {3}) == pytest.approx(without(values, {3}), abs=1e-4)
    assert outcome.result["eval_loss"] == pytest.approx(expected.eval_loss, abs=1e-4)
    assert outcome.result["skipped_updates"] == 1
    assert "Update 3 has a non-finite gradient" in outcome.console


@pytest.mark.parametrize(("max_steps", "last"), [(20, 7), (4, 4)])
def test_several_in_a_row_fail_the_run(base, tmp_path, max_steps, last):
    outcome = train(tmp_path, **{**base, "max_steps": max_steps, "learning_rate": 1e30})
    assert outcome.codes == [4], outcome.console
    assert (outcome.result["status"], outcome.result["steps"]) == ("diverged", last)
    assert outcome.column("grad_norm")[2:] == [None] * (last - 2)
    assert not outcome.weights


# The tiny model's gradients overflow from about 2**19.
HIGH_SCALE = faults.assign("qlora_dist.engine.optimizer", "_INITIAL_LOSS_SCALE", 2.0**20)


def check_float16(outcome, plainly_without):
    norms = outcome.succeeded().column("grad_norm")
    skipped = gaps(norms)
    assert 1 in skipped and len(skipped) <= 3
    assert outcome.result["skipped_updates"] == len(skipped)
    manifest = json.loads((outcome.folder / "checkpoint-6" / "checkpoint.json").read_text())
    assert manifest["progress"]["loss_scale"] == 2.0 ** (20 - len(skipped))
    in_float32 = plainly_without(*sorted(skipped))
    assert without(norms, skipped) == pytest.approx(without(in_float32.grad_norms, skipped), rel=1e-2)
    assert outcome.column("loss") == pytest.approx(in_float32.losses, abs=1e-2)


@pytest.mark.parametrize("strategy", sweep(["fsdp", "zero2", "zero3"], usual=["fsdp"]))
def test_float16_shrinks_its_scale_until_it_follows_float32(base, plainly_without, tmp_path, strategy):
    outcome = train(tmp_path, 2, **{**base, "dtype": "float16"}, strategy=strategy, before=HIGH_SCALE)
    check_float16(outcome, plainly_without)


def test_the_scale_survives_a_resume(base, plainly_without, tmp_path):
    flags = {**base, "dtype": "float16"}
    stopped = train(tmp_path, **flags, before=faults.together(HIGH_SCALE, faults.stop_in_update(2)))
    assert_stopped(stopped, "SIGTERM", 1)
    check_float16(train(tmp_path, **flags), plainly_without)
