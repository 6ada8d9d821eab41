"""Decides how to bring the covers and bypasses of /sys into line with a plan. lay.py makes the changes.

The plan says who must answer for each path: the view if the nearest entry at or above it is a cover, and
otherwise the kernel. Where the wrong one answers now, the right mount goes on top, together with all the
mounts that belong inside it. The kernel does that in one step, so no hidden name shows meanwhile, and no read
fails.
"""

import os
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from posixpath import basename, dirname
from typing import NamedTuple

from vsysfs.base import linux
from vsysfs.base.mountinfo import Mount
from vsysfs.mounts.lay import Abort, Graft, Lay, Piece, Source, Unmount
from vsysfs.mounts.our_mounts import Site, Table, has_lost_its_folder, is_our_tmpfs, view_of, within
from vsysfs.mounts.plan import Plan
from vsysfs.mounts.target import Step, Target, open_below

_INTERFACES = ("class/net", "devices/virtual/net")
_ANY_FOLDER = [0, 0]


class SiteFound(NamedTuple):
    """What the mount table does not tell of one `Site`. Paths are relative to /sys."""

    site: Site
    #: The inode number that each path leads to now. It lacks those that lead nowhere, or into a dead cover.
    shown: dict[str, int]
    #: The inode number of the real folder that a bypass would show there.
    real: dict[str, int]
    #: The paths whose real folder is the replayed host's.
    replayed: list[str]
    #: The sysfs volumes that have something to write to.
    writable: list[str]
    #: The paths that are empty because the view lacked them, and that it has now.
    returned: list[str]
    #: The job has mounted this sysfs itself, in a network namespace of its own making.
    other_network: bool = False


def observe(target: Target, plan: Plan, site: Site, view_device: int, *, inner: bool) -> SiteFound:
    table, folder = target.table, plan["folder"]
    base, other_network = table.top(site.point), False
    if inner and base and base.kind == "sysfs":
        with target.outside():
            other_network = base.device != (plan["sysfs_device"] or os.stat("/sys").st_dev)
    plan = _with_own_interfaces(plan) if other_network else plan

    dead = {m.id for m in table.mounts if m.device != view_device and view_of(m) == folder}

    def is_dead(place: str) -> bool:
        """Return whether a lookup passes through a dead cover, where it might wait for ever."""
        return bool(dead) and any(mount.id in dead for mount in table.passed(place))

    paths = _paths_of_interest(table, plan, site)
    shown = {}
    for path in {*paths, *plan["replayed_tops"], *plan["grafts"], *map(dirname, plan["grafts"])}:
        if (place := site.place(path)) and not is_dead(place):
            with suppress(FileNotFoundError):  # a cover whose folder has left the view
                if (fd := target.find(place)) is not None:
                    shown[path] = os.fstat(fd).st_ino
    writable = [
        site.path(mount.point)
        for mount in table.reachable(site.point)
        if mount.kind == "sysfs" and mount.point != site.point and not mount.read_only
        if not table.is_bypass(mount) and (is_dead(mount.point) or _can_be_written(target, mount.point))
    ]
    emptied = [path for path, place in paths.items() if _is_emptied(table, folder, place)]
    if emptied:
        with target.at_view() as view:
            emptied = [path for path in emptied if os.path.lexists(f"{view}/sys/{path}")]
    to_bind = [path for path in paths if path in plan["bypasses"] or path not in plan["served"]]
    real, replayed = _real_folders(target, plan, site, to_bind, inner=inner)
    return SiteFound(site, shown, real, replayed, writable, emptied, other_network)


def _with_own_interfaces(plan: Plan) -> Plan:
    """Return the plan for a sysfs whose interfaces are not the view's, and so must be left to the kernel."""
    plan = plan.copy()
    plan["served"] = {p: id for p, id in plan["served"].items() if not within(p, *_INTERFACES)}
    plan["bypasses"] = {p: id for p, id in plan["bypasses"].items() if not within(p, *_INTERFACES)}
    for path in _INTERFACES:
        plan["served"][path], plan["bypasses"][path] = None, _ANY_FOLDER
    return plan


