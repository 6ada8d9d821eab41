"""Starts the first worker of `run` at once, so that it loads its code while the command loads its own.

The keeper is the same process after an `exec`, and so the worker is its child.
"""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from vsysfs.base.channel import Channel
from vsysfs.keeper.settings import Settings
from vsysfs.keeper.worker_process import EARLY, SIGNALS, spawn_worker


@contextmanager
def early_worker() -> Iterator[tuple[int, int]]:
    """Yield such a worker, as `Settings` names one. It ends unless this process becomes the keeper."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # as a keeper's child has them
    try:
        process, channel = spawn_worker([EARLY])
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with process, channel:
        try:
            yield process.pid, channel.fileno()
        finally:
            process.kill()


def brief_early_worker(settings: Settings, home: Sequence[int]) -> None:
    """Send its arguments and the mount's namespace, so that it starts the mounter while the keeper loads."""
    if settings.early_worker:
        fd = settings.early_worker[1]
        os.set_inheritable(fd, True)
        # If it has died, the keeper will see that.
        with Channel.of(os.dup(fd)) as channel, suppress(ConnectionError):
            channel.send({"arguments": settings.to_arguments()}, home)


def end_early_worker(settings: Settings) -> None:
    """Call this before an `exec` of anything but the keeper."""
    if settings.early_worker:
        os.kill(settings.early_worker[0], signal.SIGKILL)
        with suppress(ChildProcessError):  # whoever started us ignores SIGCHLD
            os.waitpid(settings.early_worker[0], 0)
