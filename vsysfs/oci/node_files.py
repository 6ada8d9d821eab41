"""The nodes that a container had in its /dev before its view, which `vsysfs detach` gives back."""

import os
import stat
from collections.abc import Collection
from contextlib import suppress

from vsysfs.base.linux import closing_fd
from vsysfs.base.nodes import NodeFile, find_nodes, open_in
from vsysfs.oci.spec import container_root


def nodes_in_dev(pid: int, rootfs: str, rdevs: Collection[int]) -> tuple[NodeFile, ...]:
    """Return the container's nodes that have these device numbers."""
    found = []
    with container_root(pid, rootfs) as root:
        for path, rdev in find_nodes(root, "/dev"):
            if rdev in rdevs:
                with suppress(OSError), closing_fd(open_in(root, path)) as fd:
                    found.append(_described(path, os.fstat(fd)))
    return tuple(found)


def _described(path: str, status: os.stat_result) -> NodeFile:
    return path, status.st_rdev, stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid
