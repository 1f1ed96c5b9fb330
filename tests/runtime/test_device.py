"""When a machine on which torch finds no GPU may use its CPU."""

import os

import pytest
import torch

from qlora_dist.errors import ExplainedError
from qlora_dist.runtime import device
from qlora_dist.runtime.device import claim_device


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """With a GPU's file in /dev, and a CUDA build of torch."""
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(device, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def test_a_gpu_that_is_there_must_start(machine):
    with pytest.raises(ExplainedError, match=r"(?s)GPU fails to start.*CUDA_VISIBLE_DEVICES= \(empty\)"):
        claim_device(0, 1)


def test_so_must_one_that_slurm_has_given(machine, monkeypatch):
    (machine / "nvidia0").unlink()
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    with pytest.raises(ExplainedError, match="GPU fails to start"):
        claim_device(0, 1)


@pytest.mark.parametrize("value", ["", "-1", "NoDevFiles"])
def test_hiding_the_gpus_asks_for_the_cpu(machine, monkeypatch, caplog, value):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert claim_device(0, 1).is_cpu and not caplog.text


def test_a_machine_with_no_gpu_takes_its_cpu_whatever_a_script_exports(machine, monkeypatch):
    (machine / "nvidia0").unlink()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert claim_device(0, 1).is_cpu


def test_so_does_a_job_that_is_denied_the_gpus_of_its_node(machine, monkeypatch):
    def deny(*_):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", deny)
        assert claim_device(0, 1).is_cpu


def test_a_torch_without_cuda_takes_the_cpu_and_says_so(machine, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert claim_device(0, 1).is_cpu and "was built without CUDA" in caplog.text


def test_gaudis_bridge_that_refuses_this_torch_is_explained(tmp_path, monkeypatch):
    (tmp_path / "habana_frameworks.py").write_text("assert False, 'compiled for another PyTorch'")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ExplainedError, match=r"(?s)compiled for another PyTorch.*never run on Gaudi"):
        claim_device(0, 1)


def test_a_kind_of_device_that_has_never_run_is_announced(machine, monkeypatch, caplog):
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 1)
    monkeypatch.setattr(device, "start_gpu", lambda _: None)
    assert claim_device(0, 1).type == "xpu" and "has never run on an Intel GPU" in caplog.text
