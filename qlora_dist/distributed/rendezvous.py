"""Start-up: the ranks find each other, choose a network interface and test their collectives."""

import contextlib
import dataclasses
import datetime
import ipaddress
import json
import logging
import os
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil
import torch
import torch.distributed as dist

from qlora_dist.errors import ExplainedError
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import is_peer_disconnect, summarize_error

logger = logging.getLogger(__name__)

T = TypeVar("T")

CORRUPTION_FIX = "Try NCCL_P2P_DISABLE=1, and report the node: its links damage data."
NETWORK_FIX = (
    "Check that every node has started, resolves the others' names and has its ports open to them."
    " With several network cards, name the right one in NCCL_SOCKET_IFNAME, which gloo follows too."
)
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_ANY_PORT = 9
_STORE_TIMEOUT = datetime.timedelta(minutes=30)
# An elastic job's agents have met just before, so a rank that is this late has lost its node.
_ELASTIC_MEETING_TIMEOUT = datetime.timedelta(minutes=3)
# NCCL sends small messages by other protocols than a model's blocks. These are 16 MiB.
_DEVICE_VALUES = 2**22
_CPU_VALUES = 2**14


def open_rendezvous_store(rank: int, world_size: int) -> dist.Store:
    """Open the launcher's key-value store, under a prefix that has no keys yet.

    A torchrun that restarts its workers keeps the keys of the attempt before, and its count of restarts
    differs between nodes. So rank 0 names a new prefix, in answer to a name that each rank has just made up.
    """
    timeout = _ELASTIC_MEETING_TIMEOUT if launch.is_elastic() else _STORE_TIMEOUT
    try:
        whole = next(dist.rendezvous("env://", timeout=timeout))[0]
    except dist.DistError as error:
        place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise ExplainedError(
            f"The ranks can't meet at {place}: {summarize_error(error)}", NETWORK_FIX
        ) from error
    store = dist.PrefixStore("qlora-dist", whole)
    prefix = name = uuid.uuid4().hex
    if rank == 0:
        _announce_store_prefix(store, prefix, world_size)
        _forget_closed_group(whole)
    else:
        store.set(f"hello/{rank}", name)
        prefix = store.get(f"welcome/{name}").decode()
        store.set(f"{prefix}/joined/{rank}", "1")
    whole.set_timeout(_STORE_TIMEOUT)
    return dist.PrefixStore(prefix, store)


def _announce_store_prefix(store: dist.Store, prefix: str, world_size: int) -> None:
    end = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    absent = list(range(1, world_size))
    while absent := [rank for rank in absent if not store.check([f"{prefix}/joined/{rank}"])]:
        if time.monotonic() > end:
            raise ExplainedError(
                f"{len(absent)} rank(s) never joined, the first of them rank {absent[0]}.",
                "Look for an error on its node.",
            )
        for rank in absent:
            if store.check([f"hello/{rank}"]):
                store.set(f"welcome/{store.get(f'hello/{rank}').decode()}", prefix)
        time.sleep(0.02)


def _forget_closed_group(store: dist.Store) -> None:
    """Delete the keys of a group that one of TRL's configs started. The next would hang on its addresses."""
    for key in store.list_keys():
        if key.lstrip("/").startswith("default_pg"):
            store.delete_key(key)


def all_gather_via_store(store: dist.Store | None, topic: str, own: T) -> list[T]:
    """Collect every rank's value, as JSON, before there is a process group. `store` is None for one process."""
    if store is None:
        return [own]
    store.set(f"{topic}/{launch.rank()}", json.dumps(own))
    return [json.loads(store.get(f"{topic}/{rank}")) for rank in range(launch.world_size())]


@dataclass(frozen=True)
class RankInfo:
    """What a rank says about itself before any collective."""

    host: str
    boot_id: str
    """Tells apart machines of one name."""
    launcher_local_rank: int
    address: str | None
    """Its own end of the route to the master, unless that is the loopback."""

    @property
    def node(self) -> tuple[str, str]:
        return self.host, self.boot_id


@dataclass(frozen=True)
class ClusterTopology:
    """Which ranks are on which node. Not every launcher says so, so the ranks tell each other."""

    members: list[RankInfo]
    rank: int

    @property
    def hosts(self) -> list[str]:
        return [member.host for member in self.members]

    @property
    def node_ranks(self) -> list[int]:
        """The ranks of this node, this one included."""
        node = self.members[self.rank].node
        return [rank for rank, member in enumerate(self.members) if member.node == node]

    @property
    def ranks_on_node(self) -> int:
        return launch.ranks_on_node() or len(self.node_ranks)

    @property
    def local_rank(self) -> int:
        return launch.local_rank() if launch.ranks_on_node() else self.node_ranks.index(self.rank)

    @property
    def device_index(self) -> int:
        """The launcher's LOCAL_RANK, unless it gave several ranks of this node the same."""
        given = {self.members[rank].launcher_local_rank for rank in self.node_ranks}
        return launch.local_rank() if len(given) == len(self.node_ranks) else self.local_rank


