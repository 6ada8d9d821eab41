"""Which interfaces have an IP address. sysfs does not say, except through RoCE's GIDs."""

import ctypes
import os

from vsysfs.host.gids import read_gids
from vsysfs.host.tree import Tree

_AF_INET, _AF_INET6 = 2, 10


class _IfAddrs(ctypes.Structure):
    """The start of `struct ifaddrs`. An address begins with its family."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("family", ctypes.POINTER(ctypes.c_ushort)),
    )


def addressed_interfaces() -> frozenset[str]:
    """Return the interfaces that have an IP address, in the caller's network namespace."""
    libc = ctypes.CDLL(None, use_errno=True)
    first = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), "getifaddrs")
    try:
        names = set()
        position = first.value
        while position:
            entry = _IfAddrs.from_address(position)
            if entry.family and entry.family[0] in (_AF_INET, _AF_INET6):
                names.add(os.fsdecode(entry.name).partition(":")[0])  # an alias reads "eth0:1"
            position = entry.next
        return frozenset(names)
    finally:
        libc.freeifaddrs(first)


def addressed_by_gids(sys: Tree) -> frozenset[str]:
    """Return the interfaces that have a routable GID, which the kernel makes only from an IP address."""
    return frozenset(
        gid.netdev
        for ibdev in sys.names("class/infiniband")
        for number in sys.names(f"class/infiniband/{ibdev}/ports")
        for gid in read_gids(sys, f"class/infiniband/{ibdev}/ports/{number}")
        if not gid.link_local
    )
