"""Real elastic agents on hosts that share no disk, while nodes leave and join."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch.distributed import TCPStore
from torch.distributed.run import parse_args

from qlora_dist.distributed import ranks
from qlora_dist.runtime import launch
from qlora_dist.runtime.elastic import ElasticJob
from tests.launch.network import two_hosts
from tests.launch.scripts import AWKWARD, LAUNCH, REQUIRED, Script, StandIn, ended
from tests.ranks import as_argv, free_port, train
from tests.runtime import faults
from tests.runtime.outcomes import assert_stopped

pytestmark = pytest.mark.slow

ELASTIC = LAUNCH / "elastic.sh"
# The defaults are for real networks, and would only make these tests wait.
QUICK = "last_call_timeout=8,keep_alive_interval=2,read_timeout=10"


class Fleet:
    """Three hosts, of which `head` keeps the rendezvous."""

    def __init__(self, network):
        self.network, self.records = network, network.folder / "records"
        self.records.mkdir()
        self.rendezvous = Script(*network.on("head"), ELASTIC, "rendezvous")
        self.rendezvous.wait_until(lambda: "listens on port 29400" in self.rendezvous.console)

    def output(self, host):
        return (self.network.private if host == "head" else self.network.disk(host)) / "out"

    def flags(self, flags):
        private = self.network.private
        return as_argv(**flags | {"output_dir": private / "out", "cache_dir": private / "cache"})

    def holding(self, steps):
        program = self.network.folder / "held-rank"
        program.write_text(f"#!{sys.executable}\n{Path(__file__).with_name('held_rank.py').read_text()}")
        program.chmod(0o755)
        return {"PYTHON_EXEC": program, "HOLD": json.dumps(steps), "RECORDS": self.records}

    def start(self, host, *command, **env):
        job = {"RENDEZVOUS": "head", "JOB_ID": "job", "RDZV_CONF": QUICK, "NPROC_PER_NODE": 1}
        return Script(*self.network.on(host), *command, **job | env, TMPDIR=self.network.private)

    def wait_for_hold(self, node, world_size):
        node.wait_until((self.records / f"held-{world_size}").exists)

    def starts(self, rank=0):
        found = [json.loads(path.read_text()) for path in sorted(self.records.glob("*.json"))]
        return [start for start in found if rank in (None, start["rank"])]

    def destroy(self, host, node):
        kill(node)
        for path in self.network.disk(host).iterdir():
            shutil.rmtree(path)


def kill(node):
    processes = psutil.Process(node.process.pid).children(recursive=True)
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)
    node.process.kill()
    node.process.wait()


@pytest.fixture
def fleet(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("net")) as network:
        yield Fleet(network)


@pytest.fixture(scope="module")
def run(base):
    return base | {"max_steps": 12, "global_batch_size": 4, "save_steps": 2}


@pytest.fixture(scope="module")
def unbroken(run, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), **run).succeeded()


def assert_same_losses(folder, unbroken):
    outcome = ended(folder)
    assert outcome.column("step") == unbroken.column("step") and len(unbroken.column("loss")) == 12
    for column in ("loss", "eval_loss"):
        assert outcome.column(column) == pytest.approx(unbroken.column(column), abs=1e-5, rel=0)
    assert unbroken.weights
    torch.testing.assert_close(outcome.weights, unbroken.weights, rtol=0, atol=1e-4)


@pytest.mark.exhaustive
def test_two_nodes_then_one_without_rank_0_then_three_give_the_unbroken_run(fleet, run, unbroken):
    # The global batch size of 4 follows from the first two ranks.
    flags = fleet.flags(run | {"global_batch_size": None, "resume": "never", "time_limit": "1h"})
    env = fleet.holding({2: 5, 1: 7}) | {"NNODES": "1:3"}

    def start(host):
        return fleet.start(host, ELASTIC, "fsdp", *flags, **env)

    first, second = start("node1"), start("node2")
    fleet.wait_for_hold(second, 2)
    fleet.destroy("node1", first)
    fleet.wait_for_hold(second, 1)
    # One comes with an empty disk, and one with a finished run, which --resume never has yet to move aside.
    shutil.copytree(unbroken.folder, fleet.output("head"))
    for node in [start("node1"), start("head"), second]:
        assert "Traceback" not in node.exits_with(0).console

    leaders = fleet.starts()
    assert [it["layout"] for it in leaders] == [[0, "fsdp", 2], [4, "single", 1], [7, "fsdp", 3]]
    assert [it["host"] for it in leaders] == ["node1", "node2", "node1"]
    halved, whole, third = (it["base_bytes"] for it in leaders)
    assert (halved / whole, third / whole) == pytest.approx((1 / 2, 1 / 3), abs=0.05)
    ranks = fleet.starts(None)
    assert len(ranks) == 6 and len({it["launch_id"] for it in ranks}) == 1
    assert len({it["deadline"] for it in ranks[2:]}) == 1, "the time limit began anew"
    for host in ("node1", "node2", "head"):
        assert_same_losses(fleet.output(host), unbroken)
        assert len(list(fleet.output(host).glob("earlier-run-*"))) == (host == "head")
    assert ended(fleet.output("head") / "earlier-run-1").result == unbroken.result


@pytest.mark.exhaustive
@pytest.mark.parametrize("lost", ["node1", "node2"])
def test_the_others_go_on_when_a_node_falls_silent(fleet, run, unbroken, lost):
    flags = fleet.flags(run | {"hang_minutes": 4, "shard_group_size": 2})
    env = fleet.holding({2: 5}) | {"NNODES": "1:2"}
    nodes = {host: fleet.start(host, ELASTIC, "hsdp", *flags, **env) for host in ("node1", "node2")}
    gone = nodes.pop(lost)
    [(host, survivor)] = nodes.items()
    fleet.wait_for_hold(survivor, 2)
    subprocess.run([*fleet.network.on(lost), "ip", "link", "set", "eth0", "down"], check=True)
    fleet.destroy(lost, gone)
    assert f"on {lost} has been silent for 16 seconds" in survivor.exits_with(0).console
    assert [it["layout"] for it in fleet.starts()] == [[0, "hsdp", 2], [4, "single", 1]]
    assert_same_losses(fleet.output(host), unbroken)


@pytest.mark.exhaustive
def test_plain_torchrun_outlives_a_sigterm_and_obeys_the_stop_file_for_good(fleet, run, unbroken):
    flags = fleet.flags(run | {"strategy": "zero3", "sequence_parallel": 2, "resume": "never"})
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nnodes=1:2", "--max-restarts=5"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=head", f"--rdzv-conf={QUICK}"]
    env = fleet.holding({2: 5, 1: 7}) | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    first, second = (
        fleet.start(host, *torchrun, "-m", "qlora_dist.sft", *flags, **env) for host in ("node1", "node2")
    )
    fleet.wait_for_hold(second, 2)
    psutil.Process(first.process.pid).children()[0].terminate()
    first.exits_with(1)
    fleet.wait_for_hold(second, 1)
    (fleet.output("node2") / "STOP").touch()
    assert "so for now it is auto" in second.exits_with(1).console
    starts = [(*it["layout"], it["sequence_parallel"]) for it in fleet.starts()]
    assert starts == [(0, "zero3", 2, 2), (5, "single", 1, 1)]
    assert ended(fleet.output("node2")).result["stop_reason"] == "stop_file"
    assert_same_losses(train(fleet.output("node2"), **run).succeeded().folder, unbroken)


@pytest.mark.exhaustive
def test_a_torchrun_that_could_not_take_a_new_node_is_refused_once(fleet, run):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "1:2", "--max_restarts", 3]
    torchrun += ["--rdzv_backend", "c10d", "--rdzv_endpoint", "node1", "--rdzv_conf", QUICK]
    node = fleet.start("node1", *torchrun, "-m", "qlora_dist.sft", *fleet.flags(run)).exits_with(1)
    assert node.console.count("Fix: Set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1") == 1


@faults.deferred
def in_job(port):
    """Give a forked rank the options that it would read from its agent. The rendezvous is a real one."""
    words = f"--nnodes 1:2 --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:{port}"
    job = ElasticJob(parse_args([*words.split(), "--max_restarts", "1", "-m", "qlora_dist.sft"]))
    launch.find_elastic_job = ranks.find_elastic_job = lambda: job


def test_later_starts_keep_the_first_ones_batch_size_and_obey_resume_once(run, unbroken, tmp_path):
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    flags = run | {"global_batch_size": None, "resume": "never", "strategy": "ddp", "sequence_parallel": 2}
    lost, fresh, stale = (tmp_path / name for name in ("lost", "fresh", "stale"))

    def start(disks, *actions):
        nodes = [["--output_dir", disk] for disk in disks]
        before = faults.together(in_job(store.port), *actions)
        return train(
            disks[0], len(disks), **flags, nodes=nodes, before=before, env={"WORLD_SIZE": len(disks)}
        )

    assert_stopped(start([lost, lost], faults.stop_in_update(1)), "SIGTERM", 0)
    # No disk is left that knows of the two ranks.
    alone = start([fresh], faults.stop_in_update(4))
    assert_stopped(alone, "SIGTERM", 3)
    assert "The global batch size is 4" in alone.console and "so for now it is auto" in alone.console
    shutil.copytree(unbroken.folder, stale)
    assert "Copying checkpoint-3 from the disk of rank 1" in start([stale, fresh]).succeeded().console
    assert_same_losses(stale, unbroken)
    assert ended(stale / "earlier-run-1").result == unbroken.result and not list(fresh.glob("earlier-run-*"))


def stand_in_node(fleet, host, stand_in, **env):
    return fleet.start(host, ELASTIC, "ddp", *REQUIRED, *AWKWARD, **stand_in.env | env)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("act", "code"), [("2 -", 2), pytest.param("5 no_signal", 5, marks=pytest.mark.exhaustive)]
)
def test_a_deliberate_end_is_given_back_to_a_node_that_comes_too_late(fleet, tmp_path, act, code):
    stand_in = StandIn(tmp_path, "75 SIGTERM", f"elastic {act}")
    stand_in_node(fleet, "node1", stand_in, NNODES="1:1").exits_with(code)
    late = stand_in_node(fleet, "node2", stand_in, NNODES="1:1").exits_with(code)
    assert "This job has ended" in late.console
    expected = ["qlora_dist.sft", "--strategy", "ddp", *REQUIRED, *AWKWARD]
    assert [start["argv"] for start in stand_in.starts()] == [expected, expected]


@pytest.mark.exhaustive
def test_a_spare_takes_over_and_only_crashes_use_up_the_restarts(fleet, tmp_path):
    stand_in = StandIn(tmp_path, "wait", "killed", "1 -", "0 -")
    env = {"NNODES": "1:1", "MAX_RESTARTS": 1}
    first = stand_in_node(fleet, "node1", stand_in, **env)
    first.wait_until(stand_in.starts)
    spare = stand_in_node(fleet, "node2", stand_in, **env)
    psutil.Process(first.process.pid).children()[0].send_signal(signal.SIGTERM)
    first.exits_with(75)
    assert "has no restart left" in spare.exits_with(1).console
    assert (tmp_path / "saved-0").exists() and len(stand_in.starts()) == 3


@pytest.mark.exhaustive
def test_ctrl_c_stops_the_job_and_no_spare_takes_over(fleet, tmp_path):
    stand_in = StandIn(tmp_path, "elastic wait", "0 -")
    first = stand_in_node(fleet, "node1", stand_in, NNODES="1:1")
    first.wait_until(stand_in.starts)
    spare = stand_in_node(fleet, "node2", stand_in, NNODES="1:1", LOGLEVEL="INFO")
    spare.wait_until(lambda: "Rendezvous'ing" in spare.console)
    psutil.Process(first.process.pid).children()[0].send_signal(signal.SIGINT)
    for node in (first, spare):
        assert "Traceback" not in node.exits_with(75).console
    assert len(stand_in.starts()) == 1


@pytest.mark.exhaustive
def test_a_node_that_dies_while_the_nodes_meet_does_not_end_the_job(fleet, tmp_path):
    stand_in = StandIn(tmp_path, "elastic 0 -")
    env = {"NNODES": "1:2", "LOGLEVEL": "INFO"}
    # It waits for a second node, which comes before its heartbeat has lapsed.
    first = stand_in_node(fleet, "node1", stand_in, **env, RDZV_CONF="last_call_timeout=60")
    first.wait_until(lambda: "Rendezvous'ing" in first.console)
    time.sleep(2)  # No line says that it has.
    kill(first)
    second = stand_in_node(fleet, "node2", stand_in, **env, RDZV_CONF=f"{QUICK},keep_alive_interval=12")
    assert "so they meet again" in second.exits_with(0).console
    assert [start["env"]["WORLD_SIZE"] for start in stand_in.starts()] == ["1"]


@pytest.mark.parametrize(
    ("env", "flags", "words"),
    [
        ({"RENDEZVOUS": ""}, [], "RENDEZVOUS is not set"),
        ({"NNODES": "3:2"}, [], "NNODES is '3:2'"),
        ({"JOB_ID": "a/b"}, [], "JOB_ID is 'a/b'"),
        ({}, ["--lora_rank", 4], "--lora_rank is not a flag"),
    ],
    ids=str,
)
def test_a_bad_call_is_refused_before_it_joins_the_job(env, flags, words):
    good = {"RENDEZVOUS": f"127.0.0.1:{free_port()}", "NNODES": "1:2", "JOB_ID": "job"}
    console = Script(ELASTIC, "fsdp", *REQUIRED, *flags, **good | env).exits_with(2).console
    assert words in console and "Fix: " in console
