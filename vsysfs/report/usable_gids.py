"""Which GIDs of a RoCE port a process here can use.

The upstream kernel shows every network namespace the whole GID table of a shared adapter, with the interfaces
and addresses of all the others. So an entry counts only if this namespace has its interface and its address.
"""

import ipaddress
import socket

from vsysfs.host.gids import Gid, read_gids
from vsysfs.host.inventory import Port
from vsysfs.host.kinds.verbs import is_iwarp
from vsysfs.host.tree import Host


def is_roce(host: Host, port: Port) -> bool:
    return port.link_layer == "Ethernet" and not is_iwarp(host.sys, port.adapter.path)


def usable_gids(host: Host, port: Port) -> list[Gid]:
    """Return the port's GIDs that this network namespace can use, the best first."""
    found = read_gids(host.sys, f"{port.adapter.path}/ports/{port.number}")
    return sorted((gid for gid in found if _is_ours(host, gid)), key=lambda g: (g.rank, g.index))


def _is_ours(host: Host, gid: Gid) -> bool:
    if not host.live:
        return gid.netdev in host.addressed()
    return has_address(gid.netdev, gid.address)


def has_address(netdev: str, address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    """Whether this network namespace has both the interface and the address.

    It tries to bind a socket to the address. The interface's name alone would not tell, because every
    container has an `eth0`.
    """
    try:
        scope = socket.if_nametoindex(netdev)
        with socket.socket(
            socket.AF_INET if address.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM
        ) as probe:
            probe.bind((str(address), 0) if address.version == 4 else (str(address), 0, 0, scope))
    except OSError:
        return False
    return True
