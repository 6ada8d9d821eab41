"""Puts real folders back on top of a container's covers, so that the kernel answers there.

The view below a bypass is always right. So one that cannot be made, or that the kernel drops because the
entry below it was invalidated, costs only speed.
"""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from vsysfs.base import linux
from vsysfs.base.protocol import FolderId, Plan
from vsysfs.mounts.our_mounts import is_bypass, is_cover, mount_points
from vsysfs.mounts.target import Target


def _id_of(fd: int) -> FolderId:
    status = os.fstat(fd)
    return [status.st_dev, status.st_ino]


def drop_bypasses(target: Target, sys: str, plan: Plan) -> set[str]:
    """Unmount those that the plan lacks, whose folder is gone, or that a larger cover is about to hide.

    Return the others.
    """
    kept = set()
    in_planned_covers = tuple(f"{sys}/{path}/" for path in plan["served"] or ())
    bypasses = [mount for mount in target.mounts.values() if is_bypass(mount, target.mounts, sys)]
    for mount in bypasses:
        path, cover = mount.point.removeprefix(f"{sys}/"), target.mounts[mount.parent]
        if not is_cover(cover, plan["folder"]):
            if cover.point == mount.point and target.mount_at(mount.point) == mount:
                target.unmount(mount.point)  # or the dead cover could not be replaced
        elif (fd := target.find(mount.point)) is not None and target.mount_of(fd) == mount:
            if plan["bypasses"].get(path) == _id_of(fd) and not cover.point.startswith(in_planned_covers):
                kept.add(path)
            else:
                target.unmount(mount.point)
    if bypasses:
        target.read_mounts()
    return kept


def clone_bypasses(
    target: Target, sys: str, plan: Plan, kept: Collection[str], replayed: Mapping[str, int]
) -> dict[str, int]:
    """Clone the folders that still need a bypass. Each has the flags of the container's own mount."""
    taken = [f"{point}/" for point in mount_points(target.mounts, sys)]  # a bypass would hide these
    wanted = {
        path: id
        for path, id in plan["bypasses"].items()
        if path not in kept and not any(point.startswith(f"/{path}/") for point in taken)
    }
    clones = {path: fd for path, fd in replayed.items() if wanted.get(path) == _id_of(fd)}

    def clone(paths: Iterable[str]) -> None:
        for path in paths:
            with suppress(OSError):
                if _id_of(fd := target.open(f"{sys}/{path}")) == wanted[path]:
                    clones[path] = linux.clone_tree(fd, read_only=_will_be_read_only(f"/sys/{path}", plan))

    if missing := wanted.keys() - clones.keys():
        if any(mount.ours and mount.point.startswith(f"{sys}/") for mount in target.mounts.values()):
            with target.without_covers(sys):
                clone(missing)
        else:
            clone(missing)
    return clones


def _will_be_read_only(path: str, plan: Plan) -> bool:
    return any(os.path.commonpath([path, other]) in (path, other) for other in plan["read_only"])


def put_bypasses(target: Target, sys: str, clones: Mapping[str, int], view_device: int) -> None:
    """Mount each on its folder, if the view serves that: a volume may lie there instead."""
    for path, clone in clones.items():
        with suppress(FileNotFoundError, NotADirectoryError):  # the device has just left
            if os.fstat(fd := target.open(f"{sys}/{path}")).st_dev == view_device:
                linux.move_mount(clone, fd)  # a cover is private, so this spreads nowhere
