"""`serve --take-over`: a new daemon gets the store of the one that runs, with no failed read."""

import os
import signal
from contextlib import suppress

from vsysfs.base import control
from vsysfs.base.channel import Channel, readable
from vsysfs.base.errors import Failure, describe
from vsysfs.base.memory_files import memory_file, read_whole
from vsysfs.base.pidfd import pidfd_open, pidfd_send_signal
from vsysfs.base.processes import descendants
from vsysfs.base.progress import Patience
from vsysfs.base.protocol import Go, Op
from vsysfs.keeper.store import INIT, Store, receive_table, send_table

#: How long the new daemon's worker has to become ready. Readers may be waiting all this time.
TAKE_OVER_SECONDS = 45
_ANSWER_SECONDS = 30


def take_over(runtime_dir: str, store: Store) -> Channel:
    """Add the running daemon's descriptors to `store`. Send it DONE on the channel once a worker serves."""
    predecessor = control.connect(runtime_dir, control.KEEPER_SOCKET)
    try:
        predecessor.send(Op.HAND_OVER)
        table, go = receive_table(predecessor, _ANSWER_SECONDS)
    except (EOFError, OSError) as error:
        raise Failure(f"the running daemon did not hand over ({describe(error)})") from None
    for name, fd in table.items():
        store.put(name, fd)
    store.put(INIT, memory_file(bytes.fromhex(go.init)))
    return predecessor


class Successor:
    """A new daemon that is taking over, as the old keeper sees it."""

    def __init__(self, channel: Channel, now: float) -> None:
        self.channel = channel
        self._pid = control.check_peer(channel.socket)
        self._patience = Patience(self._pid, TAKE_OVER_SECONDS, now, family=True)

    def send(self, store: Store) -> None:
        """Send it the store. That stays open here too, so that we can go on if the new daemon fails."""
        self.channel.widen()
        with suppress(OSError):  # we then find its channel closed
            send_table(self.channel, store.for_successor(), Go(read_whole(store[INIT]).hex()))

    def has_succeeded(self) -> bool:
        """Return whether it says that it serves. Call when its channel is readable."""
        try:
            self.channel.receive(_ANSWER_SECONDS)
        except (EOFError, OSError, ValueError):
            return False
        return True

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
