"""State files that outlast a runtime folder that is full or deleted."""

import errno
import os
from contextlib import suppress
from pathlib import Path

from vsysfs.base.control import Store
from vsysfs.base.errors import describe
from vsysfs.base.linux import memfd_create
from vsysfs.base.memory_files import StateFiles, write_whole
from vsysfs.base.protocol import Drop, Keep
from vsysfs.daemon.keeper_link import KeeperLink

_KEPT = "file "
_SUBFOLDERS = ("views", "roster", "skipped")
#: Less room than this counts as none: one container's files may need as much.
_LOW_BYTES = 256 << 10


def _changed_at(folder: str) -> int:
    try:
        return os.stat(folder).st_mtime_ns
    except FileNotFoundError:
        return 0


def _has_newer(path: Path, fd: int) -> bool:
    """Return whether the file has been replaced by a worker that gave the keeper no copy."""
    try:
        return path.stat().st_mtime_ns > os.fstat(fd).st_mtime_ns
    except OSError:
        return False


class KeptFiles(StateFiles):
    """Gives the keeper a descriptor of each file, which a new worker can read though the file is deleted.

    What cannot be written to the folder goes to a file in memory, until `repair` succeeds.
    `lock_inode` is that of the keeper's lock, if known. With another lock, the folder is another daemon's.
    """

    def __init__(self, folder: str, keeper: KeeperLink, store: Store, lock_inode: int = 0) -> None:
        super().__init__()
        self._folder, self._keeper, self._lock_inode = Path(folder), keeper, lock_inode
        self._tables: set[Path] = set()
        #: When the folders had last changed, as of the last repair. None if a file is only in memory.
        self._whole_at: list[int] | None = None
        is_ours = self._is_ours()
        for name in [name for name in store if name.startswith(_KEPT)]:
            path = self._folder / name.removeprefix(_KEPT)
            for fd in store.pop(name):
                self._open[path] = fd
                if is_ours and _has_newer(path, fd):
                    self.close(path)
        for name in _SUBFOLDERS:  # a journal is read only when its view is
            self._hold_all(f"{name}/*")

    def _is_ours(self) -> bool:
        try:
            return self._lock_inode in (0, (self._folder / "lock").stat().st_ino)
        except OSError:
            return False

    def _check_is_ours(self) -> None:
        if not self._is_ours():
            raise OSError("it was deleted, or another daemon has taken it")

    def _name(self, path: Path) -> str:
        return f"{_KEPT}{path.relative_to(self._folder)}"

    def _adopt(self, path: Path, fd: int) -> None:
        super()._adopt(path, fd)
        self._keeper.send(Keep(self._name(path)), [fd])

    def names(self, folder: Path) -> list[str]:
        parts = folder.parts  # `parent` would make a path for each file of each view
        found = {path.name for path in self._open if path.parts[:-1] == parts}
        with suppress(OSError):
            found.update(os.listdir(folder) if self._is_ours() else ())
        return sorted(found)

    def read(self, path: Path) -> bytes:
        if path not in self._open:
            if not self._is_ours():
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
            self._adopt(path, os.open(path, os.O_RDWR | os.O_APPEND))
        fd = self._open[path]
        return os.pread(fd, os.fstat(fd).st_size, 0)

    def _hold(self, path: Path) -> None:
        """See that the keeper has a file, if there is one."""
        if path not in self._open and self._is_ours():
            with suppress(OSError):
                self._adopt(path, os.open(path, os.O_RDWR | os.O_APPEND))

    def _hold_all(self, pattern: str) -> None:
        with suppress(OSError):
            for path in self._folder.glob(pattern):
                if path.suffix != ".new":  # a draft
                    self._hold(path)

    def replace(self, path: Path, data: bytes) -> None:
        try:
            fd = self._write(path, data)
        except OSError:
            self._whole_at = None
            with open(memfd_create(path.name), "ab") as file:
                file.write(data)
                file.flush()
                fd = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDWR | os.O_APPEND)
        self._adopt(path, fd)

    def _write(self, path: Path, data: bytes) -> int:
        self._check_is_ours()
        return write_whole(path, data)

    def table(self, name: str, size: int) -> str:
        """Return a path that opens a file of this size for mapping. No new daemon needs such a file."""
        path = self._folder / name
        self._hold(path)
        if path not in self._open or os.fstat(self._open[path]).st_size < size:
            self.replace(path, bytes(size))
        self._tables.add(path)
        return f"/proc/self/fd/{self._open[path]}"

    def remove(self, path: Path) -> None:
        if path in self._open:
            self._keeper.send(Drop(self._name(path)))
        super().remove(path)

    def repair(self) -> str | None:
        """Write each file that the folder lacks. Return what is wrong with the folder, if anything."""
        self._hold_all("roster/*.detached")  # which `vsysfs detach` writes
        try:
            self._check_is_ours()
            room = os.statvfs(self._folder)
            lacks_bytes = room.f_blocks and room.f_bavail * room.f_frsize < _LOW_BYTES
            if lacks_bytes or (room.f_files and not room.f_favail):
                raise OSError("it is full")
            changed_at = [_changed_at(f"{self._folder}/{name}") for name in (".", *_SUBFOLDERS)]
            # A file that leaves changes its folder. To look at each every second would cost with many views.
            if changed_at != self._whole_at:
                for path, fd in list(self._open.items()):
                    if not os.fstat(fd).st_nlink and path not in self._tables:
                        self._adopt(path, self._write(path, self.read(path)))
                self._whole_at = changed_at
        except OSError as error:
            harm = "if the keeper dies now, running containers may lose their views"
            return f"cannot save to the runtime folder {self._folder} ({describe(error)}): {harm}"
        return None
