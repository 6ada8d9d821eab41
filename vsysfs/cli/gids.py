"""Which GIDs of a RoCE port a process here can use.

The kernel shows every network namespace the whole GID table of a shared adapter, with the interfaces and
addresses of all the others. So an entry counts only if this namespace has its interface and its address.
"""

import ipaddress
import socket
from dataclasses import dataclass

from vsysfs.host.inventory import Adapter, Port
from vsysfs.host.tree import Host


@dataclass(frozen=True)
class Gid:
    index: int
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    roce_version: int
    netdev: str

    @property
    def link_local(self) -> bool:
        """The default GID, which every port has and no router forwards."""
        return self.address.version == 6 and self.address.is_link_local

    @property
    def rank(self) -> tuple[bool, int, int]:
        """Lower is better: routable, then RoCE v2, then IPv4."""
        return self.link_local, -self.roce_version, self.address.version


def is_roce(host: Host, adapter: Adapter, port: Port) -> bool:
    iwarp = "RNIC" in (host.sys.text(f"{adapter.path}/node_type") or "")
    return port.link_layer == "Ethernet" and not iwarp


def usable_gids(host: Host, adapter: Adapter, port: Port) -> list[Gid]:
    """The best first."""
    folder = f"{adapter.path}/ports/{port.number}"
    found = (_read_gid(host, folder, name) for name in host.sys.names(f"{folder}/gids"))
    return sorted((gid for gid in found if gid and _is_ours(host, gid)), key=lambda g: (g.rank, g.index))


def _read_gid(host: Host, folder: str, name: str) -> Gid | None:
    try:
        index, address = int(name), ipaddress.IPv6Address(host.sys.text(f"{folder}/gids/{name}") or "")
    except ValueError:
        return None
    if address.is_unspecified or not (netdev := host.sys.text(f"{folder}/gid_attrs/ndevs/{name}")):
        return None
    version = 2 if host.sys.text(f"{folder}/gid_attrs/types/{name}") == "RoCE v2" else 1
    return Gid(index, address.ipv4_mapped or address, version, netdev)


def _is_ours(host: Host, gid: Gid) -> bool:
    if not host.live:
        return gid.netdev in host.addressed()
    return has_address(gid.netdev, gid.address)


def has_address(netdev: str, address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    """Binds a socket, which sends nothing. The name alone would not do: every container has an `eth0`."""
    try:
        scope = socket.if_nametoindex(netdev)
        with socket.socket(
            socket.AF_INET if address.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM
        ) as probe:
            probe.bind((str(address), 0) if address.version == 4 else (str(address), 0, 0, scope))
    except OSError:
        return False
    return True
