"""Tables of what the worker knows about open files, by handle. They lie in files that outlive it."""

import mmap
import os
import struct
from typing import Generic, TypeVar

PLACES = 4096
_LONGEST_VALUE = 119

_T = TypeVar("_T")


class _HandleTable(Generic[_T]):
    """A table of fixed size with a value for each handle.

    Handles that differ by a multiple of `PLACES` share a place, and `put` replaces what was there.
    """

    _record: struct.Struct  # the handle and its value

    @classmethod
    def size(cls) -> int:
        return PLACES * cls._record.size

    def __init__(self, path: str) -> None:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            # Otherwise a write to the map could raise SIGBUS when space runs out.
            os.posix_fallocate(fd, 0, self.size())
            self._map = mmap.mmap(fd, self.size())
        finally:
            os.close(fd)

    def _place(self, handle: int) -> int:
        return handle % PLACES * self._record.size

    def has_room(self, handle: int) -> bool:
        return not self._record.unpack_from(self._map, self._place(handle))[0]

    def put(self, handle: int, value: _T) -> None:
        self._record.pack_into(self._map, self._place(handle), handle, value)

    def get(self, handle: int) -> _T | None:
        owner, value = self._record.unpack_from(self._map, self._place(handle))
        return value if owner == handle else None

    def drop(self, handle: int) -> None:
        if self.get(handle) is not None:
            place = self._place(handle)
            self._map[place : place + self._record.size] = bytes(self._record.size)


class RecentValues(_HandleTable[bytes]):
    """The value that each open file last read, so that a new worker can finish the same read.

    A program reads "999\\n", and reads on to find the end. If a new worker read the counter again, it could
    find "1000\\n" and would return its last byte. Long values are not counters, and are not kept.
    """

    _record = struct.Struct(f"=Q{1 + _LONGEST_VALUE}p")

    def put(self, handle: int, value: bytes) -> None:
        if len(value) <= _LONGEST_VALUE:
            super().put(handle, value)
        else:
            self.drop(handle)


class Openers(_HandleTable[int]):
    """The thread that opened each file whose value depends on its reader.

    The thread's id is 0 if it is outside our pid namespace.
    """

    _record = struct.Struct("=QI")
