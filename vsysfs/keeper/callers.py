"""The keeper's socket, and the callers that wait on it for an answer."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from vsysfs.base import control
from vsysfs.base.channel import Channel, Message, close_all, error_message
from vsysfs.base.errors import Failure
from vsysfs.keeper.events import Events

CALLER_SECONDS = 5
#: What a caller waits for: to have its request read, a probe of the filesystem, a trial of the installed
#: code, and the first worker of that code.
REQUEST, HEALTH, TRIAL, WORKER = "request", "health", "trial", "worker"


class Callers:
    """Accepts callers and reads their requests.

    Each request goes to `on_request`, which then owns the caller's channel, unless it raises Failure or gives
    the channel back with `wait_for`.
    """

    def __init__(
        self, events: Events, on_request: Callable[[Channel, Message], None], clock: Callable[[], float]
    ) -> None:
        self._events, self._on_request, self._clock = events, on_request, clock
        self._listener: int | None = None
        #: What each waits for, and since when.
        self._waiting: dict[Channel, tuple[str, float]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def listen(self, fd: int | None) -> None:
        """Take new callers from this socket only. With None, they are left for another keeper."""
        if self._listener is not None:
            self._events.unwatch(self._listener)
        self._listener = fd
        if fd is not None:
            os.set_blocking(fd, False)
            self._events.watch(fd, partial(self._accept, fd))

    def _accept(self, fd: int) -> None:
        with suppress(BlockingIOError, ConnectionError), socket.socket(fileno=os.dup(fd)) as listener:
            listener.setblocking(False)
            self.wait_for(REQUEST, Channel(listener.accept()[0], control.REQUEST_LIMIT))

    def wait_for(self, what: str, caller: Channel) -> None:
        self._waiting[caller] = what, self._clock()
        if what == REQUEST:
            self._events.watch(caller, partial(self._read, caller))

    def _read(self, caller: Channel) -> None:
        try:
            control.check_peer(caller.socket)
            if pulled := caller.pull():
                close_all(pulled[1])
                self._forget(caller)
                self._on_request(caller, pulled[0])
        except (Failure, EOFError, ValueError, OSError) as error:
            self._reply(caller, error_message(error))

    def _forget(self, caller: Channel) -> None:
        self._waiting.pop(caller, None)
        self._events.unwatch(caller)

    def _reply(self, caller: Channel, message: Message) -> None:
        self._forget(caller)
        with caller, suppress(OSError):
            caller.send(message)

    def waiting_for(self, what: str) -> list[Channel]:
        return [caller for caller, (awaited, _) in self._waiting.items() if awaited == what]

    def answer(self, what: str, message: Message) -> None:
        """Reply to all who wait for the same thing."""
        for caller in self.waiting_for(what):
            self._reply(caller, message)

    def expire(self, status: Callable[[], Message]) -> None:
        """Reply to those who have waited too long. A trial and a new worker have deadlines of their own."""
        for caller, (what, since) in list(self._waiting.items()):
            if what in (REQUEST, HEALTH) and self._clock() > since + CALLER_SECONDS:
                self._reply(caller, status() if what == HEALTH else {"error": "the request stalled"})

    def for_new_code(self) -> dict[str, tuple[int, ...]]:
        """Return the callers' sockets by what they wait for, to pass to the keeper's new code."""
        found: dict[str, tuple[int, ...]] = {}
        for caller, (what, _) in self._waiting.items():
            what = WORKER if what == TRIAL else what
            found[what] = (*found.get(what, ()), caller.fileno())
        return found

    def inherit(self, callers: Mapping[str, Sequence[int]]) -> None:
        for what, fds in callers.items():
            for fd in fds:
                self.wait_for(what, Channel(socket.socket(fileno=fd), control.REQUEST_LIMIT))
