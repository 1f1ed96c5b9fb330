"""This process among its peers."""

import contextlib
import datetime
import logging
import math
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from qlora_dist.runtime import launch
from qlora_dist.runtime.device import Device, claim_device, share_cores
from qlora_dist.runtime.rendezvous import open_store
from qlora_dist.runtime.watchdog import Watchdog

logger = logging.getLogger(__name__)
T = TypeVar("T")

# A download can take hours, so collectives never time out: the watchdog finds hangs.
_NO_TIMEOUT = datetime.timedelta(days=14)


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    local_rank: int
    on_node: int
    device: Device
    watchdog: Watchdog

    @classmethod
    def alone(cls) -> "Ranks":
        """For work that touches no device."""
        return cls(0, 1, 0, 1, Device(torch.device("cpu"), 0, 1), Watchdog(None, 0, 1, deadline=math.inf))

    @property
    def host(self) -> str:
        return socket.gethostname()

    def barrier(self) -> None:
        self.sum(torch.zeros(1))

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def max(self, *values: int) -> list[int]:
        tensor = torch.tensor(values)
        if self.world_size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, source)
        return box[0]

    def concatenate(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's flat tensor, end to end. They must have one size."""
        if self.world_size == 1:
            return tensor
        whole = tensor.new_empty(self.world_size * tensor.numel())
        dist.all_gather(list(whole.chunk(self.world_size)), tensor)
        return whole

    @contextlib.contextmanager
    def node_leader_first(self) -> Iterator[None]:
        """For work whose result is cached on disk: the node's other ranks then find it there."""
        if self.local_rank != 0:
            self.barrier()
        yield
        if self.local_rank == 0:
            self.barrier()


@contextlib.contextmanager
def join_ranks(*, hang_minutes: float, needs_group: bool = False) -> Iterator[Ranks]:
    """Connect to the other ranks. `needs_group` makes a process group even of one, as the engines require."""
    launch.refuse_unconnected_processes()
    rank, world_size = launch.rank(), launch.world_size()
    on_node = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    device = claim_device(launch.local_rank(), on_node)
    share_cores(on_node)
    if device.count > on_node:
        logger.warning(
            f"{device.count - on_node} of this node's {device.count} devices are idle. To use them all,"
            f" start {device.count} processes for each node"
            " (accelerate: --num_processes, torchrun: --nproc_per_node)."
        )
    elif not device.is_cpu and device.sharers > 1:
        logger.warning(
            f"{on_node} ranks share {device.count} device(s), so they talk by gloo, which is slow."
        )
    store = open_store(rank, world_size) if world_size > 1 else None
    if store is not None or needs_group:
        dist.init_process_group(
            device.backend,
            store=store or dist.HashStore(),
            rank=rank,
            world_size=world_size,
            timeout=_NO_TIMEOUT,
        )
    watchdog = Watchdog(store, rank, world_size, deadline=60 * hang_minutes)
    ranks = Ranks(rank, world_size, launch.local_rank(), on_node, device, watchdog)
    try:
        with watchdog.running(ranks.gather(ranks.host)):
            yield ranks
            ranks.barrier()
    except BaseException:
        # After a failure the peers may be inside a collective, and leaving the group would wait for them.
        if world_size == 1 and needs_group:
            dist.destroy_process_group()
        raise
    ranks.barrier()
    if store is not None or needs_group:
        dist.destroy_process_group()
