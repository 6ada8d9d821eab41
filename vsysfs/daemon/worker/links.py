"""The worker's links to its keeper and its mounter. Neither can keep it waiting."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import trio

from vsysfs.base.channel import Channel, Message, bare_python, checked, close_all
from vsysfs.base.errors import Failure
from vsysfs.base.progress import Patience, is_stopped
from vsysfs.base.protocol import JOB_SECONDS, Drop, Keep, MountJob
from vsysfs.fs.mounting import PRIVATE_PATH

#: How long a keeper or a mounter may leave a message unread.
UNREAD_SECONDS = 20


class MounterGone(Failure):
    """The mounter died with the job. Another may do it."""


async def receive(channel: Channel) -> tuple[Message, list[int]]:
    while (pulled := channel.pull()) is None:
        await trio.lowlevel.wait_readable(channel.fileno())
    return pulled


async def mounters_answer(job: Channel) -> tuple[Message, list[int]]:
    with trio.move_on_after(JOB_SECONDS):
        try:
            message, fds = await receive(job)
        except EOFError:
            raise MounterGone("the mounter did not finish") from None
        return checked(message), fds
    raise Failure("the mounter did not finish")


class _Reader:
    """The process at the other end of a channel."""

    def __init__(self, pid: int, channel: Channel) -> None:
        self._pid, self._channel = pid, channel
        self._patience: Patience | None = None

    def has_stopped_reading(self) -> bool:
        """Call about once a second."""
        if not self._channel.unread_share:
            self._patience = None
            return False
        self._patience = self._patience or Patience(self._pid, UNREAD_SECONDS, trio.current_time())
        return self._patience.has_run_out(trio.current_time())


class KeeperLink:
    """Sends changes of the store. What a stopped keeper has no room for waits here, by name."""

    def __init__(self, channel: Channel, pid: int) -> None:
        channel.widen()
        self.channel, self.pid = channel, pid
        self._reader = _Reader(pid, channel)
        self._waiting: dict[str, tuple[Keep | Drop, list[int]]] = {}

    def send(self, change: Keep | Drop, fds: Sequence[int] = ()) -> None:
        self.flush()
        if self._waiting or not self._try(change, fds):
            if change.name in self._waiting:
                close_all(self._waiting.pop(change.name)[1])
            self._waiting[change.name] = change, [os.dup(fd) for fd in fds]

    def flush(self) -> None:
        while self._waiting and self._try(*self._waiting[name := next(iter(self._waiting))]):
            close_all(self._waiting.pop(name)[1])

    def _try(self, change: Keep | Drop, fds: Sequence[int]) -> bool:
        with suppress(OSError):  # a user may have only so many descriptors on their way
            if self.channel.unread_share < 0.75:
                self.channel.send(change, fds)
                return True
        return False

    def is_stuck(self) -> bool:
        return self._reader.has_stopped_reading() or is_stopped(self.pid)


class MounterLink:
    def __init__(self, mountpoint: str | None, home: int | None) -> None:
        self._args = [mountpoint or PRIVATE_PATH, *([] if home is None else [str(home)])]
        self._home = () if home is None else (home,)
        self._running: tuple[subprocess.Popen[bytes], Channel, _Reader] | None = None

    def start(self) -> Channel:
        if self._running is None or self._running[0].poll() is not None:
            self.stop()
            ours, theirs = Channel.pair()
            ours.widen()
            with theirs:
                command = bare_python("vsysfs.mounts.mounter", *self._args)
                process = subprocess.Popen(command, stdin=theirs.fileno(), pass_fds=self._home)
            self._running = process, ours, _Reader(process.pid, ours)
        return self._running[1]

    def stop(self) -> None:
        if self._running:
            (process, channel, _), self._running = self._running, None
            channel.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)

    def end_if_stuck(self) -> bool:
        """Kill a mounter that takes no job, and return whether it was. Its jobs then raise MounterGone."""
        if self._running and self._running[2].has_stopped_reading():
            self._running[0].kill()
            self.stop()
            return True
        return False

    @contextmanager
    def job(self, job: MountJob, pidfd: int) -> Iterator[Channel]:
        """Send the mounter to a container, and yield the channel of that visit."""
        ours, theirs = Channel.pair()
        ours.widen()  # for a plan of any size
        try:
            with ours:
                with theirs:
                    self.start().send(job, [theirs.fileno(), pidfd])
                yield ours
        except ConnectionError:
            raise MounterGone("the mounter did not finish") from None
