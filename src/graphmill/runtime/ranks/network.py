"""Which of a machine's interfaces the ranks talk over.

Left to itself, Gloo takes the address of the host's name, which on many systems is a loopback one that no other machine
can reach. So the interface is chosen by the route that really leads to the other ranks.
"""

import ipaddress
import os
import socket
from collections.abc import Sequence
from contextlib import suppress


def loopback_interface() -> str | None:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)


def is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return address == "localhost"


def own_address(toward: str) -> str:
    """This machine's end of the IPv4 route to a host, or "" if there is none. No packet is sent."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((toward, 9))
        return str(probe.getsockname()[0])
    return ""


def choose_interface(rank: int, addresses: Sequence[str]) -> str | None:
    """From each rank's `own_address` toward rank 0's machine. None leaves the choice to the user or to Gloo."""
    if os.environ.get("GLOO_SOCKET_IFNAME") or not all(addresses):
        return None
    outside = [address for address in addresses if not is_loopback(address)]
    if not outside:
        return loopback_interface()
    return _interface_of(own_address(outside[0]) if is_loopback(addresses[rank]) else addresses[rank])


def _interface_of(address: str) -> str | None:
    import psutil

    return next(
        (name for name, own in psutil.net_if_addrs().items() if any(one.address == address for one in own)), None
    )
