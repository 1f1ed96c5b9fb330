"""Liger's kernels and flex attention: against their plain twins, in whole runs, and compiled for five GPUs."""

import functools
import importlib.util
import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig

from qlora_dist.engine.checks.kernels import compare_kernel_to_reference
from qlora_dist.kernels.registry import LIGER_KERNELS, Kernel
from qlora_dist.models.skeleton import build_empty_model
from tests.families import FAMILIES, save_family
from tests.gpu import emulator
from tests.gpu.checks import assert_few_syncs, assert_same_run, assert_whole_fast_step, needs_deepspeed
from tests.gpu.devices import ARE_REAL, GPUs
from tests.gpu.test_int8 import INT8_LAUNCHES

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("liger_kernel") is None, reason="Liger isn't installed"),
]

ALL_LAUNCHES = {
    "_swiglu_forward_kernel",
    "_swiglu_backward_kernel",
    "_geglu_tanh_forward_kernel",
    "_geglu_tanh_backward_kernel",
    "_fused_add_rms_norm_forward_kernel",
    "_fused_add_rms_norm_backward_kernel",
    "_rms_norm_forward_kernel",
    "_rms_norm_backward_kernel",
    "_triton_rope",
    "liger_cross_entropy_kernel",
}
# For 32,768 narrow rows, which are too many to interpret.
BLOCK_LAUNCHES = {"_block_rms_norm_forward_kernel", "_block_rms_norm_backward_kernel"}
DECODING_LAUNCHES = {"_paged_attention_kernel", "_join_splits_kernel"}


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    return GPUs(tmp_path_factory, interpreting=True)


@pytest.fixture(scope="module")
def short(base):
    """The interpreter takes milliseconds for each row of each kernel."""
    flags = {**base, "dtype": "float16", "global_batch_size": 2, "max_steps": 3, "warmup_steps": 0}
    del flags["per_device_batch_size"]
    return flags


def each_kernel_equals_its_twin(dtype, tolerance):
    odd_sizes = {"hidden_size": 264, "intermediate_size": 200, "num_attention_heads": 6, "vocab_size": 40_003}
    for family in ("llama", "gemma2"):
        model_type, fields = FAMILIES[family]
        bare = build_empty_model(AutoConfig.for_model(model_type, **fields | odd_sizes), dtype)
        for kernel in LIGER_KERNELS | ({Kernel.FLEX_ATTENTION} if family == "gemma2" else set()):
            pairs = list(compare_kernel_to_reference(kernel, bare, torch.device("cuda", 0), dtype))
            assert pairs, kernel
            for found, expected in pairs:
                assert (found - expected).norm() <= tolerance * expected.norm(), kernel
    assert ARE_REAL or emulator.triton_driver.launched == ALL_LAUNCHES


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3)], ids=str)
def test_each_kernel_equals_its_twin(gpus, dtype, tolerance):
    assert gpus.call(functools.partial(each_kernel_equals_its_twin, dtype, tolerance)) is None


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "ranks", "flags"),
    [
        ("qwen3", 1, {"train_tokens": "<|im_end|>"}),
        pytest.param(
            "qwen3", 2, {"strategy": "fsdp", "gradient_checkpointing": True}, marks=pytest.mark.exhaustive
        ),
        pytest.param(
            "qwen3", 2, {"sequence_parallel": 2, "offload_activations": True}, marks=pytest.mark.exhaustive
        ),
        pytest.param("gemma2", 1, {}, marks=pytest.mark.exhaustive),
        pytest.param("llama", 2, {"strategy": "zero3"}, marks=[needs_deepspeed, pytest.mark.exhaustive]),
        pytest.param("llama", 1, {"lora_r": 0, "learning_rate": 1e-3}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_run_on_them_is_the_cpus_run(gpus, short, tmp_path, family, ranks, flags):
    # The start-up check would try a narrower Gemma's norms on 32,768 rows.
    wide = {"hidden_size": 264} if family == "gemma2" else {}
    flags = {**short, **flags, "base_model": save_family(tmp_path, family, **wide)}
    outcome = gpus.train(ranks, **flags).succeeded()
    assert_whole_fast_step(outcome)
    assert "Running without" not in outcome.console
    assert_same_run(outcome, gpus.train_on_cpu(**flags | {"strategy": "auto", "sequence_parallel": 1}))
    if flags.get("strategy") != "zero3":
        assert_few_syncs(outcome)


def break_two_kernels():
    """The rotary step everywhere, and the gate only at a width that the small copy doesn't have."""
    from qlora_dist.kernels import liger

    rotate, forward = liger.apply_rotary_qk, liger.LigerGatedActivation.forward
    liger.apply_rotary_qk = lambda query, key, cos, sin: rotate(query, key, cos, -sin)
    liger.LigerGatedActivation.forward = lambda self, gate, value: (
        forward(self, gate, value) * (1 + (gate.shape[1] == 392))
    )


@pytest.mark.exhaustive
def test_the_start_up_check_switches_a_wrong_kernel_off(gpus, short, tmp_path):
    flags = {**short, "base_model": save_family(tmp_path, "llama", intermediate_size=392), "max_steps": 2}
    outcome = gpus.train(fault=break_two_kernels, **flags).succeeded()
    assert outcome.console.count("Switched off") == 2
    assert f"Switched off {Kernel.LIGER_ROTARY}, on all ranks: in float16" in outcome.console
    assert f"Switched off {Kernel.LIGER_GATE}, on all ranks: at the model's own size" in outcome.console
    assert_same_run(outcome, gpus.train_on_cpu(**flags))


def hide_liger_on_the_second_rank():
    import os

    if os.environ["RANK"] == "1":
        sys.modules["liger_kernel"] = None


@pytest.mark.exhaustive
def test_if_one_rank_lacks_liger_all_go_without_and_say_how_to_get_it(gpus, short):
    outcome = gpus.train(2, fault=hide_liger_on_the_second_rank, **short).succeeded()
    assert_whole_fast_step(outcome)
    assert outcome.console.count("Running without Liger's") == 1 and "pip install" in outcome.console


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "targets",
    [["sm90", "gfx942"], pytest.param(["sm75", "sm80", "sm89"], marks=pytest.mark.exhaustive)],
    ids=str,
)
def test_every_launch_compiles(targets):
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", *targets]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for target in targets:
        sizes = json.loads(done.stdout)[target]
        assert (
            sizes.keys() == ALL_LAUNCHES | BLOCK_LAUNCHES | DECODING_LAUNCHES | INT8_LAUNCHES
            and min(sizes.values()) > 1000
        )
