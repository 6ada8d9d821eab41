"""The keeper's socket, and those who wait on it for an answer."""

import os
import selectors
import socket
from collections.abc import Callable
from contextlib import suppress

from vsysfs.base import control
from vsysfs.base.channel import Channel, Message, close_all, error_message
from vsysfs.base.errors import Failure

CALLER_SECONDS = 5


class Callers:
    """Reads requests. `on_request` takes a caller over, unless it raises Failure or calls `await_health`."""

    def __init__(
        self,
        selector: selectors.BaseSelector,
        on_request: Callable[[Channel, Message], None],
        clock: Callable[[], float],
    ) -> None:
        self._clock = clock
        self._selector = selector
        self._on_request = on_request
        #: With their deadlines: those whose request is still to come, and those who asked for the status.
        self._silent: dict[Channel, float] = {}
        self._asking: dict[Channel, float] = {}

    def __bool__(self) -> bool:
        return bool(self._silent or self._asking)

    def listen(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._selector.register(fd, selectors.EVENT_READ, self._accept)

    def _accept(self, fd: int) -> None:
        with suppress(BlockingIOError, ConnectionError), socket.socket(fileno=os.dup(fd)) as listener:
            listener.setblocking(False)
            caller = Channel(listener.accept()[0], control.REQUEST_LIMIT)
            self._silent[caller] = self._clock() + CALLER_SECONDS
            self._selector.register(caller, selectors.EVENT_READ, self._read)

    def _read(self, caller: Channel) -> None:
        try:
            control.check_peer(caller.socket)
            if pulled := caller.pull():
                close_all(pulled[1])
                self._forget(caller)
                self._on_request(caller, pulled[0])
        except (Failure, EOFError, ValueError, OSError) as error:
            self.reply(caller, error_message(error))

    def _forget(self, caller: Channel) -> None:
        self._asking.pop(caller, None)
        if self._silent.pop(caller, None):
            self._selector.unregister(caller)

    def reply(self, caller: Channel, message: Message) -> None:
        self._forget(caller)
        with caller, suppress(OSError):
            caller.send(message)

    def await_health(self, caller: Channel) -> None:
        self._asking[caller] = self._clock() + CALLER_SECONDS

    def tell_health(self, status: Message) -> None:
        for caller in list(self._asking):
            self.reply(caller, status)

    def expire(self, status: Callable[[], Message]) -> None:
        for caller, deadline in (self._silent | self._asking).items():
            if self._clock() > deadline:
                self.reply(caller, status() if caller in self._asking else {"error": "the request stalled"})
