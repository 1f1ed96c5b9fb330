"""Which ranks are on which node. Not every launcher says so, so the ranks tell each other."""

import dataclasses
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from qlora_dist.runtime import launch
from qlora_dist.runtime.start.network import address_toward
from qlora_dist.runtime.start.rendezvous import exchange

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@dataclass(frozen=True)
class Member:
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
class Roster:
    members: list[Member]
    rank: int

    @property
    def hosts(self) -> list[str]:
        return [member.host for member in self.members]

    @property
    def neighbours(self) -> list[int]:
        """The ranks of this node, this one included."""
        node = self.members[self.rank].node
        return [rank for rank, member in enumerate(self.members) if member.node == node]

    @property
    def ranks_on_node(self) -> int:
        return launch.ranks_on_node() or len(self.neighbours)

    @property
    def local_rank(self) -> int:
        return launch.local_rank() if launch.ranks_on_node() else self.neighbours.index(self.rank)

    @property
    def device_index(self) -> int:
        """The launcher's LOCAL_RANK, unless it gave several ranks of this node the same."""
        given = {self.members[rank].launcher_local_rank for rank in self.neighbours}
        return launch.local_rank() if len(given) == len(self.neighbours) else self.local_rank


def call_roster(store: dist.Store | None) -> Roster:
    """Introduce this rank to the others, and wait for them. `store` is None for one process."""
    own = Member(
        host=socket.gethostname(),
        boot_id=_BOOT_ID.read_text() if _BOOT_ID.exists() else "",
        launcher_local_rank=launch.local_rank(),
        address=None if store is None else address_toward(os.environ["MASTER_ADDR"]),
    )
    everyone = exchange(store, "member", dataclasses.asdict(own))
    return Roster([Member(**fields) for fields in everyone], launch.rank())
