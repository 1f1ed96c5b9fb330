"""What is decided from a device's kind. This is our logic alone: it proves nothing about the hardware."""

import dataclasses

import pytest
import torch

from qlora_dist.config.settings import Settings
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.optimizer import plan_optimizer
from qlora_dist.engine.resolve import resolve_training_settings
from qlora_dist.errors import InputError
from qlora_dist.runtime.device import Device

GAUDI = Device(torch.device("hpu"), count=8, ranks_per_device=1)


def optimizer_on(device, optim):
    settings = Settings.from_flat({"base_model": "m", "dataset": "d", "optim": optim})
    return plan_optimizer(settings, device)


def test_gaudi_refuses_a_paged_optimizer_and_names_the_replacement():
    with pytest.raises(InputError, match="--optim adamw_torch"):
        optimizer_on(GAUDI, "paged_adamw_32bit")


def test_gaudi_refuses_to_compile(llama):
    settings = Settings.from_flat({"base_model": str(llama), "dataset": "d", "compile": True})
    ranks = dataclasses.replace(Ranks.alone(), device=GAUDI)
    with pytest.raises(InputError, match="Remove --compile"):
        resolve_training_settings(settings, None, ranks)


def fill_in_on_gpu(monkeypatch, capability, **flags):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(Device, "has_native_bfloat16", capability >= (8, 0))
    ranks = dataclasses.replace(
        Ranks.alone(), device=Device(torch.device("cuda"), count=1, ranks_per_device=1)
    )
    resolve_training_settings(Settings.from_flat({"dataset": "d", **flags}), None, ranks)


@pytest.mark.parametrize("mode", ["int8_mixed", "bitnet"])
def test_int8_products_are_refused_before_ampere(monkeypatch, llama, mode):
    flags = {"base_model": str(llama), "lora_r": 0, "quantized_training": mode}
    fill_in_on_gpu(monkeypatch, (8, 0), **flags)
    with pytest.raises(InputError, match="needs Ampere"):
        fill_in_on_gpu(monkeypatch, (7, 5), **flags)


def test_bfloat16_before_ampere_is_said_to_need_more_memory_than_planned(monkeypatch, caplog, llama):
    fill_in_on_gpu(monkeypatch, (7, 5), base_model=str(llama), dtype="bfloat16")
    assert "The memory plan doesn't count that" in caplog.text


def test_gaudi_takes_the_unfused_adamw(tmp_path):
    assert optimizer_on(GAUDI, "adamw_torch_fused").arguments["fused"] is False


@pytest.mark.parametrize(
    ("kind", "ranks_per_device", "backend"),
    [
        ("cpu", 4, "gloo"),
        ("cuda", 1, "cpu:gloo,cuda:nccl"),
        ("cuda", 2, "gloo"),
        ("xpu", 1, "cpu:gloo,xpu:xccl"),
        ("hpu", 1, "cpu:gloo,hpu:hccl"),
    ],
)
def test_the_back_end(kind, ranks_per_device, backend):
    assert Device(torch.device(kind), count=1, ranks_per_device=ranks_per_device).backend == backend


@pytest.mark.parametrize(("kind", "dtype"), [("cuda", "float16"), ("cpu", "float32")])
def test_the_type_without_native_bfloat16(monkeypatch, kind, dtype):
    monkeypatch.setattr(Device, "has_native_bfloat16", False)
    assert Device(torch.device(kind), count=1, ranks_per_device=1).fastest_dtype == dtype
