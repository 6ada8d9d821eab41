"""Chooses the stubs: the parts of hidden devices that stay, because a library would fail without them.

Paths are relative to /sys.
"""

from collections.abc import Collection, Iterable, Mapping

from vsysfs.host.inventory import Adapter, Inventory, Node
from vsysfs.view.paths import within

#: All that NCCL reads of a function that it only wants to place in the PCI tree.
STUB_FILES = {
    *("class", "vendor", "device", "subsystem_vendor", "subsystem_device", "revision", "subsystem"),
    *("max_link_speed", "max_link_width", "current_link_speed", "current_link_width"),
    *("numa_node", "local_cpus", "local_cpulist"),
}
#: hwloc, lspci and libudev also require these files of any function that `bus/pci/devices` lists.
LISTED_STUB_FILES = STUB_FILES | {"config", "irq", "resource", "modalias", "uevent"}
#: What stays of a hidden port of an assigned adapter. Verbs tells NCCL, NVSHMEM and UCX of all the adapter's
#: ports, and they fail if such a port's tables do not open. hwloc stops at the first port with no `state`.
PORT_STUB_NAMES = ("gids", "gid_attrs", "pkeys", "state")


def shown_ports(adapter: Adapter, assigned: Collection[int]) -> frozenset[int]:
    """Return the numbers of an adapter's ports that show in full.

    On Omni-Path these include all ports below an assigned one, because OPX counts the folders in `ports` and
    then tries the numbers from 1 to that count.
    """
    return frozenset(assigned if adapter.unit is None else range(1, max(assigned, default=0) + 1))


def port_stubs(inventory: Inventory, shown: Mapping[str, Collection[int]]) -> set[str]:
    """Return the folders of the other ports of these adapters. They open by name, but are not listed."""
    adapters = (inventory.adapter_by_key[key] for key in shown)
    return {
        f"{adapter.path}/ports/{port.number}"
        for adapter in adapters
        for port in adapter.ports
        if port.number not in shown[adapter.key]
    }


def is_port_stub(path: str, stubs: Collection[str]) -> bool:
    return any(
        path == stub or any(within(path, f"{stub}/{name}") for name in PORT_STUB_NAMES) for stub in stubs
    )


def first_unit_stubs(inventory: Inventory, held: Iterable[Adapter]) -> set[str]:
    """Return the hidden adapters' names in `class` that open as empty folders, but are not listed.

    PSM2 finds no unit at all unless it can open unit 0. `ibstat` fails on a listed adapter with no files.
    """
    return {
        f"class/infiniband/{unit.name}" for unit in _hidden_lower_units(inventory, held) if unit.unit == 0
    }


def counted_nodes(inventory: Inventory, held: Iterable[Adapter]) -> list[Node]:
    """Return the hidden adapters' nodes that must stay in /dev.

    PSM2 and OPX count nodes from 0 and stop at the first gap. Both then skip a unit that /sys lacks.
    """
    return [node for unit in _hidden_lower_units(inventory, held) for node in unit.data_nodes]


def _hidden_lower_units(inventory: Inventory, held: Iterable[Adapter]) -> list[Adapter]:
    units = {adapter.unit for adapter in held if adapter.unit is not None}
    gaps = set(range(max(units, default=0))) - units
    return [adapter for adapter in inventory.adapters if adapter.unit in gaps]
