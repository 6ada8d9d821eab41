"""The command of `run` or `serve -- CMD`. It should notice nothing of the daemon but its view."""

import os
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from vsysfs.base import linux
from vsysfs.base.channel import Channel, checked
from vsysfs.base.errors import Failure, describe
from vsysfs.base.text import say

#: The argument of `main` that gives the command a mount namespace of its own.
OWN_MOUNTS = "own-mounts"


class Command(NamedTuple):
    words: Sequence[str]
    #: Whoever started vsysfs ignores SIGCHLD. vsysfs needs that signal, but the command must inherit the
    #: setting.
    ignores_sigchld: bool = False

    def check(self) -> None:
        """Raise Failure, with a shell's exit code, if it cannot be run."""
        if shutil.which(program := self.words[0]) is None:
            exists = os.path.exists(program)
            failure = Failure(f"{program}: {'cannot be run' if exists else 'command not found'}")
            failure.exit_code = 126 if exists else 127
            raise failure

    def restore_sigchld(self) -> None:
        if self.ignores_sigchld:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def become(self) -> NoReturn:
        self.restore_sigchld()
        # Python ignores these, and the command must not inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execvpe(self.words[0], list(self.words), given_environment())
        except OSError as error:
            say(f"{self.words[0]}: {error.strerror or describe(error)}")
        os._exit(126)


def given_environment() -> dict[bytes, bytes]:
    """Return the environment as this process got it. Python adds LC_CTYPE to its own."""
    with open("/proc/self/environ", "rb") as file:
        given = (word.partition(b"=") for word in file.read().split(b"\0"))
    return {name: value for name, _, value in given if name}


def _wait_for_daemon(daemon: Channel, *, own_mounts: bool) -> None:
    message, user_namespaces = daemon.receive(None)
    checked(message)
    for fd in user_namespaces:
        linux.setns(fd, linux.CLONE_NEWUSER)
    if own_mounts:
        linux.unshare(linux.CLONE_NEWNS)
        linux.mount("", "/", flags=linux.MS_REC | linux.MS_SLAVE)
    with suppress(BrokenPipeError):  # the daemon may have failed and hung up; read why below
        daemon.send({})
    checked(daemon.receive(None)[0])
    with suppress(OSError):
        os.chdir(os.getcwd())  # a working folder in /sys or /dev must be the view's


def main() -> None:
    """Wait for the daemon, and become the command.

    The arguments are a channel to the daemon, OWN_MOUNTS or an empty word, and the command's own.
    """
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        _wait_for_daemon(Channel.of(int(sys.argv[1])), own_mounts=sys.argv[2] == OWN_MOUNTS)
    except (Failure, OSError, EOFError) as error:
        say("the daemon died as it started" if isinstance(error, EOFError) else describe(error))
        sys.exit(error.exit_code if isinstance(error, Failure) else 1)
    Command(sys.argv[3:]).become()
