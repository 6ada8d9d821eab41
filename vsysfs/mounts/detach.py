"""Gives a running job the real /sys, /proc and /dev again. It needs no daemon.

To unmount a cover would fail the reads that are passing through it: their `..` would lead nowhere. So the
real folder is first mounted on top, in one step, and a cover goes only once nothing uses it.
"""

import errno
import os
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from vsysfs.base import linux
from vsysfs.base.mountinfo import FUSE_TYPE, Mount
from vsysfs.base.nodes import NodeFile, find_nodes
from vsysfs.mounts.dev import DevFound
from vsysfs.mounts.nvidia import MakeNode
from vsysfs.mounts.our_mounts import Site, Table, is_our_tmpfs, view_of, within
from vsysfs.mounts.plan import Detach
from vsysfs.mounts.target import Step, Target, bind_into, open_below

_RETRY_SECONDS = 0.01


def join_owner(target: Target, goal: Detach) -> None:
    """Join the user namespace that owns the job's mounts.

    From any other, the mounts in a copy of its namespace are locked, and cannot be unmounted. There is no way
    back, so this first fetches all that is needed from outside.
    """
    _ = target.outside_sysfs
    with target.outside():
        wanted = {rdev for _, rdev, *_ in goal.nodes}
        for path, rdev in find_nodes(target.open("/"), "/dev") if wanted else ():
            if rdev in wanted:
                target.host_nodes[rdev] = linux.clone_tree(target.open(path))
        own = os.stat("/proc/self/ns/user")
        owner = linux.owner_of(target.namespace)
        if not os.path.samestat(os.fstat(owner), own):
            linux.setns(owner, linux.CLONE_NEWUSER)
            with suppress(OSError):  # only its own users can make files in its /dev
                os.setgid(0)
                os.setuid(0)


def steps(
    table: Table, sites: Collection[Site], dev: DevFound | None, proc: str | None, goal: Detach
) -> Iterator[Step]:
    """Yield the steps that detach a view. `dev` and `proc` are None if those are to be left alone."""
    if dev:
        areas = [dev.path, proc] if goal.with_gpus else [dev.rdma]
        folders: list[str] = []
        for mount in (mount for area in filter(None, areas) for mount in table.reachable(area)):
            if is_our_tmpfs(mount, goal.folder) and mount.root == "/" and not within(mount.point, *folders):
                folders.append(mount.point)
                yield _uncover(table, mount.point, None, goal.masks, goal)
        for path, *rest in goal.nodes:
            node: NodeFile = (dev.path + path.removeprefix("/dev"), rest[0], rest[1], rest[2], rest[3])
            # The nodes in a volume were never removed.
            if node[0] not in dev.nodes and (top := table.top(node[0])) and top.point == dev.path:
                yield RestoreNode(node)
    for site in sites:
        if any(view_of(mount) == goal.folder for mount in table.reachable(site.point)):
            masks = [site.place(mask.removeprefix("/sys/")) for mask in goal.masks if within(mask, "/sys")]
            yield _uncover(table, site.point, site, list(filter(None, masks)), goal)


def _is_the_views(table: Table, mount: Mount, folder: str) -> bool:
    is_fuse = mount.kind == FUSE_TYPE and mount.root.startswith(f"/{folder}/")
    return is_fuse or is_our_tmpfs(mount, folder) or table.is_replayed(mount)


def _uncover(table: Table, place: str, site: Site | None, masks: Collection[str], goal: Detach) -> "Uncover":
    kept, masks = [], {mask for mask in masks if within(mask, place)}
    for mount in table.reachable(place):
        tree = [mount, *table.descendants(mount)]
        if mount.point == place or any(_is_the_views(table, other, goal.folder) for other in tree):
            continue
        is_real = mount.root.endswith((mount.point.removeprefix(place), "//deleted"))
        if table.is_bypass(mount) or (is_real and table.is_on_ours(mount) and not mount.ours):
            continue
        if goal.daemon != "silent" or all(other.kind != FUSE_TYPE for other in table.chain(mount.point)):
            kept.append(mount.point)
        # A mask on a cover may be out of reach, so it can also be made anew.
        if site and (mount.root == "/null" or (mount.kind == "tmpfs" and mount.read_only and not mount.ours)):
            masks.add(mount.point)
    return Uncover(place, site, tuple(kept), tuple(sorted(masks)), goal.daemon, goal.patience)


