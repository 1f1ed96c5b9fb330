"""Recurrent layers on a CPU, with GPU kernels installed."""

import inspect
import sys
import types

import pytest
import torch
from transformers import AutoConfig
from transformers.integrations import hub_kernels
from transformers.models.qwen3_5 import modeling_qwen3_5

from qlora_dist.engine.checks.kernels import find_kernel_faults, find_kv_cache_fault
from qlora_dist.engine.checks.small_model import CPU
from tests.engine.test_probe import ON_A_CPU, small_copy
from tests.families import FAMILIES

NAMES = ("causal_conv1d_fn", "causal_conv1d_update")


def needs_cuda(*_):
    raise RuntimeError("Expected x.is_cuda() to be true")


@pytest.fixture
def installed(monkeypatch):
    """transformers' own decorator binds the kernels, without the list of devices that its later releases have."""
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    monkeypatch.setitem(sys.modules, "cuda_only", types.SimpleNamespace(**dict.fromkeys(NAMES, needs_cuda)))
    for name in NAMES:
        function = getattr(modeling_qwen3_5, name)
        if isinstance(function, torch.nn.Module):
            function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
        bind = hub_kernels.use_kernel_func_from_hub_with_fallback(name, "cuda_only")
        monkeypatch.setattr(modeling_qwen3_5, name, bind(inspect.unwrap(function)))
    with pytest.raises(RuntimeError, match="is_cuda"):
        modeling_qwen3_5.causal_conv1d_fn(torch.zeros(1))
    return [getattr(modeling_qwen3_5, name) for name in NAMES]


def test_a_hybrid_keeps_the_fast_path_and_the_gpu_keeps_its_kernels(installed):
    model_type, fields = FAMILIES["hybrid"]
    copy = small_copy(AutoConfig.for_model(model_type, **fields))
    assert set(find_kernel_faults(copy, ON_A_CPU, CPU, torch.float32)) <= {"the prefix tree"}
    assert find_kv_cache_fault(copy, frozenset()) is None
    assert [getattr(modeling_qwen3_5, name) for name in NAMES] == installed
