"""The process group: joining it, and its collectives."""

import contextlib
import contextvars
import dataclasses
import datetime
import logging
import math
import multiprocessing.util
import os
import socket
import sys
import uuid
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist

from qlora_dist.distributed.rendezvous import (
    ClusterTopology,
    all_gather_via_store,
    check_collectives,
    choose_gloo_interface,
    explain_connection_errors,
    gather_topology,
    open_rendezvous_store,
)
from qlora_dist.distributed.watchdog import Watchdog
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.runtime import launch
from qlora_dist.runtime.device import (
    Device,
    claim_device,
    divide_cpu_threads,
    gpu_library_settings,
    identify_gpu,
)
from qlora_dist.runtime.elastic import find_elastic_job
from qlora_dist.runtime.hub import sharing_hub_lookups
from qlora_dist.runtime.logs import AlreadyReported, logging_as_library

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A download can take hours, so collectives never time out: the watchdog finds hangs.
_NO_TIMEOUT = datetime.timedelta(days=14)
_NCCL_HEARTBEAT, _NCCL_HEARTBEAT_SECONDS = "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", 480


@dataclass(frozen=True)
class Ranks:
    """This process among its peers: its rank, its device, and the collectives over all ranks."""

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
        """Return a single CPU rank with no process group, for work that touches no device."""
        return cls(0, 1, 0, 1, Device(torch.device("cpu"), 0, 1), Watchdog(None, 0, 1, deadline=math.inf))

    @property
    def host(self) -> str:
        return socket.gethostname()

    def barrier(self) -> None:
        self.sum(torch.zeros(1))

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """All-reduce a tensor in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def max(self, *values: int) -> list[int]:
        """All-reduce each value to its maximum."""
        tensor = torch.tensor(values)
        if self.world_size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        """All-gather a Python object."""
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
        """All-gather flat tensors of one size, end to end."""
        if self.world_size == 1:
            return tensor
        whole = tensor.new_empty(self.world_size * tensor.numel())
        dist.all_gather(list(whole.chunk(self.world_size)), tensor)
        return whole

    def disable_timeouts(self) -> None:
        """Lift the timeout of every process group. A library's groups get torch's 10 or 30 minutes, not ours."""
        for group in dist.distributed_c10d._world.pg_map:
            try:
                group.set_timeout(_NO_TIMEOUT)
            except RuntimeError as error:
                # gloo and NCCL do. Another backend keeps its own.
                if "does not support setting timeout" not in str(error):
                    raise

    @contextlib.contextmanager
    def local_main_first(self) -> Iterator[None]:
        """Let a node's first rank run the body before the others, which then find its result on disk."""
        if self.local_rank != 0:
            self.barrier()
        yield
        if self.local_rank == 0:
            self.barrier()


@contextlib.contextmanager
def init_distributed_ranks(*, hang_minutes: float, needs_group: bool = False) -> Iterator[Ranks]:
    """Connect to the other ranks, and test each device and the network under the watchdog's deadline.

    `needs_group` makes a process group even of one, as FSDP and DeepSpeed require.
    """
    if SharedRanks.current:
        yield SharedRanks.current.ranks  # Making another group would destroy that of a user's open engine.
        return
    launch.refuse_unconnected_processes()
    if job := find_elastic_job():
        job.check()
    if dist.is_initialized() and (needs_group or launch.world_size() > 1):
        # Making one of TRL's configs starts a group, with another backend and deadline than ours.
        logger.info("This process has a process group already. It is closed, and the run makes its own.")
        dist.destroy_process_group()
    rank = launch.rank()
    world_size = launch.world_size()
    store = open_rendezvous_store(rank, world_size) if world_size > 1 else None
    topology = gather_topology(store)
    watchdog = Watchdog(store, rank, world_size, deadline=60 * hang_minutes)
    with sharing_hub_lookups(store or dist.HashStore()), contextlib.ExitStack() as stack:
        # torch aborts a rank whose NCCL thread is stuck in CUDA, as when a peer hangs. Let the watchdog go first.
        if _NCCL_HEARTBEAT not in os.environ:
            seconds = min(60 * hang_minutes + _NCCL_HEARTBEAT_SECONDS, _NO_TIMEOUT.total_seconds())
            stack.enter_context(launch.temporary_env({_NCCL_HEARTBEAT: str(math.ceil(seconds))}))
        with watchdog.running(topology.hosts):
            with watchdog.starting():
                device = claim_device(topology.device_index, topology.ranks_on_node)
                watchdog.tick()
                ranks = connect_ranks(store, topology, device, watchdog)
                if store is None and needs_group:
                    _init_process_group(ranks.device.backend, ranks.device, dist.HashStore())
                    stack.callback(dist.destroy_process_group)
                ranks = _check_devices_and_network(ranks, topology.hosts)
            if not device.is_cpu:
                stack.enter_context(gpu_library_settings(device.torch, rank))
            yield ranks
            ranks.barrier()
        ranks.barrier()
    # Not after a failure: the peers may be inside a collective, and leaving the group would wait for them.
    if store is not None:
        dist.destroy_process_group()


