"""Omni-Path adapters. Each is an ordinary one of `verbs.py`, with a further node for PSM2 and OPX.

MPI's traffic goes through that node, `/dev/hfi1_N`. Its folder in sysfs is a virtual one, and only its name,
which is the adapter's, tells whose it is.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from vsysfs.host.inventory import Adapter, Device
from vsysfs.host.kind import Kind
from vsysfs.host.nodes import class_nodes
from vsysfs.host.pci import OMNI_PATH_CLASS
from vsysfs.host.tree import Tree

_CLASS = "hfi1_user"
_UNIT = re.compile(r"hfi1_([0-9]+)")


class OmniPathNodes(Kind):
    name = "omni-path"
    subsystems = (_CLASS,)
    sys_files = (f"devices/.*/{_CLASS}/[^/]+/uevent", "devices/.*/infiniband/[^/]+/n(free)?ctxts")
    dev_names = (_UNIT.pattern,)

    def complete(self, sys: Tree, devices: Sequence[Device]) -> Sequence[Device]:
        adapters = [device for device in devices if isinstance(device, Adapter) and _is_omni_path(device)]
        if not adapters:
            return devices
        nodes = class_nodes(sys, _CLASS, _UNIT)
        # These are the nodes of adapters that were renamed.
        unplaced = tuple(node for node in nodes if all(node.path != adapter.name for adapter in adapters))

        def completed(adapter: Adapter) -> Adapter:
            unit = _UNIT.fullmatch(adapter.name)
            own = tuple(node for node in nodes if node.path == adapter.name) if unit else unplaced
            return replace(
                adapter,
                nodes=(*adapter.nodes, *own),
                data_nodes=own,
                unplaced_nodes=() if unit else unplaced,
                folders=(*adapter.folders, *(node.sys_path for node in own if node.sys_path)),
                unit=int(unit[1]) if unit else None,
            )

        by_key = {adapter.key: completed(adapter) for adapter in adapters}
        return [by_key.get(device.key, device) if device.group == "rdma" else device for device in devices]


def _is_omni_path(adapter: Adapter) -> bool:
    by_class = adapter.function is not None and adapter.function.pci_class >> 8 == OMNI_PATH_CLASS
    return bool(adapter.path) and (by_class or _UNIT.fullmatch(adapter.name) is not None)
