"""Finds device nodes in a container. A node is identified by its device number, never by its name."""

import os
import stat
from collections.abc import Iterator

from vsysfs.base import linux

_DEPTH = 3
_NO_DEVICES = frozenset({"pts", "shm", "mqueue", "hugepages"})
_MAX_NAMES = 20_000  # the most that we read of one folder, because a job can fill its volumes with any number
NVIDIA_MAJOR, NVIDIA_MODESET_MINOR, NVIDIA_CTL_MINOR = 195, 254, 255
_FIXED_MAJORS = {"nvidia": NVIDIA_MAJOR, "infiniband_verbs": 231, "drm": 226, "accel": 261}
#: A node as a file: its path, device number, permission bits, user and group.
NodeFile = tuple[str, int, int, int, int]


def is_device_number(major: int, minor: int) -> bool:
    return 0 <= major < 1 << 12 and 0 <= minor < 1 << 20


def open_in(root: int, path: str, flags: int = os.O_PATH) -> int:
    """Open a path as a process with this root folder would.

    Links such as /proc/PID/root are not followed, because they can lead out of the root.
    """
    for _ in range(100):
        try:
            return linux.openat2(root, path, flags, linux.RESOLVE_IN_ROOT | linux.RESOLVE_NO_MAGICLINKS)
        except BlockingIOError:  # a mount or a rename elsewhere on the machine crossed a ".."
            continue
    raise TimeoutError(f"{path} keeps changing")


def find_nodes(root: int, path: str, depth: int = _DEPTH) -> Iterator[tuple[str, int]]:
    """Yield the path and device number of each character node at or below a path."""
    try:
        fd = open_in(root, path)
    except OSError:
        return
    with linux.closing_fd(fd):
        yield from _below(fd, ".", path, os.fstat(fd), depth)


def _below(
    parent: int, name: str, path: str, status: os.stat_result, depth: int
) -> Iterator[tuple[str, int]]:
    if stat.S_ISCHR(status.st_mode):
        yield path, status.st_rdev
    is_dot_folder = name != "." and name.startswith(".")
    if not stat.S_ISDIR(status.st_mode) or depth == 0 or name in _NO_DEVICES or is_dot_folder:
        return
    try:
        fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    except OSError:
        return
    with linux.closing_fd(fd):
        with os.scandir(fd) as entries:
            names = [entry.name for _, entry in zip(range(_MAX_NAMES), entries, strict=False)]
        for child in names:
            try:
                # The type in the listing will not do: a bind-mounted node is listed as the plain file under
                # it.
                status = os.stat(child, dir_fd=fd, follow_symlinks=False)
            except OSError:
                continue
            yield from _below(fd, child, f"{path}/{child}", status, depth - 1)


def nvidia_names() -> list[str]:
    """NVIDIA's nodes and folders in this process's /dev."""
    return sorted(name for name in os.listdir("/dev") if name.startswith("nvidia"))


def majors_of(*drivers: str) -> frozenset[int]:
    """Return the character majors of the drivers whose names start with one of `drivers`.

    A driver with a fixed major is included even before it is loaded.
    """
    with open("/proc/devices") as file:
        rows = [line.split() for line in file.read().partition("Block devices:")[0].splitlines()[1:] if line]
    known = [*((row[-1], int(row[0])) for row in rows), *_FIXED_MAJORS.items()]
    return frozenset(major for name, major in known if name.startswith(drivers))


def managed_majors() -> frozenset[int]:
    """Return the majors of GPU and RDMA drivers, which identify their nodes without a scan of the host."""
    return majors_of("nvidia", "infiniband", "kfd", "drm", "accel", "habanalabs", "ucxi", "hfi1", "neuron")
