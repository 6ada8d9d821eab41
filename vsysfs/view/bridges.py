"""The files of a rebuilt PCI tree's made-up folders. Each function yields paths, with their entries."""

import os
import posixpath
from collections.abc import Iterator, Mapping

from vsysfs.host.config_space import config_header
from vsysfs.policy.topology.pci_tree import Bridge, Link, RootBus
from vsysfs.view.paths import link_text
from vsysfs.view.verdict import FOLDER, Entry

Entries = Iterator[tuple[str, Entry]]

_BRIDGE_CLASS = 0x060400
_NO_RESOURCES = "\n".join([" ".join([f"{0:#018x}"] * 3)] * 17)


def link(path: str, target: str) -> tuple[str, Entry]:
    return path, Entry.link(os.fsencode(link_text(path, target)))


def _files(folder: str, values: Mapping[str, object]) -> Entries:
    for name, value in values.items():
        if value is not None:
            yield f"{folder}/{name}", Entry.fixed(f"{value}\n".encode())


def place_files(folder: str, root: RootBus, pcie: Link) -> Entries:
    """Yield the files whose values depend on where a function sits: its NUMA node, CPUs and PCIe link.

    NCCL reads a link's maximum speed and width, and UCX and hwloc read the current ones.
    """
    yield from _files(
        folder, {"numa_node": root.numa, "local_cpus": root.cpu_mask, "local_cpulist": root.cpu_list}
    )
    for kind in ("max", "current"):
        yield from _files(folder, {f"{kind}_link_speed": pcie.speed, f"{kind}_link_width": pcie.width})


def bus_entries(owner: str, name: str, root: RootBus) -> Entries:
    """Yield a bus's folder below its root or bridge, and its link in class/pci_bus.

    NCCL and NVSHMEM find a function through that link.
    """
    folder = f"{owner}/pci_bus/{name}"
    yield folder, FOLDER
    yield f"{folder}/uevent", Entry.fixed(b"")
    yield from _files(folder, {"cpuaffinity": root.cpu_mask, "cpulistaffinity": root.cpu_list})
    yield link(f"{folder}/device", owner)
    yield link(f"{folder}/subsystem", "class/pci_bus")
    yield link(f"class/pci_bus/{name}", folder)


def root_entries(root: RootBus) -> Entries:
    yield root.path, FOLDER
    yield f"{root.path}/uevent", Entry.fixed(b"")
    yield f"{root.path}/pci_bus", FOLDER
    yield from bus_entries(root.path, root.path.removeprefix("devices/pci"), root)


def bridge_entries(bridge: Bridge, root: RootBus) -> Entries:
    """Yield a bridge that has no driver, with all the files that lspci, hwloc and libudev require."""
    path, address = bridge.path, posixpath.basename(bridge.path)
    domain, bus, _ = address.split(":")
    vendor, device, sub_vendor, sub_device = bridge.ids
    modalias = f"pci:v{vendor:08X}d{device:08X}sv{sub_vendor:08X}sd{sub_device:08X}bc06sc04i00"
    uevent = (
        f"PCI_CLASS={_BRIDGE_CLASS:X}\nPCI_ID={vendor:04X}:{device:04X}\n"
        f"PCI_SUBSYS_ID={sub_vendor:04X}:{sub_device:04X}\nPCI_SLOT_NAME={address}\nMODALIAS={modalias}"
    )
    values = {
        "class": f"{_BRIDGE_CLASS:#08x}",
        "vendor": f"{vendor:#06x}",
        "device": f"{device:#06x}",
        "subsystem_vendor": f"{sub_vendor:#06x}",
        "subsystem_device": f"{sub_device:#06x}",
        "revision": "0x00",
        "modalias": modalias,
        "uevent": uevent,
        "irq": 0,
        "resource": _NO_RESOURCES,
        "secondary_bus_number": bridge.secondary,
        "subordinate_bus_number": bridge.subordinate,
    }
    buses = int(bus, 16), bridge.secondary, bridge.subordinate
    header = config_header((vendor, device), (sub_vendor, sub_device), _BRIDGE_CLASS, 0, buses, False)
    yield path, FOLDER
    yield from _files(path, values)
    yield from place_files(path, root, bridge.link)
    yield f"{path}/config", Entry.fixed(header)
    yield link(f"{path}/subsystem", "bus/pci")
    yield link(f"bus/pci/devices/{address}", path)
    yield f"{path}/pci_bus", FOLDER
    yield from bus_entries(path, f"{domain}:{bridge.secondary:02x}", root)
