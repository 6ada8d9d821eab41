"""Ends the pause process that rootless Podman has left in a Slurm step.

That process keeps the namespaces of a user's first `podman` command, and each later one joins them. So later
jobs would get the view of a step that has ended. Slurm kills it too, unless systemd has adopted it, or Slurm
tracks processes without cgroups. Podman then simply starts another.
"""

import os
import signal
from contextlib import suppress
from pathlib import Path

import trio

from vsysfs.base.linux import closing_fd
from vsysfs.base.mountinfo import FUSE_TYPE, read_mounts
from vsysfs.base.pidfd import pidfd_open, pidfd_send_signal

#: By the process's name: its command line, where the name alone would also fit a container's init.
_PAUSES = {b"podman pause\n": None, b"catatonit\n": b"catatonit\0-P\0"}
#: Reading a user's process can block, and must not use up the threads that new steps need.
_THREADS = trio.CapacityLimiter(2)


async def end_pause_processes(view_folder: str) -> None:
    """Kill those that have this view mounted."""
    await trio.to_thread.run_sync(_end, view_folder, limiter=_THREADS, abandon_on_cancel=True)


def _end(view_folder: str) -> None:
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            if _is_pause(pid, view_folder):
                with closing_fd(pidfd_open(int(pid))) as pidfd:
                    if _is_pause(pid, view_folder):
                        pidfd_send_signal(pidfd, signal.SIGKILL)


def _is_pause(pid: str, view_folder: str) -> bool:
    """The command line comes last, because only reading that waits for the process."""
    name = Path(f"/proc/{pid}/comm").read_bytes()
    if name not in _PAUSES or not _has_view(pid, view_folder):
        return False
    return _PAUSES[name] is None or _PAUSES[name] == Path(f"/proc/{pid}/cmdline").read_bytes()


def _has_view(pid: str, folder: str) -> bool:
    mounts = read_mounts(f"/proc/{pid}/mountinfo")
    return any(mount.kind == FUSE_TYPE and mount.root.startswith(f"/{folder}/") for mount in mounts)
