"""The command that a daemon lives for. It should notice nothing of the daemon but its view."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from vsysfs.base import linux
from vsysfs.base.channel import Channel, checked, error_message
from vsysfs.base.errors import Failure, describe

#: How far apart a batch system's signals to the processes of one job may be.
_BROADCAST_SECONDS = 0.1


def check_command(command: Sequence[str]) -> None:
    """Raises Failure, with a shell's exit code, if the command cannot be run."""
    if shutil.which(command[0]) is None:
        exists = os.path.exists(command[0])
        failure = Failure(f"{command[0]}: {'cannot be run' if exists else 'command not found'}")
        failure.exit_code = 126 if exists else 127
        raise failure


def given_environment() -> dict[bytes, bytes]:
    """The environment as this process got it. Python adds LC_CTYPE to its own."""
    given = (word.partition(b"=") for word in Path("/proc/self/environ").read_bytes().split(b"\0"))
    return {name: value for name, _, value in given if name}


def exec_command(command: Sequence[str], environ: Mapping[bytes, bytes]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environ)
    except OSError as error:
        print(f"vsysfs: {command[0]}: {error.strerror or describe(error)}", file=sys.stderr)
    os._exit(126)


def fork_command(
    command: Sequence[str],
    variables: Mapping[str, str],
    mask: set[int | signal.Signals],
    unshare: bool,
    user_namespace: int | None,
) -> tuple[int, list[int]]:
    """Forks the command now, with all that the caller gave us, to wait until its view is in place."""
    check_command(command)
    environ = given_environment()
    environ.update({os.fsencode(name): os.fsencode(value) for name, value in variables.items()})
    ours, theirs = Channel.pair()
    pid = os.fork()
    if pid:
        theirs.close()
        checked(ours.receive(60)[0])
        return pid, [ours.socket.detach()]
    try:
        ours.close()
        try:
            if user_namespace is not None:
                linux.setns(user_namespace, linux.CLONE_NEWUSER)
            if unshare:
                linux.unshare(linux.CLONE_NEWNS)
                linux.mount("", "/", flags=linux.MS_REC | linux.MS_SLAVE)
        except OSError as error:
            theirs.send(error_message(error))
            raise
        theirs.send({})
        theirs.receive(None)
        with suppress(OSError):
            os.chdir(os.getcwd())  # a working folder in /sys or /dev must be the view's
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        exec_command(command, environ)
    finally:
        os._exit(126)


class Command:
    """The keeper's side. It passes on the signals that were sent to the keeper alone.

    A terminal, Slurm and mpirun signal every process of a job, and many programs take a second SIGTERM as an
    order to skip their checkpoint. So an idle process beside the command tells whether that has it already.
    """

    def __init__(self, pid: int, gate: int) -> None:
        self._pid = pid
        self._gate = Channel.of(gate)
        self._witness: subprocess.Popen[bytes] | None = None
        self.started = False

    def start(self) -> None:
        self._replace_witness()
        with self._gate, suppress(OSError):
            self._gate.send({})
        self.started = True

    def _replace_witness(self) -> None:
        # It inherits our blocked signals, and so keeps pending whatever it is sent.
        old, self._witness = self._witness, None
        with suppress(OSError):  # without one, every signal is passed on
            self._witness = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        _end(old)

    def relay(self, number: int) -> None:
        deadline = time.monotonic() + _BROADCAST_SECONDS
        while self._witness and time.monotonic() < deadline:
            status = Path(f"/proc/{self._witness.pid}/status").read_text()
            if int(status.partition("ShdPnd:")[2].split()[0], 16) >> (number - 1) & 1:
                self._replace_witness()
                return
            time.sleep(0.005)
        os.kill(self._pid, number)

    def exit_code(self) -> int | None:
        """Return the exit code as a shell gives it, or None. Do not ask again once there is one."""
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        code = os.waitstatus_to_exitcode(status)
        return (128 - code if code < 0 else code) if pid else None

    def close(self) -> None:
        """End the witness, and the command too if it still waits for its view."""
        _end(self._witness)
        if not self.started:
            self._gate.close()
            with suppress(ChildProcessError):
                os.waitpid(self._pid, 0)


def _end(witness: subprocess.Popen[bytes] | None) -> None:
    if witness:
        with witness:
            witness.kill()
