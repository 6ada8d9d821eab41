"""The worker's link to its keeper. Sending on it never blocks, even if the keeper is stopped."""

import os
from contextlib import suppress

import trio

from vsysfs.base.channel import Channel, Message, close_all
from vsysfs.base.progress import Patience, is_stopped
from vsysfs.base.protocol import Drop, Keep

#: How long a process may leave a message unread.
UNREAD_SECONDS = 20


async def receive(channel: Channel) -> tuple[Message, list[int]]:
    while (pulled := channel.pull()) is None:
        await trio.lowlevel.wait_readable(channel.fileno())
    return pulled


class Reader:
    """Watches whether the process at the other end of a channel still reads its messages."""

    def __init__(self, pid: int, channel: Channel) -> None:
        self._pid, self._channel = pid, channel
        self._patience: Patience | None = None

    def has_stopped_reading(self) -> bool:
        """Return whether it has left a message unread for too long. Call about once a second."""
        if not self._channel.unread_share:
            self._patience = None
            return False
        self._patience = self._patience or Patience(self._pid, UNREAD_SECONDS, trio.current_time())
        return self._patience.has_run_out(trio.current_time())


class KeeperLink:
    """Tells the keeper which descriptors to keep and to drop.

    If the keeper is not reading, changes wait here. Only the latest one for each name is kept.
    """

    def __init__(self, channel: Channel, pid: int) -> None:
        channel.widen()
        self.channel, self.pid = channel, pid
        self._reader = Reader(pid, channel)
        self._waiting: dict[str, list[int]] = {}

    def keep(self, name: str, fd: int) -> None:
        self._send(name, [fd])

    def drop(self, name: str) -> None:
        self._send(name, [])

    def _send(self, name: str, fds: list[int]) -> None:
        self.flush()
        if self._waiting or not self._try(name, fds):
            close_all(self._waiting.pop(name, ()))
            self._waiting[name] = [os.dup(fd) for fd in fds]

    def flush(self) -> None:
        while self._waiting and self._try(*next(iter(self._waiting.items()))):
            close_all(self._waiting.pop(next(iter(self._waiting))))

    def _try(self, name: str, fds: list[int]) -> bool:
        with suppress(OSError):  # the kernel limits how many descriptors a user may have in transit
            if self.channel.unread_share < 0.75:
                self.channel.send(Keep(name) if fds else Drop(name), fds)
                return True
        return False

    def is_stuck(self) -> bool:
        return self._reader.has_stopped_reading() or is_stopped(self.pid)
