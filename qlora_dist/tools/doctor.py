"""`doctor`: checks a machine's libraries, device and disks, and the network between the ranks."""

import contextlib
import dataclasses
import json
import math
import os
import platform
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
from huggingface_hub.constants import HF_HUB_CACHE
from packaging.requirements import Requirement

from qlora_dist.data.cache import cache_root
from qlora_dist.distributed.ranks import Ranks, connect_ranks, first_rank_on_each_disk
from qlora_dist.distributed.rendezvous import (
    CORRUPTION_FIX,
    NETWORK_FIX,
    gather_topology,
    open_rendezvous_store,
)
from qlora_dist.distributed.watchdog import Watchdog
from qlora_dist.errors import ExitCode, ExplainedError
from qlora_dist.runtime import launch
from qlora_dist.runtime.device import Device, claim_device
from qlora_dist.runtime.host_memory import format_bytes
from qlora_dist.runtime.logs import quiet_imports, summarize_error

Level = Literal["ok", "warning", "error"]

_SHOWN_PACKAGES = (
    "qlora-dist",
    "torch",
    "transformers",
    "peft",
    "trl",
    "accelerate",
    "bitsandbytes",
    "deepspeed",
)

_SHARED_MEMORY = Path("/dev/shm")
_DISK_FULL_BYTES = 2**26
_LOW_SHARED_MEMORY_BYTES = 2**30
# A 7B model in bfloat16, downloaded or merged.
_LOW_DISK_BYTES = 15 * 2**30

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd")
# NF4 moves a product of normal weights by about 9%. A broken kernel is off by 100% or more.
_MAX_NF4_ERROR = 0.15

_ROUNDS = 3
# At this rate the two gathers of a 7B model's 4-bit weights add some 7 s to every micro-batch.
_SLOW_BYTES_PER_S = 2**30


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    check: str
    level: Level
    message: str
    fix: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    """All findings, each with the hosts that found it."""

    hosts_by_finding: dict[Finding, list[str]]

    @classmethod
    def of(cls, findings: Iterable[tuple[str, Finding]]) -> "Diagnosis":
        """Merge pairs of host and finding. What many ranks found stands once."""
        merged: dict[Finding, dict[str, None]] = {}
        for host, finding in findings:
            merged.setdefault(finding, {})[host] = None
        checks = [finding.check for finding in merged]
        ordered = sorted(merged, key=lambda finding: checks.index(finding.check))
        return cls({finding: list(merged[finding]) for finding in ordered})

    @property
    def is_ok(self) -> bool:
        return all(finding.level != "error" for finding in self.hosts_by_finding)

    def to_json(self) -> str:
        listed = [{**dataclasses.asdict(it), "hosts": hosts} for it, hosts in self.hosts_by_finding.items()]
        return json.dumps({"ok": self.is_ok, "findings": listed})

    def to_text(self) -> str:
        everyone = {host for hosts in self.hosts_by_finding.values() for host in hosts}
        lines = []
        for finding, hosts in self.hosts_by_finding.items():
            where = "" if set(hosts) == everyone else f"{', '.join(hosts)}: "
            lines.append(f"{finding.level:<9}{finding.check:<15}{where}{finding.message}")
            if finding.fix:
                lines.append(f"{'':<24}Fix: {finding.fix}")
        return "\n".join([*lines, "", "Ready to train." if self.is_ok else "Fix the errors before training."])


