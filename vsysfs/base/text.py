"""Escapes untrusted text, such as a container's or a device's name, before it reaches a terminal or a log."""

import sys
from contextlib import suppress


def printable(text: str) -> str:
    """Return `text` with its unprintable characters escaped.

    A terminal might obey them, a log might take them for a new line, and XML would reject them.
    """
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str) -> None:
    """Write one line to standard error, if that is still open."""
    with suppress(OSError):
        print(f"vsysfs: {printable(text)}", file=sys.stderr, flush=True)
