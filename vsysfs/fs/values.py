"""What open files last read, in a file that outlives the worker.

A program reads "999\\n", and reads on to find the end. If a new worker read the counter again it could find
"1000\\n", and would hand over its last byte.
"""

import mmap
import os
import struct

_SLOTS = 4096
_SLOT = struct.Struct("=QB119s")  # the handle, and the length and bytes of its value


class RecentValues:
    """Each handle has one place, which it shares with every 4,096th.

    A long value is no counter, and is not kept.
    """

    def __init__(self, path: str) -> None:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.posix_fallocate(fd, 0, _SLOTS * _SLOT.size)  # or a full disk would be a SIGBUS
            self._map = mmap.mmap(fd, _SLOTS * _SLOT.size)
        finally:
            os.close(fd)

    def put(self, handle: int, value: bytes) -> None:
        _SLOT.pack_into(
            self._map,
            handle % _SLOTS * _SLOT.size,
            *((handle, len(value), value) if len(value) < 120 else (0, 0, b"")),
        )

    def get(self, handle: int) -> bytes | None:
        owner, size, value = _SLOT.unpack_from(self._map, handle % _SLOTS * _SLOT.size)
        return value[:size] if owner == handle else None
