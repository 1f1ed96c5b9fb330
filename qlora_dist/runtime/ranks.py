"""This process among its peers."""

import contextlib
import dataclasses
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

from qlora_dist.errors import ExplainedError
from qlora_dist.runtime import hub, launch
from qlora_dist.runtime.device import Device, claim_device, share_cores
from qlora_dist.runtime.start import cards, fabric, network
from qlora_dist.runtime.start.rendezvous import exchange, open_store
from qlora_dist.runtime.start.roster import Roster, call_roster
from qlora_dist.runtime.watchdog import Watchdog

logger = logging.getLogger(__name__)
T = TypeVar("T")

# A download can take hours, so collectives never time out: the watchdog finds hangs.
_NO_TIMEOUT = datetime.timedelta(days=14)
_NCCL_HEARTBEAT, _NCCL_HEARTBEAT_SECONDS = "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", 480


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    local_rank: int
    on_node: int
    device: Device
    watchdog: Watchdog
    device_overhead: int = 0
    """Bytes of `device.memory` that no tensor of the run can have: the most that any rank measured at the start."""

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

    def lift_timeouts(self) -> None:
        """Call it after a library has made process groups: each has torch's 10 or 30 minutes, not its parent's."""
        for group in dist.distributed_c10d._world.pg_map:
            try:
                group.set_timeout(_NO_TIMEOUT)
            except RuntimeError as error:
                # gloo and NCCL do. Another backend keeps its own.
                if "does not support setting timeout" not in str(error):
                    raise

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
    """Connect to the other ranks, and prove each device and the network under the watchdog's deadline.

    `needs_group` makes a process group even of one, as the engines require.
    """
    launch.refuse_unconnected_processes()
    if dist.is_initialized() and (needs_group or launch.world_size() > 1):
        # Making one of TRL's configs starts a group, with another backend and deadline than ours.
        logger.info("This process has a process group already. It is closed, and the run makes its own.")
        dist.destroy_process_group()
    rank = launch.rank()
    world_size = launch.world_size()
    store = open_store(rank, world_size) if world_size > 1 else None
    roster = call_roster(store)
    watchdog = Watchdog(store, rank, world_size, deadline=60 * hang_minutes)
    with hub.sharing_answers(store or dist.HashStore()), contextlib.ExitStack() as stack:
        stack.enter_context(_nccl_monitor_after(60 * hang_minutes))
        with watchdog.running(roster.hosts):
            with watchdog.starting():
                device = claim_device(roster.device_index, roster.ranks_on_node)
                watchdog.tick()
                ranks = connect_ranks(store, roster, device, watchdog)
                if store is None and needs_group:
                    _make_group(ranks.device.backend, ranks.device, dist.HashStore())
                    stack.callback(dist.destroy_process_group)
                ranks = _prove(ranks, roster.hosts)
            if not device.is_cpu:
                stack.enter_context(cards.local_rank_as_index(device.torch))
            if device.type == "cuda":
                stack.enter_context(cards.without_cudnn_attention())
                stack.enter_context(cards.own_triton_cache(rank))
            yield ranks
            ranks.barrier()
        ranks.barrier()
    # Not after a failure: the peers may be inside a collective, and leaving the group would wait for them.
    if store is not None:
        dist.destroy_process_group()


@contextlib.contextmanager
def _nccl_monitor_after(deadline: float) -> Iterator[None]:
    """torch aborts a rank whose NCCL thread is stuck in CUDA, as when a peer hangs. Let the watchdog go first."""
    if _NCCL_HEARTBEAT in os.environ:
        yield
        return
    seconds = min(deadline + _NCCL_HEARTBEAT_SECONDS, _NO_TIMEOUT.total_seconds())
    os.environ[_NCCL_HEARTBEAT] = str(math.ceil(seconds))
    try:
        yield
    finally:
        os.environ.pop(_NCCL_HEARTBEAT, None)


def connect_ranks(store: dist.Store | None, roster: Roster, device: Device, watchdog: Watchdog) -> Ranks:
    """Find out which ranks share a card and, if there are several ranks, make the process group."""
    share_cores(roster.ranks_on_node)
    own_card = None if device.is_cpu else cards.identify_card(device.torch)
    all_cards = exchange(store, "card", own_card)
    node_cards = [all_cards[rank] for rank in roster.neighbours]
    if own_card:
        device = dataclasses.replace(device, sharers=node_cards.count(own_card))
    if (idle := device.count - len(set(node_cards))) > 0:
        logger.warning(
            f"{idle} of this node's {device.count} devices are idle. To use them all,"
            f" start {device.count} processes for each node"
            " (accelerate: --num_processes, torchrun: --nproc_per_node)."
        )
    if store is not None:
        backends = exchange(store, "backend", device.backend)
        if not device.is_cpu and "gloo" in backends:
            host = roster.hosts[backends.index("gloo")]
            logger.warning(
                f"On {host} not every rank has a device of its own, so all talk by gloo, which is slow."
            )
        network.choose_gloo_interface([member.address for member in roster.members], roster.rank)
        with fabric.explaining_connection():
            _make_group(device.backend if len(set(backends)) == 1 else "gloo", device, store)
    return Ranks(roster.rank, len(roster.members), roster.local_rank, roster.ranks_on_node, device, watchdog)


def _make_group(backend: str, device: Device, store: dist.Store) -> None:
    if backend == "gloo" and device.type == "cuda":
        # Under the bare name DeepSpeed copies a card's tensors to the host and back, and with that overwrites
        # ZeRO-3's reduced gradients by each rank's own.
        backend = "cpu:gloo,cuda:gloo"
    dist.init_process_group(
        backend, store=store, rank=launch.rank(), world_size=launch.world_size(), timeout=_NO_TIMEOUT
    )


def _prove(ranks: Ranks, hosts: list[str]) -> Ranks:
    """Check that all ranks have one kind of device and that data crosses whole; then measure what that took."""
    kinds = ranks.gather(ranks.device.type)
    first = next((rank for rank, kind in enumerate(kinds) if kind != "cpu"), 0)
    if ranks.device.type != kinds[first]:
        raise ExplainedError(
            f"Its device is {ranks.device.type}, but that of rank {first} on {hosts[first]} is {kinds[first]}.",
            "Check this node's driver, its torch and its CUDA_VISIBLE_DEVICES, or leave the node out.",
        )
    ranks.barrier()  # The others wait here for that rank's word.
    if ranks.world_size > 1:
        ranks.watchdog.tick()
        fabric.prove_fabric(ranks.device.torch, hosts)
        ranks.barrier()
    [overhead] = ranks.max(ranks.device.measure_overhead())
    return dataclasses.replace(ranks, device_overhead=overhead)
