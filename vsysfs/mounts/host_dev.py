"""Keeps a job's copy of the host's /dev in step with the host, except for the hidden devices.

Folders such as /dev/disk are the host's own, bound in, so only the names in /dev itself need following.
"""

import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from vsysfs.base import linux
from vsysfs.mounts.dev import DevFound, is_hidden
from vsysfs.mounts.our_mounts import Table, has_lost_its_folder, is_our_tmpfs
from vsysfs.mounts.plan import Plan
from vsysfs.mounts.target import COPY_TIMES, Step, Target, add_copy, bind_onto, copy_of, make_node

#: dev.py makes these.
_NOT_COPIED = ("infiniband", "ptmx")
#: The attribute that says what a node is a copy of. Its times would not do: a write to a disk sets them.
_COPY_OF = "trusted.vsysfs"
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
    #: The nodes and links that we made in the job's /dev, each with the `ascii` of the entry that it copies.
    copies: dict[str, str]
    #: The mount points that we made there, and that have no mount in this namespace.
    bare: list[str]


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


def _entries() -> dict[str, Entry]:
    entries = {}
    for name, status in _statuses().items():
        if name not in _NOT_COPIED:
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
        found = HostDev(_entries(), {}, [])
        # These, such as shm, are mounts without a view too, and the job may unmount them.
        hosts_mounts = [name for name in found.host if os.path.ismount(f"/dev/{name}")]
    top = target.table.top("/dev")
    for name, entry in _entries().items() if top and top.ours else ():
        if target.table.top(path := f"/dev/{name}") == top:
            with suppress(OSError):  # it is the job's own work
                if os.lstat(path).st_mtime != COPY_TIMES[1]:
                    found.copies[name] = os.fsdecode(os.getxattr(path, _COPY_OF, follow_symlinks=False))
                elif entry.link:
                    found.copies[name] = ascii(entry)
                elif name not in hosts_mounts:
                    found.bare.append(name)
    return found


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
            is_outdated = name in found.copies and found.copies[name] != ascii(entry)
        if entry and name in found.bare and not entry.link:
            yield BindHosts(name)
        elif is_outdated or name in found.bare or (entry and name not in names):
            twins = [m.point for m in table.mounts if (m.device, m.root) == (top.device, "/") and m != top]
            yield FollowHost(name, entry, tuple(twins))


class FollowHost(NamedTuple):
    """Makes a name in the copy what it is in the host's /dev."""

    name: str
    entry: Entry | None
    #: Where else the job has bound the copy, as in a chroot. A mount on the name there would keep it busy.
    twins: tuple[str, ...]

    def apply(self, target: Target) -> None:
        dev, name, entry = target.open("/dev"), self.name, self.entry
        for twin in self.twins:
            with suppress(OSError):
                if os.path.samestat(os.fstat(target.open(twin)), os.fstat(dev)):
                    target.unmount(f"{twin}/{name}")
        with suppress(OSError):  # the host or the job was quicker, or the mount is locked
            if os.path.lexists(f"/dev/{name}"):
                target.remove(f"/dev/{name}")
            # A real node is better than a bind mount, which the job's chroots would not get.
            if entry and make_node(dev, name, entry.mode, entry.rdev, entry.uid, entry.gid):
                os.setxattr(f"/dev/{name}", _COPY_OF, ascii(entry).encode(), follow_symlinks=False)
            elif entry:
                with target.outside():
                    copy = copy_of(target.open("/dev"), name)
                add_copy(dev, name, copy)


class BindHosts(NamedTuple):
    """Binds the host's file or folder onto a mount point, which another of the job's namespaces has made."""

    name: str

    def apply(self, target: Target) -> None:
        with suppress(OSError):  # the host or the job was quicker
            with target.outside():
                clone = linux.clone_tree(target.open(f"/dev/{self.name}"), recursive=True)
            bind_onto(target.open("/dev"), self.name, clone)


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
                rdev = os.makedev(_LOOP_MAJOR, number * minors)
                with suppress(FileExistsError):
                    if not make_node(dev, f"loop{number}", mode, rdev, self.control.uid, self.control.gid):
                        return
