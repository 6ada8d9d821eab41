"""Takes the mounts out of the folders that we made below /dev, so that a job can bind such a folder.

`apptainer --contain` binds /dev/infiniband, /dev/dri and their like without the mounts in them. Root then
gets the bare mount points, and a user gets EINVAL.

Root's nodes become plain ones. A user cannot make nodes, so theirs move to a folder in /sys, which every
container that has the view binds whole, and leave links behind.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from vsysfs.base import linux
from vsysfs.mounts.target import Target, bind_into

#: Every machine that can serve a view has the parent, and no runtime masks it.
LINKED_NODES = "/sys/fs/fuse/vsysfs"


def our_folders(target: Target, dev: str) -> Iterator[str]:
    """The folders at or below `dev` that are a tmpfs of ours, outer ones first. Not those in /dev/.pty."""
    target.read_mounts()
    points = {mount.point for mount in target.mounts.values() if mount.ours and mount.kind == "tmpfs"}
    for folder in sorted(points):
        fd = target.find(folder) if f"{folder}/".startswith(f"{dev}/") and "/." not in folder else None
        mount = None if fd is None else target.mount_of(fd)
        if mount and mount.ours and mount.point == folder and os.path.isdir(folder):
            yield folder


def _our_entries(target: Target, dev: str) -> list[str]:
    folders = [folder for folder in our_folders(target, dev) if folder != dev]
    return [f"{folder}/{name}" for folder in folders for name in os.listdir(folder)]


def linked_nodes(target: Target, dev: str) -> dict[str, int]:
    """The device numbers behind the links that `unbind_nodes` has made, by the link's path."""
    return {
        path: os.stat(path).st_rdev
        for path in _our_entries(target, dev)
        if os.path.islink(path) and os.readlink(path).startswith(f"{LINKED_NODES}/")
    }


def unbind_nodes(target: Target, dev: str) -> None:
    for path in _our_entries(target, dev):
        if os.path.islink(path):
            continue
        fd = target.open(path)
        mount, status = target.mount_of(fd), os.fstat(fd)
        if mount is None or mount.point != path:
            continue
        if stat.S_ISCHR(status.st_mode):
            _unbind_node(target, path, status, LINKED_NODES + path.removeprefix(dev))
        elif stat.S_ISDIR(status.st_mode):
            _unbind_links(target, path)


def _unbind_node(target: Target, path: str, status: os.stat_result, new_place: str) -> None:
    new = f"{path}.new"
    try:
        os.mknod(new, status.st_mode, status.st_rdev)
        os.chown(new, status.st_uid, status.st_gid)
    except PermissionError:
        if not _bind_in_sys(target, path, new_place):
            return
        os.symlink(new_place, new)
    bound = linux.clone_tree(target.open(path))
    try:
        target.unmount(path)
        os.rename(new, path)
    except (
        OSError
    ):  # an outer view's mount is locked, or holds the same point; a node that works matters more
        target.put(bound, path)
        os.unlink(new)


def _bind_in_sys(target: Target, path: str, new_place: str) -> bool:
    """Gives a node a second place, below LINKED_NODES. False if this job has no sysfs."""
    if target.find(LINKED_NODES) is None:
        parent, name = os.path.split(LINKED_NODES)
        if target.find(parent) is None:
            return False
        with target.rebuilt(parent, ()) as (_, new):
            os.mkdir(name, 0o755, dir_fd=new)
    folder, name = os.path.split(new_place)
    os.makedirs(folder, 0o755, exist_ok=True)
    with suppress(FileNotFoundError):
        if os.stat(new_place).st_rdev == os.stat(path).st_rdev:
            return True
        target.remove(new_place)
    bind_into(target.open(folder), name, linux.clone_tree(target.open(path)))
    return True


def _unbind_links(target: Target, folder: str) -> None:
    """Replaces a folder that holds nothing but links, as dri/by-path does, by a copy."""
    paths = [f"{folder}/{name}" for name in os.listdir(folder)]
    if all(map(os.path.islink, paths)):
        texts = [os.readlink(path) for path in paths]
        with suppress(OSError):  # an outer view's mount is locked
            target.unmount(folder)
            for path, text in zip(paths, texts, strict=True):
                os.symlink(text, path)
