"""Tells when a process exits, and when its mount table changes."""

import errno
import os
import select
from collections.abc import Callable
from contextlib import suppress

import trio

from vsysfs.base.channel import readable
from vsysfs.base.processes import ProcessId


class Watcher:
    """Calls back when a watched process exits or its mount table changes.

    A mount table is always readable, and the kernel signals a change only by waking those who wait for it.
    trio cannot wait for that, so this has an edge-triggered epoll of its own.
    """

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callable[[], None]] = {}

    def add(self, fd: int, callback: Callable[[], None]) -> None:
        """Watch a descriptor, which this object owns from now on."""
        self._callbacks[fd] = callback
        self._epoll.register(fd, select.EPOLLIN | select.EPOLLET)

    def close(self, fd: int) -> None:
        with suppress(OSError):
            self._epoll.unregister(fd)  # the mounter may have a copy, which would keep it registered
        del self._callbacks[fd]
        os.close(fd)

    def call_back(self) -> None:
        """Run the callbacks of the descriptors that are ready now."""
        for fd, _ in self._epoll.poll(0, max(len(self._callbacks), 1)):
            self._callbacks[fd]()

    async def run(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._epoll.fileno())
            self.call_back()


class WatchedProcess:
    """A process that a `Watcher` watches. Close it when done, as it keeps the mount namespace alive."""

    def __init__(
        self, watcher: Watcher, process: ProcessId, on_news: Callable[[], None], *, with_mounts: bool
    ) -> None:
        """Start watching. Raises Failure or OSError, for example if no descriptor is left."""
        self.process, self.with_mounts, self._watcher = process, with_mounts, watcher
        self._fds: list[int] = []
        try:
            self.pidfd = process.open()
            if self.pidfd is not None:
                self._watch(self.pidfd, on_news)
                if with_mounts:
                    self._watch(os.open(f"/proc/{process.pid}/mountinfo", os.O_RDONLY), on_news)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESRCH, errno.EINVAL):  # these mean that it is exiting
                self.close()
                raise

    def _watch(self, fd: int, on_news: Callable[[], None]) -> None:
        self._fds.append(fd)
        self._watcher.add(fd, on_news)

    @property
    def has_exited(self) -> bool:
        return self.pidfd is None or readable(self.pidfd)

    def close(self) -> None:
        while self._fds:
            self._watcher.close(self._fds.pop())
        self.pidfd = None
