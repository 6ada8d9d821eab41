"""Helpers that classify sysfs paths and follow their links. Paths are relative to /sys."""

import enum
import posixpath
import re

from vsysfs.host.kinds.amd import KFD_PROCESSES
from vsysfs.host.tree import Tree

VMBUS_GUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
VIRTUAL_NET = "devices/virtual/net"
SLOTS = "bus/pci/slots/"
#: Folders whose children are named by a bare number. Only a child's content says which device it is about.
NUMBERED_FOLDERS = ("kernel/irq/", "kernel/iommu_groups/", SLOTS, f"{KFD_PROCESSES}/")
_RDMA_CLASS = re.compile(r"/infiniband\w*(?:/|$)")


class PathKind(enum.Enum):
    """The part of sysfs that a path is in. This decides which sysfs has it, and whether it may be cached."""

    NETWORK = enum.auto()  # each network namespace has its own, and we get events only for the host's
    RDMA = enum.auto()  # the host has them all, but for those that were moved to another namespace
    NUMBERED = enum.auto()  # interrupts, IOMMU groups, slots and GPU processes, which have no events
    PLAIN = enum.auto()


def kind_of(path: str) -> PathKind:
    if "/net/" in f"/{path}/":
        return PathKind.NETWORK
    if path.startswith(NUMBERED_FOLDERS) or "/msi_irqs/" in path:
        return PathKind.NUMBERED
    return PathKind.RDMA if _RDMA_CLASS.search(path) else PathKind.PLAIN


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def link_target(path: str, text: str) -> str:
    if text.startswith("/"):
        return posixpath.relpath(text, "/sys")
    return posixpath.normpath(join(path.rpartition("/")[0], text))


def link_text(path: str, target: str) -> str:
    """Return the text of a link as the kernel would write it.

    The text always ends in the target's name, even if the target is a folder above the link.
    """
    folder, name = posixpath.split(f"/{target}")
    return posixpath.join(posixpath.relpath(folder, posixpath.dirname(f"/{path}")), name).removeprefix("./")


def follow(tree: Tree, path: str) -> str | None:
    """Where a link leads, or None if there is no such link."""
    try:
        return link_target(path, tree.readlink(path))
    except OSError:
        return None
