"""Checks that a topology file describes this host. Only then can a view's PCI tree be rebuilt from it."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from vsysfs.base.errors import BadInput
from vsysfs.host.cpu_sets import cpu_list, format_mask, parse_mask
from vsysfs.host.inventory import Function, Inventory, Role
from vsysfs.host.tree import Host
from vsysfs.policy.file.wording import listed, quoted
from vsysfs.policy.topology.seats import Cpu, Seat
from vsysfs.policy.topology.topology_file import Topology

_NODES = "devices/system/node"


class Locality(NamedTuple):
    numa: int
    cpu_mask: str
    cpu_list: str


def misfit(topology: Topology, line: int | None, problem: str) -> BadInput:
    """Return the error for a topology file that does not describe this host."""
    return BadInput(f"{topology.path}{f':{line}' if line else ''}: {problem}")


def check_devices(
    topology: Topology, seats: Mapping[str, Seat], inventory: Inventory, *, in_view: bool
) -> None:
    """Raise BadInput unless the host has the file's devices, and the file has the host's GPUs.

    An adapter need not be listed: providers leave out those that are not for the GPUs.
    """
    lacking = [a for a, seat in seats.items() if seat.required and a not in inventory.functions]
    if lacking and not in_view:  # an outer view hides devices that the host has
        problem = f"this host has no {listed(lacking, 4)}; is it this machine's file?"
        raise misfit(topology, seats[lacking[0]].device.line, problem)
    cards = {device.function.address for device in (*inventory.gpus, *inventory.adapters) if device.function}
    for address, line in topology.unseated.items():
        if address in cards:
            problem = f"{address} is no switch on this host: give it a <pci .../> of its own, inside a <cpu>"
            raise misfit(topology, line, problem)
    for address, seat in topology.seats.items():
        if address in cards or (address in seats and address in inventory.functions):
            _check_class(topology, inventory.functions[address], seat)
    gpus = [gpu.function for gpu in inventory.gpus if gpu.computes]
    if unlisted := [gpu.address for gpu in gpus if gpu.address not in seats and gpu.physfn not in seats]:
        raise misfit(topology, None, f"it lacks this host's GPU {listed(unlisted, 4)}; add every GPU to it")


def _check_class(topology: Topology, function: Function, seat: Seat) -> None:
    said, real = seat.device.pci_class, function.pci_class >> 8
    if function.role is Role.BRIDGE or (said is not None and said >> 8 != real >> 8):
        problem = f"{function.address} is another kind of device on this host, of class {real:#06x}"
        raise misfit(topology, seat.device.line, f"{problem}; is it this machine's file?")


def numa_masks(host: Host) -> dict[int, str]:
    """Return the `cpumap` of each of the host's NUMA nodes."""
    names = (name for name in host.sys.names(_NODES) if re.fullmatch(r"node[0-9]+", name))
    return {int(name[4:]): mask for name in names if (mask := host.sys.text(f"{_NODES}/{name}/cpumap"))}


def locality(topology: Topology, cpu: Cpu, masks: Mapping[int, str]) -> Locality:
    """Return a NUMA node of the file as sysfs writes it, or raise BadInput. `masks` is from `numa_masks`.

    The kernel keeps serving devices/system, so a view can neither add a node nor move a CPU to another.
    """
    numa = int(cpu.numa) if re.fullmatch(r"-1|[0-9]{1,4}", cpu.numa.strip()) else None
    if numa is None or not masks or (numa != -1 and numa not in masks):
        known = cpu_list(sorted(masks)) or "none"
        raise misfit(topology, cpu.line, f"this host has no NUMA node {quoted(cpu.numa)}; it has {known}")
    on_host = sorted(c for node, mask in masks.items() if numa in (-1, node) for c in parse_mask(mask))
    try:
        cpus = parse_mask(cpu.mask) if cpu.mask.strip() else []
    except ValueError:
        raise misfit(topology, cpu.line, f"{quoted(cpu.mask)} is not a mask of CPUs") from None
    if not set(cpus) <= set(on_host):
        problem = f"NUMA node {numa} has the CPUs {quoted(cpu_list(cpus))}, but on this host"
        raise misfit(topology, cpu.line, f"{problem} {quoted(cpu_list(on_host))}")
    digits = max(len(mask.replace(",", "")) for mask in masks.values())
    return Locality(numa, format_mask(cpus or on_host, digits), cpu_list(cpus or on_host))
