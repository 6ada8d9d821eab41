"""NVSwitches on the PCI bus."""

import os
from collections.abc import Iterator

from vsysfs.host.inventory import Device, Function, Node, Role
from vsysfs.host.kind import Kind, PciScan
from vsysfs.host.nodes import char_majors
from vsysfs.host.pci import NVIDIA

_PROC_SWITCHES = "driver/nvidia-nvswitch/devices"
_OTHER_BRIDGE_CLASS = 0x0680
_CONTROL_MINOR = 255


class NvSwitches(Kind):
    name = "nvswitch"
    role = Role.NVSWITCH
    proc_files = (f"{_PROC_SWITCHES}/*/information",)

    def claims(self, function: Function) -> bool:
        return function.vendor == NVIDIA and function.pci_class >> 8 == _OTHER_BRIDGE_CLASS

    def find(self, scan: PciScan) -> Iterator[Device]:
        major = char_majors(scan.host.proc).get("nvidia-nvswitch") if scan.claimed else None

        def node(suffix: object, minor: int) -> tuple[Node, ...]:
            return () if major is None else (Node(f"nvidia-nvswitch{suffix}", os.makedev(major, minor)),)

        for number, function in enumerate(scan.claimed):
            yield Device(
                group="nvswitches",
                key=function.address,
                function=function,
                # Nothing tells a switch's minor. This guesses by PCI order, so grant all switches or none.
                nodes=node(number, number),
                shared_nodes=node("ctl", _CONTROL_MINOR),
                proc_folder=f"{_PROC_SWITCHES}/{function.address}",
            )
