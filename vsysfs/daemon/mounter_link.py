"""Starts the mounter and sends it work. Every call has a deadline, so a stuck mounter blocks no caller."""

import subprocess
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import trio

from vsysfs.base.channel import Channel, Message, bare_python, checked
from vsysfs.base.errors import Failure, describe
from vsysfs.base.linux import memfd_create
from vsysfs.daemon.keeper_link import Reader, receive
from vsysfs.fs.mounting import PRIVATE_PATH
from vsysfs.mounts.plan import INVALIDATION_SECONDS, TASK_SECONDS, Detach, Outcome, Place, Plan, Visit

#: How long a call waits for the daemon to restart with the installed code. The restart ends this worker, and
#: the front end then asks the next one.
_RENEWAL_SECONDS = 20
_UNFINISHED = "the process that mounts views died or took too long"

_T = TypeVar("_T")


class _OtherRelease(Failure):
    """The mounter has died, and a new one would run a different release from this worker's."""


class Mounter:
    """The link to one mounter process, which starts on first use if `start` was not called.

    `mountpoint` is the path of the FUSE mount. If that mount is private, `home` is its namespace instead. A
    mounter that only detaches needs neither. `may_restart` is called before a dead mounter is replaced, and
    says whether the installed code is still the code that we run.

    Each call may raise Failure, and is tried once more if the mounter died during it.
    """

    def __init__(
        self, mountpoint: str | None, home: int | None, may_restart: Callable[[], bool] = lambda: True
    ) -> None:
        self._home = () if home is None else (home,)
        self._args = [mountpoint or PRIVATE_PATH, *map(str, self._home)]
        self._may_restart, self._has_started = may_restart, False
        self._running: tuple[subprocess.Popen[bytes], Channel, Reader] | None = None

    def start(self) -> None:
        """Start the mounter unless it runs. Raises OSError."""
        self._tasks()

    def stop(self) -> None:
        """Tell the mounter to exit once it has finished its tasks."""
        if self._running:
            (process, tasks, _), self._running = self._running, None
            tasks.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)

    def end_if_stuck(self) -> bool:
        """Kill a mounter that takes no task, and return whether it was killed. Call about once a second."""
        if not (self._running and self._running[2].has_stopped_reading()):
            return False
        self._running[0].kill()
        self.stop()
        return True

    async def attach(
        self, place: Place, folder: str, plan_for: Callable[[list[str], int | None], Plan]
    ) -> Outcome:
        """Mount the view in `folder`, whose plan depends on what the namespace has.

        `plan_for` gets the mount points below /sys, such as "/fs/cgroup", and a detached clone of the
        namespace's sysfs, which it then owns. It is called again if the task is tried again.
        """

        async def work() -> Outcome:
            with self._visit(place, folder, wants_sysfs=True) as task:
                message, fds = await _answer(task)
                task.send({"plan": plan_for(message["mount_points"], fds[0] if fds else None)})
                return Outcome(**(await _answer(task))[0])

        return await _twice(work, TASK_SECONDS)

    async def reconcile(self, place: Place, goal: Plan | Detach) -> Outcome:
        """Bring a namespace's mounts into line with a goal. If they are, this changes nothing."""
        folder = goal.folder if isinstance(goal, Detach) else goal["folder"]

        async def work() -> Outcome:
            with self._visit(place, folder, wants_sysfs=False) as task:
                with suppress(ConnectionError):  # the mounter may have failed and hung up; read why below
                    task.send({"detach": goal._asdict()} if isinstance(goal, Detach) else {"plan": goal})
                return Outcome(**(await _answer(task))[0])

        return await _twice(work, TASK_SECONDS)

    async def invalidate(self, connection: int, data: bytes) -> None:
        """Write messages of `fs.connection.invalidation` to the FUSE connection."""

        async def work() -> None:
            with open(memfd_create("invalidations"), "wb") as file:  # a socket could fill
                file.write(data)
                file.flush()
                with self._task({}, [connection, file.fileno()]) as task:
                    await _answer(task)

        await _twice(work, INVALIDATION_SECONDS)

    def _tasks(self) -> Channel:
        if self._running is None or self._running[0].poll() is not None:
            self.stop()
            if self._has_started and not self._may_restart():
                raise _OtherRelease(
                    "the process that mounts views has died, and the installed code does not load"
                )
            ours, theirs = Channel.pair()
            ours.widen()
            with theirs:
                process = subprocess.Popen(
                    bare_python("vsysfs.mounts.mounter", *self._args),
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=self._home,
                )
            self._running, self._has_started = (process, ours, Reader(process.pid, ours)), True
        return self._running[1]

    def _visit(self, place: Place, folder: str, *, wants_sysfs: bool) -> Channel:
        visit = Visit(place.pid, place.rootfs, place.inner, folder, wants_sysfs)
        return self._task({"visit": visit._asdict()}, [place.pidfd])

    def _task(self, task: Message, fds: Sequence[int]) -> Channel:
        """Give the mounter a task, and return the channel on which it answers."""
        ours, theirs = Channel.pair()
        with theirs:
            try:
                ours.widen()  # for a plan of any size
                self._tasks().send(task, [theirs.fileno(), *fds])
            except BaseException:
                ours.close()
                raise
        return ours


async def _answer(task: Channel) -> tuple[Message, list[int]]:
    message, fds = await receive(task)
    return checked(message), fds


async def _twice(work: Callable[[], Awaitable[_T]], seconds: float) -> _T:
    """Do work within a deadline, and a second time if the mounter died during the first."""
    for _ in range(2):
        try:
            with trio.fail_after(seconds):
                return await work()
        except (EOFError, ConnectionError):
            continue
        except _OtherRelease:
            await trio.sleep(_RENEWAL_SECONDS)
            raise
        except trio.TooSlowError:
            break
        except OSError as error:
            raise Failure(describe(error)) from None
    raise Failure(_UNFINISHED)
