"""Tells, from a mount table alone, what a path shows and which mounts vsysfs made. It does no I/O.

- A *cover* shows a folder of a view. Its type is `fuse.vsysfs`, and its root begins with the view's folder.
- A *bypass* shows a real folder or file in its own place, on top of a cover.
- A tmpfs whose source is `vsysfs:FOLDER` stands for an empty folder, or for one that had to be rebuilt.
- With a replayed host, its top folders are bound in first.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property
from posixpath import basename, dirname
from typing import NamedTuple

from vsysfs.base.mountinfo import FUSE_TYPE, Mount

_COVER_ROOT = re.compile(r"/(\d+-[0-9a-f]+)/sys(/.*)", re.DOTALL)
_DELETED = "//deleted"
#: The source of a tmpfs that holds a spare. It belongs to no view, and stays after a detach.
SPARES_SOURCE = "vsysfs:spares"


def within(path: str, *folders: str) -> bool:
    """Return whether a path is one of these folders or lies below one."""
    return path in folders or path.startswith(tuple([f"{folder}/" for folder in folders]))


def view_of(mount: Mount) -> str | None:
    """Return the folder of the view that a mount is a cover of, or None if it is no cover."""
    match = _COVER_ROOT.match(mount.root) if mount.kind == FUSE_TYPE else None
    return match[1] if match else None


def view_folders(mounts: Iterable[Mount]) -> set[str]:
    """Return the views that have a cover in this table, even if it lies under another mount."""
    return {folder for folder in map(view_of, mounts) if folder}


def shows_view(mounts: Iterable[Mount], folder: str) -> bool:
    """Return whether a path leads to a cover of this view. None does after it has been detached."""
    table = Table(mounts)
    return any(view_of(mount) == folder and table.is_reachable(mount) for mount in table.mounts)


def is_our_tmpfs(mount: Mount, folder: str) -> bool:
    """Return whether a mount is a tmpfs of this view. One whose source names no view counts for any."""
    return mount.kind == "tmpfs" and mount.source in ("vsysfs", f"vsysfs:{folder}")


def has_lost_its_folder(mount: Mount) -> bool:
    return mount.root.endswith(_DELETED)


def _sort_key(mount: Mount) -> str:
    return f"{mount.point}/"


def _root(mount: Mount) -> str:
    return mount.root.removesuffix(_DELETED)


def _shows(mount: Mount, folder: str) -> bool:
    """Return whether a mount may show this folder of /sys, which is "" or starts with a slash."""
    if mount.kind == "sysfs":
        return _root(mount).rstrip("/") == folder
    return bool(folder) and (_root(mount).endswith(f"/sys{folder}") or (mount.ours and mount.kind == "tmpfs"))


class Site(NamedTuple):
    """A place that shows sysfs, or one folder of it. Most namespaces have just one, at /sys."""

    point: str
    folder: str = ""  # "" for all of sysfs, or a path such as "/class/infiniband"

    def place(self, path: str) -> str | None:
        """Return where this site shows a path that is relative to /sys, or None if it lies outside."""
        return self.point + f"/{path}"[len(self.folder) :] if within(f"/{path}", self.folder) else None

    def path(self, place: str) -> str:
        """The reverse of `place`."""
        return (self.folder + place[len(self.point) :])[1:]


class Table:
    """A mount table, in which paths are resolved as the kernel would. They are absolute and hold no link."""

    def __init__(self, mounts: Iterable[Mount]) -> None:
        self.mounts = list(mounts)
        self.by_id = {mount.id: mount for mount in self.mounts}
        self._on = {(self._parent_id(mount), mount.point): mount for mount in self.mounts}
        self._at: dict[str, list[Mount]] = {}
        for mount in self.mounts:
            self._at.setdefault(mount.point, []).append(mount)
        # A lookup starts in the root, and so passes no mount that was stacked on that later.
        self._chains = {"/": [self._on[None, "/"]] if (None, "/") in self._on else []}

    def _parent_id(self, mount: Mount) -> int | None:
        return mount.parent if mount.parent in self.by_id and mount.parent != mount.id else None

    def parent(self, mount: Mount) -> Mount | None:
        return None if self._parent_id(mount) is None else self.by_id[mount.parent]

    def chain(self, path: str) -> list[Mount]:
        """Return the mounts that lie beneath a path. The last one is the one that it shows a part of."""
        if path not in self._chains:
            chain = list(self.chain(path.rpartition("/")[0] or "/"))
            while mount := self._on.get((chain[-1].id if chain else None, path)):
                chain.append(mount)
            self._chains[path] = chain
        return self._chains[path]

    def passed(self, path: str) -> list[Mount]:
        """Return the mounts that a lookup of a path enters: of those stacked on one point, just the last."""
        return list({mount.point: mount for mount in self.chain(path)}.values())

    def top(self, path: str) -> Mount | None:
        """Return the mount that a path shows a part of."""
        return chain[-1] if (chain := self.chain(path)) else None

    def at(self, point: str) -> list[Mount]:
        """Return all mounts with this mount point, whether or not a path leads to them."""
        return self._at.get(point, [])

    def is_reachable(self, mount: Mount) -> bool:
        return self.top(mount.point) == mount

    def reachable(self, folder: str) -> list[Mount]:
        """Return the mounts at and below a folder that a path leads to, outer ones first."""
        # They are next to each other in the sorted list, and "0" is the character after "/".
        first, end = (bisect_left(self._reachable, folder + c, key=_sort_key) for c in "/0")
        return self._reachable[first:end]

    @cached_property
    def _reachable(self) -> list[Mount]:
        return sorted(filter(self.is_reachable, self.mounts), key=_sort_key)

    def descendants(self, mount: Mount) -> list[Mount]:
        """Return the mounts on a mount, and those on them, parents first."""
        return [m for child in self._children.get(mount.id, ()) for m in (child, *self.descendants(child))]

    @cached_property
    def _children(self) -> dict[int | None, list[Mount]]:
        children: dict[int | None, list[Mount]] = {}
        for mount in self.mounts:
            children.setdefault(self._parent_id(mount), []).append(mount)
        return children

    def is_on_ours(self, mount: Mount) -> bool:
        return (parent := self.parent(mount)) is not None and parent.ours

    def is_bypass(self, mount: Mount) -> bool:
        """Return whether a mount puts a real path back on top of a cover."""
        cover = self.parent(mount)
        match = _COVER_ROOT.match(_root(cover)) if cover and cover.kind == FUSE_TYPE else None
        if mount.ours or not (cover and match):
            return False
        return _root(mount).endswith(match[2] + mount.point[len(cover.point) :]) and self._has_no_original(
            mount
        )

    def is_in_rebuilt_folder(self, mount: Mount) -> bool:
        """Return whether a mount only binds a real folder into a tmpfs of ours."""
        parent = self.parent(mount)
        on_tmpfs = parent is not None and parent.ours and parent.kind == "tmpfs"
        return on_tmpfs and not mount.ours and self._has_no_original(mount)

    def _has_no_original(self, mount: Mount) -> bool:
        """Whether no volume is mounted at this mount's point.

        A volume that we put back on top can look like a bind of ours, but its original still lies below.
        """
        return all(m.ours or self.is_on_ours(m) or self.is_replayed(m) for m in self.at(mount.point))

    def is_replayed(self, mount: Mount) -> bool:
        """Return whether a mount is a top folder of a replayed host. Those come from beside its devices/."""
        if mount.ours or mount.kind == "sysfs" or not mount.root.endswith(f"/sys/{basename(mount.point)}"):
            return False
        devices = (mount.device, f"{dirname(mount.root)}/devices")
        return any((m.device, m.root) == devices for m in self.at(f"{dirname(mount.point)}/devices"))

    def mount_points(self, sys: str) -> list[str]:
        """Return where the runtime or the job has mounted something, each without `sys` at its start."""
        return [
            mount.point.removeprefix(sys)
            for mount in self.mounts
            if mount.point.startswith(f"{sys}/") and not (mount.ours or self.is_bypass(mount))
            if not (self.is_replayed(mount) or self.is_in_rebuilt_folder(mount))
        ]

    def selinux_label(self) -> str:
        """Return the label that the runtime gave the container's own mounts, or "" if they have none."""
        return next((mount.label for mount in reversed(self.chain("/dev")) if mount.label), "")

    def sites(self, folder: str, sys: str | None) -> list[Site]:
        """Return the sysfs at `sys`, and each other place that has or had covers of this view."""
        found = {self._site_of(mount) for mount in self.mounts if view_of(mount) == folder}
        sites = [Site(sys)] if sys else []
        for site in sorted(found):
            top = self.top(site.point)
            is_part = any(other.place(site.folder[1:]) == site.point or other == site for other in sites)
            if top and top.point == site.point and _shows(top, site.folder) and not is_part:
                sites.append(site)
        return sites

    def _site_of(self, cover: Mount) -> Site:
        mount, folder = cover, _root(cover).partition("/sys")[2]
        while parent := self.parent(mount):
            tail = mount.point[len(parent.point) :]
            if parent.point == "/" or not folder.endswith(tail):
                break
            if not _shows(parent, folder.removesuffix(tail)):
                break
            mount, folder = parent, folder.removesuffix(tail)
        return Site(mount.point, folder)
