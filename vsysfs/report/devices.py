"""The devices that reports list, and what they call them. An adapter is listed as its ports.

The reports' only knowledge of NVSwitches and IMEX channels is in this module. A new kind of GPU or adapter
needs no change here.
"""

import re

from vsysfs.host.inventory import BARE, Adapter, Device, Function, Gpu, Inventory, Port, Use
from vsysfs.policy.assignment import Assignment

Listed = Device | Port
#: The singular and the plural for PCI devices that have no names of their own, by `Device.group`.
NOUNS = {"nvswitches": ("NVSwitch", "NVSwitches")}
_USES = {Use.NVLINK_BRIDGE: "NVLink bridge", Use.MANAGEMENT: "management", Use.NO_UVERBS: "no uverbs"}


def natural(name: str) -> list[str]:
    """Return a sort key that puts mlx5_2 before mlx5_10."""
    return [part.zfill(12) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def listed_ports(inventory: Inventory) -> list[Port]:
    """Return the adapters' ports, in the order of their names."""
    adapters = sorted(inventory.adapters, key=lambda adapter: natural(adapter.name))
    return [port for adapter in adapters for port in adapter.ports]


def bare_ports(inventory: Inventory) -> list[Port]:
    """Return a placeholder port for each RDMA function that has no port, such as one bound to VFIO."""
    return [port for port in inventory.ports if port.number == BARE and port.adapter.function]


def listed_devices(inventory: Inventory) -> list[Listed]:
    others = [device for device in inventory.devices if device.function and not isinstance(device, Adapter)]
    return [*others, *listed_ports(inventory), *bare_ports(inventory)]


def held_devices(assignment: Assignment, inventory: Inventory) -> list[Listed]:
    """Return those of the listed devices that are assigned."""
    keys = {(device.group, device.key) for device in assignment.devices(inventory)}
    ids = {(key, number) for key, numbers in assignment.ports_on(inventory).items() for number in numbers}
    ids |= {(address, BARE) for address in assignment.bare_functions}
    listed = listed_devices(inventory)
    return [d for d in listed if (d.id in ids if isinstance(d, Port) else (d.group, d.key) in keys)]


def fabric_of(assignment: Assignment) -> dict[str, list[str] | list[int]]:
    """Return a view's NVSwitches and IMEX channels, under the keys that a policy uses for them."""
    return {"nvswitches": sorted(assignment.nvswitches), "imex_channels": sorted(assignment.imex_channels)}


def names_in(assignment: Assignment, inventory: Inventory) -> list[str]:
    """Return the name of each assigned device, including the IMEX channels, which reports do not list."""
    channels = [f"channel{number}" for number in sorted(assignment.imex_channels)]
    return [*map(name_of, held_devices(assignment, inventory)), *channels]


def is_bare(device: Listed) -> bool:
    """Whether this is one of the placeholders that `bare_ports` returns."""
    return isinstance(device, Port) and device.number == BARE


def carries_data(device: Listed) -> bool:
    return isinstance(device, Port) and device.use is Use.DATA


def note_on(port: Port) -> str:
    """Return a label such as "VF" or "NVLink bridge" for a special port, or "" for an ordinary one."""
    if port.use is not Use.DATA and not is_bare(port):
        return _USES.get(port.use, port.use.value)
    return "VF" if port.adapter.vf else "Data Direct" if port.adapter.dma else ""


def is_down(port: Port) -> bool:
    return port.state not in ("ACTIVE", "UNKNOWN")


def name_of(device: Listed) -> str:
    """Return a device's short name, such as GPU2 or mlx5_0, or else its address."""
    if isinstance(device, Port):
        return device.adapter.key if is_bare(device) else device.label
    return f"GPU{device.index}" if isinstance(device, Gpu) else device.key


def id_of(device: Listed) -> str:
    """Return the name by which JSON refers to a device: a port's with its number, or else the address."""
    if isinstance(device, Port):
        return device.adapter.key if is_bare(device) else f"{device.adapter.name}:{device.number}"
    return device.key


def place_of(device: Listed) -> Function | None:
    """Return the function at which a device hangs in the PCI tree. A software device may have none."""
    if isinstance(device, Port):
        return device.adapter.dma or device.adapter.seat or device.adapter.function
    return device.function
