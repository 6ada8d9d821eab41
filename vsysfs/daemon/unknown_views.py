"""Makes stand-ins for damaged or lost records, from what the mount tables still say of their views."""

import errno
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from vsysfs.base.mountinfo import FUSE_TYPE, read_mounts
from vsysfs.daemon.record import Outcome, Record, SavedView, folder_mark
from vsysfs.daemon.users import User, find_users
from vsysfs.mounts.our_mounts import shows_view
from vsysfs.policy.assignment import Assignment

#: What runtimes mask in the folders that a view covers.
_USUAL_MASKS = ("/sys/dev/block", "/sys/devices/virtual/powercap")


def with_damaged_record(key: str, damage: str) -> Record | None:
    """Return a stand-in record whose view shows no device, or None if no process has the view any more."""
    users = find_users([key]).get(key)
    return _stand_in(key, users[0], "attached", damage) if users else None


def find_stranded(runtime_dir: str, known: Collection[str]) -> list[Record]:
    """Return a record for each dead view of this runtime folder whose key is not `known`.

    Nothing says which devices such a view had, so a daemon can only report it, and `detach` only uncover it.
    This blocks if the view's daemon is alive after all, and does not answer.
    """
    found = []
    for key, users in find_users([f"-{folder_mark(runtime_dir)}"]).items():
        with suppress(OSError):  # it has exited
            pid = users[0].process.pid
            if key not in known and _is_dead(pid, key):
                name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
                reason = (
                    f"process {pid} ({name}) has the view of a daemon that died and whose runtime folder was"
                    " lost, so its /sys does not answer; restart its container, or run `vsysfs detach --all`"
                )
                found.append(_stand_in(key, users[0], "stranded", reason))
    return found


def _stand_in(key: str, user: User, outcome: Outcome, reason: str) -> Record:
    is_container = False
    with suppress(OSError):  # only a runtime masks files with the null device
        is_container = any(m.root == "/null" for m in read_mounts(f"/proc/{user.process.pid}/mountinfo"))
    view = SavedView(
        Assignment(peermem="never"),
        mounted=True,
        namespace=user.namespace,
        masked=_USUAL_MASKS if is_container else (),
        renumbered=not is_container,  # it may be a Slurm step
        is_unknown=True,
    )
    return Record(key, f"pid-{user.process.pid}", outcome, user.process, reason=reason, view=view)


def _is_dead(pid: int, key: str) -> bool:
    mounts = read_mounts(f"/proc/{pid}/mountinfo")
    covers = [m.point for m in mounts if m.kind == FUSE_TYPE and m.root.startswith(f"/{key}/")]
    # Try every cover, because some may have a bypass or a volume on top, which still answers.
    return shows_view(mounts, key) and any(_has_no_daemon(f"/proc/{pid}/root{point}") for point in covers)


def _has_no_daemon(path: str) -> bool:
    try:
        os.statvfs(path)
    except OSError as error:
        return error.errno in (errno.ENOTCONN, errno.ECONNABORTED)
    return False
