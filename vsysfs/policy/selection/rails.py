"""Ranks ports for a GPU, by their state, distance and bandwidth, and by the fabric that they are on.

A rail is a port that carries the GPUs' traffic between nodes. A front-end or storage card does not. A port is
near a GPU if both are below the same PCIe switches (PIX or PXB), where GPUDirect RDMA works.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from vsysfs.host.inventory import Function, Gpu, Inventory, Port, PortId, Role, Use
from vsysfs.host.pci import INFINIBAND_CLASS, link_gbps, slot_of
from vsysfs.host.tree import Tree
from vsysfs.policy.topology.distance import NEAR, Distance, Separation, physical_function, separation
from vsysfs.policy.topology.topology_file import Topology

#: A port with this many times another's bandwidth is the better one wherever it is.
FAR_FASTER = 4


class Family(NamedTuple):
    """What similar ports have in common. sysfs does not say where a cable leads, but rails are all alike."""

    fabric: str  # the link layer
    model: tuple[int, int] | None  # the vendor and device of the physical function
    functions: int  # how many the card has. A front-end card of the rails' own model mostly has two
    beside_gpu: bool


class Standing(NamedTuple):
    """How much a family looks like the host's rails. The higher one is the more likely to be them."""

    gpus: int  # how many GPUs have one of its ports near
    cards: int


class Rank(NamedTuple):
    """How well a port serves a GPU. The best port sorts first."""

    down: bool
    far: bool
    slowness: float  # minus the bandwidth
    separation: Separation


@dataclass(frozen=True)
class Preference:
    """The best ports for one GPU, and those that came close."""

    best: Sequence[Port]  # all that tie, which are of one fabric
    separation: Separation  # between the GPU and those ports
    #: Families that lost although they rank as well, or better. They serve only if no other port is left.
    passed_over: frozenset[Family]
    #: The ports that are about as good, if the host's wiring leaves it open which of them are the rails.
    rivals: Sequence[Port] = ()


