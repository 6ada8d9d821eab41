"""The descriptors that the keeper waits for, each with its handler."""

import selectors
from collections.abc import Callable
from contextlib import suppress

from vsysfs.base.channel import Channel


class Events:
    def __init__(self) -> None:
        self._selector = selectors.PollSelector()

    def watch(self, source: int | Channel, handler: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handler)

    def unwatch(self, source: int | Channel) -> None:
        with suppress(KeyError, ValueError):
            self._selector.unregister(source)

    def handle(self, seconds: float) -> None:
        """Call the handlers of those that are readable, or become so within `seconds`."""
        for key, _ in self._selector.select(seconds):
            if self._selector.get_map().get(key.fd) is key:  # an earlier handler may have closed it
                key.data()