def gather_topology(store: dist.Store | None) -> ClusterTopology:
    """Introduce this rank to the others, and wait for them. `store` is None for one process."""
    own = RankInfo(
        host=socket.gethostname(),
        boot_id=_BOOT_ID.read_text() if _BOOT_ID.exists() else "",
        launcher_local_rank=launch.local_rank(),
        address=None if store is None else address_toward(os.environ["MASTER_ADDR"]),
    )
    everyone = all_gather_via_store(store, "member", dataclasses.asdict(own))
    return ClusterTopology([RankInfo(**fields) for fields in everyone], launch.rank())


def address_toward(host: str) -> str | None:
    """Find this machine's end of the route to `host`. None if there is no route, or only the loopback."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # For UDP this only looks up the route, and sends nothing.
                address = ipaddress.ip_address(probe.getsockname()[0].partition("%")[0])
                address = getattr(address, "ipv4_mapped", None) or address
                return None if address.is_loopback else str(address)
    return None


def choose_gloo_interface(addresses: Sequence[str | None], rank: int) -> None:
    """Set GLOO_SOCKET_IFNAME, unless the user has. `addresses` are the ranks' ends of their routes to the master.

    Left alone, gloo listens at the address that the host's name resolves to: on Debian and Ubuntu, 127.0.1.1.
    """
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    # On the master's own node its name may lead to the loopback, so there the route to a peer counts.
    peer = next(filter(None, addresses), None)
    own = addresses[rank] or (peer and address_toward(peer))
    interfaces = _running_interfaces()
    routed = [name for name, held in interfaces.items() if own in held]
    choices = routed
    if wanted := os.environ.get("NCCL_SOCKET_IFNAME"):
        reachable = [name for name, held in interfaces.items() if not peer or "127.0.0.1" not in held]
        if not (choices := select_interfaces(wanted, [*routed, *reachable])):
            logger.warning(
                f"NCCL_SOCKET_IFNAME={wanted} names no interface of {socket.gethostname()} that reaches the"
                f" other ranks; it has {', '.join(interfaces)}. gloo takes the route to the master."
            )
            choices = routed
    if choices:
        os.environ["GLOO_SOCKET_IFNAME"] = choices[0]


def select_interfaces(pattern: str, names: Sequence[str]) -> list[str]:
    """Keep those of `names` that NCCL would: prefixes with commas between; `^` excludes, `=` matches whole names."""
    excludes = pattern.startswith("^")
    is_exact = pattern.removeprefix("^").startswith("=")
    listed = tuple(filter(None, (word.partition(":")[0] for word in pattern.lstrip("^=").split(","))))
    return [name for name in names if (name in listed if is_exact else name.startswith(listed)) != excludes]


def _running_interfaces() -> dict[str, list[str]]:
    """Each interface that is up and has an IP address, with its addresses."""
    down = {name for name, state in psutil.net_if_stats().items() if not state.isup}
    interfaces = {
        name: [it.address.partition("%")[0] for it in held if it.family in (socket.AF_INET, socket.AF_INET6)]
        for name, held in psutil.net_if_addrs().items()
    }
    return {name: held for name, held in interfaces.items() if held and name not in down}


def check_collectives(device: torch.device, hosts: Sequence[str]) -> None:
    """Run an all-gather and an all-reduce on `device`, and check every value. All ranks call it."""
    world_size = dist.get_world_size()
    size = (_CPU_VALUES if device.type == "cpu" else _DEVICE_VALUES) // world_size
    # Small whole numbers, whose sums are exact in any order.
    expected = (torch.arange(size) % 251 + torch.arange(1, world_size + 1)[:, None]).float()
    with explain_connection_errors():
        own = expected[dist.get_rank()].to(device, copy=True)
        gathered = own.new_zeros(world_size, size)
        dist.all_gather(list(gathered), own)
        dist.all_reduce(own)
        is_intact = (gathered.cpu() == expected).all(dim=1).tolist()
        is_summed = torch.equal(own.cpu(), expected.sum(dim=0))
    if senders := [f"rank {rank} on {hosts[rank]}" for rank in range(world_size) if not is_intact[rank]]:
        raise ExplainedError(f"A test gave wrong values from {', '.join(senders[:8])}.", CORRUPTION_FIX)
    if not is_summed:
        raise ExplainedError("A test sum over the ranks gave wrong values.", CORRUPTION_FIX)


@contextlib.contextmanager
def explain_connection_errors() -> Iterator[None]:
    """Give gloo's and NCCL's errors a fix. That of a peer which has died is left for the watchdog to name."""
    try:
        yield
    except RuntimeError as error:
        if is_peer_disconnect(error):
            raise
        raise ExplainedError(
            f"Can't connect to the other ranks: {summarize_error(error, lines=4)}",
            f"{NETWORK_FIX} NCCL_DEBUG=INFO shows what NCCL tried.",
        ) from error
