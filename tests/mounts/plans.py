"""Plans for folders that every machine's sysfs has."""

import os

from vsysfs.mounts.plan import Detach

FOLDER = "7-0123456789abcdef"
VIRTUAL = "devices/virtual"
MEM = f"{VIRTUAL}/mem"
NULL = f"{MEM}/null"
HIDDEN = [f"{VIRTUAL}/tty", f"{NULL}/uevent"]


def plan(served, bypasses=(), **more):
    ids = {path: [(status := os.lstat(f"/sys/{path}")).st_dev, status.st_ino] for path in bypasses}
    empty = ("replayed_tops", "read_only", "grafts", "hidden_nodes", "nvidia_minors", "mount_points")
    return {
        **{name: [] for name in (*empty, "imex_channels", "counted_names")},
        **dict.fromkeys(("replayed_devices", "rdma_nodes", "imex_major", "host_dev_version", "sysfs_device")),
        **dict.fromkeys(("unbind_nodes", "spare_proc", "own_dev"), False),
        **{"folder": FOLDER, "served": dict.fromkeys(served), "bypasses": ids, "hidden_in_proc": {}},
        **more,
    }


def nested():
    """A file bound in a cover, in a bypass, in a cover."""
    return plan([VIRTUAL, NULL], [MEM, f"{NULL}/dev"])


def detach(daemon="answers", masks=()):
    return Detach(FOLDER, list(masks), [], True, daemon, 1)
