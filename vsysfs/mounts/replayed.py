"""Gives a job the parts of a replayed host that lie outside /sys: NVIDIA's nodes, and its files in /proc.

They come first, and the other steps then hide devices in them as they do on a live host. A machine that has
NVIDIA's driver keeps its own.
"""

import os
import stat
from contextlib import suppress
from typing import NamedTuple

from vsysfs.base import linux
from vsysfs.mounts.target import Target

#: The folder of /proc by which NVIDIA's driver shows that it is loaded.
DRIVER = "driver/nvidia"
_PROC_NAMES = ("devices", "driver")


def lacks_driver() -> bool:
    """Return whether the mount namespace that we are in has a /proc, and no NVIDIA driver there."""
    return os.path.isdir("/proc/driver") and not os.path.exists(f"/proc/{DRIVER}")


class AddNodes(NamedTuple):
    """Makes nodes in a /dev that is the job's alone. What it has already, file or folder, stays as it is."""

    nodes: dict[str, int]  # device numbers, by their paths below /dev

    def apply(self, target: Target) -> None:
        present = target.names("/dev")
        with target.outside():
            taken = os.listdir("/sys/dev/char")
        for path, rdev in self.nodes.items():
            if path.partition("/")[0] not in present:
                # On this machine the number may be another driver's, such as a watchdog's.
                _make_node(f"/dev/{path}", 0 if f"{os.major(rdev)}:{os.minor(rdev)}" in taken else rdev)


def _make_node(path: str, rdev: int) -> None:
    if not os.path.isdir(folder := os.path.dirname(path)):
        os.mkdir(folder)
        os.chmod(folder, 0o755)
    try:
        os.mknod(path, stat.S_IFCHR, rdev)
    except PermissionError:
        os.mknod(path, stat.S_IFCHR, 0)  # the one number that anyone may make; no driver is behind it either
    os.chmod(path, 0o666)


class BindProc(NamedTuple):
    """Mounts a replayed host's /proc/devices and /proc/driver on the job's."""

    proc: str  # that host's proc/

    def apply(self, target: Target) -> None:
        for name in _PROC_NAMES:
            with suppress(FileNotFoundError):
                with target.outside():
                    clone = linux.clone_tree(
                        target.open(f"{os.path.realpath(self.proc)}/{name}"), read_only=True
                    )
                target.put(clone, f"/proc/{name}")
