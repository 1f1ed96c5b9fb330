"""A script may train several times, though DeepSpeed keeps state of the first run's process group."""

import pytest

import qlora_dist
from tests.engine.loops import run_script
from tests.gpu.checks import needs_deepspeed


def train_twice(flags, folder):
    results = [qlora_dist.finetune(output_dir=folder / it, strategy=it, **flags) for it in ("zero2", "zero3")]
    return [(it.strategy, it.train_loss) for it in results]


@pytest.mark.exhaustive
@pytest.mark.slow
@needs_deepspeed
def test_a_second_run_in_the_same_processes_gives_the_same(base, tmp_path):
    _, [(first, second), _] = run_script(train_twice, 2, base | {"max_steps": 2}, tmp_path)
    assert (first[0], second[0]) == ("zero2", "zero3") and first[1] == pytest.approx(second[1], abs=1e-5)
