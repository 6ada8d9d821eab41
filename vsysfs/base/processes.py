"""What /proc says of a process, and how to tell it from a later one with the same pid."""

import os
from contextlib import suppress
from typing import NamedTuple

from vsysfs.base.errors import Failure, raise_if_exhausted
from vsysfs.base.mountinfo import read_mounts
from vsysfs.base.pidfd import pidfd_open


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that we use."""

    state: str  # a letter, such as "R" for running or "T" for stopped
    parent: int
    cpu_seconds: float
    started: int  # in clock ticks since the boot


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def stat_of(pid: int | str) -> Stat:
    """Return the state of a process, or of a thread given as "PID/task/TID". Raises OSError."""
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    ticks = int(fields[11]) + int(fields[12])
    return Stat(fields[0].decode(), int(fields[1]), ticks / os.sysconf("SC_CLK_TCK"), int(fields[19]))


def numbers_in(pid: int | str, file: str, key: str) -> list[int]:
    """Return the numbers after `key` in a file of /proc/PID, such as "status". Raises OSError."""
    line = _read(f"/proc/{pid}/{file}").partition(f"\n{key}:".encode())[2].partition(b"\n")[0]
    return [int(word) for word in line.split()]


class ProcessId(NamedTuple):
    """One process. The kernel uses a pid again, but not with the same start time."""

    pid: int
    started: int

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        """Return the process that has this pid now. Raises OSError."""
        return cls(pid, stat_of(pid).started)

    def open(self) -> int | None:
        """Return a pidfd, or None if the process is gone. Raises Exhausted."""
        pidfd = None
        try:
            pidfd = pidfd_open(self.pid)
            if self == ProcessId.of(self.pid):
                return os.dup(pidfd)
        except OSError as error:
            raise_if_exhausted(error)
        finally:
            if pidfd is not None:
                os.close(pidfd)
        return None


def pid_of(pidfd: int) -> int:
    """Return the pid behind a container's pidfd. Raises Failure if it has none in our pid namespace."""
    [pid] = numbers_in("self", f"fdinfo/{pidfd}", "Pid") or [-1]
    if pid == 0:
        raise Failure("the container is outside the daemon's pid namespace; a pod needs `hostPID: true`")
    if pid < 0:
        raise Failure("the container has exited")
    return pid


def descendants(pid: int) -> list[int]:
    """Return the children of a process's main thread and theirs, parents first."""
    found = []
    with suppress(OSError):
        for child in map(int, _read(f"/proc/{pid}/task/{pid}/children").split()):
            found += [child, *descendants(child)]
    return found


def namespace(pid: int | str, kind: str) -> int:
    """Return the number of one of a process's namespaces, such as "mnt". Raises OSError."""
    return os.stat(f"/proc/{pid}/ns/{kind}").st_ino


def mount_namespace(pid: int | str) -> int | None:
    """Return the number of a process's mount namespace, or None if it has exited or we may not look."""
    try:
        return namespace(pid, "mnt")
    except OSError:
        return None


def root_of(pid: int) -> int | None:
    """Return the id of the mount that is a process's root, or None if the process has exited."""
    try:
        return next((mount.id for mount in read_mounts(f"/proc/{pid}/mountinfo") if mount.point == "/"), None)
    except OSError:
        return None
