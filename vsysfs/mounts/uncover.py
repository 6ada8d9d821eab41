"""Gives a running container the real /sys, /proc and /dev again. It goes by the mount table alone.

To unmount a cover would fail the reads that are passing through it: their `..` would lead nowhere. So the
real folder is first mounted on top, in one step, and a cover goes only once nothing uses it.
"""

import os
import stat
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from vsysfs.base import linux
from vsysfs.base.linux import closing_fd
from vsysfs.base.mountinfo import FUSE_TYPE, Mount
from vsysfs.mounts.target import Target

_RETRY_SECONDS = 0.01


def lay_real_folders_on_top(
    target: Target, masks: Collection[str], *, served: bool, with_gpus: bool
) -> int | None:
    """Return the /sys that is left below, if it had covers.

    Unless `served`, no path may enter a cover. Unless `with_gpus`, hidden GPUs stay out of /dev and /proc.
    """
    sys = target.kernel_fs("sysfs", "/sys")
    old_sys = None if sys is None else target.open(sys)
    covered = None
    for folder in _changed_folders(target, sys, ("/dev", "/proc") if with_gpus else ("/dev/infiniband",)):
        added = _clone_added_mounts(target, folder, served=served)
        with target.rehearsal():
            if not _unmount_ours(target, folder) or _was_made_by_us(folder):
                continue
            for point, clone in added.items():
                if (real := target.find(point)) is not None and not _is_same(real, clone):
                    linux.move_mount(clone, real)
            apply_masks(target, target.open(folder), folder, masks)
            whole = linux.clone_tree(target.open(folder), recursive=True)
        target.put(whole, folder)
        covered = old_sys if folder == sys else covered
    return covered


def remove_covers(target: Target, old_sys: int, masks: Collection[str], patience: float | None) -> bool:
    """Unmount the covers on `old_sys` as each falls idle. Return whether all did so in `patience` seconds.

    With None the daemon is dead, so that there is no read to wait for.
    """
    sys = target.mount_of(old_sys)
    assert sys is not None
    deadline = time.monotonic() + (patience or 0)
    while True:
        ours = _ours_within(target.mounts, sys)
        doomed = ours if patience is None else [m for top in ours for m in _tree(target.mounts, top)]
        # A stack is undone from its top, and a mount with others on it is busy.
        for mount in [mount for mount in doomed if _is_next(mount, doomed, lazily=patience is None)]:
            above, name = os.path.split(mount.point)
            with suppress(OSError), closing_fd(_open_below(old_sys, sys.point, above)) as parent:
                os.fchdir(parent)
                linux.umount(name, linux.MNT_DETACH if patience is None else 0)
                # The view stood in for the masks, and a process may still have a folder of this /sys open.
                if mount.parent == sys.id:
                    apply_masks(target, old_sys, sys.point, [m for m in masks if _within(m, mount.point)])
        os.chdir("/")
        before = target.mounts.keys()
        target.read_mounts()
        if not _ours_within(target.mounts, sys):
            return True
        if before <= target.mounts.keys():
            if time.monotonic() > deadline:
                return False
            time.sleep(_RETRY_SECONDS)


def _is_next(mount: Mount, doomed: Collection[Mount], *, lazily: bool) -> bool:
    if lazily:
        return not any(mount.point.startswith(f"{other.point}/") for other in doomed)
    return not any(other.parent == mount.id for other in doomed)


def _changed_folders(target: Target, sys: str | None, areas: Collection[str]) -> list[str]:
    """All of /sys, and within `areas` the outermost folders that show a tmpfs of ours."""
    folders = [sys] if sys else []
    areas = [target.real(area) or area for area in areas]
    for point in sorted({mount.point for mount in target.mounts.values() if mount.ours}):
        if _within(point, *areas) and not _within(point, *folders):
            top = target.mount_at(point)
            if top and top.ours and top.point == point and top.kind == "tmpfs" and os.path.isdir(point):
                folders.append(point)
    return folders


def _was_made_by_us(folder: str) -> bool:
    """Whether the real folder is just a mount point. Ours then stays: the job may be using its nodes."""
    return folder.endswith("/infiniband") and not os.listdir(folder)


