"""Step one of a view: where a path comes from, and where a real path can show. Paths are relative to /sys.

Only this module knows which paths of a view differ from the real ones. It offers every candidate, and leaves
the choice to the rules.
"""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from vsysfs.host.tree import Host, Tree
from vsysfs.view.paths import VIRTUAL_NET, PathKind, follow, kind_of
from vsysfs.view.rebuilt import Rebuilt

#: An interface's folder, and what lies below it.
_INTERFACE = re.compile(r"(devices/.+?/net/[^/]+)(.*)", re.DOTALL)
#: Folders that a replayed host may lack, and that a container's own interfaces need.
_NET_FOLDERS = ("class", "class/net", "devices", "devices/virtual", VIRTUAL_NET)


class Origin(NamedTuple):
    """A path of the view, and the real one that it would stand for."""

    path: str
    tree: Tree
    real: str
    #: The real folder of the network interface that it is part of, if any.
    interface: str | None = None
    #: Where it shows in place of `path`, if `rebuild_pci` has moved or renamed it.
    rebuilt: str | None = None

    @property
    def moved(self) -> bool:
        return self.path != self.real


class Origins:
    def __init__(self, host: Host, netns_sysfs: Tree | None) -> None:
        self._host = host
        self._netns_sysfs = netns_sysfs
        self._interface_trees = (netns_sysfs, host.sys) if netns_sysfs else (host.sys,)

    def of(self, path: str, kind: PathKind) -> Iterator[Origin]:
        """Yield the real paths that a path of the view may stand for, best first. They need not exist."""
        if kind is PathKind.NETWORK and (match := _INTERFACE.match(path)):
            parent, name = posixpath.split(match[1])
            for tree in self._interface_trees:
                yield from (place for place in self.places(tree, path) if not place.moved)
                folder = follow(tree, f"class/net/{name}") if parent == VIRTUAL_NET else None
                if folder and folder != match[1]:
                    yield from (place for place in self.places(tree, folder + match[2]) if place.path == path)
        elif path.startswith("class/net/"):
            yield from (Origin(path, tree, path) for tree in self._interface_trees)
        else:
            yield Origin(path, self._host.sys, path)  # first, because only the host's has port counters
            per_netns = self._host.live and kind in (PathKind.NETWORK, PathKind.RDMA)
            if self._netns_sysfs and (per_netns or path in _NET_FOLDERS):
                yield Origin(path, self._netns_sysfs, path)

    def places(self, tree: Tree, real: str) -> list[Origin]:
        """Return where in the view a real path may show, best first.

        This is the reverse of `of`, and is used to find where a link leads in the view.
        """
        match = "/net/" in real and _INTERFACE.match(real)
        if not match:
            return [Origin(real, tree, real)]
        in_place = Origin(real, tree, real, match[1])
        as_virtual = in_place._replace(path=f"{VIRTUAL_NET}/{posixpath.basename(match[1])}{match[2]}")
        if self._netns_sysfs is None:
            return [in_place, as_virtual] if as_virtual.moved else [in_place]
        # A replayed host has no place for this machine's own adapters.
        return [as_virtual if tree is self._netns_sysfs and not self._host.live else in_place]

    def names(self, folder: str) -> list[str]:
        """Every name that a folder of the view may hold, in the order of the job's own sysfs. Some repeat."""
        sources = [(origin.tree, origin.real) for origin in self.of(folder, kind_of(folder))]
        sources.sort(key=lambda source: source[0] is not self._netns_sysfs)
        if folder == VIRTUAL_NET:
            sources += [(tree, "class/net") for tree in self._interface_trees]
        names = []
        for tree, real in sources:
            with tree.folder(real) as opened:
                names += opened.names()
        return names


class RebuiltOrigins:
    """`Origins` for a view with `rebuild_pci`. It translates paths on their way in and out."""

    def __init__(self, origins: Origins, rebuilt: Rebuilt) -> None:
        self._origins = origins
        self._rebuilt = rebuilt

    def of(self, path: str, kind: PathKind) -> Iterator[Origin]:
        return (_shown_at(origin, path) for origin in self._origins.of(self._rebuilt.old_path(path), kind))

    def places(self, tree: Tree, real: str) -> list[Origin]:
        return [_shown_at(old, self._rebuilt.new_path(old.path)) for old in self._origins.places(tree, real)]

    def names(self, folder: str) -> list[str]:
        return self._rebuilt.names(folder, self._origins.names(self._rebuilt.old_path(folder)))


def _shown_at(origin: Origin, path: str) -> Origin:
    return origin if path == origin.path else origin._replace(rebuilt=path)
