"""Keeps a job's copy of the host's /dev in step with the host, except for the hidden devices.

Folders such as /dev/disk are the host's own, bound in, so only the names in /dev itself need following.
"""

import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from vsysfs.mounts.dev import DevFound, is_hidden
from vsysfs.mounts.our_mounts import Table, has_lost_its_folder, is_our_tmpfs
from vsysfs.mounts.plan import Plan
from vsysfs.mounts.target import COPY_TIMES, Step, Target, add_copy, copy_of

#: dev.py makes these.
_NOT_COPIED = ("infiniband", "ptmx")
_LOOP_MAJOR, _LOOP_NODES = 7, 256
_LOOP_PARTITIONS = "/sys/module/loop/parameters/max_part"


class Entry(NamedTuple):
    mode: int
    rdev: int
    uid: int
    gid: int
    link: str


class HostDev(NamedTuple):
    #: What the host's /dev has, by name.
    host: dict[str, Entry]
    #: The nodes and links in the job's /dev that we made as copies. The job's own work is not among them.
    copies: dict[str, Entry]


def _statuses() -> dict[str, os.stat_result]:
    found = {}
    for name in sorted(os.listdir("/dev")):
        with suppress(OSError):
            found[name] = os.lstat(f"/dev/{name}")
    return found


def version() -> int:
    """Return a number that changes when this process's /dev gains, loses or changes a name."""
    facts = [(name, s.st_ino, s.st_mode, s.st_uid, s.st_gid) for name, s in _statuses().items()]
    return zlib.crc32(ascii(facts).encode())


def _entries(*, only_copies: bool) -> dict[str, Entry]:
    entries = {}
    for name, status in _statuses().items():
        if name not in _NOT_COPIED and not (only_copies and status.st_mtime != COPY_TIMES[1]):
            with suppress(FileNotFoundError):
                link = os.readlink(f"/dev/{name}") if stat.S_ISLNK(status.st_mode) else ""
                owner = (0, 0) if link else (status.st_uid, status.st_gid)
                entries[name] = Entry(status.st_mode, status.st_rdev, *owner, link)
    return entries


def observe(target: Target) -> HostDev | None:
    """Return None unless the job's /dev is the host's or our copy of it. It may be an image's or a volume."""
    if (null := target.find("/dev/null")) is None:
        return None
    with target.outside():
        if not os.path.samestat(os.fstat(null), os.stat("/dev/null")):
            return None
        host = _entries(only_copies=False)
    top = target.table.top("/dev")
    return HostDev(host, _entries(only_copies=True) if top and top.ours else {})


def steps(table: Table, in_dev: DevFound, found: HostDev, plan: Plan) -> Iterator[Step]:
    top = table.top("/dev")
    if top is None or not is_our_tmpfs(top, plan["folder"]):
        return
    names = set(in_dev.names["/dev"])
    for name in sorted({*found.host, *names}):
        entry, mount = found.host.get(name), table.top(f"/dev/{name}")
        if entry and stat.S_ISCHR(entry.mode) and is_hidden(entry.rdev, plan):
            continue
        if mount and mount != top:
            is_outdated = has_lost_its_folder(mount)
        else:
            is_outdated = name in found.copies and found.copies[name] != entry
        if is_outdated or (entry and name not in names):
            yield FollowHost(name, entry)


class FollowHost(NamedTuple):
    """Makes a name in the copy what it is in the host's /dev."""

    name: str
    entry: Entry | None

    def apply(self, target: Target) -> None:
        dev, name, entry = target.open("/dev"), self.name, self.entry
        with suppress(OSError):  # the host or the job was quicker, or the mount is locked
            if os.path.lexists(f"/dev/{name}"):
                target.remove(f"/dev/{name}")
            if entry and not _make_node(dev, name, entry):
                with target.outside():
                    copy = copy_of(target.open("/dev"), name)
                add_copy(dev, name, copy)


def _make_node(dev: int, name: str, entry: Entry) -> bool:
    """Make a node if we may, and return whether it was made.

    A real node is better than a bind mount, which the job's inner namespaces would not get.
    """
    if not (stat.S_ISCHR(entry.mode) or stat.S_ISBLK(entry.mode)):
        return False
    try:
        os.mknod(name, entry.mode, entry.rdev, dir_fd=dev)
    except PermissionError:
        return False
    os.chown(name, entry.uid, entry.gid, dir_fd=dev, follow_symlinks=False)
    os.utime(name, COPY_TIMES, dir_fd=dev, follow_symlinks=False)
    return True


class AddLoopNodes(NamedTuple):
    """Gives a new copy the nodes of loop devices that do not exist yet, if we may make nodes.

    losetup and Singularity open a loop device the moment that they have added it, before we could follow.
    """

    control: Entry  # /dev/loop-control, whose owner and mode they get

    def apply(self, target: Target) -> None:
        dev, mode = target.open("/dev"), stat.S_IFBLK | stat.S_IMODE(self.control.mode)
        with suppress(PermissionError):
            minors = 1
            with suppress(FileNotFoundError), target.outside(), open(_LOOP_PARTITIONS, "rb") as file:
                minors += int(file.read())
            for number in range(_LOOP_NODES):
                with suppress(FileExistsError):
                    os.mknod(f"loop{number}", mode, os.makedev(_LOOP_MAJOR, number * minors), dir_fd=dev)
                    os.chown(
                        f"loop{number}", self.control.uid, self.control.gid, dir_fd=dev, follow_symlinks=False
                    )
