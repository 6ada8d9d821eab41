"""The inode numbers of one view.

Each number is written to a journal before the kernel learns it. A new worker reads the journal, and so
understands the numbers that its predecessor gave out.
"""

import functools
import os
import random
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

from vsysfs.base.memory_files import MemoryFiles
from vsysfs.view.verdict import Entry

_MAGIC = b"vsysfs inodes 1\n"
#: Number, flags, mode, size, a node's `rdev` or a folder's `inode`, and the lengths of the path and the data.
_RECORD = struct.Struct("=IBIQQHH")
_STABLE, _PRESENT, _REFUSED, _HAS_DATA, _GONE = 1, 2, 4, 8, 16
ROOT = 1
NUMBER_BITS = 28
_RETRY_SECONDS = 1

_T = TypeVar("_T", str, Entry)


class Inode(NamedTuple):
    """What the kernel was told about one path. A path whose entry changes gets a new number."""

    number: int
    path: str
    entry: Entry | None  # None: the kernel remembers that the path is absent
    stable: bool  # the kernel caches it, and does not ask again until we invalidate it

    def stands_for(self, entry: Entry | None) -> bool:
        """Whether what the kernel was told is true of a path that has this entry now."""
        return self.entry.is_still(entry) if self.entry else entry is None


@functools.lru_cache(maxsize=20_000)
def _shared(value: _T) -> _T:
    """Return one shared copy of a value. This saves memory, as views hold much the same paths and entries."""
    return value


def _pack(inode: Inode, flags: int = 0) -> bytes:
    entry = inode.entry or Entry(0)
    path, data = os.fsencode(inode.path), entry.data or b""
    flags |= _STABLE * inode.stable | _PRESENT * (inode.entry is not None)
    flags |= _REFUSED * entry.refused | _HAS_DATA * (entry.data is not None)
    return (
        _RECORD.pack(
            inode.number, flags, entry.mode, entry.size, entry.rdev or entry.inode, len(path), len(data)
        )
        + path
        + data
    )


def _unpack(journal: bytes) -> Iterator[tuple[Inode, bool, int]]:
    """Yield each record's inode, whether that inode is gone, and the offset at which the record ends.

    It stops at a record that is incomplete, as a killed worker can leave one, or that has an impossible
    number.
    """
    at = len(_MAGIC)
    while at + _RECORD.size <= len(journal):
        number, flags, mode, size, rdev, path_size, data_size = _RECORD.unpack_from(journal, at)
        middle = at + _RECORD.size + path_size
        if middle + data_size > len(journal) or not ROOT <= number < 1 << NUMBER_BITS:
            return
        path = _shared(os.fsdecode(journal[at + _RECORD.size : middle]))
        at = middle + data_size
        data = journal[middle:at] if flags & _HAS_DATA else None
        rdev, real = (0, rdev) if stat.S_ISDIR(mode) else (rdev, 0)
        entry = Entry(mode, size, data, rdev, bool(flags & _REFUSED), real)
        inode = Inode(number, path, _shared(entry) if flags & _PRESENT else None, bool(flags & _STABLE))
        yield inode, bool(flags & _GONE), at


class InodeTable:
    """One view's inodes, by number and by path. It starts from the journal, if there is one."""

    def __init__(self, journal: str, files: MemoryFiles) -> None:
        self.by_number: dict[int, Inode] = {}
        self.by_path: dict[str, Inode] = {}
        self.absent = 0
        self._journal, self._files = journal, files
        self._closed = False
        self._unsaved: list[bytes] = []
        self._records = 0
        self._failed = 0.0  # when the last write failed, or 0 if it succeeded
        self._last = ROOT
        #: Inodes that we have dropped but the kernel may still cache. They stay in the journal, so that a new
        #: worker would drop them again.
        self._leaving: dict[int, Inode] = {}
        data = files.read(journal) if journal in files else b""
        end = len(_MAGIC) if data.startswith(_MAGIC) else 0
        for inode, gone, end in _unpack(data if end else b""):  # noqa: B007, B020
            self._records += 1
            self._last = max(self._last, inode.number)
            if earlier := self.by_number.get(inode.number):
                self._unindex(earlier)
            if not gone:
                self._index(inode)
        #: Whether the journal ends with a whole record and lacks none. If not, `save` writes it anew.
        self._may_append = 0 < end == len(data)
        # The kernel may hold numbers that never reached the journal. Skip far ahead, so that none of them is
        # given to another file.
        self._last = (self._last + random.randrange(1 << 18, 1 << 24)) % (1 << NUMBER_BITS) or ROOT

    def _index(self, inode: Inode) -> None:
        if old := self.by_path.get(inode.path):
            self._unindex(old)
        self.by_number[inode.number] = self.by_path[inode.path] = inode
        self.absent += inode.entry is None

    def _unindex(self, inode: Inode) -> None:
        del self.by_number[inode.number], self.by_path[inode.path]
        self.absent -= inode.entry is None

    def remember(self, path: str, entry: Entry | None, stable: bool) -> Inode:
        """Return the inode for a path, and add one if needed. Call `save` before telling the kernel of it."""
        old = self.by_path.get(path)
        if old and old.stands_for(entry):
            if old.stable or not stable:
                return old
            number = old.number
        else:
            number = self._next_number() if path else ROOT
        inode = Inode(number, _shared(path), entry and _shared(entry), stable)
        self._index(inode)
        self._unsaved.append(_pack(inode))
        return inode

    def _next_number(self) -> int:
        while True:
            self._last = self._last + 1 if self._last + 1 < 1 << NUMBER_BITS else ROOT + 1
            if self._last not in self.by_number:
                return self._last

    def drop(self, inode: Inode) -> None:
        """Take an inode out of the table. Call `settle` once the kernel has dropped it too."""
        if self.by_number.get(inode.number) is inode:
            self._unindex(inode)
            self._leaving[inode.number] = inode

    def settle(self, inodes: list[Inode]) -> None:
        """Write to the journal that these dropped inodes have left the kernel's cache."""
        self._unsaved += [_pack(inode, _GONE) for inode in inodes if self._leaving.pop(inode.number, None)]
        self.save()

    def save(self) -> None:
        """Write the changes to the journal. If that fails, a later call tries again."""
        if not (self._unsaved or self._failed) or self._closed:
            return
        self._records += len(self._unsaved)
        data, self._unsaved = b"".join(self._unsaved), []
        if self._failed and time.monotonic() < self._failed + _RETRY_SECONDS:
            return
        is_overgrown = self._records > 2 * len(self.by_number) + 5000
        may_append, self._may_append = self._may_append and not is_overgrown, False
        with suppress(OSError):
            self._may_append = may_append and self._files.append(self._journal, data)
        if not self._may_append:
            # If this fails too, views go on working, but open files would not survive a crash.
            with suppress(OSError):
                self._rewrite()
                self._may_append = True
        self._failed = 0 if self._may_append else time.monotonic()

    def _rewrite(self) -> None:
        inodes = [*self._leaving.values(), *self.by_number.values()]
        self._records = len(inodes)
        highest = [] if self._last in self.by_number else [_pack(Inode(self._last, "", None, False), _GONE)]
        self._files.replace(self._journal, b"".join([_MAGIC, *highest, *map(_pack, inodes)]))

    def close(self) -> None:
        """Write nothing more to the journal."""
        self._closed = True
