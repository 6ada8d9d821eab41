"""Notices to systemd, if it started us."""

import os
import socket
from contextlib import suppress


def notify(text: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(
                text.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address
            )
