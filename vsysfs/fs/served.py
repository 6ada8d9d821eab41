"""One view as the filesystem serves it: its inodes, and what in the kernel's cache has gone stale."""

import errno
import os
import posixpath
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TypeVar

import trio

from vsysfs.base.memory_files import MemoryFiles
from vsysfs.fs.inodes import NUMBER_BITS, Inode, InodeTable
from vsysfs.fs.netns import ReaderNetworks
from vsysfs.fs.offload import Offloader
from vsysfs.view.paths import join
from vsysfs.view.verdict import FOLDER, Entry, Verdict
from vsysfs.view.view import View

#: How many absent names the kernel is told to remember. A container can look up any number of them.
_MAX_ABSENT = 2048
_FIRST_SWEEP = 20_000
_BATCH = 64

_T = TypeVar("_T")


class ServedView:
    """A view and its inodes. Both load on first use, so a new worker with many views answers at once."""

    def __init__(
        self,
        slot: int,
        name: str,
        born: int,
        journal: str,
        make_view: Callable[[], View],
        networks: ReaderNetworks,
        files: MemoryFiles,
    ) -> None:
        self.slot = slot
        self.name = name
        self.born = born  # every file's time, in ns: libibverbs takes a new mtime for a new device
        self.base = slot << NUMBER_BITS
        self.offloader = Offloader()
        self.networks = networks
        #: The verdicts on files that change only with a device event, by inode number, so that `read` need
        #: not work them out again.
        self.verdicts: dict[int, Verdict] = {}
        #: Open files' values and open folders' listings, by handle, oldest first.
        self.values: dict[int, bytes] = {}
        self.listings: dict[int, list[Inode]] = {}
        self._journal, self._files = journal, files
        self._make_view: Callable[[], View] | None = make_view
        self._mountpoints: set[str] = set()
        self._bypassed: set[str] = set()
        self._covered: set[str] = set()
        #: The numbers of covers' own folders that have left the view. No second lookup gets past such a one.
        self.lost_covers: set[int] = set()
        self._sweep_at = _FIRST_SWEEP

    @property
    def closed(self) -> bool:
        return self._make_view is None

    @cached_property
    def view(self) -> View:
        if self._make_view is None:
            raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))
        return self._make_view()

    @cached_property
    def inodes(self) -> InodeTable:
        table = InodeTable(self._journal, self._files)
        table.remember("", FOLDER, stable=True)
        return table

    def renew(self) -> None:
        """Have the view rebuilt on next use, after its host or assignment has changed.

        The caller must then call `drop_stale`.
        """
        vars(self).pop("view", None)
        self.verdicts.clear()

    def keep_mountpoints(self, paths: Iterable[str]) -> None:
        """Never invalidate these paths or their folders, because the kernel would drop their mounts."""
        for path in paths:
            while path and path not in self._mountpoints:
                self._mountpoints.add(path)
                path = posixpath.dirname(path)

    def expect_bypasses(self, paths: Iterable[str]) -> None:
        """Take note of a plan's bypasses before they are mounted, for `is_new_each_time`."""
        self._bypassed = {f"sys/{path}" for path in paths}

    def expect_covers(self, paths: Iterable[str]) -> None:
        """Take note of a plan's covers, for `lost_covers`. Those of earlier plans may still be mounted."""
        self._covered.update(f"sys/{path}" for path in paths)

    def is_new_each_time(self, path: str, entry: Entry) -> bool:
        """Whether each lookup must give the kernel a new node for a file, with a page cache of its own.

        `sendfile` goes through the page cache, so the readers of one node would cut and pad each other's
        values. A file that bears a mount must keep its node, or the kernel would drop the mount.
        """
        return entry.is_read_afresh and path not in self._bypassed and path not in self._mountpoints

    def kept_inode(self, path: str) -> Inode | None:
        """The inode of a path that `keep_mountpoints` keeps, if the kernel has one."""
        inode = self.inodes.by_path.get(path) if path in self._mountpoints else None
        return inode if inode and inode.entry else None

    def remember(self, path: str, verdict: Verdict) -> Inode | None:
        """Return the inode to tell the kernel of, or None for an absent path that it must not cache."""
        table = self.inodes
        has_room = table.absent < _MAX_ABSENT or path in table.by_path
        if verdict.entry is None and not (verdict.stable and has_room):
            return None
        stable = verdict.stable and not (verdict.entry and self.is_new_each_time(path, verdict.entry))
        return self.kept_inode(path) or table.remember(path, verdict.entry, stable)

    def __contains__(self, path: object) -> bool:
        """Whether the kernel has been told that this path exists and may be cached."""
        inode = self.inodes.by_path.get(path) if isinstance(path, str) else None
        return inode is not None and inode.stable and inode.entry is not None

    @property
    def overgrown(self) -> bool:
        """Whether there are so many inodes that the stale ones should be swept out.

        Interfaces come and go under new names, and each leaves inodes behind.
        """
        return len(self.inodes.by_number) > self._sweep_at

    async def drop_stale(self, suspect: Callable[[Inode], bool]) -> list[tuple[int | None, Inode]]:
        """Check the inodes that `suspect` picks, and drop those that are out of date.

        Returns each dropped inode, with its folder's number if the kernel may have cached its name.
        """
        if self.closed:
            return []
        table = self.inodes
        untrue = []
        for count, inode in enumerate([inode for inode in table.by_number.values() if suspect(inode)]):
            if count % _BATCH == 0:
                await trio.lowlevel.checkpoint()
                if self.closed:
                    return []
            kept = not inode.path or self.kept_inode(inode.path)
            if not kept and not inode.stands_for((await self.verdict(inode.path)).entry):
                untrue.append(inode)
        # Look for the folders only now: while we waited above, a reader may have looked one up.
        parents = (table.by_path.get(posixpath.dirname(i.path)) if i.stable else None for i in untrue)
        stale = [(self.base | p.number if p else None, i) for p, i in zip(parents, untrue, strict=True)]
        for inode in untrue:
            if inode.path in self._covered:
                self.lost_covers.add(inode.number)
            table.drop(inode)
            self.verdicts.pop(inode.number, None)
        if self.overgrown:
            self._sweep_at = max(_FIRST_SWEEP, 2 * len(table.by_number))
        return stale

    async def _ask(self, path: str, question: Callable[[View], _T]) -> _T:
        view = self.view
        return (
            await self.offloader.run(path, lambda: question(view)) if view.may_block(path) else question(view)
        )

    async def verdict(self, path: str) -> Verdict:
        return await self._ask(path, lambda view: view.verdict(path))

    async def look_up(self, path: str) -> Inode | None:
        """Return the inode of a path, as `remember` does. The caller has checked that its folder opens."""
        return self.kept_inode(path) or self.remember(path, await self.verdict(path))

    async def children(self, path: str) -> list[Inode]:
        """The inodes of all that shows in a folder."""
        inodes = []
        for name, verdict in (await self._ask(path, lambda view: view.children(path, known=self))).items():
            child = join(path, name)
            inodes.append(self.remember(child, verdict) if verdict else self.inodes.by_path.get(child))
        return [inode for inode in inodes if inode]

    def close(self) -> None:
        self._make_view = None  # it refers to this object, and such a cycle would delay freeing both
        self._files.remove(self._journal)
        if "inodes" in vars(self):
            self.inodes.close()