def _real_folders(
    target: Target, plan: Plan, site: Site, paths: Collection[str], *, inner: bool
) -> tuple[dict[str, int], list[str]]:
    """Return the inode numbers of the real folders at these paths, and which are a replayed host's."""
    real = {}
    if plan["replayed_devices"] is not None:
        with target.outside():
            for path in (path for path in paths if within(path, *plan["replayed_tops"])):
                with suppress(OSError):
                    status = os.lstat(f"{dirname(plan['replayed_devices'])}/{path}")
                    if path not in plan["bypasses"] or plan["bypasses"][path][0] == status.st_dev:
                        real[path] = status.st_ino
    replayed = list(real)
    for path in (path for path in paths if path not in replayed):
        if path in plan["bypasses"] or not within(path, *plan["replayed_tops"]):
            sysfs = target.bare_sysfs(site, inner=inner)
            with suppress(OSError), linux.closing_fd(open_below(sysfs, path, linux.RESOLVE_NO_XDEV)) as fd:
                real[path] = os.fstat(fd).st_ino
    return real, replayed


def _can_be_written(target: Target, place: str) -> bool:
    """Return whether a sysfs volume has anything to write to.

    Volumes are mounted writable by default, but a folder of links, such as class/net, has nothing writable in
    it.
    """
    try:
        modes = [os.lstat(f"{place}/{name}").st_mode for name in target.names(place)]
    except NotADirectoryError:
        return True
    except FileNotFoundError:  # a device has just left
        return False
    return any(mode & stat.S_IWUSR and not stat.S_ISLNK(mode) for mode in modes)


def _paths_of_interest(table: Table, plan: Plan, site: Site) -> dict[str, str]:
    """Return the paths that have or should have a cover or a bypass, each with where the site shows it."""
    ours = [m for m in table.reachable(site.point) if view_of(m) == plan["folder"] or table.is_bypass(m)]
    paths = {*plan["served"], *plan["bypasses"], *(site.path(mount.point) for mount in ours)}
    paths.update([site.folder[1:]] if site.folder else [])
    return {path: place for path in sorted(paths) if (place := site.place(path))}


def _is_emptied(table: Table, folder: str, place: str) -> bool:
    """Return whether a place has an empty tmpfs for a cover, or a cover whose folder has left the view."""
    top = table.top(place)
    if top is None or top.point != place:
        return False
    is_blank = is_our_tmpfs(top, folder) and not table.descendants(top)
    return is_blank or (view_of(top) == folder and has_lost_its_folder(top))


def steps(table: Table, found: SiteFound, plan: Plan, view_device: int, *, inner: bool) -> list[Step]:
    plan = _with_own_interfaces(plan) if found.other_network else plan
    decider = _Decider(table, found, plan, view_device, inner)
    # The covers lie on a replayed host's folders, which must be looked at first.
    return list(decider.replayed_tops()) or [*decider.aborts(), *decider.grafts(), *decider.lays()]


