"""A RoCE port's table of GIDs."""

import ipaddress
import re
from collections.abc import Iterator
from dataclasses import dataclass

from vsysfs.host.tree import Tree

_GID_FILE = re.compile(r"(.*/ports/\d+)/(?:gids|gid_attrs/types|gid_attrs/ndevs)/\d+")


@dataclass(frozen=True)
class Gid:
    index: int
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    roce_version: int
    netdev: str

    @property
    def link_local(self) -> bool:
        """Whether this is the default GID, which every port has and no router forwards."""
        return self.address.version == 6 and self.address.is_link_local

    @property
    def rank(self) -> tuple[bool, int, int]:
        """A key that sorts the best GID first: a routable one, then RoCE v2, then IPv4."""
        return self.link_local, -self.roce_version, self.address.version


def port_of_gid_file(path: str) -> str | None:
    """Return the folder of the port whose GID table has this file, or None for any other path."""
    match = _GID_FILE.fullmatch(path) if "/gid" in path else None
    return match and match[1]


def depends_on_netns(sys: Tree, path: str) -> bool:
    """Whether a file's value may depend on its reader's network namespace. Only RoCE's GIDs have a netdev."""
    port = port_of_gid_file(path)
    return port is not None and sys.text(f"{port}/link_layer") == "Ethernet"


def read_gids(sys: Tree, port: str) -> Iterator[Gid]:
    """Yield the GIDs that are in use. `port` is the port's folder."""
    for name in sys.names(f"{port}/gids"):
        try:
            index, address = int(name), ipaddress.IPv6Address(sys.text(f"{port}/gids/{name}") or "")
        except ValueError:
            continue
        if not address.is_unspecified and (netdev := sys.text(f"{port}/gid_attrs/ndevs/{name}")):
            version = 2 if sys.text(f"{port}/gid_attrs/types/{name}") == "RoCE v2" else 1
            yield Gid(index, address.ipv4_mapped or address, version, netdev)
