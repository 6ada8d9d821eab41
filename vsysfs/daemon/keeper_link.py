"""The worker's links to its keeper and its mounter. Neither can keep it waiting."""

import os
from collections.abc import Sequence
from contextlib import suppress

import trio

from vsysfs.base.channel import Channel, Message, close_all
from vsysfs.base.progress import Patience, is_stopped
from vsysfs.base.protocol import Drop, Keep

#: How long a keeper or a mounter may leave a message unread.
UNREAD_SECONDS = 20


async def receive(channel: Channel) -> tuple[Message, list[int]]:
    while (pulled := channel.pull()) is None:
        await trio.lowlevel.wait_readable(channel.fileno())
    return pulled


class _Reader:
    """The process at the other end of a channel."""

    def __init__(self, pid: int, channel: Channel) -> None:
        self._pid, self._channel = pid, channel
        self._patience: Patience | None = None

    def has_stopped_reading(self) -> bool:
        """Call about once a second."""
        if not self._channel.unread_share:
            self._patience = None
            return False
        self._patience = self._patience or Patience(self._pid, UNREAD_SECONDS, trio.current_time())
        return self._patience.has_run_out(trio.current_time())


class KeeperLink:
    """Sends changes of the store. What a stopped keeper has no room for waits here, by name."""

    def __init__(self, channel: Channel, pid: int) -> None:
        channel.widen()
        self.channel, self.pid = channel, pid
        self._reader = _Reader(pid, channel)
        self._waiting: dict[str, tuple[Keep | Drop, list[int]]] = {}

    def send(self, change: Keep | Drop, fds: Sequence[int] = ()) -> None:
        self.flush()
        if self._waiting or not self._try(change, fds):
            if change.name in self._waiting:
                close_all(self._waiting.pop(change.name)[1])
            self._waiting[change.name] = change, [os.dup(fd) for fd in fds]

    def flush(self) -> None:
        while self._waiting and self._try(*self._waiting[name := next(iter(self._waiting))]):
            close_all(self._waiting.pop(name)[1])

    def _try(self, change: Keep | Drop, fds: Sequence[int]) -> bool:
        with suppress(OSError):  # a user may have only so many descriptors on their way
            if self.channel.unread_share < 0.75:
                self.channel.send(change, fds)
                return True
        return False

    def is_stuck(self) -> bool:
        return self._reader.has_stopped_reading() or is_stopped(self.pid)