class Rails:
    """Weighs the ports that are on offer.

    Of the host's other ports it uses only the wiring, so two jobs that are offered the same ports rank
    them alike.
    """

    def __init__(
        self, ports: Sequence[Port], sys: Tree, inventory: Inventory, topology: Topology | None
    ) -> None:
        self.ports, self.inventory, self.topology = ports, inventory, topology
        self.gpus = [gpu for gpu in inventory.gpus if gpu.computes]
        self._separations: dict[tuple[str, str | None], Separation] = {}
        self._families: dict[PortId, Family] = {}
        rated = {port.id: (port.gbps, self._card(port)) for port in ports if port.active}
        links = {card: link_gbps(sys, card) for card in {card for _, card in rated.values()} if card}
        self._bandwidths = {
            port_id: min(gbps, (card and links[card]) or gbps)
            for port_id, (gbps, card) in rated.items()
            if gbps
        }
        self._fastest = max(self._bandwidths.values(), default=0)

    def separation(self, gpu: Gpu, port: Port) -> Separation:
        card = self._card(port)
        key = gpu.address, card.address if card else None
        if key not in self._separations:
            self._separations[key] = separation(self.inventory, self.topology, *key)
        return self._separations[key]

    def bandwidth(self, port: Port) -> float:
        """Return the lesser of a port's rate and its PCI link, in Gb/s. An unknown rate loses to no other."""
        return self._bandwidths.get(port.id, self._fastest) if port.active else 0

    def rank(self, gpu: Gpu, port: Port) -> Rank:
        apart = self.separation(gpu, port)
        return Rank(not port.active, apart.distance > NEAR, -self.bandwidth(port), apart)

    def family(self, port: Port) -> Family:
        if port.id not in self._families:
            seat = port.adapter.seat
            card = physical_function(self.inventory, seat.address if seat else None)
            # The host cannot read the link layer of an adapter that is in another network namespace.
            by_class = "InfiniBand" if card and card.pci_class >> 8 == INFINIBAND_CLASS else "Ethernet"
            model = (card.vendor, card.device) if card else None
            functions, near = (
                self._functions_per_slot[slot_of(card.address)] if card else 0,
                self._gpus_near(port),
            )
            self._families[port.id] = Family(port.link_layer or by_class, model, functions, bool(near))
        return self._families[port.id]

    def standing(self, port: Port) -> Standing:
        return self._standings[self.family(port)]

    def preference(self, gpu: Gpu) -> Preference:
        """Return a GPU's best ports. If several families tie, the one that looks most like rails wins."""
        tied = self._tied(gpu, self.ports)
        passed_over: set[Family] = set()
        if lenders := self._rails_to_borrow(gpu, tied[0]) or self._as_good_rails(gpu, tied[0]):
            passed_over = set(map(self.family, self.ports)) - set(map(self.family, lenders))
            tied = self._tied(gpu, lenders)
        families = set(map(self.family, tied))
        apart = self.separation(gpu, tied[0])
        if len(families) == 1:
            rivals = self._alike_and_near(gpu, tied[0]) or tied
            return Preference(
                tied, apart, frozenset(passed_over), rivals if self._has_odd_card(rivals) else ()
            )

        top, second = sorted((self._standings[family] for family in families), reverse=True)[:2]
        leaders = {family for family in families if self._standings[family] == top}
        # Among equals, an Ethernet card is the more likely to be the front end.
        fabric = min((family.fabric for family in leaders), key=lambda name: (name == "Ethernet", name))
        winners = {family for family in leaders if family.fabric == fabric}
        best = [port for port in tied if self.family(port) in winners]
        # Having more cards settles it only if there is one for each GPU, and the losing family is the more
        # likely front end.
        by_cards = top.cards >= len(self.gpus) > second.cards and (
            fabric != "Ethernet" or all(family.fabric == fabric for family in families)
        )
        clear = (top.gpus > second.gpus or by_cards) and not self._has_odd_card(best)
        return Preference(best, apart, frozenset((passed_over | families) - winners), () if clear else tied)

    def is_stranger(self, port: Port) -> bool:
        """Whether a port is unlike the host's rails, although some of those are on offer."""
        return bool(self.plain_rails) and self.family(port) != self.family(self.plain_rails[0])

    @cached_property
    def plain_rails(self) -> list[Port]:
        """The active ports of the family that is beside most of the host's GPUs, if just one family is."""
        most = [family for family, standing in self._standings.items() if standing.gpus * 2 > len(self.gpus)]
        top = max((self._standings[family].gpus for family in most), default=0)
        leaders = [family for family in most if self._standings[family].gpus == top > 1]
        return [port for port in self.ports if port.active and [self.family(port)] == leaders]

    def faster_but_farther(self, gpu: Gpu, near: Port) -> list[Port]:
        """Return the farther ports that are so fast that NCCL would prefer them to the GPU's port `near`.

        What looks like a front-end or storage card counts only if it is far faster, and so does a port
        across the link between CPUs, which NCCL takes to be slow.
        """
        if not near.active or self.separation(gpu, near).distance > NEAR:
            return []

        def tempts(port: Port) -> bool:
            if self.family(port).fabric not in (self.family(near).fabric, "InfiniBand"):
                return False
            if self._may_be_front_end(port, near) or self.separation(gpu, port).distance is Distance.SYS:
                return self.bandwidth(port) >= FAR_FASTER * self.bandwidth(near)
            return self.bandwidth(port) > self.bandwidth(near)

        far = [p for p in self.ports if p.gbps and self.separation(gpu, p).distance > NEAR and tempts(p)]
        tied = self._tied(gpu, far) if far else []
        return [port for port in tied if self.family(port).fabric == "InfiniBand"] or tied

    def _may_be_front_end(self, port: Port, rail: Port) -> bool:
        """Whether a port is unlike the host's rails, or has another fabric or fewer cards than `rail`."""
        its, rails = self.family(port), self.family(rail)
        fewer = self._standings[its].cards < self._standings[rails].cards
        return self.is_stranger(port) or its.fabric != rails.fabric or fewer

    def _as_good_rails(self, gpu: Gpu, best: Port) -> list[Port]:
        """If `best` is unlike the host's rails, return those that serve the GPU no worse, though farther."""
        if not self.is_stranger(best):
            return []
        far = self.rank(gpu, best).far
        good = (port for port in self.plain_rails if self.bandwidth(port) >= self.bandwidth(best))
        return [port for port in good if far or not self.rank(gpu, port).far]

    def _alike_and_near(self, gpu: Gpu, best: Port) -> list[Port]:
        """Return the ports near the GPU that are like `best`, even if down. Any of them may be its rail."""
        as_fast = (p for p in self.ports if not p.active or self.bandwidth(p) == self.bandwidth(best))
        near = (port for port in as_fast if not self.rank(gpu, port).far)
        return [] if self.rank(gpu, best).far else [p for p in near if self.family(p) == self.family(best)]

    def _has_odd_card(self, tied: Sequence[Port]) -> bool:
        """Whether ports of one family seem to include a front-end or storage card of the rails' own model.

        Rails divide evenly among their GPUs, or the GPUs among the rails.
        """
        slots = set(map(self._slot, tied))
        if len(slots) == 1:
            return False
        family = self.family(tied[0])
        standing = self._standings[family]
        gpus = standing.gpus or len(self.gpus) or 1
        offered = {self._slot(port) for port in self.ports if self.family(port) == family}
        fewer, more = sorted((standing.cards, gpus))
        return len(offered) == standing.cards and more % fewer > 0

    @cached_property
    def _functions_per_slot(self) -> Counter[str]:
        functions = self.inventory.functions.values()
        return Counter(slot_of(f.address) for f in functions if f.role is Role.RDMA and not f.physfn)

    def _tied(self, gpu: Gpu, ports: Sequence[Port]) -> list[Port]:
        ranks = [self.rank(gpu, port) for port in ports]
        best = min(ranks)
        return [port for port, rank in zip(ports, ranks, strict=True) if rank == best]

    def _rails_to_borrow(self, gpu: Gpu, best: Port) -> list[Port]:
        """Return the other rails if the GPU's own is down. Rank alone would give it `best`, maybe no rail."""
        reach = max(NEAR, self.separation(gpu, best).distance)
        lost: dict[Family, bool] = {}  # whether the port that is down is near
        for port in self.ports:
            if not port.active and (distance := self.separation(gpu, port).distance) <= reach:
                lost[self.family(port)] = lost.get(self.family(port)) or distance <= NEAR
        lenders = []
        for family, near in lost.items():
            others = [port for port in self.ports if port.active and self.family(port) == family]
            if family == self.family(best) and reach <= NEAR:
                # A card of the rails' model that is slower than they are is the front end.
                lenders += [port for port in others if self.bandwidth(port) > self.bandwidth(best)]
            elif others and ((near and reach > NEAR) or self._would_beat(others, best)):
                lenders += others
        return lenders

    def _would_beat(self, others: Sequence[Port], best: Port) -> bool:
        """Whether a port like `others`, were it up, would be the GPU's rail instead of `best`."""
        if self.family(others[0]) == self.family(best):
            return False
        theirs, its = self._standings[self.family(others[0])], self._standings[self.family(best)]
        fastest = max(map(self.bandwidth, others))
        return theirs.gpus >= its.gpus and (fastest, theirs) > (self.bandwidth(best), its)

    @cached_property
    def _standings(self) -> dict[Family, Standing]:
        members = defaultdict(list)
        for port in (*self.ports, *(port for port in self.inventory.ports if port.use is Use.DATA)):
            members[self.family(port)].append(port)
        return {family: self._standing(ports) for family, ports in members.items()}

    def _standing(self, ports: Iterable[Port]) -> Standing:
        by_card = {self._slot(port): port for port in ports}
        return Standing(len(set().union(*map(self._gpus_near, by_card.values()))), len(by_card))

    def _gpus_near(self, port: Port) -> set[str]:
        return {gpu.key for gpu in self.gpus if self.separation(gpu, port).distance <= NEAR}

    def _slot(self, port: Port) -> str:
        """Return a name that the ports of one card share."""
        return slot_of(card.address) if (card := self._card(port)) else port.adapter.key

    def _card(self, port: Port) -> Function | None:
        """Return the function whose PCI link a port's data crosses. A thousand VFs may share it."""
        return physical_function(self.inventory, port.adapter.place)
