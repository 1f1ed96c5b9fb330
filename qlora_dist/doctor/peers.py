"""What only the ranks together can find out. Every rank calls each of these."""

import time
from pathlib import Path

import torch

from qlora_dist.doctor.findings import Finding
from qlora_dist.doctor.software import installed_versions
from qlora_dist.doctor.storage import nearest_folder
from qlora_dist.runtime.disks import first_rank_on_each_disk
from qlora_dist.runtime.memory import format_bytes
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.runtime.start.fabric import DAMAGE_FIX

_ROUNDS = 3
# At this rate the two gathers of a 7B model's 4-bit weights add some 7 s to every micro-batch.
_SLOW_BYTES_PER_S = 2**30


def check_agreement(ranks: Ranks) -> list[Finding]:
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
    """On the devices, and about as large as one block of a model."""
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
            "network", "error", f"An all-gather gave wrong values on rank {', '.join(damaged)}.", DAMAGE_FIX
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
    disks = len(set(first_rank_on_each_disk(nearest_folder(output_dir), ranks)))
    if disks == 1:
        return Finding("shared_disk", "ok", f"All ranks share {output_dir}.")
    return Finding(
        "shared_disk",
        "warning",
        f"{output_dir} is on {disks} separate disks. A LoRA run keeps a copy on each.",
        "For --lora_r 0, or a job that may be requeued on other nodes, put --output_dir on shared storage.",
    )
