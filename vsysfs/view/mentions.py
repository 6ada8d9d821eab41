"""Finds the folders of a host that list a name which some view hides.

Drivers link to their devices from classes and buses that vsysfs knows nothing of, so this reads the links. It
need not walk all of /sys: every device is in a class or on a bus, and most other links go both ways. Paths
are relative to /sys.
"""

import posixpath
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from vsysfs.host.pci import ADDRESS
from vsysfs.host.tree import Host
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.topology.pci_tree import RebuiltTree
from vsysfs.view.origins import Origins
from vsysfs.view.paths import SLOTS, follow, link_target
from vsysfs.view.rules import Rules
from vsysfs.view.scope import DeviceLayout, Scope

#: Buses that are not searched. Their links lead only to devices/system, and a large machine has thousands.
_SYSTEM_BUSES = ("cpu", "memory", "node", "machinecheck")
#: These links of a device lead to folders that link back to it.
_MUTUAL_LINKS = ("driver", "firmware_node")


class Mention(NamedTuple):
    """A name that a view may have to hide: a folder, or a link with its target."""

    path: str
    target: str | None = None


class Mentions:
    """The names that would be hidden in a view with no device. Each view picks its own from these.

    All views of one inventory share one instance, if they have the same `pci_tree`. It reads the host on
    first use.
    """

    def __init__(self, host: Host, layout: DeviceLayout, pci_tree: RebuiltTree | None = None) -> None:
        self._sys, self._layout = host.sys, layout
        self._origins = Origins(host, None)
        self._strictest = Rules(host, Scope(layout, Assignment(pci_tree=pci_tree)), None)
        self._in_function: dict[str, dict[str, list[Mention]]] = {}

    def hidden_by(self, rules: Rules) -> Iterator[Mention]:
        """Yield one hidden name for each folder that lists any name which these rules hide."""
        shown, functions = rules.scope.shown, self._layout.inventory.functions
        found = [self._outside, *(self._inside(address) for address in shown if address in functions)]
        for folder, mentions in (item for by_folder in found for item in by_folder.items()):
            if shown.issuperset(ADDRESS.findall(folder)[-1:]):  # otherwise the folder itself is hidden
                hidden = (mention for mention in mentions if self._is_hidden(mention, rules))
                if mention := next(hidden, None):
                    yield mention

    @cached_property
    def interface_folders(self) -> set[str]:
        """The folders that hold the host's interfaces."""
        return {posixpath.dirname(link.target) for link in self._links("class/net") if link.target}

    @cached_property
    def empty_slots(self) -> list[str]:
        """The bridges and root buses that have an empty slot with a hot-plug driver."""
        found = []
        for name, address in self._layout.inventory.slots.items():
            is_empty = self._layout.by_slot.keys().isdisjoint((address, f"{address}:00"))
            if is_empty and any(self._sys.exists(f"{SLOTS}{name}/{file}") for file in ("power", "adapter")):
                bus = follow(self._sys, f"class/pci_bus/{':'.join(address.split(':')[:2])}")
                if bus and "/pci_bus/" in bus:
                    found.append(bus.rpartition("/pci_bus/")[0])
        return found

    def _is_hidden(self, mention: Mention, rules: Rules) -> bool:
        place = self._origins.places(self._sys, mention.target or mention.path)[0]
        return (rules.hide_link(place, place) if mention.target else rules.hide_path(place)) is not None

    def _by_folder(self, mentions: Iterable[Mention]) -> dict[str, list[Mention]]:
        found: dict[str, list[Mention]] = {}
        for mention in sorted(set(mentions), key=lambda mention: mention.path):
            found.setdefault(posixpath.dirname(mention.path), []).append(mention)
        return found

    def _hideable(self, mentions: Iterable[Mention]) -> list[Mention]:
        return [mention for mention in mentions if self._is_hidden(mention, self._strictest)]

    def _links(self, path: str) -> list[Mention]:
        return [mention for mention in self._listed(path) if mention.target]

    def _listed(self, path: str) -> list[Mention]:
        """The links and folders in a folder."""
        with self._sys.folder(path) as folder:
            return [
                Mention(child, link_target(child, folder.link(entry.name)) if entry.is_symlink() else None)
                for entry in folder.entries()
                if not entry.is_file(follow_symlinks=False) and (child := f"{folder.path}/{entry.name}")
            ]

    def _inside(self, address: str) -> dict[str, list[Mention]]:
        """Return the names in a PCI function's folder that a view may hide, by folder.

        For a managed function, this also looks one level down, where its driver may keep more.
        """
        if address not in self._in_function:
            function = self._layout.inventory.functions[address]
            mentions = self._listed(function.path)
            below = [m.path for m in mentions if function.role.managed and not m.target]
            mentions += [mention for folder in below for mention in self._listed(folder)]
            self._in_function[address] = self._by_folder(self._hideable(mentions))
        return self._in_function[address]

    @cached_property
    def _outside(self) -> dict[str, list[Mention]]:
        """The names that a view may hide and that the classes, buses and inventory lead to, by folder."""
        if not self._layout.has_devices:
            return {}
        inventory, sys = self._layout.inventory, self._sys
        buses = [f"bus/{name}/devices" for name in sys.names("bus") if name not in _SYSTEM_BUSES]
        lists = [*(f"class/{name}" for name in sys.names("class")), "block", "dev/block", "dev/char"]
        lists += [f"{unit.target}/devices" for unit in self._links("class/iommu")]
        every_device = [link for folder in (*buses, *lists) for link in self._links(folder)]
        links = self._hideable(every_device)
        neighbours = {folder for link in links for folder in self._neighbours(link)}
        if self._strictest.scope.rebuilt:  # `rebuild_pci` can move any card, such as a disk in an array
            virtual = {
                link.target for link in every_device if f"{link.target}".startswith("devices/virtual/")
            }
            neighbours.update(f"{folder}{below}" for folder in virtual for below in ("", "/slaves"))
        links += self._hideable(link for folder in neighbours for link in self._links(folder))

        folders = {link.target for link in links if link.target}
        folders.update(function.path for function in inventory.functions.values())
        folders.update(f"{port.adapter.path}/ports/{port.number}" for port in inventory.ports)
        folders.update(self._layout.folder_owners, (f"{SLOTS}{name}" for name in inventory.slots))
        hidden: list[Mention] = []
        while folders:  # what is above a hidden folder may be hidden with it
            found = self._hideable(map(Mention, folders))
            hidden += found
            folders = {posixpath.dirname(mention.path) for mention in found}
        return self._by_folder([*links, *hidden])

    def _neighbours(self, link: Mention) -> list[str]:
        """The folders that may link to a device, given its link in a class or on a bus."""
        if link.path.startswith("class/net/"):  # bonds, bridges and VLANs
            others = [other.target for other in self._links(f"{link.target}")]
            return [f"{other}{below}" for other in others if "/net/" in f"{other}" for below in ("", "/brif")]
        names = _MUTUAL_LINKS if link.path.startswith("bus/") else ()
        if link.path.startswith("class/devlink/"):
            names = ("supplier", "consumer")
        return [folder for name in names if (folder := follow(self._sys, f"{link.target}/{name}"))]
