"""Real ranks with emulated GPUs find their place, and a fault ends the job before the model is looked for."""

import functools
import json
import os
import platform
import socket
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from qlora_dist.distributed import watchdog
from qlora_dist.distributed.ranks import init_distributed_ranks
from qlora_dist.runtime import device as gpus
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import logging_to_console
from tests.gpu import emulator
from tests.gpu.emulator.servers import forking_with_emulator
from tests.ranks import Job, as_argv
from tests.runtime.outcomes import assert_fails_with

pytestmark = pytest.mark.slow

NCCL = "cpu:gloo,cuda:nccl"
GLOO = "cpu:gloo,cuda:gloo"


def become(hosts, visible, local_ranks, then):
    """As under a launcher that sets no LOCAL_WORLD_SIZE. `visible` has the GPUs that each rank sees."""
    rank = launch.rank()
    os.environ.pop("LOCAL_WORLD_SIZE", None)
    os.environ.pop("LOCAL_RANK", None)
    if local_ranks:
        os.environ["LOCAL_RANK"] = str(local_ranks[rank])
    socket.gethostname = lambda: hosts[rank]
    if visible[rank]:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join("0123"[: len(visible[rank])])
        emulator.plug_in(emulator.H100, len(visible[rank]))
        properties = torch.cuda.get_device_properties
        torch.cuda.get_device_properties = lambda device=None: SimpleNamespace(
            **vars(properties(device)) | {"uuid": visible[rank][int(properties(device).uuid[-1])]}
        )
    then()


def nothing():
    pass


def launch_on(argv, hosts, visible, local_ranks=None, then=nothing, env=None):
    before = functools.partial(become, hosts, visible, local_ranks, then)
    with forking_with_emulator():
        return Job(argv, len(hosts), before=before, env=env).wait()


def describe_place(first=nothing):
    first()
    with logging_to_console(), init_distributed_ranks(hang_minutes=15) as ranks:
        place = {
            "local_rank": ranks.local_rank,
            "on_node": ranks.on_node,
            "gpu": ranks.device.torch.index,
            "gib": ranks.device.memory >> 30,
            "backend": dist.get_backend() if dist.is_initialized() else None,
            "overhead": ranks.device_overhead / 2**30,
            "cudnn": torch.backends.cuda.cudnn_sdp_enabled(),
            "allocator": os.environ.get("PYTORCH_CUDA_ALLOC_CONF"),
            "triton": os.environ.get("TRITON_HOME"),
        }
        everyone = ranks.gather(place)
    assert torch.backends.cuda.cudnn_sdp_enabled()
    if ranks.rank == 0:
        print(json.dumps({name: [it[name] for it in everyone] for name in place}), flush=True)
    sys.exit(0)


def places(*layout, first=nothing, env=None):
    outcome = launch_on([], *layout, then=functools.partial(describe_place, first), env=env).succeeded()
    return SimpleNamespace(**json.loads(outcome.stdout), console=outcome.console)


def test_under_deepspeeds_launcher_each_rank_has_a_whole_gpu():
    found = places("aabb", ["xy"] * 4, [0, 1, 0, 1])
    assert (found.on_node, found.local_rank, found.gpu) == ([2] * 4, [0, 1, 0, 1], [0, 1, 0, 1])
    assert (found.backend, found.gib) == ([NCCL] * 4, [80] * 4) and "device" not in found.console
    assert (found.cudnn, found.allocator) == ([False] * 4, ["expandable_segments:True"] * 4)
    assert len(set(found.triton)) == 4


@pytest.mark.parametrize(
    ("visible", "local_ranks", "chosen"),
    [("xy", [0, 1], [0, 0]), ("xy", [0, 0], [0, 0]), (["xy", "xy"], None, [0, 1])],
    ids=["one visible", "one visible, LOCAL_RANK 0", "all visible, no LOCAL_RANK"],
)
def test_sruns_tasks_share_no_gpu(visible, local_ranks, chosen):
    found = places("aa", visible, local_ranks)
    assert (found.local_rank, found.gpu, found.backend, found.gib) == ([0, 1], chosen, [NCCL] * 2, [80] * 2)


def test_if_one_node_shares_a_gpu_all_talk_by_gloo():
    found = places("abb", "xxx", [0, 0, 1])
    assert (found.on_node, found.backend, found.gib) == ([1, 2, 2], [GLOO] * 3, [80, 40, 40])
    assert "On b not every rank has a device of its own" in found.console


def lose_memory_to_another_process():
    torch.cuda.mem_get_info = lambda: ((80 << 30) - (700 << 20) * (1 + launch.rank()), 80 << 30)


def test_all_ranks_get_the_largest_overhead_in_half_gibibytes():
    assert places("ab", "xx", None, first=lose_memory_to_another_process).overhead == [1.5, 1.5]


def run_on_wsl():
    platform.release = lambda: "6.6.87-microsoft-standard-WSL2"


