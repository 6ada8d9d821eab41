"""Notices to systemd, if it started us, and the descriptors that it holds across a restart of the unit."""

import os
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress

_FIRST_DESCRIPTOR = 3
#: How long to wait if systemd's queue is full. It empties soon, and a descriptor that never arrived would
#: cost a container its open files.
_SEND_SECONDS = 5


def notify(text: str, fds: Sequence[int] = ()) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd)) for fd in fds]
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.settimeout(_SEND_SECONDS)
            sock.connect("\0" + address[1:] if address[0] == "@" else address)
            sock.sendmsg([text.encode()], rights)


def has_descriptor_store() -> bool:
    """Return whether the unit has a descriptor store.

    Our unit file sets FDSTORE itself, because systemd sets it only from version 254 on.
    """
    return "FDSTORE" in os.environ and "NOTIFY_SOCKET" in os.environ


def store_descriptor(name: str, fd: int) -> None:
    notify(f"FDSTORE=1\nFDNAME={name}\nFDPOLL=0", [fd])


def remove_descriptor(name: str) -> None:
    notify(f"FDSTOREREMOVE=1\nFDNAME={name}")


def take_descriptors() -> dict[str, int]:
    """Return the descriptors that this unit's last daemon stored. Call once, before starting any process."""
    if not has_descriptor_store() or os.environ.get("LISTEN_PID") != str(os.getpid()):
        return {}
    names = os.environ.pop("LISTEN_FDNAMES").split(":")
    del os.environ["LISTEN_PID"], os.environ["LISTEN_FDS"]
    table = {name: _FIRST_DESCRIPTOR + place for place, name in enumerate(names)}
    for fd in table.values():
        os.set_inheritable(fd, False)
    return table
