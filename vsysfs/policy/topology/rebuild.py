"""Makes the tree for `rebuild_pci`: the root buses, ports and switches that a topology file implies.

Their addresses follow from the file alone, whatever a view holds, so that NCCL can merge ranks' topologies.
"""

import itertools
import posixpath
from collections.abc import Callable, Hashable, Iterable, Mapping

from vsysfs.host.inventory import Function, Inventory, Role
from vsysfs.host.kinds.connectx import is_dma_function
from vsysfs.host.kinds.verbs import VerbsAdapters
from vsysfs.host.pci import (
    ACCELERATOR_CLASS,
    AMAZON,
    DISPLAY_CLASS,
    NETWORK_CLASS,
    device_zero,
    function_zero,
    slot_of,
)
from vsysfs.host.tree import Host
from vsysfs.policy.topology.fit import check_devices, locality, misfit, numa_masks
from vsysfs.policy.topology.pci_tree import Bridge, Card, Link, RebuiltTree, RootBus, shared_roots
from vsysfs.policy.topology.seats import Part, Seat
from vsysfs.policy.topology.topology_file import Topology

_Seats = Mapping[str, Seat]  # by address

#: The ids for a bridge that has none in the file. They are those of a virtual machine's plain PCI bridge.
_PLAIN_BRIDGE = (0x1B36, 0x0001, 0, 0)
_PROCESSOR_CLASS, _OLD_INFINIBAND = 0x0B, 0x0C06
_LAST_BUS, _SLOTS = 0xFF, 32


def rebuild(topology: Topology, host: Host, inventory: Inventory) -> RebuiltTree | None:
    """Return the tree, or None in a view that has it already. Raises BadInput if the file does not fit."""
    in_view = host.is_view
    if in_view and any(_is_made_up(function) for function in inventory.functions.values()):
        return None
    if topology.switch_link_line:
        raise misfit(topology, topology.switch_link_line, "a <pcilink> between switches cannot be shown")
    if dma := next(filter(is_dma_function, inventory.functions.values()), None):
        problem = f"{dma.address} is a Data Direct function, which NCCL finds only at its real path"
        raise misfit(topology, None, problem)
    seats = {address: seat for address, seat in topology.seats.items() if _is_for_jobs(seat.device)}
    check_devices(topology, seats, inventory, in_view=in_view)
    builder = _Builder(topology, host, inventory, seats)
    roots = [builder.root_bus(group) for group in _grouped(seats, lambda _, seat: seat.root)]
    return RebuiltTree(str(topology.path), tuple(root for root in roots if root))


def _is_made_up(function: Function) -> bool:
    return function.root.startswith("devices/pciff") and function.role is Role.BRIDGE


def _is_for_jobs(device: Part) -> bool:
    """Whether it may be a GPU or an adapter. Disks, chipsets and NVSwitches stay where they are."""
    if device.pci_class in (None, _OLD_INFINIBAND):
        return True
    return device.pci_class >> 8 in (NETWORK_CLASS, DISPLAY_CLASS, _PROCESSOR_CLASS, ACCELERATOR_CLASS)


def _grouped(seats: _Seats, key: Callable[[str, Seat], Hashable]) -> Iterable[_Seats]:
    groups: dict[Hashable, dict[str, Seat]] = {}
    for address, seat in seats.items():
        groups.setdefault(key(address, seat), {})[address] = seat
    return groups.values()


def _first(seats: _Seats) -> Seat:
    return next(iter(seats.values()))


def _free_domain(topology: Topology, inventory: Inventory) -> str:
    """Return the highest PCI domain that neither the host nor the file uses. NCCL reads four digits."""
    taken = {address.partition(":")[0] for address in (*inventory.functions, *topology.addresses)}
    return next(domain for n in itertools.count(0xFFFF, -1) if (domain := f"{n:04x}") not in taken)


