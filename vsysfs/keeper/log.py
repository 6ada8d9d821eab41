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
        """Log a lasting fault, unless it is the same as the last line."""
        if text != self._complaint:
            self.say(text)
        self._complaint = text

    def flush(self) -> None:
        self._stream.flush()


def let_go_of_caller() -> None:
    """Close standard error and leave the working folder, so that a command's caller does not wait for us."""
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 2)
    os.chdir("/")
