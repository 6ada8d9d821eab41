"""The user namespace of `vsysfs run` without root.

Processes in different user namespaces cannot use process_vm_readv or /proc/PID/fd on each other, and MPI and
UCX need both. So all of a user's runs on a node share one, just as they would share the host's without
vsysfs.
"""

import fcntl
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from vsysfs.base import linux
from vsysfs.base.channel import in_child
from vsysfs.base.errors import Failure
from vsysfs.base.processes import namespace

_LOCK_SECONDS = 120


def _create() -> Sequence[int]:
    uid, gid = os.geteuid(), os.getegid()
    linux.unshare(linux.CLONE_NEWUSER)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        Path("/proc/self", name).write_text(text)
    linux.unshare(linux.CLONE_NEWNS)  # test it: AppArmor may allow the namespace but refuse its use
    return [os.open("/proc/self/ns/user", os.O_RDONLY)]


def _still_held(line: str) -> bool:
    path, _, name = line.partition(" ")
    with suppress(OSError):
        return os.readlink(path) == name
    return False


def _lock(holders: IO[str]) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(holders, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.01)
    raise Failure(
        f"another `vsysfs run` has held {holders.name} for {_LOCK_SECONDS} s: continue it, or end it"
    )


def shared_user_namespace(folder: Path) -> int:
    """Return a descriptor of the user namespace that this user's runs share, and make it if there is none.

    The caller must keep the descriptor open under this number, because later runs find the namespace by it.
    """
    with open(folder / f"userns-{namespace('self', 'user')}-{os.getegid()}", "a+") as holders:
        _lock(holders)
        holders.seek(0)
        lines = list(filter(_still_held, holders.read().splitlines()))
        fd = None
        for line in lines:
            with suppress(OSError):
                fd = os.open(line.partition(" ")[0], os.O_RDONLY)
                break
        if fd is None:
            try:
                [fd] = in_child(_create)
            except Failure as error:
                raise Failure(
                    f"cannot make a user namespace ({error}): run as root, or have root set the sysctl"
                    " user.max_user_namespaces above 0 and, on Ubuntu,"
                    " kernel.apparmor_restrict_unprivileged_userns=0"
                ) from None
        path = f"/proc/{os.getpid()}/fd/{fd}"
        holders.truncate(0)
        holders.write("".join(f"{line}\n" for line in [*lines, f"{path} {os.readlink(path)}"]))
    return fd
