"""What a view answers about one path."""

import enum
import errno
import os
import stat
from typing import Any, NamedTuple

from vsysfs.host.tree import READ_SIZE, Tree


class Entry(NamedTuple):
    """A file, folder, link or node."""

    mode: int
    size: int = 0
    #: A link's text, or the whole of a file that cannot change; None for one that is read afresh.
    data: bytes | None = None
    rdev: int = 0
    refused: bool = False  # it shows, but does not open
    #: A real folder's inode number, or 0. It tells the folder from a later one with the same name.
    inode: int = 0

    @property
    def is_read_afresh(self) -> bool:
        return stat.S_ISREG(self.mode) and self.data is None and not self.refused

    def is_still(self, other: "Entry | None") -> bool:
        """Whether a later entry describes the same thing as this one. Only the permissions may differ."""
        if other is None or (self.inode and other.inode and self.inode != other.inode):
            return False
        return stat.S_IFMT(self.mode) == stat.S_IFMT(other.mode) and self[1:-1] == other[1:-1]

    @classmethod
    def link(cls, text: bytes) -> "Entry":
        return cls(stat.S_IFLNK | 0o777, len(text), text)

    @classmethod
    def fixed(cls, data: bytes) -> "Entry":
        return cls(stat.S_IFREG | 0o444, len(data), data)


FOLDER = Entry(stat.S_IFDIR | 0o555)


class LiveFile(NamedTuple):
    """A real file that is read afresh each time, and what its reader must know."""

    tree: Tree
    path: str
    may_block: bool  # reading it can take a lock or wake a device
    read_whole: bool  # it is read in one piece, as a sysfs value is; a binary file is read at each offset
    depends_on_reader: bool  # it must be read in the network namespace of whoever opened it
    ends_at: int | None
    #: For a software device, its folder and inode number. Each read checks that no other device has taken its
    #: name.
    software_device: tuple[str, int] | None
    withheld: bool = False  # it opens, and reads EPERM

    def read(self, offset: int = 0, size: int = READ_SIZE) -> bytes:
        if self.withheld:
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))
        if self.ends_at is not None:
            size = min(size, self.ends_at - offset)
        value = self.tree.read(self.path, size, offset, wait=True) if size > 0 else b""
        if self.software_device:
            folder, inode = self.software_device
            if self.tree.lstat(folder).st_ino != inode:
                raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))
        return value


class State(enum.StrEnum):
    SHOWN = "shown"
    SYNTHESIZED = "synthesized"
    HIDDEN = "hidden"
    ABSENT = "absent"  # the host has no such path either


class Verdict(NamedTuple):
    """A view's answer for one path: whether it shows, why, and what is there."""

    state: State
    reason: str
    entry: Entry | None = None
    #: It changes only with a device event, so the kernel may remember it.
    stable: bool = False
    file: LiveFile | None = None

    def as_dict(self) -> dict[str, Any]:
        entry = self.entry
        return {
            "state": self.state.value,
            "reason": self.reason,
            "mode": entry.mode if entry else None,
            "link": os.fsdecode(entry.data or b"") if entry and stat.S_ISLNK(entry.mode) else None,
            "refused": bool(entry and entry.refused),
        }
