"""Covers parts of a container's /sys and /proc."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from vsysfs.base import linux
from vsysfs.base.listing import list_whole
from vsysfs.base.mountinfo import FUSE_TYPE, Mount
from vsysfs.base.protocol import Plan
from vsysfs.mounts.bypass import clone_bypasses, drop_bypasses, put_bypasses
from vsysfs.mounts.our_mounts import (
    has_lost_its_folder,
    is_bypass,
    is_cover,
    is_in_rebuilt_folder,
    is_replayed,
)
from vsysfs.mounts.target import Target, bind_into

#: A GPU has this file if its memory is a NUMA node, as on Grace and POWER. The node stays when the GPU is
#: hidden, and without the file hwloc takes it for ordinary memory.
_NUMA_STATUS = "numa_status"


def _blank() -> int:
    fd = linux.new_tmpfs()
    linux.set_mount(fd, read_only=True)
    return fd


def abort_dead(target: Target, folder: str) -> None:
    """Ends the connection behind a dead daemon's covers, which frees any reader that still waits on it."""
    covers = [mount for mount in target.mounts.values() if is_cover(mount, folder)]
    for mount in sorted(covers, key=lambda mount: len(mount.point)):  # no other cover lies above the first
        with suppress(OSError):
            # That keeps it busy: unmounted, it would bare the real sysfs.
            if target.mount_at(mount.point) == mount:
                target.unmount(mount.point, linux.MNT_FORCE)
                return


def covered_folders(target: Target, sys: str) -> list[str]:
    """The folders that have a cover of any view, relative to `sys`."""
    points = (mount.point for mount in target.mounts.values() if mount.kind == FUSE_TYPE)
    return [point.removeprefix(f"{sys}/") for point in points if point.startswith(f"{sys}/")]


class Sources(NamedTuple):
    """What the mounter has cloned outside the container, by its path relative to /sys."""

    covers: Mapping[str, int | None]  # None if the view lacks the folder
    replayed_tops: Mapping[str, int]
    replayed_bypasses: Mapping[str, int]
    view_device: int  # the `st_dev` of the view's files


def cover_sys(target: Target, plan: Plan, sources: Sources, *, revives: bool) -> None:
    """Bring the mounts in /sys into line with a plan. If it `revives` a view, the covers there are dead."""
    sys = target.kernel_fs("sysfs", "/sys")
    if sys is None:
        return
    kept = drop_bypasses(target, sys, plan)
    bypasses = clone_bypasses(target, sys, plan, kept, sources.replayed_bypasses)
    coverer = _Coverer(target, sys, plan, revives)
    for top, source in sources.replayed_tops.items():
        coverer.bind_replayed(f"{sys}/{top}", source)
    coverer.graft([f"{sys}/{path}" for path in plan["grafts"]])
    for path in sorted(sources.covers):
        coverer.cover(f"{sys}/{path}", sources.covers[path])
    put_bypasses(target, sys, bypasses, sources.view_device)


