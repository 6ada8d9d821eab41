"""The kernel's device events. They come straight from the kernel, so no udevd is needed."""

import errno
from typing import NamedTuple

import pyudev

_BUFFER = 16 << 20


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
        self._monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
        try:  # noqa: SIM105
            self._monitor.set_receive_buffer_size(_BUFFER)
        except OSError:
            pass  # only root may pass the system's limit
        self._monitor.start()

    def fileno(self) -> int:
        return int(self._monitor.fileno())

    def drain(self) -> list[Event]:
        """Call when the descriptor is readable."""
        events: list[Event] = []
        while len(events) < 10_000:
            try:
                device = self._monitor.poll(timeout=0)
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                events.append(LOST)
                continue
            if device is None:
                # In a user namespace libudev throws events away, because their sender is not root there.
                return events or [LOST]
            facts = device.properties
            paths = tuple(facts[key].lstrip("/") for key in ("DEVPATH", "DEVPATH_OLD") if key in facts)
            number = f"{facts['MAJOR']}:{facts['MINOR']}" if "MAJOR" in facts else None
            events.append(Event(facts["ACTION"], facts.get("SUBSYSTEM", ""), paths, number))
        return events