class Uncover(NamedTuple):
    """Mounts on a folder what it would show without the view, and then takes away the covers below."""

    place: str
    site: Site | None  # if it shows sysfs
    #: The mounts of the runtime and the job. Some lie on ours, and would go with them.
    kept: tuple[str, ...]
    masks: tuple[str, ...]
    daemon: str
    patience: float

    def apply(self, target: Target) -> None:
        clones = {}
        for point in self.kept:
            with suppress(OSError):
                clones[point] = linux.clone_tree(target.open(point), recursive=True)
        stand_in = self._real_sysfs(target, self.site) if self.site else None
        with linux.closing_fd(os.dup(target.open(self.place))) as old:
            with target.rehearsal():
                if not self._bare(target, stand_in):
                    return
                for point, clone in clones.items():
                    if (real := target.find(point)) is not None and not _is_same(real, clone):
                        with suppress(FileNotFoundError):  # it shows a deleted folder, such as a cgroup
                            linux.move_mount(clone, real)
                self._mask(target, target.open(self.place), self.masks)
                whole = linux.clone_tree(target.open(self.place), recursive=True)
            target.put(whole, self.place)
            if self.site and self.daemon != "silent":
                self._remove_covers(target, old)

    def _real_sysfs(self, target: Target, site: Site) -> int:
        """Return a clone of the site's real folder that does not come from this namespace."""
        base = target.table.top(self.place)
        sysfs = target.sysfs_from_outside(base.device if base else 0)
        with target.workshop(sysfs):
            try:
                fd = open_below(sysfs, site.folder[1:])
            except FileNotFoundError:  # only the view has this folder
                return target.new_tmpfs(read_only=True, source="tmpfs")
            return linux.clone_tree(fd, recursive=True, read_only=base is None or base.read_only)

    def _bare(self, target: Target, stand_in: int | None) -> bool:
        """In the scratch copy of the namespace, remove the view's mounts. Return False if that fails."""
        went = target.unmount_all(self.place, lambda m: _is_the_views(target.table, m, target.folder))
        if self.site is None or stand_in is None:
            # If the real folder is just our mount point, ours stays: the job may be using its nodes.
            return went and not (self.place.endswith("/infiniband") and not target.names(self.place))
        is_locked = any(view_of(mount) == target.folder for mount in target.table.reachable(self.place))
        if is_locked or self.site.folder:
            linux.move_mount(stand_in, target.open(self.place))
        return True

    def _mask(self, target: Target, tree: int, masks: Collection[str]) -> None:
        """Mask these paths as runtimes do, in a tree that stands for the folder."""
        for path in masks:
            try:
                fd = self._open(tree, path)
            except OSError:
                continue
            with linux.closing_fd(fd):
                target.read_table()
                mount = target.mount_of(fd)
                if mount and mount.point == path and mount.kind not in ("sysfs", "proc"):
                    continue
                if stat.S_ISDIR(os.fstat(fd).st_mode):
                    mask = target.new_tmpfs(read_only=True, source="tmpfs")
                else:
                    mask = linux.clone_tree(target.open("/dev/null"))
                with linux.closing_fd(mask):
                    linux.move_mount(mask, fd)

    def _open(self, tree: int, path: str) -> int:
        resolve = linux.RESOLVE_NO_MAGICLINKS | linux.RESOLVE_BENEATH
        return linux.openat2(tree, path.removeprefix(self.place).lstrip("/"), os.O_PATH, resolve)

    def _remove_covers(self, target: Target, old: int) -> None:
        """Unmount the view's mounts from the sysfs that now lies below, as each falls idle."""
        deadline = time.monotonic() + self.patience
        while True:
            target.let_go()
            table = target.read_table()
            base = target.mount_of(old)
            tops = [m for m in table.mounts if base and m.parent == base.id and m.point != self.place]
            below = Table(
                [*([base] if base else []), *(m for top in tops for m in (top, *table.descendants(top)))]
            )
            doomed = [
                mount
                for mount in below.reachable(self.place)
                if mount != base
                and any(_is_the_views(table, m, target.folder) for m in below.chain(mount.point))
            ]
            if [mount for mount in doomed if self._unmount(target, old, mount, below)]:
                continue
            if time.monotonic() > deadline or not any(view_of(m) == target.folder for m in below.mounts):
                return
            time.sleep(_RETRY_SECONDS)

    def _unmount(self, target: Target, old: int, mount: Mount, below: Table) -> bool:
        """Unmount a mount if it is idle, or if it is dead, so that there is no read to wait for."""
        folder, name = os.path.split(mount.point)
        try:
            with linux.closing_fd(self._open(old, folder)) as parent:
                os.fchdir(parent)
            lazily = self.daemon == "dead" or (mount.kind == FUSE_TYPE and _is_dead(name))
            linux.umount(name, linux.MNT_DETACH if lazily else 0)
        except OSError:
            return False
        finally:
            os.chdir("/")
        # The view showed masked paths as empty. Mask them again, because a process may still have a folder of
        # this old /sys open.
        if (parent_mount := below.parent(mount)) and parent_mount.point == self.place:
            self._mask(target, old, [mask for mask in self.masks if within(mask, mount.point)])
        return True


def _is_dead(path: str) -> bool:
    try:
        os.statvfs(path)
    except OSError as error:
        return error.errno == errno.ENOTCONN
    return False


def _is_same(one: int, other: int) -> bool:
    a, b = os.fstat(one), os.fstat(other)
    return os.path.samestat(a, b) or (stat.S_ISCHR(a.st_mode) and a.st_rdev == b.st_rdev)


class RestoreNode(NamedTuple):
    """Puts back a node that the view removed from the runtime's tmpfs."""

    node: NodeFile

    def apply(self, target: Target) -> None:
        path, rdev, *_ = self.node
        folder, name = os.path.split(path)
        if (fd := target.find(folder)) is not None:
            MakeNode(*self.node).apply(target)
            # In a user namespace nobody may make one, and the runtime had bound the host's too.
            if not os.path.lexists(path) and rdev in target.host_nodes:
                bind_into(fd, name, target.host_nodes.pop(rdev))
