"""Detaches the mount namespaces that a job has made from its own, as Apptainer and enroot do.

Each has copies of the covers. They may be locked, and lie anywhere. So each gets the real folder on top.
"""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress

from vsysfs.base import linux
from vsysfs.base.control import namespace
from vsysfs.base.mountinfo import FUSE_TYPE, Mount, read_mounts
from vsysfs.mounts.target import Target
from vsysfs.mounts.uncover import apply_masks


def find_inner_processes(pid: int, view_folders: Collection[str]) -> list[int]:
    """Return a process of each mount namespace, but that of `pid`, that shows one of these views."""
    seen, found = {namespace(pid, "mnt")}, []
    for other in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            if (number := namespace(other, "mnt")) not in seen:
                seen.add(number)
                mounts = {mount.id: mount for mount in read_mounts(f"/proc/{other}/mountinfo")}
                found += [int(other)] if _covers(mounts, view_folders) else []
    return found


def lay_real_folders_on_copies(
    outer: Target, inner: Target, view_folders: Collection[str], masks: Collection[str]
) -> None:
    """Mount on each cover in `inner` the same folder of `outer`, which has been detached, with `masks`."""
    inner.enter()
    covers = _covers(inner.mounts, view_folders)
    outer.enter()
    sys, clones = outer.kernel_fs("sysfs", "/sys"), {}
    for cover in covers if sys else ():
        with suppress(FileNotFoundError):  # only the view has this folder
            real = outer.open(f"{sys}/{cover.root.split('/', 3)[3]}")
            clones[cover.point] = linux.clone_tree(real, recursive=True, read_only=True)
    inner.enter()
    # devices/ comes first, because the links in all other folders lead there.
    for point in sorted(clones, key=lambda point: "/devices/" not in f"{point}/"):
        with inner.rehearsal():
            linux.move_mount(clones[point], inner.open(point))
            apply_masks(inner, inner.open(point), point, masks)
            masked = linux.clone_tree(inner.open(point), recursive=True)
        inner.put(masked, point)


def _covers(mounts: Mapping[int, Mount], view_folders: Collection[str]) -> list[Mount]:
    """Return the outermost covers of these views that no other mount hides."""
    roots = tuple(f"/{folder}/sys/" for folder in view_folders)
    covers = [m for m in mounts.values() if m.kind == FUSE_TYPE and m.root.startswith(roots)]
    return [
        cover
        for cover in covers
        if not any(cover.point.startswith(f"{other.point}/") for other in covers)
        and not _is_hidden(cover, mounts)
    ]


def _is_hidden(mount: Mount, mounts: Mapping[int, Mount]) -> bool:
    """Whether another mount is stacked on it, or on the one that holds it."""
    bases = {mount.id: mount.point}
    if (parent := mounts.get(mount.parent)) and parent.point != mount.point:
        bases[parent.id] = parent.point
    return any(
        bases.get(other.parent) == other.point and other.id != other.parent for other in mounts.values()
    )
