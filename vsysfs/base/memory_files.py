"""The files in the runtime folder that a new worker goes on from."""

import os
from contextlib import suppress
from pathlib import Path


class StateFiles:
    """Reads and writes them by path. Each call raises OSError.

    The worker's subclass, in daemon/kept_files.py, also survives a folder that is full or deleted.
    """

    def __init__(self) -> None:
        self._open: dict[Path, int] = {}

    def names(self, folder: Path) -> list[str]:
        return os.listdir(folder) if folder.is_dir() else []

    def exists(self, path: Path) -> bool:
        return path in self._open or path.exists()

    def read(self, path: Path) -> bytes:
        return path.read_bytes()

    def replace(self, path: Path, data: bytes) -> None:
        """Write a whole file in one step. There is no fsync: no container outlives the kernel."""
        os.close(write_whole(path, data))
        self.close(path)

    def append(self, path: Path, data: bytes) -> bool:
        """Add to a file, and return whether all of the data fitted."""
        if path not in self._open:
            self._adopt(path, os.open(path, os.O_RDWR | os.O_APPEND))
        return os.write(self._open[path], data) == len(data)

    def close(self, path: Path) -> None:
        if path in self._open:
            os.close(self._open.pop(path))

    def remove(self, path: Path) -> None:
        self.close(path)
        with suppress(OSError):  # a new worker removes what is left of a view whose process has gone
            path.unlink()

    def _adopt(self, path: Path, fd: int) -> None:
        self.close(path)
        self._open[path] = fd


def write_whole(path: Path, data: bytes) -> int:
    """Replace a file by way of a draft, and return a descriptor that appends to it."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    draft = path.with_name(f"{path.name}.new")
    try:
        with open(os.open(draft, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            draft.replace(path)
            return os.dup(file.fileno())
    except OSError:
        draft.unlink(missing_ok=True)
        raise