def run_doctor(
    output_dir: Path, cache_dir: str | None, timeout: float, show: Callable[[Diagnosis], None]
) -> int:
    """Run all checks, first this machine's and then those across the ranks, and return the exit code.

    `show` is called on rank 0 or, if the ranks can't meet, on the first rank of each node.
    """
    launch.refuse_unconnected_processes()
    host = socket.gethostname()
    device, faults = try_claim_device(launch.local_rank(), launch.ranks_on_node() or 1)
    on_device = [*faults, *check_device(device), check_four_bit(device)]
    output_disk = check_disk(output_dir, "the run", "--output_dir")
    own = []
    if launch.local_rank() == 0:
        own += [
            output_disk,
            check_disk(cache_root(cache_dir), "tokens", "--cache_dir"),
            check_disk(Path(HF_HUB_CACHE), "downloads", "HF_HOME", is_required=False),
            *check_shared_memory(),
        ]

    def findings() -> list[tuple[str, Finding]]:
        return [(host, finding) for finding in (*check_versions(), *on_device, *own)]

    def conclude(report: Diagnosis, *, shows: bool) -> int:
        if shows:
            show(report)
        # Not a crash, so that the scripts in launch/ don't try again.
        code = ExitCode.FINISHED if report.is_ok else ExitCode.BAD_INPUT
        launch.record_exit(code)
        return code

    def conclude_alone(cause: str) -> int:
        place = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        message = f"The {launch.world_size()} ranks that meet at {place} can't all reach each other: {cause}"
        everything = [*findings(), (host, Finding("network", "error", message, NETWORK_FIX))]
        return conclude(Diagnosis.of(everything), shows=launch.local_rank() == 0)

    if launch.world_size() == 1:
        return conclude(Diagnosis.of(findings()), shows=True)
    # The launcher ends a node's ranks when one exits, so the one that reports goes first.
    patience = timeout + 5 * (launch.local_rank() > 0)
    try:
        with _exit_after_timeout(patience, lambda: conclude_alone(f"no answer in {timeout:g} s.")):
            store = open_rendezvous_store(launch.rank(), launch.world_size())
            topology = gather_topology(store)
            # Only now is it known which ranks share this node, and so which GPU is this rank's.
            device, faults = try_claim_device(topology.device_index, topology.ranks_on_node)
            ranks = connect_ranks(store, topology, device, Watchdog(None, 0, 1, deadline=math.inf))
            on_device = [*faults, *check_device(ranks.device), check_four_bit(device)]
            own += [*check_nodes_match(ranks), check_all_gather(ranks)]
            if not any(ranks.gather(output_disk.level == "error")):
                own.append(check_shared_disk(output_dir, ranks))
            everyone = [pair for pairs in ranks.gather(findings()) for pair in pairs]
            code = conclude(Diagnosis.of(everyone), shows=ranks.rank == 0)
            ranks.barrier()  # The launcher ends all ranks when one exits with an error.
    except Exception as error:
        return conclude_alone(error.cause if isinstance(error, ExplainedError) else summarize_error(error))
    dist.destroy_process_group()
    return code


@contextlib.contextmanager
def _exit_after_timeout(seconds: float, report: Callable[[], int]) -> Iterator[None]:
    """Report and end the process if the body takes too long. No exception reaches a rank that waits in C++."""
    timer = threading.Timer(seconds, lambda: os._exit(report()))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def installed_versions() -> dict[str, str]:
    names = (*_SHOWN_PACKAGES, "datasets", "tokenizers")
    return {"python": platform.python_version()} | {
        name: _installed_version(name) or "missing" for name in names
    }


def check_versions() -> list[Finding]:
    listed = ", ".join(f"{name} {version}" for name, version in installed_versions().items())
    findings = [Finding("versions", "ok", listed)]
    if not _installed_version("qlora-dist"):
        message = "qlora-dist runs without being installed, so its requirements are unknown."
        return [*findings, Finding("versions", "warning", message, "Run `pip install -e .` in its folder.")]
    for wanted in map(Requirement, metadata.requires("qlora-dist") or []):
        is_needed = wanted.marker is None or wanted.marker.evaluate({"extra": ""})
        is_for_zero = wanted.marker is not None and wanted.marker.evaluate({"extra": "deepspeed"})
        version = _installed_version(wanted.name)
        is_right = version is not None and wanted.specifier.contains(version, prereleases=True)
        if is_right or not (is_needed or is_for_zero):
            continue
        requirement = f"{wanted.name}{wanted.specifier}"
        message = f"{wanted.name} is {version or 'missing'}; {'training' if is_needed else 'ZeRO'} needs {requirement}."
        findings.append(
            Finding("versions", "error" if is_needed else "warning", message, f"pip install '{requirement}'")
        )
    return findings


def _installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def nearest_existing_folder(path: Path) -> Path:
    """Return the folder in which `path` would be made. The doctor leaves nothing behind, so it looks there."""
    path = path.expanduser().absolute()
    return next(folder for folder in (path, *path.parents) if os.path.lexists(folder))


