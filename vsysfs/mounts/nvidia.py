"""NVIDIA's nodes, which no device event announces: its libraries make them when a program first needs one.

They follow /proc/driver/nvidia/params, as nvidia-modprobe does. With `ModifyDeviceFiles: 1` there, and as
root, they make whichever of nvidiaN, nvidiactl and nvidia-modeset is missing, and so would bring hidden GPUs
back. They make nvidia-uvm and the capabilities' nodes whatever it says.
"""

import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from vsysfs.base import linux
from vsysfs.base.nodes import NVIDIA_CTL_MINOR, NVIDIA_MAJOR, NVIDIA_MODESET_MINOR
from vsysfs.mounts.plan import Plan
from vsysfs.mounts.target import Step, Target, make_node

_DRIVER = "/proc/driver/nvidia"
_MODIFY, _KEEP = "ModifyDeviceFiles: 1\n", "ModifyDeviceFiles: 0\n"
_PARAMS_BYTES = 32 << 10


def observe(plan: Plan) -> str | None:
    """Return the driver's parameters, if they would have the libraries make a hidden node."""
    if not plan["hidden_in_proc"] or NVIDIA_MAJOR not in map(os.major, plan["hidden_nodes"]):
        return None
    path, flags = f"{_DRIVER}/params", os.O_RDONLY | os.O_NONBLOCK
    try:
        with open(linux.openat2(linux.AT_FDCWD, path, flags, linux.RESOLVE_NO_SYMLINKS), "rb") as file:
            params = os.fsdecode(file.read(_PARAMS_BYTES))
    except OSError:
        return None
    return params if _MODIFY in params else None


def _own_nodes(plan: Plan) -> dict[str, int]:
    return {f"nvidia{minor}": minor for minor in plan["nvidia_minors"]} | {"nvidiactl": NVIDIA_CTL_MINOR}


def missing_nodes(params: str, names: Collection[str], plan: Plan) -> Iterator[Step]:
    """Yield steps that make the job's missing nodes, with the owner and mode that the libraries would use.

    `names` are those that /dev already has.
    """
    said = {key: int(value) for key, value in re.findall(r"^DeviceFile(\w+): (\d{1,9})$", params, re.M)}
    mode, uid, gid = said.get("Mode", 0o666) & 0o777, said.get("UID", 0), said.get("GID", 0)
    for name, minor in (_own_nodes(plan) | {"nvidia-modeset": NVIDIA_MODESET_MINOR}).items():
        if name not in names:
            yield MakeNode(f"/dev/{name}", os.makedev(NVIDIA_MAJOR, minor), mode, uid, gid)


def steps(params: str, names: Collection[str], plan: Plan) -> Iterator[Step]:
    """Yield the step that stops the libraries from making nodes, but only once the job has all of its own."""
    if all(name in names for name in _own_nodes(plan)):
        yield CoverParams(params.replace(_MODIFY, _KEEP))


class MakeNode(NamedTuple):
    """Makes a character node, if we may."""

    path: str
    rdev: int
    mode: int
    uid: int
    gid: int

    def apply(self, target: Target) -> None:
        folder, name = os.path.split(self.path)
        with suppress(FileExistsError, PermissionError):
            make_node(target.open(folder), name, stat.S_IFCHR | self.mode, self.rdev, self.uid, self.gid)


class CoverParams(NamedTuple):
    text: str

    def apply(self, target: Target) -> None:
        with target.rebuilt(_DRIVER, {"params"}) as (_, new):
            with open(os.open("params", os.O_WRONLY | os.O_CREAT, 0o444, dir_fd=new), "wb") as file:
                file.write(os.fsencode(self.text))
            linux.set_mount(new, read_only=True)
