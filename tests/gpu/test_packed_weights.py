"""Packed codes and scales are no floats, and must arrive whole however a layout moves them."""

import functools
import itertools

import pytest

from tests.gpu.checks import assert_same_run, assert_whole_fast_step, needs_deepspeed
from tests.gpu.emulator import H100, T4
from tests.sweeps import sweep

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

GPUS = {"bfloat16": H100, "float16": T4}
STRATEGIES = ["single", "ddp", "fsdp", "hsdp", "fsdp1", "zero1", "zero2", "zero3"]
OFFLOADING = ["fsdp", "hsdp", "zero1", "zero2", "zero3"]
LAYOUTS = [*((it, False) for it in STRATEGIES), *((it, True) for it in OFFLOADING)]
CASES = [
    (quantization, dtype, *layout)
    for quantization, dtype, layout in itertools.product(["nf4", "fp4", "int8"], GPUS, LAYOUTS)
]
# tests/gpu/test_layouts.py has NF4 under each strategy.
USUAL = [("fp4", "float16", "fsdp", True), ("int8", "bfloat16", "fsdp", False)]


@pytest.fixture(scope="module")
def flags_for(base):
    return lambda quantization, dtype: (
        base | {"quantization": quantization, "dtype": dtype, "max_steps": 2, "warmup_steps": 0}
    )


@pytest.fixture(scope="module")
def expected(gpus, flags_for):
    return functools.cache(lambda *key: gpus.train_on_cpu(**flags_for(*key)))


@needs_deepspeed
@pytest.mark.parametrize(("quantization", "dtype", "strategy", "offload"), sweep(CASES, USUAL))
def test_a_layout_trains_against_the_base_of_the_cpu(
    gpus, flags_for, expected, quantization, dtype, strategy, offload
):
    ranks = {"single": 1, "hsdp": 4}.get(strategy, 2)
    layout = {"strategy": strategy.replace("single", "auto"), "offload": offload}
    outcome = gpus.train(ranks, gpu=GPUS[dtype], **flags_for(quantization, dtype), **layout).succeeded()
    on_cpu = expected(quantization, dtype)
    assert_whole_fast_step(outcome)
    assert_same_run(outcome, on_cpu)
    assert outcome.result["strategy"] == strategy
    share = outcome.result["ranks"][0]["base_weight_bytes"] / on_cpu.result["ranks"][0]["base_weight_bytes"]
    assert share == pytest.approx(0.5 if strategy in ("fsdp", "hsdp", "fsdp1", "zero3") else 1, abs=0.05)
