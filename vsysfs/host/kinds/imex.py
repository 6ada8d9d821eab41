"""NVIDIA's IMEX channels, through which a job's GPUs share memory between nodes. Each is only a node."""

import os
import re
from collections.abc import Iterator

from vsysfs.host.inventory import Device, Inventory, Node
from vsysfs.host.kind import Kind, PciScan
from vsysfs.host.nodes import IMEX_FOLDER

_CHANNELS = 2048  # what NVIDIA's driver offers, unless it is told otherwise


class ImexChannels(Kind):
    name = "imex"
    dev_folders = (IMEX_FOLDER,)

    def find(self, scan: PciScan) -> Iterator[Device]:
        nodes = scan.host.dev_nodes(IMEX_FOLDER)
        numbers = (match[1] for name in nodes if (match := re.fullmatch(r"channel([0-9]{1,7})", name)))
        for number in sorted(numbers, key=int):
            yield _channel(int(number), nodes[f"channel{number}"])


def _channel(number: int, rdev: int) -> Device:
    return Device(
        group="imex_channels", key=str(number), nodes=(Node(f"{IMEX_FOLDER}/channel{number}", rdev),)
    )


def possible_channels(inventory: Inventory) -> frozenset[int]:
    """The channels that a container can have. A runtime makes their nodes by number, if /dev lacks them."""
    return frozenset(inventory.imex_channels).union(range(_CHANNELS if inventory.imex_major else 0))


def channels_beyond_dev(numbers: frozenset[int], inventory: Inventory) -> list[Device]:
    """Return a device for each of these channels that the host's /dev lacks."""
    major = inventory.imex_major
    lacking = sorted(numbers - inventory.imex_channels.keys())
    return [] if major is None else [_channel(number, os.makedev(major, number)) for number in lacking]
