"""What every drawing shows: the PCI tree, with a leaf for each listed device, and the distance matrix."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os.path import basename
from typing import TypeVar

from vsysfs.host.inventory import Function, Gpu, Port, Role
from vsysfs.policy.file.wording import counted
from vsysfs.policy.topology.pci_tree import Move, RebuiltTree
from vsysfs.report.devices import (
    NOUNS,
    Listed,
    id_of,
    is_bare,
    is_down,
    listed_devices,
    name_of,
    note_on,
    place_of,
)
from vsysfs.report.survey import Survey

DISTANCES = {
    "PIX": "one PCIe switch",
    "PXB": "several switches",
    "PHB": "one host bridge",
    "NODE": "one NUMA node",
    "SYS": "across NUMA nodes",
}


@dataclass(frozen=True)
class Leaf:
    """A device as it is drawn: one row of the tree."""

    device: Listed
    name: str
    address: str
    views: tuple[str, ...]  # the views that have the device
    note: str = ""
    fault: str = ""  # the state of a port that is not active
    bundle: str = ""  # the plural, such as "VFs", if it may share a row with others of its kind


@dataclass(frozen=True)
class Fork:
    """A place where the ways to several devices part. Bridges that only lead on are left out."""

    kind: str
    name: str
    children: tuple["Fork | Leaf", ...]


class Drawing:
    """A host laid out for text.py and picture.py.

    `views` has the devices of each view, by its name. With `rebuilt`, that tree is drawn and not the host's.
    """

    def __init__(
        self, survey: Survey, views: Mapping[str, Sequence[Listed]], rebuilt: RebuiltTree | None = None
    ) -> None:
        self.survey, self.views = survey, list(views)
        self.tree_title = f"PCI tree, as rebuilt from {basename(rebuilt.file)}" if rebuilt else "PCI tree"
        moves = {move.function.address: move for move in rebuilt.moves(survey.inventory)} if rebuilt else {}
        held = {view: set(map(id_of, devices)) for view, devices in views.items()}
        leaves = [
            _leaf(device, tuple(view for view in held if id_of(device) in held[view]))
            for device in listed_devices(survey.inventory)
        ]
        self.tree = [_bundled(fork) for fork in _numa_nodes(leaves, moves)]
        self.gpus = [leaf for leaf in leaves if isinstance(leaf.device, Gpu)]
        ports = [(leaf, leaf.device.adapter) for leaf in leaves if isinstance(leaf.device, Port)]
        ports = [(leaf, adapter) for leaf, adapter in ports if not is_bare(leaf.device)]
        cards = {adapter.address for _, adapter in ports}
        #: The ports of the matrix. A VF is as far away as its card, so it is left out unless a view has it
        #: or its card is not listed.
        self.ports = [p for p, a in ports if p.views or not (a.function and a.function.physfn in cards)]
        others = [counted(sum(d.group == g for d in survey.inventory.devices), *NOUNS[g]) for g in NOUNS]
        self.summary = ", ".join([counted(len(self.gpus), "GPU"), *others, counted(len(ports), "RDMA port")])
        drawn, functions = {leaf.address for leaf in leaves}, survey.inventory.functions.values()
        #: How many PCI functions are left out of the drawing, because every view shows them.
        self.not_drawn = sum(f.role is Role.OTHER and f.address not in drawn for f in functions)

    def cell(self, gpu: Leaf, port: Leaf) -> str:
        """Return the text of the matrix for a GPU and a port."""
        return str(self.survey.distance(gpu.device, port.device) or "-")


def _leaf(device: Listed, views: tuple[str, ...]) -> Leaf:
    address = place.address if (place := place_of(device)) else ""
    if isinstance(device, Port):
        name, note = "no ibdev" if is_bare(device) else device.label, note_on(device)
        fault = device.state if is_down(device) else ""
        bundle = "VFs" if device.adapter.vf and not views else ""
        return Leaf(device, name, address, views, note, fault, bundle)
    name, bundle = NOUNS.get(device.group, (name_of(device), ""))
    return Leaf(device, name, address, views, bundle=bundle)


_Placed = tuple[Function, Leaf]
_Key = TypeVar("_Key")


def _moved(place: Function, leaf: Leaf, move: Move | None) -> _Placed:
    if move is None:
        return place, leaf
    if move.renumbered:
        leaf = replace(leaf, note=f"{leaf.note} shown as {move.shown_address}".strip())
    return move.moved_function(), leaf


def _numa_nodes(leaves: Sequence[Leaf], moves: Mapping[str, Move]) -> list[Fork]:
    """Return a fork for each NUMA node, whose children are root buses; then one for software devices."""
    places = [(place, leaf) for leaf in leaves if (place := place_of(leaf.device))]
    placed = [_moved(place, leaf, moves.get(place.address)) for place, leaf in places]
    placed.sort(key=lambda pair: pair[0].path)
    forks = []
    by_numa = _grouped(placed, lambda function: function.numa)
    for numa in sorted(by_numa, key=lambda numa: (numa is None, numa)):
        roots = tuple(
            Fork("root bus", root.rpartition("/")[2].removeprefix("pci"), _below(members, 0))
            for root, members in _grouped(by_numa[numa], lambda function: function.root).items()
        )
        forks.append(Fork("NUMA node", "unknown" if numa is None else str(numa), roots))
    if loose := tuple(leaf for leaf in leaves if not leaf.address):
        forks.append(Fork("not on", "PCI", loose))
    return forks


def _bundled(fork: Fork) -> Fork:
    """Return the fork with one row for siblings that are alike: a card can have a thousand VFs."""
    alike: dict[object, list[Fork | Leaf]] = {}
    for position, child in enumerate(fork.children):
        key = (child.bundle, child.views) if isinstance(child, Leaf) and child.bundle else position
        alike.setdefault(key, []).append(_bundled(child) if isinstance(child, Fork) else child)
    children = []
    for first, *others in alike.values():
        if others and isinstance(first, Leaf):
            first = Leaf(first.device, f"{len(others) + 1} {first.bundle}", "", first.views)
        children.append(first)
    return replace(fork, children=tuple(children))


def _grouped(placed: Iterable[_Placed], key: Callable[[Function], _Key]) -> dict[_Key, list[_Placed]]:
    groups: dict[_Key, list[_Placed]] = {}
    for pair in placed:
        groups.setdefault(key(pair[0]), []).append(pair)
    return groups


def _below(placed: Sequence[_Placed], depth: int) -> tuple[Fork | Leaf, ...]:
    """Return the rows for these devices, from the bridges that lie `depth` levels below the root bus."""
    children: list[Fork | Leaf] = []
    for step, members in _grouped(placed, lambda f: (*f.ancestors, f.address)[depth]).items():
        children += [leaf for function, leaf in members if function.address == step]
        deeper = [(function, leaf) for function, leaf in members if function.address != step]
        below = _below(deeper, depth + 1)
        if len(below) < 2:
            children += below
        else:
            # A switch is two levels: its upstream port, and a downstream port for each card.
            levels = max(len(function.ancestors) for function, _ in deeper) - depth
            children.append(Fork({1: "bridge", 2: "switch"}.get(levels, "switch tree"), step, below))
    return tuple(children)
