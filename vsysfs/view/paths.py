"""The shapes of sysfs paths. All are relative to /sys."""

import posixpath
import re

from vsysfs.host.tree import Tree

#: Domains have four digits, or five behind Intel VMD, which counts from 10000.
ADDRESS = re.compile(r"1?[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
#: An interface's folder, and what lies below it.
INTERFACE = re.compile(r"(devices/.+?/net/[^/]+)(.*)", re.DOTALL)
VMBUS_GUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
VIRTUAL_NET = "devices/virtual/net"


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def link_target(path: str, text: str) -> str:
    if text.startswith("/"):
        return posixpath.relpath(text, "/sys")
    return posixpath.normpath(join(path.rpartition("/")[0], text))


def follow(tree: Tree, path: str) -> str | None:
    """Where a link leads, or None if there is no such link."""
    try:
        return link_target(path, tree.readlink(path))
    except OSError:
        return None
