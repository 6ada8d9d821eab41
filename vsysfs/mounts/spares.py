"""Lets a job start rootless containers although parts of its /proc are covered.

The kernel gives a user namespace a new procfs only if some procfs of its mount namespace has nothing on it.
That one need not be within the job's reach.
"""

import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

from vsysfs.base import linux
from vsysfs.mounts.plan import Plan
from vsysfs.mounts.target import Step, Target, bind_into


def steps(proc: str, names: Collection[str], plan: Plan) -> Iterator[Step]:
    if plan["spare_proc"] and any(plan["hidden_in_proc"].values()) and ".proc" not in names:
        yield KeepSpareProc(proc)


class KeepSpareProc(NamedTuple):
    """Binds the bare procfs into a folder that only root may enter."""

    proc: str

    def apply(self, target: Target) -> None:
        os.mkdir("/dev/.proc", 0o700)
        bind_into(target.open("/dev/.proc"), "proc", linux.clone_tree(target.open(self.proc)))