class _Decider:
    def __init__(self, table: Table, found: SiteFound, plan: Plan, view_device: int, inner: bool) -> None:
        self._table, self._found, self._plan, self._site, self._inner = table, found, plan, found.site, inner
        self._folder, self._view_device = plan["folder"], view_device
        self._places = _paths_of_interest(table, plan, found.site)
        self._read_only = [path.removeprefix("/sys")[1:] for path in plan["read_only"]]
        # Leave out a bypass whose folder was replaced since the plan was made. It might show a device that
        # the rules have not been asked about.
        self._bypasses = {
            path
            for path, id in plan["bypasses"].items()
            if path in found.real and (id == _ANY_FOLDER or id[1] == found.real[path])
        }

    # What is there

    def _is_cover(self, mount: Mount) -> bool:
        return view_of(mount) == self._folder

    def _is_dead(self, mount: Mount) -> bool:
        return self._is_cover(mount) and mount.device != self._view_device

    def _stays(self, mount: Mount) -> bool:
        """Return whether a mount is a mask or a volume that must stay on top of whatever we mount there.

        A sysfs volume could reveal hidden devices, so it stays only if the job can write to it.
        """
        table, path = self._table, self._site.path(mount.point)
        if (
            mount.ours
            or table.is_bypass(mount)
            or table.is_replayed(mount)
            or table.is_in_rebuilt_folder(mount)
        ):
            return False
        return mount.kind != "sysfs" or (path in self._found.writable and path not in self._read_only)

    def _is_left_alone(self, place: str) -> bool:
        """Return whether a place lies in a mask, a volume or a later view."""
        chain = [mount for mount in self._table.chain(place) if within(mount.point, self._site.point)]
        last_cover = max((n for n, mount in enumerate(chain) if self._is_cover(mount)), default=len(chain))
        if any(view_of(mount) or self._stays(mount) for mount in chain[last_cover + 1 :]):
            return True
        # A volume of a top folder, such as /sys/class, counts as /sys. So do debugfs and its like.
        top, _, below = self._site.path(chain[-1].point).partition("/") if chain else ("", "", "")
        return bool(below) and top != "kernel" and self._stays(chain[-1])

    # What should be there

    def _wants_cover(self, path: str) -> bool:
        while path and path not in self._bypasses and path not in self._plan["served"]:
            path = dirname(path)
        return bool(path) and path not in self._bypasses

    def _can_bind(self, path: str) -> bool:
        if path in self._plan["bypasses"] or path not in self._found.real:
            return path in self._bypasses
        # Within another view, the real folder would show what that view hides.
        return all(view_of(mount) in (None, self._folder) for mount in self._table.mounts)

    def _bypass(self, path: str) -> Piece:
        source: Source = "replayed" if path in self._found.replayed else "sysfs"
        base = self._table.top(self._site.point)
        read_only = any(not other or within(path, other) or within(other, path) for other in self._read_only)
        return Piece(path, source, self._found.real[path], read_only or bool(base and base.read_only))

    def _carried(self, path: str, place: str) -> list[Piece]:
        """Return the outermost masks and volumes below a path, to put back on top of a new mount."""
        paths: list[str] = []
        for mount in self._table.reachable(place):
            below = self._site.path(mount.point)
            if below != path and not within(below, *paths) and self._stays(mount):
                paths.append(below)
        return [Piece(below, "carried", read_only=below in self._read_only) for below in paths]

    def _tree(self, first: Piece) -> tuple[Piece, ...]:
        """Return a cover or a bypass with all that belongs on it, outer ones first."""
        carried = self._carried(first.path, self._places[first.path])
        pieces, answers = [first], {first.path: first.source == "view"}
        for path in self._places:
            if path.startswith(f"{first.path}/") and not within(path, *(piece.path for piece in carried)):
                above = dirname(path)
                while above not in answers:
                    above = dirname(above)
                answers[path] = answers[above]
                if path in self._plan["served"] and not answers[path]:
                    pieces.append(Piece(path, "view"))
                    answers[path] = True
                if path in self._bypasses and answers[path]:
                    pieces.append(self._bypass(path))
                    answers[path] = False
        return (*pieces, *carried)

    # The steps

    def replayed_tops(self) -> Iterator[Step]:
        for path in self._plan["replayed_tops"]:
            if path in self._found.shown and (place := self._site.place(path)):
                there = [mount for mount in self._table.chain(place) if mount.point == place]
                if not self._site.folder and not any(m.ours or self._table.is_replayed(m) for m in there):
                    yield self._lay((Piece(path, "replayed"), *self._carried(path, place)))

    def aborts(self) -> Iterator[Step]:
        dead = [mount for mount in self._table.reachable(self._site.point) if self._is_dead(mount)]
        return iter({mount.device: Abort(mount.point) for mount in reversed(dead)}.values())

    def grafts(self) -> Iterator[Step]:
        covered = {self._site.path(m.point) for m in self._table.reachable(self._site.point)}
        missing = [path for path in self._plan["grafts"] if path not in {*self._found.shown, *covered}]
        # Outer folders first. Else the mounts of an inner one would be buried, and `umount -R` would fail.
        for parent in sorted(set(map(dirname, missing))):
            place = self._site.place(parent)
            under = self._table.top(place) if place and parent in self._found.shown else None
            if not place or not under or self._is_cover(under):
                continue
            # The runtime may have yet to make these read-only, which would not reach our binds of them.
            own = self._site.path(under.point)
            whole = any(not p or within(parent, p) for p in self._read_only if not own or within(p, own))
            points = [mount.point for mount in self._table.reachable(place) if mount.point != place]
            yield Graft(
                place,
                names=tuple(basename(path) for path in missing if dirname(path) == parent),
                read_only=whole,
                volumes={point: self._site.path(point) in self._read_only for point in points},
            )

    def lays(self) -> Iterator[Step]:
        changed: tuple[str, ...] = ()  # a step above these paths already deals with all that is below them
        for path, place in self._places.items():
            top = self._table.top(place)
            if top and not path.startswith(changed) and (step := self._change(path, place, top)):
                changed += (f"{path}/",)
                yield step

    def _change(self, path: str, place: str, top: Mount) -> Step | None:
        """Return the step that makes the view or the kernel answer at a path as planned, or None."""
        found, dead = self._found, self._is_dead(top)
        if self._is_left_alone(place):
            return None
        if _is_emptied(self._table, self._folder, place) and not dead:
            return self._cover(path, top, stale=True) if path in found.returned else None
        if path not in found.shown and not (dead and top.point == place):
            return None
        if self._is_cover(top):
            if not self._wants_cover(path) and self._can_bind(path):
                return self._replace(self._tree(self._bypass(path)), top)
            return self._cover(path, top, stale=True) if dead else None
        is_other_folder = found.shown[path] != found.real.get(path)
        is_bypass = top.point == place and self._table.is_bypass(top)
        if is_bypass and is_other_folder and path in self._plan["bypasses"]:
            return Unmount(place)  # its device has left, and nothing can be mounted on a deleted folder
        if self._wants_cover(path) or (is_other_folder and path in self._plan["served"]):
            return self._cover(path, top, stale=False)
        return None

    def _cover(self, path: str, top: Mount, *, stale: bool) -> Lay:
        pieces = self._tree(Piece(path, "view"))
        if not stale:
            return self._replace(pieces, top)._replace(was_missing=path in self._plan["served"])
        # Unmounting a tree separates its mounts. A process inside one of its bypasses would then see past the
        # covers in that bypass. So a tree with nested covers stays below the new one.
        is_flat = not any(view_of(mount) for mount in self._table.descendants(top))
        return self._lay(pieces)._replace(old="swap" if is_flat else "keep")

    def _replace(self, pieces: tuple[Piece, ...], top: Mount) -> Lay:
        """Return the step that puts a tree in the place of `top`. To unmount that may be enough."""
        table, place, under = self._table, self._places[pieces[0].path], self._table.parent(top)
        if top.point != place or under is None or len(pieces) > 1 or table.descendants(top):
            return self._lay(pieces)
        if pieces[0].source == "view":
            is_right = table.is_bypass(top) and self._is_cover(under) and not self._is_dead(under)
        else:
            is_right = not under.ours and pieces[0].path not in self._plan["bypasses"]
        hides_others = any(m != top and within(m.point, place) for m in table.descendants(under))
        return self._lay(pieces)._replace(old="unmount" if is_right and not hides_others else "keep")

    def _lay(self, pieces: tuple[Piece, ...]) -> Lay:
        replayed = self._plan["replayed_devices"]
        return Lay(self._site, pieces, replayed and dirname(replayed), self._inner)
