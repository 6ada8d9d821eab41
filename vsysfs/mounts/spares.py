"""Lets a job start containers of its own although parts of its /sys and /proc are covered.

The kernel gives a user namespace a new sysfs or procfs only if its mount namespace has one with nothing on
it. That one need not be within reach, so we keep a spare where no path leads. A job that had no such
filesystem before its view, as under a runtime's masks, gets no spare, or it could get past those masks.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from vsysfs.base import linux
from vsysfs.mounts.our_mounts import SPARES_SOURCE, Table, view_of, within
from vsysfs.mounts.plan import Plan
from vsysfs.mounts.target import Step, Target, bind_into, clone_alone

#: The spares lie under this folder of /sys, which every machine that can serve a view has.
_HIDING_PLACE = "fs/fuse"
#: Their mount point is named after the real folder in it, as `df` looks up each path of the mount table.
_NAME = "connections"
#: The folders that the kernel keeps empty for others to be mounted on. A mount there does not count.
_MOUNT_POINTS = {
    "sysfs": (
        *(
            f"fs/{name}"
            for name in ("bpf", "cgroup", "fuse/connections", "pstore", "resctrl", "selinux", "smackfs")
        ),
        *(f"kernel/{name}" for name in ("config", "debug", "security", "tracing")),
        *("firmware/efi/efivars", "hypervisor/s390"),
    ),
    "proc": ("fs/nfsd", "openprom", "sys/fs/binfmt_misc", "xen"),
}
#: The kernel compares these flags of a new sysfs with the spare's.
_FLAGS = os.ST_RDONLY | os.ST_NOATIME | os.ST_NODIRATIME | os.ST_RELATIME


def steps(table: Table, sys: str, proc: str | None, plan: Plan) -> Iterator[Step]:
    place = f"{sys}/{_HIDING_PLACE}"
    wanted: dict[str, str] = {}
    # A runtime masks paths, and makes them read-only, only after its hooks have run.
    coming = [
        *plan["mount_points"],
        *(path.removeprefix("/sys/") for path in plan["read_only"] if path != "/sys"),
    ]
    if proc and plan["spare_proc"] and (any(plan["hidden_in_proc"].values()) or plan.get("replayed_driver")):
        # What is mounted on /proc for a replayed host stands for its drivers' own folders.
        may_have = plan["replayed_tops"] or _was_bare(table, "proc", proc, plan["folder"])
        wanted |= {"proc": proc} if may_have else {}
    is_covered = plan["served"] or plan["replayed_tops"] or wanted  # to hide a spare covers a part of it too
    if is_covered and _was_bare(table, "sysfs", sys, plan["folder"], coming):
        wanted["sysfs"] = sys
    kept = {mount.kind for mount in table.at(f"{place}/{_NAME}") if mount.root == "/"}
    if missing := {kind: path for kind, path in wanted.items() if kind not in kept}:
        yield KeepSpares(place, missing, read_only_sysfs="/sys" in plan["read_only"])


def _was_bare(table: Table, kind: str, point: str, folder: str, coming: Iterable[str] = ()) -> bool:
    """Return whether the kernel would count a filesystem as having nothing mounted on it, apart from ours."""
    base = table.top(point)
    if base is None or (base.kind, base.root) != (kind, "/"):
        return False
    others = [
        mount.point.removeprefix(f"{point}/")
        for mount in table.mounts
        if mount.parent == base.id and view_of(mount) != folder and not table.is_replayed(mount)
        if mount.source not in ("vsysfs", f"vsysfs:{folder}", SPARES_SOURCE) or view_of(mount)
    ]
    return all(within(path, *_MOUNT_POINTS[kind]) for path in (*others, *coming))


class KeepSpares(NamedTuple):
    """Mounts a tmpfs with each spare on a folder, and on top of those what the folder showed before.

    It never fails: a job that cannot start containers is better than one that cannot start.
    """

    place: str
    originals: dict[str, str]  # by the type of filesystem
    read_only_sysfs: bool

    def apply(self, target: Target) -> None:
        with suppress(OSError):
            spares = {kind: self._spare(target, kind, path) for kind, path in self.originals.items()}
            if self.read_only_sysfs and "sysfs" in spares:
                linux.set_mount(spares["sysfs"], read_only=True)
            lid = linux.clone_tree(target.open(self.place), recursive=True, read_only=self.read_only_sysfs)
            holders = [target.new_tmpfs(source=SPARES_SOURCE) for _ in spares]
            with target.workshop(holders[0]):
                for holder, spare, above in zip(holders, spares.values(), [*holders[1:], lid], strict=True):
                    bind_into(holder, _NAME, spare)
                    linux.move_mount(above, holder)
                whole = linux.clone_tree(holders[0], recursive=True)
            target.put(whole, self.place)

    def _spare(self, target: Target, kind: str, path: str) -> int:
        """Return a clone, or a new sysfs if the clone would have the mounts that are locked to the old one.

        Programs look for their cgroup in the mount table, and could pick a copy that no path reaches.
        """
        if (clone := clone_alone(target.open(path))) is not None:
            return clone
        if kind == "sysfs" and not self.read_only_sysfs:
            with suppress(OSError):
                linux.unshare(linux.CLONE_NEWNET)  # a user may mount only the sysfs of their own network
                new = linux.new_mount("sysfs", {"source": "sysfs"})
                if not (os.fstatvfs(new).f_flag ^ os.statvfs(path).f_flag) & _FLAGS:
                    return new
        return target.uncovered(path)
