"""How far apart two PCI functions are."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from vsysfs.host.inventory import Function, Inventory
from vsysfs.policy.topology.seats import Seat
from vsysfs.policy.topology.topology_file import Topology


class Distance(enum.IntEnum):
    """As `nvidia-smi topo -m` names them, nearest first."""

    PIX = 1  # through one PCIe switch at most
    PXB = 2  # through several switches, but no host bridge
    PHB = 3  # through one host bridge
    NODE = 4  # between the host bridges of one NUMA node
    SYS = 5  # between NUMA nodes

    def __str__(self) -> str:
        return self.name


#: By default NCCL uses GPUDirect RDMA only between devices below the same PCIe switches.
NEAR = Distance.PXB


class Separation(NamedTuple):
    """A distance, with details that break a tie between equal ones. The nearest sorts first."""

    distance: Distance
    height: int = 0  # minus the number of shared ancestors
    other_numa: bool = False


def distance(
    inventory: Inventory, topology: Topology | None, address_a: str | None, address_b: str | None
) -> Distance:
    """Return the distance between two functions. An address of None is as far away as can be."""
    return separation(inventory, topology, address_a, address_b).distance


def separation(
    inventory: Inventory, topology: Topology | None, address_a: str | None, address_b: str | None
) -> Separation:
    a, b = physical_function(inventory, address_a), physical_function(inventory, address_b)
    if a is None or b is None:
        return Separation(Distance.SYS, other_numa=True)
    if topology and (in_a := topology.listed_as(a.address)) and (in_b := topology.listed_as(b.address)):
        return _by_file(topology.seats[in_a], topology.seats[in_b])
    other_numa = a.numa != b.numa
    if a.root != b.root:
        return Separation(Distance.SYS if other_numa else Distance.NODE, 0, other_numa)
    shared = _shared(a.ancestors, b.ancestors)
    if not shared:
        return Separation(Distance.PHB, 0, other_numa)
    # In sysfs a switch is two levels: below the shared upstream port, each side has its own downstream port.
    one_switch = max(len(a.ancestors), len(b.ancestors)) - shared <= 1
    return Separation(Distance.PIX if one_switch else Distance.PXB, -shared, other_numa)


def physical_function(inventory: Inventory, address: str | None) -> Function | None:
    """Return the function at an address or, for a VF, its PF.

    A VF is where its PF is, whatever bus and NUMA node it reports.
    """
    function = inventory.functions.get(address or "")
    return inventory.functions.get(function.physfn or "", function) if function else None


def _by_file(a: Seat, b: Seat) -> Separation:
    if a.cpu != b.cpu:
        return Separation(Distance.SYS, 0, True)
    if shared := _shared(a.switches, b.switches):
        return Separation(Distance.PIX if a.switches == b.switches else Distance.PXB, -shared)
    return Separation(Distance.PHB if a.root == b.root else Distance.NODE)


def _shared(a: Sequence[object], b: Sequence[object]) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
