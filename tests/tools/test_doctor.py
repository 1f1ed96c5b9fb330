"""The doctor on a healthy machine, and on machines with one fault each."""

import functools
import json
import os
import shutil
import sys
from importlib import metadata

import bitsandbytes
import pytest
import torch

from qlora_dist.runtime.device import Device
from qlora_dist.tools import doctor
from tests.ranks import Job, command, free_port

CPU = Device(torch.device("cpu"), 0, 1)


def problems(outcome):
    report = json.loads(outcome.stdout)
    assert all(finding["fix"] for finding in report["findings"] if finding["level"] != "ok")
    errors = [finding for finding in report["findings"] if finding["level"] == "error"]
    assert report["ok"] == (not errors)
    return {finding["check"]: finding["message"] for finding in errors}


@pytest.fixture
def folders(tmp_path):
    return {"output_dir": tmp_path / "new/out", "cache_dir": tmp_path / "cache"}


@pytest.mark.slow
def test_a_healthy_machine_passes_and_is_left_as_it_was(folders, tmp_path):
    shown = command("doctor", **folders).succeeded().stdout
    assert f"torch {metadata.version('torch')}" in shown
    assert "ok       4-bit" in shown and shown.endswith("Ready to train.\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_ranks_agree_and_share_a_folder(folders, tmp_path):
    outcome = command("doctor", 3, json=True, **folders).succeeded()
    levels = {finding["check"]: finding["level"] for finding in json.loads(outcome.stdout)["findings"]}
    assert [levels[check] for check in ("agreement", "network", "shared_disk")] == ["ok"] * 3
    assert not list(tmp_path.iterdir())


def install_old_peft_on_rank_1(folder):
    if os.environ["RANK"] == "1":
        (folder / "peft-0.1.0.dist-info").mkdir()
        (folder / "peft-0.1.0.dist-info/METADATA").write_text("Name: peft\nVersion: 0.1.0\n")
        sys.path.insert(0, str(folder))


@pytest.mark.slow
def test_a_node_with_another_version_and_no_place_to_write_is_found(tmp_path):
    (tmp_path / "file").touch()
    nodes = [["--output_dir", tmp_path], ["--output_dir", tmp_path / "file/out"]]
    before = functools.partial(install_old_peft_on_rank_1, tmp_path)
    outcome = Job(["doctor", "--json", "--cache_dir", tmp_path], 2, nodes=nodes, before=before).wait()
    assert outcome.codes == [2, 2]
    found = problems(outcome)
    assert set(found) == {"versions", "agreement", "disk"}
    assert "peft is 0.1.0" in found["versions"]
    assert "differ in peft" in found["agreement"]
    assert "file/out" in found["disk"]


@pytest.mark.slow
def test_a_rank_that_never_comes_is_reported_with_the_local_findings(folders):
    alone = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    outcome = command("doctor", env=alone, json=True, timeout=1, **folders)
    assert outcome.codes == [2]
    assert "no answer in 1 s" in problems(outcome)["network"]
    assert '"4-bit"' in outcome.stdout


@pytest.mark.slow
def test_a_wrong_network_card_is_reported(folders):
    outcome = command("doctor", 2, env={"GLOO_SOCKET_IFNAME": "absent0"}, json=True, **folders)
    assert outcome.codes == [2, 2]
    assert "absent0" in problems(outcome)["network"]


def test_a_kernel_with_a_wrong_backward_pass_is_found(monkeypatch):
    assert doctor.check_four_bit(CPU).level == "ok"
    right = bitsandbytes.nn.Linear4bit.forward
    monkeypatch.setattr(
        bitsandbytes.nn.Linear4bit, "forward", lambda self, x: right(self, 2 * x - x.detach())
    )
    finding = doctor.check_four_bit(CPU)
    assert finding.level == "error" and "gradient is off" in finding.message


@pytest.mark.parametrize(
    ("free", "disk", "shared_memory"),
    [(2**20, "error", "warning"), (2**31, "warning", "ok"), (2**40, "ok", "ok")],
)
def test_little_room_is_reported(monkeypatch, tmp_path, free, disk, shared_memory):
    usage = shutil.disk_usage(tmp_path)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert doctor.check_disk(tmp_path, "the run", "--output_dir").level == disk
    assert [finding.level for finding in doctor.check_shared_memory()] == [shared_memory]
