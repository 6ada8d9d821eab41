"""Takes hidden devices out of a job's /proc."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from vsysfs.base import linux
from vsysfs.mounts.plan import Plan
from vsysfs.mounts.target import Step, Target, bind_into

#: A GPU has this file if its memory is a NUMA node, as on Grace and POWER. The node stays when the GPU is
#: hidden, and without the file hwloc takes it for ordinary memory.
_NUMA_STATUS = "numa_status"


class ProcFound(NamedTuple):
    path: str
    #: The names in each folder that the plan hides or hides something in. Keys are relative to /proc.
    names: dict[str, list[str]]


def observe(target: Target, plan: Plan) -> ProcFound | None:
    if (proc := target.kernel_fs("proc", "/proc")) is None:
        return None
    names = {}
    for folder, hidden in plan["hidden_in_proc"].items():
        for path in (folder, *(f"{folder}/{name}" for name in hidden or ())):
            with suppress(FileNotFoundError, NotADirectoryError):
                names[path] = target.names(f"{proc}/{path}")
    return ProcFound(proc, names)


def steps(found: ProcFound, plan: Plan) -> Iterator[Step]:
    for folder, hidden in plan["hidden_in_proc"].items():
        if hidden is None and found.names.get(folder):
            yield Empty(f"{found.path}/{folder}")
        elif hidden and any(
            found.names.get(f"{folder}/{n}", [_NUMA_STATUS]) != [_NUMA_STATUS] for n in hidden
        ):
            yield HideDevices(f"{found.path}/{folder}", tuple(hidden))


class Empty(NamedTuple):
    folder: str

    def apply(self, target: Target) -> None:
        target.put(target.new_tmpfs(read_only=True), self.folder)


class HideDevices(NamedTuple):
    """Takes devices out of a driver's folder, all but their `numa_status`."""

    folder: str
    addresses: tuple[str, ...]

    def apply(self, target: Target) -> None:
        files = {
            address: target.find(f"{self.folder}/{address}/{_NUMA_STATUS}") for address in self.addresses
        }
        kept = {address: linux.clone_tree(fd) for address, fd in files.items() if fd is not None}
        with target.rebuilt(self.folder, self.addresses) as (_, new):
            for address, clone in kept.items():
                os.mkdir(address, 0o755, dir_fd=new)
                bind_into(os.open(address, os.O_PATH, dir_fd=new), _NUMA_STATUS, clone)
            linux.set_mount(new, read_only=True)
