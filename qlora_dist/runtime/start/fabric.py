"""Real collectives on the ranks' devices, before anything is downloaded. NCCL connects only when first used."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from qlora_dist.errors import ExplainedError
from qlora_dist.runtime.failures import is_lost_peer, summarise
from qlora_dist.runtime.start.network import NETWORK_FIX

DAMAGE_FIX = "Try NCCL_P2P_DISABLE=1, and report the node: its links damage data."
# NCCL sends small messages by other protocols than a model's blocks. These are 16 MiB.
_DEVICE_VALUES = 2**22
_CPU_VALUES = 2**14


def prove_fabric(device: torch.device, hosts: Sequence[str]) -> None:
    """Run an all-gather and an all-reduce on `device`, and check every value. All ranks call it."""
    world_size = dist.get_world_size()
    size = (_CPU_VALUES if device.type == "cpu" else _DEVICE_VALUES) // world_size
    # Small whole numbers, whose sums are exact in any order.
    expected = (torch.arange(size) % 251 + torch.arange(1, world_size + 1)[:, None]).float()
    with explaining_connection():
        own = expected[dist.get_rank()].to(device, copy=True)
        gathered = own.new_zeros(world_size, size)
        dist.all_gather(list(gathered), own)
        dist.all_reduce(own)
        is_intact = (gathered.cpu() == expected).all(dim=1).tolist()
        is_summed = torch.equal(own.cpu(), expected.sum(dim=0))
    if senders := [f"rank {rank} on {hosts[rank]}" for rank in range(world_size) if not is_intact[rank]]:
        raise ExplainedError(f"A test gave wrong values from {', '.join(senders[:8])}.", DAMAGE_FIX)
    if not is_summed:
        raise ExplainedError("A test sum over the ranks gave wrong values.", DAMAGE_FIX)


@contextlib.contextmanager
def explaining_connection() -> Iterator[None]:
    """Give gloo's and NCCL's errors a fix. That of a peer which has died is left for the watchdog to name."""
    try:
        yield
    except RuntimeError as error:
        if is_lost_peer(error):
            raise
        raise ExplainedError(
            f"Can't connect to the other ranks: {summarise(error, lines=4)}",
            f"{NETWORK_FIX} NCCL_DEBUG=INFO shows what NCCL tried.",
        ) from error
