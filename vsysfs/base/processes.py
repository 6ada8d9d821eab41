"""Tells processes apart, although their pids are used again."""

import os
from contextlib import suppress
from pathlib import Path

from vsysfs.base.control import namespace
from vsysfs.base.errors import Failure, raise_if_exhausted
from vsysfs.base.mountinfo import read_mounts
from vsysfs.base.pidfd import pidfd_open


def pid_of(pidfd: int) -> int:
    fields = dict(
        line.partition(":")[::2] for line in Path(f"/proc/self/fdinfo/{pidfd}").read_text().splitlines()
    )
    pid = int(fields.get("Pid", -1))
    if pid == 0:
        raise Failure("the container is outside the daemon's pid namespace; a pod needs `hostPID: true`")
    if pid < 0:
        raise Failure("the container has exited")
    return pid


def start_time(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])


def root_of(pid: int) -> int | None:
    """The id of the mount that is its root, or None if it has exited."""
    try:
        return next((mount.id for mount in read_mounts(f"/proc/{pid}/mountinfo") if mount.point == "/"), None)
    except OSError:
        return None


def mount_namespace(pid: int | str) -> int | None:
    try:
        return namespace(pid, "mnt")
    except OSError:
        return None


def find_process(pid: int, started: int) -> int | None:
    """A pidfd, if that very process still runs."""
    try:
        pidfd = pidfd_open(pid)
    except OSError as error:
        raise_if_exhausted(error)
        return None
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        if start_time(pid) == started:
            return pidfd
    os.close(pidfd)
    return None
