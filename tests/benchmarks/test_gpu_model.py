"""The model of the GPU step counts what the real code launches."""

import importlib.util
import json
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu_model.costs import LARGE_PRODUCTS, launches_of
from tests.gpu.emulator.servers import require_emulator


def test_a_product_is_bound_by_its_arithmetic_and_a_sum_by_its_bytes():
    square = torch.empty(8192, 8192, dtype=torch.bfloat16, device="meta")
    (product,) = launches_of(torch.ops.aten.mm.default, (square, square), {}, square)
    (added,) = launches_of(torch.ops.aten.add.Tensor, (square, square[0].expand(8192, -1)), {}, square)
    assert (product.part, product.seconds) == (LARGE_PRODUCTS, 2 * 8192**3 / 650e12)
    assert added.seconds == (2 * square.nbytes + square[0].nbytes) / 2.8e12


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("liger_kernel") is None, reason="Liger isn't installed")
def test_at_full_size_the_step_stays_within_its_launches():
    require_emulator()
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu_model", "--json"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    int8, ours, trl = (json.loads(done.stdout)[name] for name in ("ours", "ours_exact", "trl"))
    # By hand: 4 x 7.5e9 weights x 8,192 tokens, less the first block's input gradient, and causal attention.
    unavoidable = ours["milliseconds"] - ours["milliseconds_outside_products_and_attention"]
    assert unavoidable == pytest.approx(378 + 12, rel=0.01)
    assert ours["launches"] <= 3500 and ours["milliseconds"] <= 515
    assert all(0 < ours[name] < trl[name] for name in ours)
    # Of the 378 ms, the LM head's 26.5 stay in bfloat16.
    in_products = int8["milliseconds"] - int8["milliseconds_outside_products_and_attention"]
    assert in_products == pytest.approx(351.5 / 1.52 + 26.5 + 12, rel=0.01)
    assert int8["milliseconds"] <= 370 and int8["peak_bytes"] <= 1.01 * ours["peak_bytes"]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(importlib.util.find_spec("liger_kernel") is None, reason="Liger isn't installed")
def test_decoding_reads_the_weights_and_the_keys_once_and_launches_little():
    require_emulator()
    command = [sys.executable, "-m", "benchmarks.gpu_model", "--decoding", "--json", "--blocks", "2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    steps = json.loads(done.stdout)
    one, many = (steps["dense, CUDA graphs"][rows] for rows in ("1", "256"))
    # By hand: two blocks and the LM head in bfloat16, and 512 tokens of 8 KV heads of 128 in each block.
    assert one["parts"]["the weights' products"] == pytest.approx(2 * (2 * 218e6 + 525e6) / 2.8e9, rel=0.02)
    assert many["parts"]["attention"] == pytest.approx(256 * 512 * 2 * 4096 / 2.8e9, rel=0.02)
    assert one["host_launches"] <= 35 < steps["dense, eager"]["1"]["host_launches"]
