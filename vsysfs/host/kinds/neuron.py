"""AWS's Trainium and Inferentia chips, if a policy's `classify` names them.

Their nodes have no parent in sysfs, and the driver numbers them by the board's wiring. So nothing tells which
node is which chip's, and a view that holds one chip keeps the functions and nodes of them all.
"""

import re
from collections.abc import Iterator

from vsysfs.host.inventory import Function, Gpu, Role
from vsysfs.host.kind import Kind, PciScan
from vsysfs.host.kinds.drm import is_idle
from vsysfs.host.nodes import class_nodes
from vsysfs.host.pci import AMAZON

_CLASS = "neuron_device"
_NODE = re.compile(r"neuron[0-9]+")
_IDS = range(0x7000, 0x8000)  # Inferentia is 7064, and each later chip has a higher number


class NeuronChips(Kind):
    name = "neuron"
    role = Role.GPU
    subsystems = (_CLASS,)
    sys_files = (f"devices/virtual/{_CLASS}/[^/]+/uevent",)
    dev_names = (_NODE.pattern,)

    def claims_if_classified(self, function: Function) -> bool:
        return function.vendor == AMAZON and function.device in _IDS

    def find(self, scan: PciScan) -> Iterator[Gpu]:
        sys = scan.host.sys
        nodes = class_nodes(sys, _CLASS, _NODE) if scan.claimed else ()
        working = [function.address for function in scan.claimed if not is_idle(sys, function)]
        for function in scan.claimed:
            if function.address not in working:
                yield Gpu(key=function.address, function=function, computes=False)
                continue
            others = tuple(address for address in working if address != function.address)
            yield Gpu(
                key=function.address,
                function=function,
                parts=others,
                nodes=nodes,
                unplaced_nodes=nodes if others else (),
                folders=tuple(node.sys_path for node in nodes if node.sys_path),
            )
