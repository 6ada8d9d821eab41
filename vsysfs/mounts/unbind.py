"""Replaces the bind mounts in the folders that we made below /dev, so that a job can bind such a folder.

`apptainer --contain` binds /dev/infiniband, /dev/dri and the like without the mounts in them. Root then gets
only the mount points, and a user gets EINVAL.

For root, the bind mounts become real nodes. A user cannot make nodes, so theirs move to a folder in /sys and
leave links behind. Every container that has the view binds /sys with all its mounts.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from vsysfs.base import linux
from vsysfs.mounts.dev import LINKED_NODES, DevFound, is_hidden, may_change
from vsysfs.mounts.our_mounts import Table
from vsysfs.mounts.plan import Plan
from vsysfs.mounts.target import Step, Target, bind_into


def steps(table: Table, found: DevFound, plan: Plan) -> Iterator[Step]:
    for folder, names in found.names.items():
        tmpfs = table.top(folder)
        if folder == found.path or tmpfs is None or not may_change(table, found, plan, folder):
            continue
        for path in (f"{folder}/{name}" for name in names):
            # A name cannot be replaced while a second mount holds it, as in a copy of the folder.
            holders = [
                m for m in table.at(path) if (under := table.parent(m)) and under.device == tmpfs.device
            ]
            if holders != [table.top(path)] or (holders[0].ours and holders[0].kind == "tmpfs"):
                continue
            if path not in found.nodes:
                yield UnbindLinks(path)
            elif not is_hidden(found.nodes[path], plan):
                yield UnbindNode(path, LINKED_NODES + path.removeprefix(found.path))


class UnbindNode(NamedTuple):
    path: str
    new_place: str  # for a user's node

    def apply(self, target: Target) -> None:
        if (fd := target.find(self.path)) is None:
            return
        status, new = os.fstat(fd), f"{self.path}.new"
        try:
            os.mknod(new, status.st_mode, status.st_rdev)
            os.chown(new, status.st_uid, status.st_gid)
        except PermissionError:
            if not self._bind_in_sys(target):
                return
            os.symlink(self.new_place, new)
        bound = linux.clone_tree(fd)
        try:
            target.unmount(self.path)
            os.rename(new, self.path)
        except OSError:  # it is locked, or another mount holds its point
            target.put(bound, self.path)
            os.unlink(new)

    def _bind_in_sys(self, target: Target) -> bool:
        """Give the node its second place. Return False if this job has no sysfs."""
        if target.find(LINKED_NODES) is None:
            parent, name = os.path.split(LINKED_NODES)
            if target.find(parent) is None:
                return False
            with target.rebuilt(parent, ()) as (_, new):
                os.mkdir(name, 0o755, dir_fd=new)
        folder, name = os.path.split(self.new_place)
        os.makedirs(folder, 0o755, exist_ok=True)
        with suppress(FileNotFoundError):
            if os.stat(self.new_place).st_rdev == os.stat(self.path).st_rdev:
                return True
            target.remove(self.new_place)
        bind_into(target.open(folder), name, linux.clone_tree(target.open(self.path)))
        return True


class UnbindLinks(NamedTuple):
    """Replaces a folder by a copy if it holds nothing but links, as dri/by-path does."""

    folder: str

    def apply(self, target: Target) -> None:
        with suppress(OSError):  # it is no folder, holds something else, or is locked
            links = {name: os.readlink(f"{self.folder}/{name}") for name in target.names(self.folder)}
            target.unmount(self.folder)
            for name, text in links.items():
                os.symlink(text, f"{self.folder}/{name}")
