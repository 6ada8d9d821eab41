"""A new daemon that is taking the connection over, as the old keeper sees it."""

import os
import signal
from contextlib import suppress

from vsysfs.base import control
from vsysfs.base.channel import Channel, readable
from vsysfs.base.pidfd import pidfd_open, pidfd_send_signal
from vsysfs.base.progress import Patience, descendants

#: For its worker to become ready. Readers may be waiting all this time.
TAKE_OVER_SECONDS = 45


class Successor:
    def __init__(self, channel: Channel, now: float) -> None:
        self.channel = channel
        self._pid = control.check_peer(channel.socket)
        self._patience = Patience(self._pid, TAKE_OVER_SECONDS, now, family=True)

    def is_overdue(self, now: float) -> bool:
        # While its end of the channel is open, the pid is still its own.
        return self._patience.has_run_out(now) and not readable(self.channel.fileno())

    def kill(self) -> None:
        """End it and its worker. If they woke later, two workers would give out the same inode numbers."""
        for pid in [*descendants(self._pid), self._pid]:
            with suppress(OSError):
                pidfd = pidfd_open(pid)
                try:
                    pidfd_send_signal(pidfd, signal.SIGKILL)
                    readable(pidfd, 1)
                finally:
                    os.close(pidfd)
