"""A worker, as its keeper sees it."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from vsysfs.base.channel import Channel, Message
from vsysfs.base.progress import Patience
from vsysfs.base.typed_json import to_json
from vsysfs.keeper.settings import Settings

#: The signals that a keeper blocks, and reads from a descriptor. Its workers start with them blocked.
SIGNALS = {
    *(signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
}
#: How long a worker may take to finish the requests that it has read.
DRAIN_SECONDS = 2
DRAIN_SIGNAL = signal.SIGRTMIN
#: How long it may take to become ready.
START_SECONDS = 180
#: Readers wait while a worker starts, and garbage collection would take a tenth of that time. The worker
#: turns it on again once it is ready.
_START = "import gc; gc.disable(); from vsysfs.launch.worker import main; main()"


class WorkerProcess:
    """A worker. It loads its code and says WARM; is sent the keeper's store and `Go`; and says READY."""

    def __init__(self, settings: Settings, now: float) -> None:
        self.channel, theirs = Channel.pair()
        self.channel.widen()  # for the store
        command = [sys.executable, "-P", "-c", _START, json.dumps(to_json(settings))]
        with theirs:
            # In a session of its own, so that a terminal's signals do not reach it.
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
            )
        self.pid = self._process.pid
        self.since = now
        self.ready = False
        #: What it has said of its own failure.
        self.error: Message | None = None

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def stop(self, *, drain: bool) -> None:
        """End the worker and its mounter. A worker with a thread stuck in a driver is left behind."""
        if drain:
            self.signal(DRAIN_SIGNAL)
            self.signal(signal.SIGCONT)
            patience = Patience(self.pid, DRAIN_SECONDS + 1, time.monotonic())
            while self.exit_code is None and not patience.has_run_out(time.monotonic()):
                self.wait(0.02)
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait(2)


def how_it_ended(exit_code: int) -> str:
    return f"signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"