class _Coverer:
    """Mounts on folders of the sysfs at `sys`, and keeps the container's masks and volumes on top."""

    def __init__(self, target: Target, sys: str, plan: Plan, revives: bool) -> None:
        self._target = target
        self._sys = sys
        self._folder = plan["folder"]
        self._read_only = {sys + path.removeprefix("/sys") for path in plan["read_only"]}
        self._revives = revives

    def bind_replayed(self, path: str, source: int) -> None:
        """Put a replayed host's folder in place, unless it or a cover is there from an earlier plan."""
        there = [mount for mount in self._target.mounts.values() if mount.point == path]
        under = self._target.mount_at(path)
        if under and not any(mount.ours or is_replayed(mount, self._sys) for mount in there):
            with self._carrying_mounts(path, under):
                self._target.put(source, path)

    def graft(self, folders: list[str]) -> None:
        """Add those of the folders that are missing, empty. Each parent is rebuilt once."""
        target = self._target
        for parent in dict.fromkeys(map(os.path.dirname, folders)):
            missing = [p for p in folders if os.path.dirname(p) == parent and target.find(p) is None]
            if missing and (under := target.mount_at(parent)):
                read_only = self._read_only_parts(parent, under)
                with target.rebuilt(parent, ()) as (_, new):
                    for path in read_only:
                        if (fd := target.find(path)) is not None:
                            linux.set_mount(fd, read_only=True)
                    for path in missing:
                        os.mkdir(os.path.basename(path), 0o755, dir_fd=new)
                    linux.set_mount(new, read_only=True)

    def _read_only_parts(self, folder: str, under: Mount) -> set[str]:
        """A folder's children and volumes that the runtime may have yet to make read-only.

        That would not reach our binds of them.
        """
        points = {mount.point for mount in self._target.mounts.values()}
        volumes = {path for path in points & self._read_only if path.startswith(f"{folder}/")}
        parts = {path for path in volumes if (top := self._target.mount_at(path)) and top.point == path}
        on_its_mount = (f"{path}/" for path in self._read_only if f"{path}/".startswith(f"{under.point}/"))
        if f"{folder}/".startswith(tuple(on_its_mount)):
            children = (f"{folder}/{name}" for name in _names(self._target, folder))
            parts.update(path for path in children if path not in points and not os.path.islink(path))
        return parts

    def cover(self, path: str, source: int | None) -> None:
        target = self._target
        fd = target.find(path)
        if fd is None or (under := target.mount_of(fd)) is None or self._is_volume_that_stays(under):
            return
        is_root = under.ours and under.point == path
        lost = is_root and has_lost_its_folder(under)
        blank = is_root and under.kind != FUSE_TYPE
        view = target.mounts[under.parent] if self._is_bypass(under) else under
        if (is_cover(view, self._folder) and not lost) or (source is None and (blank or lost)):
            return
        # A cover that is alive and not this view's is an outer view's, and stays below.
        stale = blank or lost or (is_root and self._revives)
        with self._carrying_mounts(path, under):
            source = _blank() if source is None else source
            if not (stale and _replace(target, path, source)):
                target.put_on(source, fd, under)

    @contextmanager
    def _carrying_mounts(self, path: str, under: Mount) -> Iterator[None]:
        """The masks and volumes below `path` go back on top of what is mounted there meanwhile."""
        target, carried = self._target, {}
        for mount in list(target.mounts.values()):
            if mount.parent == under.id and mount.point.startswith(f"{path}/") and mount.kind != FUSE_TYPE:
                with suppress(OSError):
                    if self._stays(mount):
                        fd, read_only = target.open(mount.point), mount.point in self._read_only
                        carried[mount.point] = linux.clone_tree(fd, recursive=True, read_only=read_only)
        yield
        for point, clone in carried.items():
            with suppress(FileNotFoundError, NotADirectoryError):  # it lay on something that is now hidden
                target.put(clone, point)

    def _is_bypass(self, mount: Mount) -> bool:
        return is_bypass(mount, self._target.mounts, self._sys)

    def _is_volume_that_stays(self, mount: Mount) -> bool:
        """Whether no cover may go on a mount. One of a top folder, such as /sys/class, counts as /sys."""
        if is_in_rebuilt_folder(mount, self._target.mounts):
            return False
        top, _, below = mount.point.removeprefix(f"{self._sys}/").partition("/")
        return bool(below) and top not in ("", "kernel") and not mount.ours and self._stays(mount)

    def _stays(self, mount: Mount) -> bool:
        """A bind of the real sysfs undoes a part of the view, so it stays only to be written to."""
        if self._is_bypass(mount):
            return False
        if mount.kind != "sysfs":
            return True
        return not (mount.read_only or mount.point in self._read_only) and _can_be_written(
            self._target, mount
        )


def _can_be_written(target: Target, mount: Mount) -> bool:
    """Volumes are writable by default, but a folder of links, as class/net is, has nothing to write."""
    try:
        folder = os.open(".", os.O_RDONLY, dir_fd=target.open(mount.point))
    except NotADirectoryError:
        return True
    modes = (entry.stat(follow_symlinks=False).st_mode for entry in list(os.scandir(folder)))
    return any(mode & stat.S_IWUSR and not stat.S_ISLNK(mode) for mode in modes)


def _replace(target: Target, path: str, source: int) -> bool:
    """Swaps a cover with no moment in which the real folder shows.

    Before Linux 6.5 the old one must stay below.
    """
    try:
        target.put(source, path, beneath=True)
    except OSError:
        return False
    target.unmount(path)
    target.read_mounts()  # the next mount may get the id of that one
    return True


def cover_proc(target: Target, plan: Plan) -> None:
    proc = target.kernel_fs("proc", "/proc")
    for folder, hidden in plan["hidden_in_proc"].items():
        path = f"{proc}/{folder}"
        if not proc or hidden == [] or target.find(path) is None:
            continue
        names = _names(target, path)
        if hidden is None and names:
            target.put(_blank(), path)
        elif hidden and any(_names(target, f"{path}/{n}") != [_NUMA_STATUS] for n in names if n in hidden):
            _hide_devices(target, path, hidden)


def _names(target: Target, folder: str) -> list[str]:
    return list_whole(os.open(".", os.O_RDONLY, dir_fd=target.open(folder)))


def _hide_devices(target: Target, folder: str, addresses: list[str]) -> None:
    """Takes devices out of a driver's folder in /proc, all but their `numa_status`."""
    paths = {address: target.find(f"{folder}/{address}/{_NUMA_STATUS}") for address in addresses}
    kept = {address: linux.clone_tree(fd) for address, fd in paths.items() if fd is not None}
    with target.rebuilt(folder, addresses) as (_, new):
        for address, clone in kept.items():
            os.mkdir(address, 0o755, dir_fd=new)
            bind_into(os.open(address, os.O_PATH, dir_fd=new), _NUMA_STATUS, clone)
        linux.set_mount(new, read_only=True)
