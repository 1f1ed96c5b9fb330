"""All checks in order: first this machine's, then those across the ranks."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from qlora_dist.data.cache.entries import cache_root
from qlora_dist.doctor import compute, peers, software, storage
from qlora_dist.doctor.findings import Diagnosis, Finding, first_line
from qlora_dist.errors import ExitCode
from qlora_dist.runtime import launch
from qlora_dist.runtime.device import claim_device
from qlora_dist.runtime.ranks import join_ranks


def examine(
    output_dir: Path, cache_dir: str | None, timeout: float, show: Callable[[Diagnosis], None]
) -> int:
    """`show` is called on rank 0 or, if the ranks can't meet, on the first rank of each node."""
    launch.refuse_unconnected_processes()
    host = socket.gethostname()
    on_node = int(os.environ.get("LOCAL_WORLD_SIZE", launch.world_size()))
    device = claim_device(launch.local_rank(), on_node)
    output_disk = storage.check_disk(output_dir, "the run", "--output_dir")
    own = [*software.check_versions(), *compute.check_device(device, on_node), compute.check_four_bit(device)]
    if launch.local_rank() == 0:
        own += [
            output_disk,
            storage.check_disk(cache_root(cache_dir), "tokens", "--cache_dir"),
            storage.check_disk(Path(HF_HUB_CACHE), "downloads", "HF_HOME", is_required=False),
            *storage.check_shared_memory(),
        ]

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
        findings = [*own, Finding("network", "error", message, peers.NETWORK_FIX)]
        return conclude(Diagnosis.of((host, finding) for finding in findings), shows=launch.local_rank() == 0)

    if launch.world_size() == 1:
        return conclude(Diagnosis.of((host, finding) for finding in own), shows=True)
    # The launcher ends a node's ranks when one exits, so the one that reports goes first.
    patience = timeout + 5 * (launch.local_rank() > 0)
    try:
        with (
            _deadline(patience, lambda: conclude_alone(f"no answer in {timeout:g} s.")),
            join_ranks(hang_minutes=timeout / 60) as ranks,
        ):
            own += [*peers.check_agreement(ranks), peers.check_all_gather(ranks)]
            if not any(ranks.gather(output_disk.level == "error")):
                own.append(peers.check_shared_disk(output_dir, ranks))
            everyone = ranks.gather([(host, finding) for finding in own])
            return conclude(Diagnosis.of(pair for pairs in everyone for pair in pairs), shows=ranks.rank == 0)
    except Exception as error:
        return conclude_alone(first_line(error.__cause__ or error))


@contextlib.contextmanager
def _deadline(seconds: float, last_words: Callable[[], int]) -> Iterator[None]:
    """A rank that waits for a peer waits in C++, where no exception reaches it."""
    timer = threading.Timer(seconds, lambda: os._exit(last_words()))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
