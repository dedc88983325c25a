"""The network interface on which the ranks of several machines talk.

Left alone, gloo takes the address of the host's own name, which on many clusters is loopback or the wrong network.
"""

import contextlib
import ipaddress
import os
import socket
from pathlib import Path

import psutil

ADVICE = (
    "Check the launch, and MASTER_ADDR and MASTER_PORT. "
    "On several machines, set GLOO_SOCKET_IFNAME to the network interface that joins them."
)
_ANY_PORT = 9


def _default_route(table: Path) -> str | None:
    with contextlib.suppress(OSError):
        for name, destination, *_ in map(str.split, table.read_text().splitlines()):
            if destination == "00000000":
                return name
    return None


def interface_towards(host: str, routes: Path = Path("/proc/net/route")) -> str | None:
    """The interface by which this machine reaches the main one, if that can be told."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # which picks a route, and sends nothing
            own = probe.getsockname()[0]
    except OSError:
        return None
    if ipaddress.ip_address(own).is_loopback and host not in ("localhost", address[0]):
        return _default_route(routes)  # the main machine knows its own name as loopback, but the others do not
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(each.address == own for each in addresses)), None)


def choose_interface() -> None:
    """Choose the interface for the gloo groups that are made from now on, unless the user has chosen one."""
    if interface := interface_towards(os.environ.get("MASTER_ADDR", "localhost")):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
