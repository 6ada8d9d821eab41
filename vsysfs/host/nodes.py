"""Character devices: from /dev, or from what sysfs and procfs say about them."""

import contextlib
import os
import re
import stat

from vsysfs.base.nodes import NVIDIA_CTL_MINOR, NVIDIA_MODESET_MINOR
from vsysfs.base.nodes import NVIDIA_MAJOR as NVIDIA_MAJOR
from vsysfs.host.inventory import Node
from vsysfs.host.manifest import parse_rdev
from vsysfs.host.tree import Folder, Tree

IMEX_FOLDER = "nvidia-caps-imex-channels"

# NVIDIA's nodes are not in sysfs. By node: the driver's name in /proc/devices, and the fixed minor.
_NVIDIA_NODES = {
    "nvidia-modeset": ("nvidia-modeset", NVIDIA_MODESET_MINOR),
    "nvidia-uvm": ("nvidia-uvm", 0),
    "nvidia-uvm-tools": ("nvidia-uvm", 1),
    "nvidia-nvswitchctl": ("nvidia-nvswitch", 255),
    f"{IMEX_FOLDER}/channel0": (IMEX_FOLDER, 0),
}


def node_at(sys: Tree, sys_path: str, dev_path: str) -> Node | None:
    """The node of the device folder `sys_path`, or None if it has none or has just gone."""
    with sys.folder(sys_path) as folder:
        return node_of(folder, dev_path)


def node_of(folder: Folder, dev_path: str) -> Node | None:
    try:
        return Node(dev_path, parse_rdev(folder.text("dev") or ""), folder.path, folder.inode() or 0)
    except ValueError:
        return None


def class_nodes(sys: Tree, kind: str, names: re.Pattern[str]) -> tuple[Node, ...]:
    """Return the nodes of those devices of a class whose names fit. Each has the same name in /dev."""
    paths = {name: sys.follow(f"class/{kind}/{name}") for name in sys.names(f"class/{kind}")}
    found = (
        node_at(sys, path, name) for name, path in sorted(paths.items()) if path and names.fullmatch(name)
    )
    return tuple(filter(None, found))


def char_majors(proc: Tree | None) -> dict[str, int]:
    """Major numbers by driver name."""
    majors = {}
    for line in ((proc and proc.text("devices")) or "").partition("Block devices:")[0].splitlines():
        number, _, name = line.strip().partition(" ")
        if number.isdecimal() and len(number) < 5:
            majors[name] = int(number)
    return majors


def live_nodes(folder: str) -> dict[str, int]:
    """Return the device number of each character node in a folder of this machine's /dev, by name."""
    nodes = {}
    with contextlib.suppress(OSError), os.scandir(f"/dev/{folder}") as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                status = entry.stat()  # under `run`, a node may be a link
                if stat.S_ISCHR(status.st_mode):
                    nodes[entry.name] = status.st_rdev
    return nodes


def implied_nodes(sys: Tree, proc: Tree | None) -> dict[str, int]:
    """Return the nodes that a host most likely had, by path, for a capture that did not record /dev."""
    nodes = {}
    for number in sys.names("dev/char"):
        for line in (sys.text(f"dev/char/{number}/uevent") or "").splitlines():
            if line.startswith("DEVNAME="):
                with contextlib.suppress(ValueError):
                    nodes[line.removeprefix("DEVNAME=")] = parse_rdev(number)
    return nodes | nvidia_nodes(proc)


def nvidia_nodes(proc: Tree | None) -> dict[str, int]:
    """The nodes that NVIDIA's loaded modules answer on, by path, whether or not /dev has them yet."""
    nodes = {}
    majors = char_majors(proc)
    for path, (driver, minor) in _NVIDIA_NODES.items():
        if driver in majors:
            nodes[path] = os.makedev(majors[driver], minor)
    if proc and proc.exists("driver/nvidia"):
        nodes["nvidiactl"] = os.makedev(NVIDIA_MAJOR, NVIDIA_CTL_MINOR)
    return nodes