def check_disk(path: Path, purpose: str, how_to_move: str, *, is_required: bool = True) -> Finding:
    folder, name = nearest_existing_folder(path), f"{path} ({purpose})"
    try:
        free = shutil.disk_usage(folder).free
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"probe")
            os.fsync(probe.fileno())
    except OSError as error:
        message = f"Can't write to {name}: {error.strerror}."
        return Finding(
            "disk", "error" if is_required else "warning", message, f"Use another folder: {how_to_move}."
        )
    message, fix = (
        f"{name} has {format_bytes(free)} free",
        f"Free some space, or use another disk: {how_to_move}.",
    )
    if free < _DISK_FULL_BYTES and is_required:
        return Finding("disk", "error", f"{message}.", fix)
    if free < _LOW_DISK_BYTES:
        return Finding("disk", "warning", f"{message}, less than a 7B model takes.", fix)
    return Finding("disk", "ok", f"{message}.")


def check_shared_memory() -> list[Finding]:
    if not _SHARED_MEMORY.is_dir():
        return []
    free = shutil.disk_usage(_SHARED_MEMORY).free
    message = f"{_SHARED_MEMORY} has {format_bytes(free)} free"
    if free >= _LOW_SHARED_MEMORY_BYTES:
        return [Finding("shared_memory", "ok", f"{message}.")]
    fix = (
        "Start the container with --shm-size 8g or --ipc host; on Kubernetes, mount a memory emptyDir there."
    )
    return [Finding("shared_memory", "warning", f"{message}; a node's GPUs may fail to connect.", fix)]


def try_claim_device(index: int, ranks_on_node: int) -> tuple[Device, list[Finding]]:
    """Claim a device as a run does. Where a run would end, go on with the CPU, and return that as an error."""
    try:
        return claim_device(index, ranks_on_node), []
    except ExplainedError as error:
        return Device(torch.device("cpu"), 0, ranks_on_node), [
            Finding("device", "error", error.cause, error.fix)
        ]


def check_device(device: Device) -> list[Finding]:
    count = f"{device.count} x " if device.count else ""
    summary = (
        f"{count}{device.name}, {format_bytes(device.memory)} a rank; --dtype auto is {device.fastest_dtype}."
    )
    findings = [Finding("device", "ok", summary)]
    if device.is_cpu and (drivers := [name for name in _DRIVER_FILES if Path(name).exists()]):
        message = f"This node has a GPU driver ({drivers[0]}), but torch {torch.__version__} sees no GPU."
        fix = "Ask the scheduler for GPUs, check CUDA_VISIBLE_DEVICES, and install a torch for this driver."
        findings.append(Finding("device", "warning", message, fix))
    if not device.is_cpu and device.ranks_per_device > 1:
        message = f"{device.ranks_per_device} ranks share one device."
        findings.append(Finding("device", "warning", message, "Start one rank for each device."))
    return findings


def check_four_bit(device: Device) -> Finding:
    fix = (
        "Install a bitsandbytes built for this torch and device (`python -m bitsandbytes` says more),"
        " or train with --quantization none."
    )
    try:
        errors = _four_bit_errors(device)
    except Exception as error:
        return Finding("4-bit", "error", f"A 4-bit layer doesn't run: {summarize_error(error)}", fix)
    for name, share in errors.items():
        if not share < _MAX_NF4_ERROR:
            return Finding("4-bit", "error", f"A 4-bit layer's {name} is off by {share:.0%}.", fix)
    passes = f"An NF4 layer's forward and backward pass in {device.fastest_dtype}"
    return Finding(
        "4-bit", "ok", f"{passes} are within {max(errors.values()):.0%} of the unquantised layer's."
    )


