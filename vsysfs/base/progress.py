"""Tells a process that is stuck from one that only waits its turn on a busy node."""

import os
import resource

from vsysfs.base.processes import Stat, descendants, numbers_in, stat_of

#: How long a process may be stopped, as by SIGSTOP or a debugger, while others wait for it.
STOPPED_SECONDS = 8
#: The most seconds that are counted between two checks. A longer gap means that we were held up too.
_LONGEST_TICK = 1.5
#: The share that is counted of the time in which a process is ready to run but gets no CPU.
_STARVED_SHARE = 0.1
#: With fewer free descriptors than this, the daemon takes no new container. It keeps them to serve reads.
SPARE_DESCRIPTORS = 64


def _stat(pid: int | str) -> Stat:
    try:
        return stat_of(pid)
    except OSError:  # it is gone
        return Stat("", 0, 0, 0)


def is_stopped(pid: int) -> bool:
    return _stat(pid).state in ("T", "t")


def is_runnable(pid: int) -> bool:
    """Return whether one of a process's threads is running or waiting for a CPU."""
    try:
        return any(_stat(f"{pid}/task/{thread}").state == "R" for thread in os.listdir(f"/proc/{pid}/task"))
    except OSError:
        return False


class Patience:
    """A deadline for a process, which leaves out most of the time in which it waits for a CPU.

    The time in which it sleeps, is stopped or computes counts in full. With `family`, it also counts as
    waiting for a CPU while one of its descendants does.
    """

    def __init__(self, pid: int, seconds: float, now: float, *, family: bool = False) -> None:
        self._pid, self._left, self._looked, self._family = pid, seconds, now, family
        self._cpu = _stat(pid).cpu_seconds
        self._stopped = 0.0

    def has_run_out(self, now: float) -> bool:
        """Return whether its time is up, or it has stayed stopped too long. Call about once a second."""
        tick, self._looked = min(now - self._looked, _LONGEST_TICK), now
        previous, self._cpu = self._cpu, _stat(self._pid).cpu_seconds
        self._stopped = self._stopped + tick if is_stopped(self._pid) else 0
        pids = [self._pid, *(descendants(self._pid) if self._family else [])]
        if any(map(is_runnable, pids)):
            tick = min(tick, max(self._cpu - previous, tick * _STARVED_SHARE))
        self._left -= tick
        return self._left < 0 or self._stopped > STOPPED_SECONDS


def lack_of_descriptors(pid: int, role: str) -> str | None:
    """Return a line for `status` if a process is close to its limit of open files."""
    try:
        limit = resource.prlimit(pid, resource.RLIMIT_NOFILE)[0]
        # The size of the descriptor table is quick to read, and is never less than the number in use.
        [used] = numbers_in(pid, "status", "FDSize")
        if limit - used < SPARE_DESCRIPTORS:
            used = len(os.listdir(f"/proc/{pid}/fd"))
    except (ProcessLookupError, FileNotFoundError, PermissionError):
        return None
    except OSError:  # not one descriptor was left for this check, so our own process has run out
        if pid != os.getpid():
            return None
        used = limit
    if limit - used >= SPARE_DESCRIPTORS:
        return None
    return f"the {role} is close to its limit of {limit} descriptors: raise it, as with `prlimit --nofile`"