class SharedRanks:
    """Ranks that outlive a call, for a script that drives engines. Their group lasts until the process exits."""

    current: ClassVar["SharedRanks | None"] = None

    def __init__(self, *, hang_minutes: float, needs_group: bool) -> None:
        self._stack = contextlib.ExitStack()
        self.context = contextvars.copy_context()
        """In which the ranks were joined. A notebook runs each cell in another."""
        joining = init_distributed_ranks(hang_minutes=hang_minutes, needs_group=needs_group)
        self.ranks: Ranks = self.context.run(self._stack.enter_context, joining)
        self.is_open = True
        if needs_group or self.ranks.world_size > 1:
            SharedRanks.current = self
            # Unlike atexit, this also runs in a child of multiprocessing, and not in a fork of this process.
            multiprocessing.util.Finalize(None, self._leave_at_exit, exitpriority=0)
        else:
            weakref.finalize(self, self.context.run, self._stack.close)

    def agree(self, call: str, parse_arguments: Callable[[], T], fingerprint: Callable[[T], int]) -> T:
        """Returns the parsed arguments if all ranks make this call with the same. If not, all raise InputError."""
        if self.ranks.world_size == 1:
            return parse_arguments()
        fault = digest = None
        try:
            arguments = parse_arguments()
            digest = fingerprint(arguments)
        except InputError as error:
            fault = error
        with self.ranks.watchdog.expecting_progress():
            self.ranks.watchdog.tick()
            calls, digests, faults = zip(*self.ranks.gather((call, digest, fault)), strict=True)
        if other := next((rank for rank, theirs in enumerate(calls) if theirs != calls[0]), None):
            raise InputError(
                f"Rank 0 is at {calls[0]}, and rank {other} at {calls[other]}.",
                "Every rank makes the same calls in the same order: put none under `if rank == 0`.",
            )
        for rank, theirs in enumerate(faults):
            if theirs:
                raise (
                    fault
                    if fault and all(faults)
                    else InputError(f"On rank {rank}: {theirs.cause}", theirs.fix)
                )
        if other := next((rank for rank, theirs in enumerate(digests) if theirs != digests[0]), None):
            raise InputError(
                f"Rank {other} gave {call} other arguments than rank 0.",
                "Give every rank all the examples and the same values: the engine shares the work out."
                " Seed whatever shuffles or draws them.",
            )
        return arguments

    def abort(self, error: BaseException) -> None:
        """Reports this rank's `error`, which ends the other ranks wherever they wait."""
        if self.is_open:
            self.is_open = False
            SharedRanks.current = None if SharedRanks.current is self else SharedRanks.current
            with contextlib.suppress(AlreadyReported):
                self.context.run(self._stack.__exit__, type(error), error, error.__traceback__)

    def _leave_at_exit(self) -> None:
        if not self.is_open:
            return
        uncaught = sys.exc_info()[1] or getattr(sys, "last_value", None)
        with logging_as_library():
            if isinstance(uncaught, Exception | KeyboardInterrupt):
                self.abort(uncaught)
            elif not dist.is_initialized():
                self.abort(
                    GeneratorExit()
                )  # The script has left the group by itself, so only the watchdog is stopped.
            else:
                try:
                    self.agree("the end of its script", list, len)
                    self.context.run(self._stack.close)
                except Exception as error:
                    self.abort(error)


def connect_ranks(
    store: dist.Store | None, topology: ClusterTopology, device: Device, watchdog: Watchdog
) -> Ranks:
    """Find out which ranks share a GPU and, if there are several ranks, make the process group."""
    divide_cpu_threads(topology.ranks_on_node)
    own_gpu = None if device.is_cpu else identify_gpu(device.torch)
    all_gpus = all_gather_via_store(store, "gpu", own_gpu)
    node_gpus = [all_gpus[rank] for rank in topology.node_ranks]
    if own_gpu:
        device = dataclasses.replace(device, ranks_per_device=node_gpus.count(own_gpu))
    if (idle := device.count - len(set(node_gpus))) > 0:
        logger.warning(
            f"{idle} of this node's {device.count} devices are idle. To use them all,"
            f" start {device.count} processes for each node"
            " (accelerate: --num_processes, torchrun: --nproc_per_node)."
        )
    if store is not None:
        backends = all_gather_via_store(store, "backend", device.backend)
        if not device.is_cpu and "gloo" in backends:
            host = topology.hosts[backends.index("gloo")]
            logger.warning(
                f"On {host} not every rank has a device of its own, so all talk by gloo, which is slow."
            )
        choose_gloo_interface([member.address for member in topology.members], topology.rank)
        with explain_connection_errors():
            _init_process_group(device.backend if len(set(backends)) == 1 else "gloo", device, store)
    return Ranks(
        topology.rank, len(topology.members), topology.local_rank, topology.ranks_on_node, device, watchdog
    )


def _init_process_group(backend: str, device: Device, store: dist.Store) -> None:
    if backend == "gloo" and device.type == "cuda":
        # Under the bare name DeepSpeed copies a GPU's tensors to the host and back, and with that overwrites
        # ZeRO-3's reduced gradients by each rank's own.
        backend = "cpu:gloo,cuda:gloo"
    dist.init_process_group(
        backend, store=store, rank=launch.rank(), world_size=launch.world_size(), timeout=_NO_TIMEOUT
    )


def _check_devices_and_network(ranks: Ranks, hosts: list[str]) -> Ranks:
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
        check_collectives(ranks.device.torch, hosts)
        ranks.barrier()
    [overhead] = ranks.max(ranks.device.measure_overhead())
    return dataclasses.replace(ranks, device_overhead=overhead)


def first_rank_on_each_disk(folder: Path, ranks: Ranks) -> list[int]:
    """Find, for each rank, the lowest rank whose `folder` is the same one. It tries, as paths prove nothing."""
    if ranks.world_size == 1:
        return [0]
    mark = folder / f".{uuid.uuid4().hex}.partial"  # Under this name the next start clears it after a kill.
    if ranks.local_rank == 0:
        mark.touch()
    names = ranks.gather(mark.name if ranks.local_rank == 0 else None)
    seen = (rank for rank, name in enumerate(names) if name and (folder / name).exists())
    firsts = ranks.gather(next(seen, ranks.rank))
    mark.unlink(missing_ok=True)
    return firsts
