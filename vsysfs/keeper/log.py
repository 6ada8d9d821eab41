"""The keeper's log."""

import os

from vsysfs.base.log_stream import LogStream
from vsysfs.base.text import printable


class Log:
    """Writes lines to standard error, and never waits for their reader."""

    def __init__(self) -> None:
        self._stream = LogStream()
        self._complaint = ""

    def say(self, text: str) -> None:
        self._stream.write(f"vsysfs: {printable(text)}\n")
        self._complaint = ""

    def complain(self, text: str) -> None:
        """Tell of a fault that lasts, but not twice in a row."""
        if text != self._complaint:
            self.say(text)
        self._complaint = text

    def flush(self) -> None:
        self._stream.flush()


def let_go_of_caller() -> None:
    """Give up standard error and the working folder, so that the caller of a command does not wait for us."""
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 2)
    os.chdir("/")
