"""All checks in order: first this machine's, then those across the ranks."""

import contextlib
import math
import os
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import torch.distributed as dist
from huggingface_hub.constants import HF_HUB_CACHE

from qlora_dist.data.cache.entries import cache_root
from qlora_dist.doctor import compute, peers, software, storage
from qlora_dist.doctor.findings import Diagnosis, Finding
from qlora_dist.errors import ExitCode, ExplainedError
from qlora_dist.runtime import launch
from qlora_dist.runtime.failures import summarise
from qlora_dist.runtime.ranks import connect_ranks
from qlora_dist.runtime.start.network import NETWORK_FIX
from qlora_dist.runtime.start.rendezvous import open_store
from qlora_dist.runtime.start.roster import call_roster
from qlora_dist.runtime.watchdog import Watchdog


def examine(
    output_dir: Path, cache_dir: str | None, timeout: float, show: Callable[[Diagnosis], None]
) -> int:
    """`show` is called on rank 0 or, if the ranks can't meet, on the first rank of each node."""
    launch.refuse_unconnected_processes()
    host = socket.gethostname()
    device, faults = compute.try_device(launch.local_rank(), launch.ranks_on_node() or 1)
    on_device = [*faults, *compute.check_device(device), compute.check_four_bit(device)]
    output_disk = storage.check_disk(output_dir, "the run", "--output_dir")
    own = []
    if launch.local_rank() == 0:
        own += [
            output_disk,
            storage.check_disk(cache_root(cache_dir), "tokens", "--cache_dir"),
            storage.check_disk(Path(HF_HUB_CACHE), "downloads", "HF_HOME", is_required=False),
            *storage.check_shared_memory(),
        ]

    def findings() -> list[tuple[str, Finding]]:
        return [(host, finding) for finding in (*software.check_versions(), *on_device, *own)]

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
        with _deadline(patience, lambda: conclude_alone(f"no answer in {timeout:g} s.")):
            store = open_store(launch.rank(), launch.world_size())
            roster = call_roster(store)
            # Only now is it known which ranks share this node, and so which card is this rank's.
            device, faults = compute.try_device(roster.device_index, roster.ranks_on_node)
            ranks = connect_ranks(store, roster, device, Watchdog(None, 0, 1, deadline=math.inf))
            on_device = [*faults, *compute.check_device(ranks.device), compute.check_four_bit(device)]
            own += [*peers.check_agreement(ranks), peers.check_all_gather(ranks)]
            if not any(ranks.gather(output_disk.level == "error")):
                own.append(peers.check_shared_disk(output_dir, ranks))
            everyone = [pair for pairs in ranks.gather(findings()) for pair in pairs]
            code = conclude(Diagnosis.of(everyone), shows=ranks.rank == 0)
            ranks.barrier()  # The launcher ends all ranks when one exits with an error.
    except Exception as error:
        return conclude_alone(error.cause if isinstance(error, ExplainedError) else summarise(error))
    dist.destroy_process_group()
    return code


@contextlib.contextmanager
def _deadline(seconds: float, last_words: Callable[[], int]) -> Iterator[None]:
    """A rank that waits for a peer waits in C++, where no exception reaches it."""
    timer = threading.Timer(seconds, lambda: os._exit(last_words()))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
