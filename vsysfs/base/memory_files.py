"""Files that exist only in memory, for as long as some process has their descriptors."""

import fcntl
import os

from vsysfs.base.linux import memfd_create


def memory_file(data: bytes = b"") -> int:
    """Return the descriptor of a new file with this content. Writes go to its end. Raises OSError."""
    with open(memfd_create("vsysfs"), "wb") as file:
        file.write(data)
        file.flush()
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        return os.dup(file.fileno())


def read_whole(fd: int) -> bytes:
    return os.pread(fd, os.fstat(fd).st_size, 0)


class MemoryFiles:
    """A table of files in memory, by name. A call that makes or writes one may raise OSError."""

    def __init__(self) -> None:
        self.fds: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.fds

    def read(self, name: str) -> bytes:
        return read_whole(self.fds[name])

    def replace(self, name: str, data: bytes) -> None:
        """Give a file its whole content in one step."""
        self.adopt(name, memory_file(data))

    def append(self, name: str, data: bytes) -> bool:
        """Add to a file, and return whether all of the data fitted."""
        return os.write(self.fds[name], data) == len(data)

    def adopt(self, name: str, fd: int) -> None:
        """Take a descriptor over, and close the one that had this name."""
        if name in self.fds:
            os.close(self.fds[name])
        self.fds[name] = fd

    def remove(self, name: str) -> None:
        if name in self.fds:
            os.close(self.fds.pop(name))
