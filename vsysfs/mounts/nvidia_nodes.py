"""NVIDIA's nodes, which no device event announces: its libraries make them when a program first needs one.

They follow /proc/driver/nvidia/params, as nvidia-modprobe does. With `ModifyDeviceFiles: 1` there, and as
root, they make whichever of nvidiaN, nvidiactl and nvidia-modeset is missing, and so would bring hidden GPUs
back. They make nvidia-uvm and the capabilities' nodes whatever it says.
"""

import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress

from vsysfs.base import linux
from vsysfs.base.nodes import NVIDIA_CTL_MINOR, NVIDIA_MAJOR, NVIDIA_MODESET_MINOR, nvidia_names
from vsysfs.base.protocol import Plan
from vsysfs.mounts.cover_dev import take_out
from vsysfs.mounts.target import Target, bind_into

_DRIVER = "/proc/driver/nvidia"
_MODIFY, _KEEP = b"ModifyDeviceFiles: 1\n", b"ModifyDeviceFiles: 0\n"
_PARAMS_BYTES = 32 << 10


class HostDev:
    """What a job may need from the daemon's /dev. Make it before entering the job's mount namespace."""

    def __init__(self) -> None:
        self._null = os.stat("/dev/null")
        self.clones: dict[str, int] = {}
        for name in nvidia_names():
            with suppress(OSError):
                fd = os.open(f"/dev/{name}", os.O_PATH | os.O_NOFOLLOW)
                if not stat.S_ISLNK(os.fstat(fd).st_mode):
                    self.clones[name] = linux.clone_tree(fd, recursive=True)

    def is_the_jobs(self) -> bool:
        """Whether the job's /dev is this one or our copy of it, and not an image's or a volume."""
        try:
            null = linux.openat2(linux.AT_FDCWD, "/dev/null", os.O_PATH, linux.RESOLVE_NO_SYMLINKS)
        except OSError:
            return False
        return os.path.samestat(os.fstat(null), self._null)


def add_late_nodes(target: Target, plan: Plan, host: HostDev) -> None:
    """Gives a copy of the host's /dev the nodes that the host has gained, and those that root could make."""
    own = _own_nodes(plan) | {"nvidiactl": NVIDIA_CTL_MINOR, "nvidia-modeset": NVIDIA_MODESET_MINOR}
    params = _params_to_cover(plan)
    if params and not all(os.path.lexists(f"/dev/{name}") for name in own):
        take_out(target, "/dev", set(), None, is_dev=True)  # the host's own folder is not ours to add to
    dev = target.open("/dev")
    mount = target.mount_of(dev)
    if not (mount and mount.ours):
        return
    for name, clone in host.clones.items():
        if not os.path.lexists(f"/dev/{name}") and os.fstat(clone).st_rdev not in plan["hidden_nodes"]:
            bind_into(dev, name, clone)
    if params:
        _make_nodes(dev, own, params)


def _make_nodes(dev: int, minors: Mapping[str, int], params: bytes) -> None:
    """With the owner and the mode that the libraries would give them."""
    said = {key: int(value) for key, value in re.findall(rb"^DeviceFile(\w+): (\d{1,9})$", params, re.M)}
    mode = stat.S_IFCHR | said.get(b"Mode", 0o666) & 0o777
    for name, minor in minors.items():
        with suppress(FileExistsError, PermissionError):
            os.mknod(name, mode, os.makedev(NVIDIA_MAJOR, minor), dir_fd=dev)
            os.chown(name, said.get(b"UID", 0), said.get(b"GID", 0), dir_fd=dev, follow_symlinks=False)


def keep_nodes_hidden(target: Target, plan: Plan) -> None:
    """Tells the libraries to make no node, unless the job has yet to make one of its own."""
    needed = [*_own_nodes(plan), "nvidiactl"]
    params = _params_to_cover(plan)
    if params and all(os.path.lexists(f"/dev/{name}") for name in needed):
        with target.rebuilt(_DRIVER, {"params"}) as (_, new):
            with open(os.open("params", os.O_WRONLY | os.O_CREAT, 0o444, dir_fd=new), "wb") as file:
                file.write(params.replace(_MODIFY, _KEEP))
            linux.set_mount(new, read_only=True)


def _own_nodes(plan: Plan) -> dict[str, int]:
    return {f"nvidia{minor}": minor for minor in plan["nvidia_minors"]}


def _params_to_cover(plan: Plan) -> bytes | None:
    """The driver's parameters, if they would have the libraries make a hidden node."""
    if not plan["hidden_in_proc"] or NVIDIA_MAJOR not in map(os.major, plan["hidden_nodes"]):
        return None
    path, flags = f"{_DRIVER}/params", os.O_RDONLY | os.O_NONBLOCK
    try:
        with open(linux.openat2(linux.AT_FDCWD, path, flags, linux.RESOLVE_NO_SYMLINKS), "rb") as file:
            params = file.read(_PARAMS_BYTES)
    except OSError:
        return None
    return params if _MODIFY in params else None