def fail_with_expandable_segments():
    check = gpus._check_matmul

    def check_as_a_virtual_gpu(device):
        if os.environ["PYTORCH_CUDA_ALLOC_CONF"].endswith("True"):
            raise RuntimeError("CUDA driver error: operation not supported")
        check(device)

    gpus._check_matmul = check_as_a_virtual_gpu


@pytest.mark.parametrize(
    ("first", "env", "config"),
    [
        (nothing, {"PYTORCH_ALLOC_CONF": "max_split_size_mb:512"}, None),
        (run_on_wsl, {}, None),
        (fail_with_expandable_segments, {}, "expandable_segments:False"),
    ],
)
def test_expandable_segments_are_not_forced(first, env, config):
    assert places("a", "x", None, first=first, env=env).allocator == [config]


def fail_to_start():
    def init():
        raise RuntimeError("Error 802: system not yet initialized")

    torch.cuda.is_available = lambda: False
    torch.cuda.init = init


def multiply_wrongly():
    product = torch.Tensor.__matmul__
    torch.Tensor.__matmul__ = lambda left, right: product(left, right) + left.is_cuda


def hang_in_the_driver():
    torch.cuda.set_device = lambda _: time.sleep(600)
    watchdog._START_SECONDS = 0


def hang_in_nccl():
    dist.all_gather = lambda *_: time.sleep(600)
    watchdog._START_SECONDS = 0


def damage_data():
    gather = dist.all_gather
    dist.all_gather = lambda parts, own: gather(parts, own + 1)


def fail_in_nccl():
    def gather(*_):
        raise dist.DistBackendError("NCCL error: unhandled system error\nLast error:\nno route to host")

    dist.all_gather = gather


def on_second_node(fault):
    if launch.rank() == 1:
        fault()


def argv_without_a_model(command, tmp_path):
    # On a rank whose _START_SECONDS is 0, this makes the start's deadline 6 seconds.
    return [
        command,
        *as_argv(base_model=tmp_path / "absent", dataset="d", output_dir=tmp_path, hang_minutes=0.5),
    ]


@pytest.mark.parametrize(
    ("command", "fault", "words"),
    [
        ("sft", fail_to_start, "rank 1 on b: This node's GPU fails to start: RuntimeError: Error 802"),
        ("evaluate", fail_to_start, "rank 1 on b: This node's GPU fails to start"),
        (
            "sft",
            multiply_wrongly,
            "rank 1 on b: This node's GPU fails to start: RuntimeError: a test product",
        ),
        pytest.param(
            "sft",
            hang_in_the_driver,
            "starting the devices and the network.\nrank 1 on b is hung at",
            marks=pytest.mark.exhaustive,
        ),
        ("sft", hang_in_nccl, "rank 1 on b is hung at"),
        ("sft", damage_data, "wrong values from rank 1 on b"),
        ("sft", fail_in_nccl, "rank 1 on b: Can't connect to the other ranks: DistBackendError: NCCL error"),
    ],
)
def test_a_faulty_node_ends_the_job_and_is_named(tmp_path, command, fault, words):
    then = functools.partial(on_second_node, fault)
    # Under srun one console serves all nodes.
    outcome = launch_on(
        argv_without_a_model(command, tmp_path), "ab", "xx", then=then, env={"SLURM_STEP_ID": 0}
    )
    assert_fails_with(outcome, 1, words)


def test_a_node_with_only_a_cpu_among_gpus_is_named(tmp_path):
    outcome = launch_on(argv_without_a_model("sft", tmp_path), "ab", ["", "x"])
    assert_fails_with(outcome, 1, "rank 0 on a: Its device is cpu, but that of rank 1 on b is cuda")


def test_the_doctor_finds_the_nodes_and_a_dead_gpu(tmp_path):
    argv = ["doctor", *as_argv(json=True, output_dir=tmp_path, cache_dir=tmp_path)]
    healthy = launch_on(argv, "ab", "xx", [0, 0]).succeeded()
    assert "80.0 GiB a rank" in healthy.stdout and "share one device" not in healthy.stdout
    sick = launch_on(argv, "ab", "xx", [0, 0], then=functools.partial(on_second_node, fail_to_start))
    errors = {it["check"]: it for it in json.loads(sick.stdout)["findings"] if it["level"] == "error"}
    assert (
        sick.codes == [2, 2] and errors["device"]["hosts"] == ["b"] and "802" in errors["device"]["message"]
    )


@pytest.mark.exhaustive
def test_zero_runs_on_a_shared_gpu(base, tmp_path):
    flags = as_argv(**base | {"max_steps": 1}, strategy="zero3", output_dir=tmp_path)
    launch_on(["sft", *flags], "aa", "xx", [0, 1]).succeeded()
    assert json.loads((tmp_path / "result.json").read_text())["strategy"] == "zero3"
