"""How a process becomes a keeper, and how a keeper becomes that of the installed release.

The next release is started by the name `vsysfs.keeper.main`, with the descriptor of an `Inheritance` as JSON.
If "try" follows, it only checks that it could serve, and exits. That must not change.
"""

import json
import os
import subprocess
import sys
from typing import NamedTuple, NoReturn

from vsysfs.base.channel import Message
from vsysfs.base.linux import closing_fd
from vsysfs.base.memory_files import memory_file, read_whole
from vsysfs.base.typed_json import from_json, to_json
from vsysfs.base.version import code_stamp
from vsysfs.keeper.settings import Settings
from vsysfs.keeper.worker_process import START_SECONDS, how_it_ended

TRY = "try"
KEEPER_MODULE = "vsysfs.keeper.main"


class Inheritance(NamedTuple):
    """What a keeper starts with."""

    settings: Settings
    store: dict[str, int]
    #: The sockets of those who wait for an answer, by what they asked for: see callers.py.
    callers: dict[str, tuple[int, ...]] | None = None
    is_renewed: bool = False  # this process has served before
    replacements: int = 0

    @property
    def descriptors(self) -> list[int]:
        return [*self.store.values(), *(fd for fds in (self.callers or {}).values() for fd in fds)]

    def as_file(self) -> int:
        return memory_file(json.dumps(to_json(self)).encode())

    @classmethod
    def from_file(cls, fd: int) -> "Inheritance":
        with closing_fd(fd):
            inheritance: Inheritance = from_json(cls, json.loads(read_whole(fd)))
        return inheritance


def keeper_command(*args: str) -> list[str]:
    """Return the command that starts the installed keeper.

    Python must search for the package anew, because that moves when its environment gets a later Python.
    """
    return [sys.executable, "-P", "-c", f"from {KEEPER_MODULE} import main; main()", *args]


def exec_keeper(inheritance: Inheritance) -> NoReturn:
    """Become the keeper of the installed release. Raises OSError."""
    with closing_fd(inheritance.as_file()) as file:
        for fd in (file, *inheritance.descriptors):
            os.set_inheritable(fd, True)
        os.execv(sys.executable, keeper_command(str(file)))


class Trial:
    """A child process that checks whether the installed code could serve, before the keeper relies on it."""

    def __init__(self, inheritance: Inheritance, now: float) -> None:
        """Start it. Raises OSError."""
        self._deadline, self._stamp = now + START_SECONDS, code_stamp()
        self._errors = memory_file()
        with closing_fd(inheritance.as_file()) as file:
            self._process = subprocess.Popen(
                keeper_command(str(file), TRY),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=[file, *inheritance.descriptors],
                start_new_session=True,
            )

    def verdict(self, now: float) -> Message | None:
        """Return None while it runs, and then its error or, if it has passed, an empty message."""
        code = self._process.poll()
        if code is None:
            return {"error": "the installed code did not load in time"} if now > self._deadline else None
        if code:
            said = os.fsdecode(read_whole(self._errors)).strip().rpartition("\n")[2].removeprefix("vsysfs: ")
            return {"error": f"the installed code cannot serve: {said or how_it_ended(code)}"}
        return {} if self._stamp == code_stamp() else {"error": "the installed code is still changing"}

    def close(self) -> None:
        with self._process:
            self._process.kill()
        os.close(self._errors)
