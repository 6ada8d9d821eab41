"""Applies a rebuilt PCI tree to the host: which folders move, which are left empty, and what is made up.

Paths are relative to /sys. An "old" path is the one that the view would have without `rebuild_pci`.
"""

import posixpath
from collections.abc import Iterable
from typing import NamedTuple

from vsysfs.host.inventory import Function, Inventory
from vsysfs.host.pci import ADDRESS, ROOT_BUS
from vsysfs.policy.topology.pci_tree import Move, RebuiltTree, shared_roots
from vsysfs.view import bridges
from vsysfs.view.paths import join, within
from vsysfs.view.verdict import Entry


class MadeUp(NamedTuple):
    entry: Entry
    reason: str
    #: The real addresses of the functions that need this entry. It shows if any of them does.
    functions: tuple[str, ...]


def _bus(address: str) -> str:
    return address.rpartition(":")[0]


def _folders_above(function: Function) -> set[str]:
    """Return the folders of a function's root bus and of the bridges above it."""
    names = function.path.split("/")
    return {"/".join(names[:end]) for end in range(function.root.count("/") + 1, len(names))}


class Rebuilt:
    def __init__(self, tree: RebuiltTree, inventory: Inventory) -> None:
        self._file = tree.file
        #: The folders of the made-up root buses.
        self.roots = [root.path for root in tree.roots]
        self.moves = moves = list(tree.moves(inventory))
        self._by_old = {move.function.path: move for move in moves}
        self._by_new = {move.path: move for move in moves}
        #: The made-up address of each renumbered function, by its real one; and the reverse.
        self._new_names = {move.function.address: move.shown_address for move in moves if move.renumbered}
        self._old_names = {new: old for old, new in self._new_names.items()}
        #: By path. These take the place of whatever the host has there.
        self.made_up: dict[str, MadeUp] = {}
        self._added_names: dict[str, set[str]] = {}

        for root in tree.roots:
            below = [move for move in moves if move.root is root]
            self._make(bridges.root_entries(root), "a made-up root bus", root.line, below)
            for bridge in root.bridges:
                behind = [move for move in below if within(move.path, bridge.path)]
                self._make(bridges.bridge_entries(bridge, root), "a made-up bridge", bridge.line, behind)
        for move in moves:
            self._add_name(move.path)
            files = bridges.place_files(move.path, move.root, move.card.link)
            self._make(files, "the value is the topology file's", move.card.line, [move])
        on_shared_buses = self._keep_buses_leading_to(moves, inventory)

        above_moved = {folder for move in moves for folder in _folders_above(move.function)}
        others = [
            f
            for f in inventory.functions.values()
            if f.path not in above_moved and f.path not in self._by_old
        ]
        # hwloc puts a device back below any real bridge that is left, and the device then loses its NUMA
        # node. So we remove the bridges that are left empty, unless they tell hwloc that a GPU and an adapter
        # are near.
        shared = shared_roots(inventory.functions.values())
        near = [move.function for move in moves if move.function.root in shared]
        vacated = above_moved.difference(*map(_folders_above, (*others, *on_shared_buses, *near)))
        self._vacated = tuple(f"{folder}/" for folder in vacated)

    def _keep_buses_leading_to(self, moves: list[Move], inventory: Inventory) -> list[Function]:
        """Keep `class/pci_bus/<bus>/device/<address>` working, as NCCL and NVSHMEM find a GPU only there.

        A bus moves with its card. A bus that holds other functions too cannot move, and gets a link to each
        function that left it. Returns the functions that got such a link.
        """
        by_bus: dict[str, list[Move]] = {}
        for move in moves:
            if not move.renumbered:
                by_bus.setdefault(_bus(move.function.address), []).append(move)
        buses = [_bus(address) for address in inventory.functions]
        linked = []
        for bus, on_bus in by_bus.items():
            card, root = on_bus[0].card, on_bus[0].root
            if sum(move.card is card for move in on_bus) == buses.count(bus):
                self._make(bridges.bus_entries(card.port, bus, root), "its card's bus", card.line, on_bus)
                continue
            for move in on_bus:
                link = bridges.link(move.function.path, move.path)
                self._make([link], "it leads from a shared bus to the new place", move.card.line, [move])
                linked.append(move.function)
        return linked

    def _make(self, entries: Iterable[tuple[str, Entry]], what: str, line: int, moves: list[Move]) -> None:
        reason, functions = f"{what} ({self._cite(line)})", tuple(move.function.address for move in moves)
        for path, entry in entries:
            self.made_up[path] = MadeUp(entry, reason, functions)
            self._add_name(path)

    def _add_name(self, path: str) -> None:
        folder, name = posixpath.split(path)
        self._added_names.setdefault(folder, set()).add(name)

    def _cite(self, line: int) -> str:
        return f"`rebuild_pci`, by {self._file}:{line}"

    def new_path(self, old: str) -> str:
        """Return where an old path shows."""
        move = _holder(old, self._by_old)
        return move.path + old.removeprefix(move.function.path) if move else old

    def old_path(self, path: str) -> str:
        """Return the old path that a path of the view stands for."""
        if move := _holder(path, self._by_new):
            return move.function.path + path.removeprefix(move.path)
        # A link that is named for a renumbered function, as in bus/pci/devices, answers to both addresses.
        folder, name = posixpath.split(path)
        is_renamed = name in self._old_names and not _is_pci_folder(folder)
        return join(folder, self._old_names[name]) if is_renamed else path

    def names(self, folder: str, old_names: Iterable[str]) -> list[str]:
        """Return every name that a folder of the view may hold, given those of its old path."""
        added = sorted(self._added_names.get(folder, ()))
        return [*(self._new_names.get(name, name) for name in old_names), *added]

    def why_gone(self, path: str) -> str | None:
        """Return why the view has nothing at an old path, or None if that path has not been given up."""
        if move := _holder(path, self._by_old):
            return f"{move.function.address} has moved to /sys/{move.path} ({self._cite(move.card.line)})"
        if f"{path}/".startswith(self._vacated):
            return f"all that was behind this bus has moved (`rebuild_pci`, by {self._file})"
        return None

    def why_here(self, path: str) -> str | None:
        """Return what put a path of the view where it is, or None if it has not moved."""
        move = _holder(path, self._by_new)
        if move is None:
            return None
        renumbered = " and renumbered" if move.renumbered else ""
        return f"{move.function.address} was moved here{renumbered} ({self._cite(move.card.line)})"


def _is_pci_folder(path: str) -> bool:
    """Whether a path is a root bus or a function, in which an address names a folder and not a link."""
    name = posixpath.basename(path)
    return bool(ROOT_BUS.fullmatch(name) or ADDRESS.fullmatch(name))


def _holder(path: str, by_folder: dict[str, Move]) -> Move | None:
    """Return the move of the function whose folder is, or holds, a path."""
    folders = (path[: found.end()] for found in ADDRESS.finditer(path))
    return next((by_folder[folder] for folder in folders if folder in by_folder), None)
