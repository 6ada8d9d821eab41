"""The worker's files. They lie in memory, and the keeper holds each for the next worker.

Those that a later daemon needs, the records and the policy, also have a copy in the runtime folder. So a
folder that is full or deleted does no harm for as long as the keeper lives.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from vsysfs.base.errors import describe
from vsysfs.base.memory_files import MemoryFiles
from vsysfs.daemon.keeper_link import KeeperLink
from vsysfs.keeper.folder import STATE, make_state_folder
from vsysfs.keeper.store import FILE

#: The prefix of the name of a file that has such a copy. The whole name is the copy's path in the runtime
#: folder.
SAVED = f"{STATE}/"
#: Less room than this counts as none: one container's record may need as much.
_LOW_BYTES = 256 << 10


def saved_names(runtime_dir: str | Path) -> list[str]:
    """Return the names of the copies that lie in a runtime folder."""
    paths = (path for suffix in ("json", "detached") for path in Path(runtime_dir, STATE).glob(f"*.{suffix}"))
    return [f"{SAVED}{path.name}" for path in paths]


def write_copy(runtime_dir: str | Path, name: str, data: bytes) -> None:
    """Replace a copy in one step. There is no fsync, because no container outlives the kernel."""
    make_state_folder(runtime_dir)
    draft = Path(runtime_dir, f"{name}.new")
    try:
        draft.write_bytes(data)
        draft.replace(Path(runtime_dir, name))
    finally:
        draft.unlink(missing_ok=True)


class KeptFiles(MemoryFiles):
    def __init__(
        self, keeper: KeeperLink, store: Mapping[str, int], runtime_dir: str | None, lock_inode: int
    ) -> None:
        """Take the files in `store`, and load any that it lacks from their copies.

        With no `runtime_dir`, there are no copies. `lock_inode` is the inode number of the keeper's lock
        file. If the folder has a different lock file, it now belongs to another daemon, and is left alone.
        """
        super().__init__()
        self._keeper, self._folder, self._lock_inode = keeper, runtime_dir, lock_inode
        self.fds = {name.removeprefix(FILE): fd for name, fd in store.items() if name.startswith(FILE)}
        #: When the folder had last changed, as of the last repair. None if a copy is out of date.
        self._whole_at: int | None = None
        if folder := self._own_folder():
            for name in set(saved_names(folder)) - self.fds.keys():
                super().replace(name, Path(folder, name).read_bytes())

    def _own_folder(self) -> str | None:
        with suppress(OSError):
            if self._folder and os.stat(f"{self._folder}/lock").st_ino == self._lock_inode:
                return self._folder
        return None

    def adopt(self, name: str, fd: int) -> None:
        super().adopt(name, fd)
        self._keeper.keep(FILE + name, fd)

    def replace(self, name: str, data: bytes) -> None:
        super().replace(name, data)
        if name.startswith(SAVED):
            try:
                self._write_copy(name)
            except OSError:
                self._whole_at = None

    def _write_copy(self, name: str) -> None:
        if (folder := self._own_folder()) is None:
            raise OSError("it was deleted, or another daemon has taken it")
        write_copy(folder, name, self.read(name))

    def remove(self, name: str) -> None:
        if name in self:
            super().remove(name)
            self._keeper.drop(FILE + name)
        if name.startswith(SAVED) and (folder := self._own_folder()):
            with suppress(OSError):
                os.unlink(f"{folder}/{name}")

    def rename_copy(self, old: str, new: str) -> None:
        """Give a copy another name, which works even in a folder that is full."""
        if folder := self._own_folder():
            with suppress(OSError):
                os.rename(f"{folder}/{old}", f"{folder}/{new}")

    def has_copy(self, name: str) -> bool:
        return (folder := self._own_folder()) is not None and os.path.exists(f"{folder}/{name}")

    def table(self, name: str, size: int) -> str:
        """Return a path that opens a file of this size, for mapping."""
        if name not in self or os.fstat(self.fds[name]).st_size < size:
            self.replace(name, bytes(size))
        return f"/proc/self/fd/{self.fds[name]}"

    def repair(self) -> str | None:
        """Write the copies that are missing or out of date. Return what is wrong with the folder, if any."""
        if self._folder is None:
            return None
        try:
            room = os.statvfs(self._folder)
            lacks_bytes = room.f_blocks and room.f_bavail * room.f_frsize < _LOW_BYTES
            if lacks_bytes or (room.f_files and not room.f_favail):
                raise OSError("it is full")
            # Removing a file changes its folder's time, so check each copy only then. Checking them all every
            # second would be slow with many views.
            if self._whole_at != self._changed_at():
                for name in [name for name in self.fds if name.startswith(SAVED)]:
                    if self._whole_at is None or not self.has_copy(name):
                        self._write_copy(name)
                self._whole_at = self._changed_at()
        except OSError as error:
            harm = "if the daemon dies now, running containers may lose their views"
            return f"cannot save to the runtime folder {self._folder} ({describe(error)}): {harm}"
        return None

    def _changed_at(self) -> int:
        try:
            return os.stat(f"{self._folder}/{STATE}").st_mtime_ns
        except FileNotFoundError:
            return 0
