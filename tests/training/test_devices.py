"""What is decided from a device's kind. This is our logic alone: it proves nothing about the hardware."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from qlora_dist.config.settings import Settings
from qlora_dist.errors import InputError
from qlora_dist.runtime.device import Device
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.training.cadence import Cadence
from qlora_dist.training.optimizer import plan_optimizer
from qlora_dist.training.start.defaults import fill_in_settings
from qlora_dist.training.trackers import describe_run

GAUDI = Device(torch.device("hpu"), count=8, sharers=1)


def optimizer_on(device, optim, tmp_path):
    settings = Settings.from_flat({"base_model": "m", "dataset": "d", "optim": optim})
    cadence = Cadence.of(settings, 5, has_eval=False)
    return plan_optimizer(
        settings, describe_run(settings, cadence, 0, tmp_path, device.torch), cadence, device
    )


def test_gaudi_refuses_a_paged_optimizer_and_names_the_replacement(tmp_path):
    with pytest.raises(InputError, match="--optim adamw_torch"):
        optimizer_on(GAUDI, "paged_adamw_32bit", tmp_path)


def test_gaudi_refuses_to_compile(llama):
    settings = Settings.from_flat({"base_model": str(llama), "dataset": "d", "compile": True})
    ranks = dataclasses.replace(Ranks.alone(), device=GAUDI)
    with pytest.raises(InputError, match="Remove --compile"):
        fill_in_settings(settings, SimpleNamespace(record=None), None, ranks)


def test_gaudi_takes_the_unfused_adamw(tmp_path):
    assert optimizer_on(GAUDI, "adamw_torch_fused", tmp_path).arguments["fused"] is False


@pytest.mark.parametrize(
    ("kind", "sharers", "backend"),
    [
        ("cpu", 4, "gloo"),
        ("cuda", 1, "cpu:gloo,cuda:nccl"),
        ("cuda", 2, "gloo"),
        ("xpu", 1, "cpu:gloo,xpu:xccl"),
        ("hpu", 1, "cpu:gloo,hpu:hccl"),
    ],
)
def test_the_back_end(kind, sharers, backend):
    assert Device(torch.device(kind), count=1, sharers=sharers).backend == backend


@pytest.mark.parametrize(("kind", "dtype"), [("cuda", "float16"), ("cpu", "float32")])
def test_the_type_without_native_bfloat16(monkeypatch, kind, dtype):
    monkeypatch.setattr(Device, "has_native_bfloat16", False)
    assert Device(torch.device(kind), count=1, sharers=1).fastest_dtype == dtype
