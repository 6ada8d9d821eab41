"""Keeps a job's copy of the host's /dev up to date."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from vsysfs.base.nodes import nvidia_names
from vsysfs.mounts.dev import DevFound, is_hidden, may_change
from vsysfs.mounts.our_mounts import Table
from vsysfs.mounts.plan import Plan
from vsysfs.mounts.target import Step, Target, add_copy, copy_of

#: The mode and the device number of each name in the host's /dev.
HostDev = dict[str, tuple[int, int]]


def observe(target: Target) -> HostDev | None:
    """Return None unless the job's /dev is the host's or our copy of it. It may be an image's or a volume."""
    if (null := target.find("/dev/null")) is None:
        return None
    entries = {}
    with target.outside():
        if not os.path.samestat(os.fstat(null), os.stat("/dev/null")):
            return None
        for name in nvidia_names():
            with suppress(FileNotFoundError):
                status = os.lstat(f"/dev/{name}")
                entries[name] = status.st_mode, status.st_rdev
    return entries


def steps(table: Table, found: DevFound, host: HostDev, plan: Plan) -> Iterator[Step]:
    if may_change(table, found, plan, found.path):
        for name, (mode, rdev) in host.items():
            if name not in found.names[found.path] and not (stat.S_ISCHR(mode) and is_hidden(rdev, plan)):
                yield AddFromHost(f"/dev/{name}")


class AddFromHost(NamedTuple):
    """Gives the copy a node, a link or a folder that the host has gained."""

    path: str

    def apply(self, target: Target) -> None:
        folder, name = os.path.split(self.path)
        with suppress(FileNotFoundError, FileExistsError):  # the host or the job was quicker
            with target.outside():
                copy = copy_of(target.open(folder), name)
            add_copy(target.open(folder), name, copy)
