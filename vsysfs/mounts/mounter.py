"""The process that mounts, detaches and invalidates. It loads all its code at start, and forks for each task.

The worker cannot do this itself. It has threads, which cannot change namespaces; it must never wait on its
own filesystem; and on Linux 6.1 and 6.12 a process that is killed during an invalidation can hang for ever.

A task comes on standard input, with a channel of its own for the answer. It is a `Visit`, or else an
invalidation, which brings the FUSE connection and a file with the kernel's messages.
"""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from vsysfs.base import linux
from vsysfs.base.channel import Channel, Message, close_all, error_message, readable
from vsysfs.base.errors import Failure
from vsysfs.mounts.plan import INVALIDATION_SECONDS, TASK_SECONDS, Detach, Visit
from vsysfs.mounts.reconcile import reconcile
from vsysfs.mounts.target import Target

#: A batch system sends these to every process of a job, and the mounter of `run` is one.
_SENT_TO_WHOLE_JOBS = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


def main() -> None:
    """Take tasks until standard input ends.

    The arguments are the path of the FUSE mount and, if that has a namespace of its own, its descriptor.
    """
    tasks = Channel.of(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, _SENT_TO_WHOLE_JOBS)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    os.umask(0)
    linux.raise_open_file_limit()
    gc.freeze()  # or a collection in a fork would copy every page
    # A forked child works inside a container's image, from which nothing may be imported.
    sys.path.clear()
    sys.meta_path.clear()
    with suppress(EOFError):
        while True:
            task, fds = tasks.receive(None)
            if os.fork() == 0:
                try:
                    tasks.close()
                    _answer(task, Channel.of(fds[0]), fds[1:])
                finally:
                    os._exit(0)
            close_all(fds)
    with suppress(ChildProcessError):
        os.wait()
    os._exit(0)  # the command of `run` would wait for the interpreter's tear-down


def _answer(task: Message, channel: Channel, fds: Sequence[int]) -> None:
    try:
        answer = _visit(Visit(**task["visit"]), channel, *fds) if "visit" in task else _invalidate(*fds)
    except Exception as error:
        answer = error_message(error)
    channel.send(answer)


def _visit(visit: Visit, channel: Channel, pidfd: int) -> Message:
    signal.alarm(TASK_SECONDS)
    try:
        target = Target(visit.pid, visit.rootfs, sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else None)
    finally:
        if readable(pidfd):  # the pid may have been another process's by then
            raise Failure("the container has exited")
    if visit.rootfs == "/" and not visit.inner:
        target.leave_chroot(visit.folder)
    target.enter()
    if visit.wants_sysfs:
        points, sysfs = _sysfs_of(target, visit)
        channel.send({"mount_points": points}, sysfs)
    message, _ = channel.receive(TASK_SECONDS)
    goal = Detach(**message["detach"]) if "detach" in message else message["plan"]
    return reconcile(target, goal, inner=visit.inner)._asdict()


def _sysfs_of(target: Target, visit: Visit) -> tuple[list[str], list[int]]:
    """Return the mount points in the sysfs that a view lies on, and a clone of it. There may be none."""
    table = target.read_table()
    if visit.inner:  # it may lie anywhere, and the mounts in it are the job's own affair
        whole = [site for site in table.sites(visit.folder, None) if not site.folder]
        return [], [target.bare_sysfs(site, inner=True) for site in whole[:1]]
    sysfs = target.kernel_fs("sysfs", "/sys")
    return (table.mount_points(sysfs), [target.uncovered(sysfs)]) if sysfs else ([], [])


def _invalidate(connection: int, file: int) -> Message:
    signal.alarm(INVALIDATION_SECONDS)
    data = memoryview(os.pread(file, os.fstat(file).st_size, 0))
    while data:
        size = int.from_bytes(data[:4], sys.byteorder)
        with suppress(FileNotFoundError):  # the kernel had forgotten the name already
            os.write(connection, data[:size])
        data = data[size:]
    return {}
