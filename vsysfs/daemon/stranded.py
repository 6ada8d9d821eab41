"""Finds containers that have the view of a dead daemon whose runtime folder was lost.

Nothing says which devices they had, so a new daemon can only report them, and `detach` only uncover them.
"""

import errno
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import trio

from vsysfs.base.mountinfo import FUSE_TYPE, read_mounts
from vsysfs.base.processes import mount_namespace, start_time
from vsysfs.daemon.problems import Faults

log = logging.getLogger(__name__)

_COVER = re.compile(r"/(\d+-[0-9a-f]+)/sys/")


async def report(faults: Faults, is_known: Callable[[int, str], bool]) -> None:
    """Note each as a problem. `is_known` takes a mount namespace and a view's folder."""
    found = await trio.to_thread.run_sync(find_stranded, is_known, abandon_on_cancel=True)
    for problem in found.values():
        log.error("%s", problem)
    if found:
        faults.saved.stranded = found
        faults.save()


def forget_ended(faults: Faults) -> None:
    running = {key: problem for key, problem in faults.saved.stranded.items() if _is_still_stranded(key)}
    if running != faults.saved.stranded:
        faults.saved.stranded = running
        faults.save()


def _key(pid: int) -> str:
    return f"{pid}-{start_time(pid)}"


def _is_still_stranded(key: str) -> bool:
    try:
        pid = int(key.partition("-")[0])
        # It may have been detached since. A zombie has no mounts.
        return _key(pid) == key and any(m.kind == FUSE_TYPE for m in read_mounts(f"/proc/{pid}/mountinfo"))
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ESRCH, errno.EINVAL)


def find_stranded(is_known: Callable[[int, str], bool]) -> dict[str, str]:
    """Return the problem of each, by its lowest pid and that process's start time, as in "12-3456"."""
    pids = sorted((int(name) for name in os.listdir("/proc") if name.isdecimal()), reverse=True)
    lowest_pids = {mount_namespace(pid): pid for pid in pids}
    found = {}
    for namespace, pid in lowest_pids.items():
        with suppress(OSError):  # it has exited
            if namespace is not None and _has_dead_view(pid, namespace, is_known):
                name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
                found[_key(pid)] = (
                    f"process {pid} ({name}) has the view of a daemon that died and whose runtime folder was"
                    " lost, so its /sys does not answer; restart its container, or run `vsysfs detach --all`"
                )
    return found


def _has_dead_view(pid: int, namespace: int, is_known: Callable[[int, str], bool]) -> bool:
    """Whether the newest view in a process's /sys is a dead daemon's."""
    covers = [
        (match[1], mount.point)
        for mount in read_mounts(f"/proc/{pid}/mountinfo")
        if mount.kind == FUSE_TYPE and mount.point.startswith("/sys/") and (match := _COVER.match(mount.root))
    ]
    if not covers or is_known(namespace, newest := covers[-1][0]):
        return False
    # One cover will not do: it may have a bypass or a volume on top, which still answers.
    return any(_is_dead(f"/proc/{pid}/root{point}") for folder, point in covers if folder == newest)


def _is_dead(path: str) -> bool:
    try:
        os.statvfs(path)
    except OSError as error:
        return error.errno in (errno.ENOTCONN, errno.ECONNABORTED)
    return False
