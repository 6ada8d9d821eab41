"""Lets a job start rootless containers although parts of its /proc are covered.

The kernel gives a user namespace a new procfs only if some procfs of its mount namespace has nothing on it.
That one need not be within the job's reach.
"""

import os

from vsysfs.base import linux
from vsysfs.mounts.cover_dev import take_out
from vsysfs.mounts.target import Target, bind_into

_FOLDER = "/dev/.proc"


def keep_spare_proc(target: Target) -> None:
    """Bind the bare procfs into a folder that only root may enter."""
    proc = target.kernel_fs("proc", "/proc")
    if proc is None or target.find(_FOLDER) is not None:
        return
    take_out(target, "/dev", set(), None, is_dev=True)  # the host's own folder is not ours to add to
    os.mkdir(_FOLDER, 0o700)
    bind_into(target.open(_FOLDER), "proc", linux.clone_tree(target.open(proc)))
