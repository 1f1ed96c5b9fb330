"""The Triton kernels of --base_matmul int8: against the arithmetic in float64, and in whole runs."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F

from qlora_dist.kernels.int8 import Int8Matrix
from qlora_dist.kernels.registry import choose_int8_kernels
from qlora_dist.models.base_matmul import BaseMatmul
from qlora_dist.models.quant_formats import dense_weight, quantized_linear
from qlora_dist.models.quantize import SingleRankGroup, quantize
from tests import int8_reference, tiny
from tests.families import save_family
from tests.gpu import emulator
from tests.gpu.checks import assert_few_syncs, assert_same_run, assert_whole_fast_step, needs_deepspeed
from tests.gpu.devices import ARE_REAL, GPUs
from tests.sweeps import sweep

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

GPU = torch.device("cuda", 0)
INT8_LAUNCHES = {
    "_round_rows_kernel",
    "_round_weight_kernel",
    "_int8_matmul_kernel",
    "_gate_and_round_kernel",
    "_gate_backward_and_round_kernel",
}


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    return GPUs(tmp_path_factory, interpreting=True)


def assert_close(found, expected, tolerance):
    """For each row."""
    errors = (found.cpu().double() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < tolerance, errors.max()


def assert_rounded(found, values, *, is_weight=False):
    """A value that lies on a border may round either way."""
    assert_close(
        found.codes * found.scales[:, None], int8_reference.rounded(values.cpu(), is_weight=is_weight), 3e-3
    )


def rows_are_rounded(kernels, dtype):
    # The last is too wide for one tile.
    for width in (64, 1088, 16384 + 192):
        rows = torch.randn(3, width).to(GPU, dtype)
        assert_rounded(kernels.round_rows(rows), rows)
        rows[0], rows[1, -1], rows[2, :2] = 0, torch.nan, torch.inf
        codes, scales = kernels.round_rows(rows)
        assert not codes[0].any() and scales.isfinite().tolist() == [True, False, False]


def weights_are_rounded(kernels, dtype):
    values = torch.randn(128, 192) * torch.rand(128, 1)
    for kind in ("nf4", "fp4", None):
        packed = quantize(
            lambda *ends: values.view(-1)[slice(*ends)],
            values.shape,
            kind or "nf4",
            dtype,
            GPU,
            SingleRankGroup(),
        )
        layer = quantized_linear(*packed, None)
        dense = dense_weight(layer, dtype)
        weight = BaseMatmul(kernels).int8_layer(layer, dtype)
        if kind is None:
            weight = types.SimpleNamespace(dtype=dtype, dense=weight.dense, four_bit=lambda: None)
        for transposed in (False, True):
            first = kernels.round_weight(weight, transposed=transposed)
            assert_rounded(first, dense.T if transposed else dense, is_weight=True)
            again = kernels.round_weight(weight, transposed=transposed, known_scales=first.scales)
            assert torch.equal(again.codes, first.codes)


def products_are_exact(kernels, dtype):
    # Past a band of eight tiles, and with every side ending inside a tile.
    for tokens, channels, depth, rank in ((1, 64, 64, 0), (1100, 320, 192, 20), (130, 64, 256, 4)):
        rows, weight = (
            Int8Matrix(torch.randint(-127, 128, (it, depth)).to(GPU, torch.int8), torch.rand(it).to(GPU) / 99)
            for it in (tokens, channels)
        )
        left, right, plus = (
            torch.randn(it).to(GPU, dtype)
            for it in ((tokens, 3 + rank), (channels, rank), (tokens, channels))
        )
        thin = (left[:, 3:], right.T) if rank else None
        first, second = ((it.codes * it.scales[:, None]).cpu().double() for it in (rows, weight))
        expected = first @ second.T + left[:, 3:].cpu().double() @ right.T.cpu().double()
        assert_close(kernels.product(rows, weight, dtype, thin=thin), expected, 2e-3)
        assert_close(kernels.product(rows, weight, dtype, plus.clone(), thin), expected + plus.cpu(), 2e-3)


def gates_are_fused(kernels, dtype):
    for name, activate in (("silu", F.silu), ("gelu_tanh", functools.partial(F.gelu, approximate="tanh"))):
        gate, value, grad = (3 * torch.randn(3, 5, 320)).to(dtype)
        leaves = [it.double().requires_grad_() for it in (gate, value)]
        expected = activate(leaves[0]) * leaves[1]
        gate, value, on_gpu = (it.to(GPU) for it in (gate, value, grad))
        output, rounded = kernels.rounding_gate(name, gate).forward(gate, value)
        rounded_grads = kernels.rounding_gate(name, gate).backward(gate, value, on_gpu)
        assert torch.equal(on_gpu, output)
        exact = [expected.detach(), *torch.autograd.grad(expected, leaves, grad.double())]
        for found, codes, wanted in zip([output, gate, value], [rounded, *rounded_grads], exact, strict=True):
            assert_close(found, wanted, 2e-3)
            assert_rounded(codes, found)


def each_kernel_is_right(dtype):
    torch.manual_seed(0)
    kernels = choose_int8_kernels(GPU)
    assert kernels.is_accelerated
    for check in (rows_are_rounded, weights_are_rounded, products_are_exact, gates_are_fused):
        check(kernels, dtype)
    assert ARE_REAL or emulator.triton_driver.launched == INT8_LAUNCHES


@pytest.mark.parametrize(
    "gpu", sweep([emulator.H100, emulator.T4], usual=[emulator.H100]), ids=lambda it: it.name
)
def test_each_kernel_is_right(gpus, gpu):
    assert gpus.call(functools.partial(each_kernel_is_right, torch.float16), gpu=gpu) is None


def check_few_tokens():
    from qlora_dist.engine.checks import int8

    int8._CHECKED_TOKENS = 3


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, {}),
        pytest.param(2, {"strategy": "fsdp", "gradient_checkpointing": True}, marks=pytest.mark.exhaustive),
        pytest.param(2, {"strategy": "zero3"}, marks=[needs_deepspeed, pytest.mark.exhaustive]),
    ],
    ids=str,
)
def test_a_run_on_them_is_the_cpus_run(gpus, base, tmp_path, ranks, flags):
    # The interpreter takes tens of milliseconds for each row of each kernel.
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [it, 9, 40 + it, 7]} for it in (3, 4)])
    model = save_family(tmp_path / "model", "llama", num_key_value_heads=4, num_hidden_layers=1)
    short = {"dataset": rows, "eval_dataset": rows, "global_batch_size": 2, "max_steps": 4}
    short |= {"save_steps": 4, "eval_steps": 4}
    flags = base | short | flags | {"base_model": model, "dtype": "float16", "base_matmul": "int8"}
    outcome = gpus.train(ranks, fault=check_few_tokens, **flags).succeeded()
    assert_whole_fast_step(outcome)
    assert outcome.result["base_matmul"] == "int8" and "no kernel for int8" not in outcome.console
    assert_same_run(outcome, gpus.train_on_cpu(**flags | {"strategy": "auto"}))
    if flags.get("strategy") != "zero3":
        assert_few_syncs(outcome)


def test_a_gpu_with_no_kernel_goes_on_with_an_int8_run_and_says_so(tmp_path_factory, base):
    gpus, flags = GPUs(tmp_path_factory), base | {"dtype": "float16", "max_steps": 2, "base_matmul": "int8"}
    if ARE_REAL:
        pytest.skip("a real GPU has Triton")
    outcome = gpus.train(**flags).succeeded()
    assert "no kernel for int8" in outcome.console
    assert_same_run(outcome, gpus.train_on_cpu(**flags))
