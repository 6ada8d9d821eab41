"""A worker, as its keeper sees it."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from vsysfs.base.channel import Channel
from vsysfs.base.progress import Patience
from vsysfs.keeper.settings import Settings

#: Those that a keeper blocks, and reads from a descriptor. Its workers start with them blocked.
SIGNALS = {
    *(signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
}
#: How long a worker may take to finish the requests that it has read.
DRAIN_SECONDS = 2
DRAIN_SIGNAL = signal.SIGRTMIN
UNHURRIED = "unhurried"
#: In place of its arguments, which then come as its first message: see early_worker.py.
EARLY = "early"
#: Readers wait while a worker starts, and collecting would take a tenth of that time. It resumes later.
_START = "import gc; gc.disable(); import vsysfs.launch.worker as worker; worker.main()"


def spawn_worker(arguments: Sequence[str]) -> tuple["subprocess.Popen[bytes]", Channel]:
    ours, theirs = Channel.pair()
    ours.widen()  # for the store
    with theirs:
        # In a session of its own, so that the terminal's signals go to the keeper and the command alone.
        command = [sys.executable, "-P", "-c", _START, *arguments]
        stdin = theirs.socket.fileno()
        return subprocess.Popen(command, stdin=stdin, stdout=subprocess.DEVNULL, start_new_session=True), ours


class _InheritedChild:
    """As much of `Popen` as we use, for a child that this process started before its `exec`."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._code: int | None = None

    def poll(self) -> int | None:
        if self._code is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # whoever started us ignores SIGCHLD
                pid, status = self.pid, 0
            self._code = os.waitstatus_to_exitcode(status) if pid else None
        return self._code

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.001)


class WorkerProcess:
    """A worker. It loads its code and says WARM; is sent the keeper's store and `Go`; and says READY."""

    def __init__(self, settings: Settings, since: float, *, unhurried: bool) -> None:
        """Start one, or take up that of the settings.

        If `unhurried`, no reader waits for it, so it loads all its code before it says WARM.
        """
        self.ready = self.keeps_files = False
        self.since = since
        self.error: dict[str, object] | None = None
        self._process: subprocess.Popen[bytes] | _InheritedChild
        if settings.early_worker:
            pid, fd = settings.early_worker
            self._process, self.channel = _InheritedChild(pid), Channel.of(fd)
        else:
            self._process, self.channel = spawn_worker([*settings.to_arguments(), *[UNHURRIED] * unhurried])
        self.pid = self._process.pid

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def stop(self, *, drain: bool) -> None:
        """Ends it and its helpers. One with a thread stuck in a driver cannot exit, and is left behind."""
        if drain:
            self.signal(DRAIN_SIGNAL)
            self.signal(signal.SIGCONT)
            patience = Patience(self.pid, DRAIN_SECONDS + 1, time.monotonic())
            while self.exit_code is None and not patience.has_run_out(time.monotonic()):
                self.wait(0.02)
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait(2)
        self._process.poll()
