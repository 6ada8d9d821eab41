"""The PCI tree that a view with `rebuild_pci` shows.

It is saved with the view, and holds all that serving needs of the topology file. Paths are relative to /sys.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from vsysfs.host.inventory import Function, Inventory, Role
from vsysfs.host.pci import ADDRESS, slot_of


@dataclass(frozen=True)
class Link:
    """A PCIe link. None is what the file does not say."""

    speed: str | None = None  # as the kernel writes it: "32.0 GT/s PCIe"
    width: int | None = None


@dataclass(frozen=True)
class Bridge:
    """A made-up root port, or a port of a made-up switch."""

    path: str
    secondary: int  # the number of the bus behind it
    subordinate: int  # the highest number behind it
    ids: tuple[int, int, int, int]  # vendor, device, subsystem vendor, subsystem device
    link: Link
    line: int  # of the file


@dataclass(frozen=True)
class Card:
    """The functions behind one made-up port."""

    port: str  # the port's path
    #: Each function's real address, and the one under which it shows.
    addresses: tuple[tuple[str, str], ...]
    link: Link
    line: int


@dataclass(frozen=True)
class RootBus:
    path: str
    numa: int
    cpu_mask: str  # as in `local_cpus`
    cpu_list: str  # as in `local_cpulist`
    line: int
    bridges: tuple[Bridge, ...]
    cards: tuple[Card, ...]


class Move(NamedTuple):
    """A function of the host, and its new folder."""

    function: Function
    path: str
    card: Card
    root: RootBus

    @property
    def shown_address(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def renumbered(self) -> bool:
        return self.shown_address != self.function.address

    def moved_function(self) -> Function:
        """The function at its new place. It keeps its real address, by which policies and reports know it."""
        return replace(
            self.function,
            path=self.path,
            root=self.root.path,
            ancestors=tuple(ADDRESS.findall(self.card.port)),
            numa=self.root.numa if self.root.numa >= 0 else None,
        )


@dataclass(frozen=True)
class RebuiltTree:
    file: str  # the topology file, for messages only
    roots: tuple[RootBus, ...]

    def moves(self, inventory: Inventory) -> Iterator[Move]:
        """Yield those of its functions that the host has now. VFs, which come and go, follow their PF."""
        places = {
            real: (shown, card, root)
            for root in self.roots
            for card in root.cards
            for real, shown in card.addresses
        }
        for address, function in inventory.functions.items():
            if address in places:
                shown, card, root = places[address]
                yield Move(function, f"{card.port}/{shown}", card, root)
            elif function.physfn and function.physfn in places:
                shown, card, root = places[function.physfn]
                if shown == function.physfn:
                    yield Move(function, f"{card.port}/{address}", card, root)


def shared_roots(functions: Iterable[Function]) -> set[str]:
    """Return the real root buses below which hwloc must still find these GPUs and adapters.

    hwloc, and so `nvidia-smi topo`, builds its tree from bus numbers, and a GPU's cannot change. So a GPU and
    an adapter are as near as before only if both stay below the root bus that they share. GPUs that share a
    bus get one NUMA node there, so then no adapter may leave for another.
    """
    roots: dict[Role, set[str]] = defaultdict(set)
    gpu_slots = set()
    for function in functions:
        roots[function.role].add(function.root)
        if function.role is Role.GPU and not function.physfn:
            gpu_slots.add(slot_of(function.address))
    gpus_share_a_bus = len({slot.rpartition(":")[0] for slot in gpu_slots}) < len(gpu_slots)
    return roots[Role.RDMA] if gpus_share_a_bus else roots[Role.GPU] & roots[Role.RDMA]