def _clone_added_mounts(target: Target, folder: str, *, served: bool) -> dict[str, int]:
    """Clone what lies on our mounts in a folder, since the runtime or the job may have put it there."""
    clones = {}
    for mount in list(target.mounts.values()):
        under = target.mounts.get(mount.parent)
        if mount.ours or not (under and under.ours and mount.point.startswith(f"{folder}/")):
            continue
        is_real_folder = mount.root.endswith((mount.point.removeprefix(folder), "//deleted"))
        if not is_real_folder and (served or under.kind != FUSE_TYPE):
            with suppress(OSError):
                if target.mount_at(mount.point) == mount:
                    clones[mount.point] = linux.clone_tree(target.open(mount.point), recursive=True)
    return dict(sorted(clones.items()))


def _is_same(one: int, other: int) -> bool:
    a, b = os.fstat(one), os.fstat(other)
    return os.path.samestat(a, b) or (stat.S_ISCHR(a.st_mode) and a.st_rdev == b.st_rdev)


def _unmount_ours(target: Target, folder: str) -> bool:
    """Unmount our mounts at and below a folder, with all that is on them. Return whether there was one."""
    ours = {mount.id: mount for mount in _our_mounts(target.mounts) if _within(mount.point, folder)}
    found = False
    for point in sorted({mount.point for mount in ours.values()}):  # so that no path leads through a cover
        with suppress(OSError):  # an outer view's mount is locked
            while not ours.keys().isdisjoint(_stack_at(target, point)):
                target.unmount(point)
                found = True
    return found


def _stack_at(target: Target, point: str) -> Iterator[int]:
    mount = target.mount_at(point)
    while mount and mount.point == point:
        yield mount.id
        mount = target.mounts.get(mount.parent)


def _our_mounts(mounts: Mapping[int, Mount]) -> list[Mount]:
    """With a replayed host, these include its top folders, which were bound in from beside its devices/."""
    replayed = {
        (mount.device, mount.root.removesuffix("/devices"))
        for mount in mounts.values()
        if mount.point == "/sys/devices" and mount.kind != "sysfs" and mount.root.endswith("/sys/devices")
    }
    return [
        mount
        for mount in mounts.values()
        if mount.ours
        or (
            os.path.dirname(mount.point) == "/sys" and (mount.device, os.path.dirname(mount.root)) in replayed
        )
    ]


def _ours_within(mounts: Mapping[int, Mount], sys: Mount) -> list[Mount]:
    """Our mounts on one sysfs, and not on the one that lies on top of it."""
    own = [
        m
        for top in mounts.values()
        if top.parent == sys.id and top.point != sys.point
        for m in _tree(mounts, top)
    ]
    ours = _our_mounts(mounts)
    return [mount for mount in own if mount in ours]


def _tree(mounts: Mapping[int, Mount], top: Mount) -> Iterator[Mount]:
    yield top
    for mount in mounts.values():
        if mount.parent == top.id != mount.id:
            yield from _tree(mounts, mount)


def apply_masks(target: Target, root: int, folder: str, masks: Collection[str]) -> None:
    """Mask as runtimes do those of `masks` that lie in `folder`, which is open as `root`."""
    for path in sorted(mask for mask in masks if _within(mask, folder)):
        try:
            fd = _open_below(root, folder, path)
        except OSError:
            continue
        with closing_fd(fd):
            mount = target.mount_of(fd)
            if mount and mount.point == path and mount.kind not in ("sysfs", "proc"):
                continue
            if stat.S_ISDIR(os.fstat(fd).st_mode):
                mask = linux.new_tmpfs(source="tmpfs")
                linux.set_mount(mask, read_only=True)
            else:
                mask = linux.clone_tree(target.open("/dev/null"))
            linux.move_mount(mask, fd)


def _open_below(root: int, folder: str, path: str) -> int:
    """Open a path in `folder` by way of `root`, which another mount may hide."""
    return linux.openat2(
        root,
        path.removeprefix(folder).lstrip("/"),
        os.O_PATH,
        linux.RESOLVE_NO_MAGICLINKS | linux.RESOLVE_BENEATH,
    )


def _within(path: str, *folders: str) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)
