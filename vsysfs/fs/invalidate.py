"""Removes names from the kernel's cache when a view's answer for them has changed."""

import os
from collections.abc import Awaitable, Callable, Iterable

import trio

from vsysfs.base.errors import Failure
from vsysfs.fs.connection import invalidation
from vsysfs.fs.inodes import Inode
from vsysfs.fs.served import ServedView

_VIEWS_AT_ONCE = 16


class Invalidator:
    """Sends invalidations to the kernel, and keeps those that it could not send for the next try.

    `send` writes them to the kernel from another process, and raises Failure if it could not.
    """

    def __init__(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        self._send = send
        self._lock = trio.Lock()
        self._unsent = b""
        self._unsettled: list[tuple[ServedView, list[Inode]]] = []
        #: Why the last try failed. A node that is short of memory may refuse that process, or kill it.
        self.error: Exception | None = None

    async def notify(self, names: Iterable[tuple[int, str]] = ()) -> None:
        """Invalidate these names, each with its folder's inode number, and any that are still unsent."""
        self._unsent += b"".join(invalidation(parent, os.fsencode(name)) for parent, name in names)
        async with self._lock:
            data, unsettled = self._unsent, list(self._unsettled)
            try:
                if data:
                    await self._send(data)
            except Failure as error:
                self.error = error
                return
            self.error, self._unsent = None, self._unsent[len(data) :]
            del self._unsettled[: len(unsettled)]
            for served, inodes in unsettled:
                served.inodes.settle(inodes)

    async def refresh(self, views: Iterable[ServedView], suspect: Callable[[Inode], bool]) -> None:
        """Check the inodes that `suspect` picks in these views, and invalidate the outdated ones."""
        for count, served in enumerate(list(views), 1):
            if stale := await served.drop_stale(suspect):
                self._unsettled.append((served, [inode for _, inode in stale]))
                self._unsent += b"".join(
                    invalidation(parent, os.fsencode(inode.path.rpartition("/")[2]))
                    for parent, inode in stale
                    if parent
                )
            if count % _VIEWS_AT_ONCE == 0 and not self.error:
                await self.notify()
        await self.notify()