def _four_bit_errors(device: Device) -> dict[str, float]:
    """Compare an NF4 layer with float32 products on the CPU, which use neither bitsandbytes nor the device."""
    with quiet_imports():
        import bitsandbytes  # noqa: F401

        from qlora_dist.models.quant_formats import quantized_linear
        from qlora_dist.models.quantize import SingleRankGroup, quantize

    dtype, random = getattr(torch, device.fastest_dtype), torch.Generator().manual_seed(0)
    weight, inputs, upstream = (
        torch.randn(shape, generator=random) for shape in ((512, 256), (16, 256), (16, 512))
    )
    packed, state = quantize(
        lambda start, end: weight.view(-1)[start:end],
        weight.shape,
        "nf4",
        dtype,
        device.torch,
        SingleRankGroup(),
    )
    placed = inputs.to(device.torch, dtype, copy=True).requires_grad_()
    output = quantized_linear(packed, state, None)(placed)
    (gradient,) = torch.autograd.grad(output, placed, upstream.to(output))
    pairs = {"output": (output.detach(), inputs @ weight.T), "gradient": (gradient, upstream @ weight)}
    return {
        name: float((got.cpu().float() - wanted).norm() / wanted.norm())
        for name, (got, wanted) in pairs.items()
    }


def check_nodes_match(ranks: Ranks) -> list[Finding]:
    """Check that all nodes have the same versions and devices. All ranks call it."""
    software = {**installed_versions(), "device type": ranks.device.type, "dtype": ranks.device.fastest_dtype}
    hardware = {"device": ranks.device.name, "number of ranks": str(ranks.on_node)}
    views = ranks.gather((ranks.host, software | hardware))
    findings = []
    for name in views[0][1]:
        hosts: dict[str, dict[str, None]] = {}
        for host, view in views:
            hosts.setdefault(view.get(name, "unknown"), {})[host] = None
        if len(hosts) == 1:
            continue
        sides = "; ".join(f"{value} on {', '.join(names)}" for value, names in hosts.items())
        message = f"The nodes differ in {name}: {sides}."
        if name in hardware:
            findings.append(
                Finding("agreement", "warning", message, "Ask for equal nodes: all wait for the slowest.")
            )
        else:
            findings.append(
                Finding("agreement", "error", message, "Use one environment and one kind of node.")
            )
    return findings or [
        Finding("agreement", "ok", f"All {ranks.world_size} ranks have the same versions and devices.")
    ]


def check_all_gather(ranks: Ranks) -> Finding:
    """Check and time an all-gather about as large as one block of a model. All ranks call it."""
    on_cpu = any(ranks.gather(ranks.device.is_cpu))
    size = (2**22 if on_cpu else 2**26) // ranks.world_size
    own = torch.full((size,), float(ranks.rank), device=ranks.device.torch)
    seconds = []
    for _ in range(1 + _ROUNDS):  # The first round makes the connections.
        ranks.barrier()
        start = time.perf_counter()
        whole = ranks.concatenate(own)
        whole[-1].item()  # Waits for the device.
        seconds.append(time.perf_counter() - start)
    senders = torch.arange(ranks.world_size, device=whole.device)[:, None]
    is_intact = bool((whole.view(ranks.world_size, size) == senders).all())
    reports = ranks.gather((is_intact, min(seconds[1:])))
    if damaged := [str(rank) for rank, (intact, _) in enumerate(reports) if not intact]:
        return Finding(
            "network",
            "error",
            f"An all-gather gave wrong values on rank {', '.join(damaged)}.",
            CORRUPTION_FIX,
        )
    rate = (whole.nbytes - own.nbytes) / max(slowest for _, slowest in reports)
    message = f"All ranks reach each other. In an all-gather each receives {format_bytes(rate)}/s."
    if on_cpu or rate >= _SLOW_BYTES_PER_S:
        return Finding("network", "ok", message)
    fix = (
        "See with NCCL_DEBUG=INFO whether the fast network is used. If there is none,"
        " --strategy hsdp or ddp keeps the weights off it."
    )
    return Finding("network", "warning", f"{message} Sharded training will wait for it.", fix)


def check_shared_disk(output_dir: Path, ranks: Ranks) -> Finding:
    disks = len(set(first_rank_on_each_disk(nearest_existing_folder(output_dir), ranks)))
    if disks == 1:
        return Finding("shared_disk", "ok", f"All ranks share {output_dir}.")
    return Finding(
        "shared_disk",
        "warning",
        f"{output_dir} is on {disks} separate disks. A LoRA run keeps a copy on each.",
        "For --lora_r 0, or a job that may be requeued on other nodes, put --output_dir on shared storage.",
    )
