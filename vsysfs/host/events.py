"""The kernel's device events. They come straight from the kernel, so no udevd is needed."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from vsysfs.base.channel import readable

if TYPE_CHECKING:
    import pyudev

_BUFFER = 16 << 20
#: `drain` parses no more events than this in one call, because readers of views wait meanwhile.
_AT_ONCE = 256


class Event(NamedTuple):
    action: str
    subsystem: str
    #: The device's folder, relative to /sys, and its old one if it was renamed.
    paths: tuple[str, ...]
    #: Its name in dev/char or dev/block.
    number: str | None = None


#: Events were lost, so anything may have changed.
LOST = Event("lost", "", ())


class Monitor:
    def __init__(self) -> None:
        import pyudev  # imported late, so that a new worker answers its readers first

        self._monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
        with suppress(OSError):  # only root may pass the system's limit
            self._monitor.set_receive_buffer_size(_BUFFER)
        self._monitor.start()

    def fileno(self) -> int:
        return int(self._monitor.fileno())

    def drain(self) -> list[Event]:
        """The events that are waiting, or the first of them if there are many."""
        events: list[Event] = []
        while len(events) < _AT_ONCE and readable(self.fileno()):
            try:
                events.append(_event(self._monitor.poll(timeout=0)))
            except (OSError, UnicodeError):  # pyudev reports an overflow with no errno, and does not clear it
                events.append(LOST)
            if events[-1] is LOST:
                self._discard()
                break
        return events

    def _discard(self) -> None:
        """Empty the queue, because the kernel reports no further overflow until it is empty."""
        while readable(self.fileno()):
            with suppress(OSError):
                os.read(self.fileno(), 1)


def _event(device: "pyudev.Device | None") -> Event:
    if device is None:  # in a user namespace libudev may throw it away, because its sender is not root there
        return LOST
    facts = device.properties
    paths = tuple(facts[key].lstrip("/") for key in ("DEVPATH", "DEVPATH_OLD") if key in facts)
    number = f"{facts['MAJOR']}:{facts['MINOR']}" if "MAJOR" in facts else None
    return Event(facts["ACTION"], facts.get("SUBSYSTEM", ""), paths, number)
