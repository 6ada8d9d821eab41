"""Intel's Gaudi accelerators. The adapter on the same function is an ordinary one of `verbs.py`."""

import re
from collections.abc import Iterator

from vsysfs.host.inventory import Function, Gpu, Node, Role
from vsysfs.host.kind import Kind, PciScan
from vsysfs.host.kinds.drm import is_idle
from vsysfs.host.nodes import node_at
from vsysfs.host.pci import HABANA, address_above
from vsysfs.host.tree import Tree

#: By class, the folder of its nodes in /dev. Drivers before Linux 6.7 have a class of their own.
_DEV_FOLDERS = {"accel": "accel/", "habanalabs": ""}
_NODE = re.compile(r"(accel|hl)(_controlD)?([0-9]+)")


class Gaudis(Kind):
    name = "gaudi"
    role = Role.GPU
    subsystems = tuple(_DEV_FOLDERS)  # not `classes`: a laptop's NPU is in class/accel too
    sys_files = ("devices/.*/(accel|habanalabs)/[^/]+/(uevent|(device/)?(pci_addr|module_id))",)
    dev_names = ("hl(_controlD)?[0-9]+",)

    def claims(self, function: Function) -> bool:
        return function.vendor == HABANA

    def find(self, scan: PciScan) -> Iterator[Gpu]:
        sys = scan.host.sys
        nodes: dict[str | None, list[Node]] = {}
        for address, node in _nodes(sys) if scan.claimed else ():
            nodes.setdefault(address, []).append(node)
        for function in scan.claimed:
            own = nodes.get(function.address, [])
            yield Gpu(
                key=function.address,
                function=function,
                nodes=tuple(own),
                # This includes folders below the function, which stays in a view that has only its adapter.
                folders=tuple(node.sys_path for node in own if node.sys_path),
                computes=not is_idle(sys, function),
            )


def _nodes(sys: Tree) -> Iterator[tuple[str | None, Node]]:
    """Yield each node with its function's address. A compute node comes before its control node.

    Some drivers make them virtual devices. Then the compute node has the address in an attribute, and the
    control node has the same number.
    """
    for kind, dev_folder in _DEV_FOLDERS.items():
        addresses: dict[str, str | None] = {}
        for match in filter(None, map(_NODE.fullmatch, sys.names(f"class/{kind}"))):
            path = sys.follow(f"class/{kind}/{match[0]}")
            if path and (node := node_at(sys, path, dev_folder + match[0])):
                told = (
                    address_above(path) or sys.text(f"{path}/pci_addr") or sys.text(f"{path}/device/pci_addr")
                )
                yield addresses.setdefault(match[3], told), node
