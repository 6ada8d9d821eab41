"""Tells, from a mount table alone, which mounts in a container's /sys vsysfs made.

- A *cover* shows a folder of a view. Its type is `fuse.vsysfs`, and its root begins with the view's folder.
- A *bypass* shows a real folder in its own place, on top of a cover. It goes when that is unmounted.
- A tmpfs whose source is `vsysfs` stands for an empty folder, or for one that had to be rebuilt.
- With a replayed host, its top folders are bound in first.
"""

from collections.abc import Mapping

from vsysfs.base.mountinfo import FUSE_TYPE, Mount


def is_cover(mount: Mount, folder: str | None) -> bool:
    """Whether a mount shows a part of the view with this folder."""
    return mount.kind == FUSE_TYPE and mount.root.startswith(f"/{folder}/")


def is_bypass(mount: Mount, mounts: Mapping[int, Mount], sys: str) -> bool:
    """A volume that was put back on top of a cover can look the same, but its original still lies below."""

    def is_on_cover(other: Mount) -> bool:
        return other.parent in mounts and mounts[other.parent].kind == FUSE_TYPE

    if mount.ours or not is_on_cover(mount) or not _is_in_its_own_place(mount, sys):
        return False
    return all(other.ours or is_on_cover(other) for other in mounts.values() if other.point == mount.point)


def is_in_rebuilt_folder(mount: Mount, mounts: Mapping[int, Mount]) -> bool:
    """Whether it only binds a real folder into one of our tmpfs. A volume's original would lie below."""

    def is_on_our_tmpfs(other: Mount) -> bool:
        parent = mounts.get(other.parent)
        return parent is not None and parent.ours and parent.kind != FUSE_TYPE

    twins = (other for other in mounts.values() if other.point == mount.point and not other.ours)
    return not mount.ours and all(map(is_on_our_tmpfs, twins))


def mount_points(mounts: Mapping[int, Mount], sys: str) -> list[str]:
    """Where there is any mount but a cover or a bypass, each without `sys` at its start."""
    return [
        mount.point.removeprefix(sys)
        for mount in mounts.values()
        if mount.point.startswith(f"{sys}/") and mount.kind != FUSE_TYPE and not is_bypass(mount, mounts, sys)
    ]


def is_replayed(mount: Mount, sys: str) -> bool:
    is_top = mount.point.rpartition("/")[0] == sys
    return is_top and mount.kind != "sysfs" and not mount.ours and _is_in_its_own_place(mount, sys)


def has_lost_its_folder(mount: Mount) -> bool:
    return mount.root.endswith("//deleted")


def _is_in_its_own_place(mount: Mount, sys: str) -> bool:
    return mount.root.removesuffix("//deleted").endswith(mount.point.removeprefix(sys))