class _Builder:
    """Makes up the root buses and bridges. It numbers the buses depth first, as firmware does."""

    def __init__(self, topology: Topology, host: Host, inventory: Inventory, seats: _Seats) -> None:
        self._topology, self._host, self._inventory = topology, host, inventory
        self._numa_masks = numa_masks(host)
        self._domain = _free_domain(topology, inventory)
        self._last_bus = 0  # bus 0 stays free, because Hyper-V puts new devices on bus 0 of any domain
        self._shared_roots = shared_roots(inventory.functions.values())
        #: The addresses and buses that are in use in the host's own domains.
        self._taken = {*inventory.functions, *host.sys.names("class/pci_bus")}
        self._bridges: list[Bridge] = []
        self._cards: list[Card] = []
        #: The host's functions, by the address in the file that places them.
        self._placed_by: dict[str, list[Function]] = {}
        for function in inventory.functions.values():
            if address := _placed_by(function, seats, inventory):
                self._placed_by.setdefault(address, []).append(function)

    def root_bus(self, seats: _Seats) -> RootBus | None:
        """Return the root bus above these seats, or None if the host has none of their devices."""
        self._bridges, self._cards = [], []
        cpu, bus = _first(seats).cpu, self._next_bus()
        path = f"devices/pci{self._domain}:{bus:02x}"
        self._ports(path, bus, seats, (), _PLAIN_BRIDGE)
        if not self._cards:
            return None
        near = locality(self._topology, cpu, self._numa_masks)
        return RootBus(path, *near, cpu.line, tuple(self._bridges), tuple(self._cards))

    def _next_bus(self) -> int:
        if self._last_bus == _LAST_BUS:
            raise misfit(self._topology, None, f"its tree needs more than {_LAST_BUS} PCI buses")
        self._last_bus += 1
        return self._last_bus

    def _ports(
        self, folder: str, bus: int, seats: _Seats, above: tuple[Part, ...], ids: tuple[int, int, int, int]
    ) -> None:
        """Add a port on `bus` for each switch and each card that hangs right below the switches `above`."""
        depth = len(above)

        def neighbours(address: str, seat: Seat) -> Hashable:
            return seat.switches[depth] if len(seat.switches) > depth else function_zero(address)

        for position, group in enumerate(_grouped(seats, neighbours)):
            function, slot = divmod(position, _SLOTS)
            port, behind = f"{folder}/{self._domain}:{bus:02x}:{slot:02x}.{function}", self._next_bus()
            seat = _first(group)
            if len(seat.switches) > depth:
                part = seat.switches[depth]
                self._switch(port, behind, group, (*above, part))
                self._add_bridge(port, behind, ids, part.link, part.line)
            else:
                self._card(port, behind, group, ids)

    def _switch(self, port: str, bus: int, seats: _Seats, switches: tuple[Part, ...]) -> None:
        switch = switches[-1]
        ids = switch.ids if switch.ids[0] not in (0, 0xFFFF) else _PLAIN_BRIDGE  # a kernel skips those two
        upstream, inner = f"{port}/{self._domain}:{bus:02x}:00.0", self._next_bus()
        self._ports(upstream, inner, seats, switches, ids)
        self._add_bridge(upstream, inner, ids, switch.link, switch.line)

    def _add_bridge(self, path: str, bus: int, ids: tuple[int, int, int, int], link: Link, line: int) -> None:
        """Add a bridge after all that is behind it, if that is anything."""
        if self._cards and f"{self._cards[-1].port}/".startswith(f"{path}/"):
            self._bridges.append(Bridge(path, bus, self._last_bus, ids, link, line))

    def _card(self, port: str, bus: int, seats: _Seats, ids: tuple[int, int, int, int]) -> None:
        """Add a card and its port. `port` and `bus` are their places in the made-up domain."""
        functions = [function for address in seats for function in self._placed_by.get(address, ())]
        shown = {function.address: function.address for function in functions}
        device = _first(seats).device
        renumbered = [function for function in functions if self._renumbers(function, shown)]
        domain = self._domain
        if (
            renumbered
            and renumbered[0].root in self._shared_roots
            and (spare := self._take_spare_port(renumbered[0]))
        ):
            name, bus = spare
            port, domain = f"{posixpath.dirname(port)}/{name}", name.partition(":")[0]
        for number, address in enumerate(sorted(function.address for function in renumbered)):
            if any(function.physfn == address for function in self._inventory.functions.values()):
                problem = f"{address} needs a bus of its own for NCCL, and its VFs cannot follow it there"
                raise misfit(self._topology, device.line, problem)
            shown[address] = f"{domain}:{bus:02x}:00.{number}"
        if shown:
            self._cards.append(Card(port, tuple(shown.items()), device.link, device.line))
            self._bridges.append(Bridge(port, bus, bus, ids, device.link, device.line))

    def _take_spare_port(self, adapter: Function) -> tuple[str, int] | None:
        """Take an address for a port on an adapter's real root bus, and a bus number for what is behind it.

        Both are far from those that hot-plug gives out: a last function of a slot in use, and a high bus.
        """
        domain, root_bus, _ = (*adapter.ancestors, adapter.address)[0].split(":")
        slots = [slot_of(a) for a in self._inventory.functions if a.startswith(f"{domain}:{root_bus}:")]
        ports = (f"{slot}.{function}" for function in range(7, 0, -1) for slot in slots)
        buses = (
            f"{domain}:{number:02x}" for number in reversed(self._buses_below(domain, int(root_bus, 16)))
        )
        port, bus = (
            next((name for name in names if name not in self._taken), None) for names in (ports, buses)
        )
        if port is None or bus is None:
            return None
        self._taken |= {port, bus}
        return port, int(bus.partition(":")[2], 16)

    def _buses_below(self, domain: str, root_bus: int) -> range:
        """Return the numbers that a root bus owns. hwloc looks for a higher one below the next root bus."""
        tops = ((*f.ancestors, f.address)[0].split(":") for f in self._inventory.functions.values())
        later = (int(bus, 16) for its, bus, _ in tops if its == domain and int(bus, 16) > root_bus)
        return range(root_bus + 1, min(later, default=_LAST_BUS + 1))

    def _renumbers(self, function: Function, card: Mapping[str, str]) -> bool:
        """Whether a function needs a made-up address.

        NCCL takes a verbs adapter for part of the card at `<bus>:00.0`, so it fuses all that share a bus. It
        reaches EFA through a plugin, which does not. VFIO knows a function only by its real address.
        """
        is_verbs = self._inventory.kinds.get(function.address) == VerbsAdapters.name
        if not is_verbs or function.vendor == AMAZON or device_zero(function.address) in card:
            return False
        return "vfio" not in posixpath.basename(self._host.sys.resolve(f"{function.path}/driver") or "")


def _placed_by(function: Function, seats: _Seats, inventory: Inventory) -> str | None:
    """Return the address in the file that gives a function its place: its own, or that of its card."""
    if function.physfn in seats:  # it follows its PF: see `RebuiltTree.moves`
        return None
    if function.address in seats:
        return function.address
    first = inventory.functions.get(function_zero(function.address))
    is_part = first and first.address in seats and first.vendor == function.vendor and not function.physfn
    return first.address if first and is_part else None
