"""The network interface for gloo.

Left alone, gloo listens at the address that the host's name resolves to, which on Debian and Ubuntu is 127.0.1.1.
"""

import contextlib
import ipaddress
import logging
import os
import socket
from collections.abc import Sequence

import psutil

logger = logging.getLogger(__name__)

NETWORK_FIX = (
    "Check that every node has started, resolves the others' names and has its ports open to them."
    " With several network cards, name the right one in NCCL_SOCKET_IFNAME, which gloo follows too."
)
_ANY_PORT = 9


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
    """Set GLOO_SOCKET_IFNAME, unless the user has. `addresses` are the ranks' ends of their routes to the master."""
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
