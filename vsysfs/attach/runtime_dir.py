"""Where a daemon keeps its sockets and state."""

import os

SYSTEM = "/run/vsysfs"


def default_runtime_dir() -> str:
    """/run/vsysfs for root; a folder of their own for a user, also inside `podman unshare`."""
    with open("/proc/self/uid_map") as file:
        nested = file.read().split() != ["0", "0", "4294967295"]
    private = os.environ.get("XDG_RUNTIME_DIR", "")
    if os.geteuid() == 0 and not (nested and private):
        return SYSTEM
    return f"{private}/vsysfs" if os.access(private, os.W_OK) else f"/tmp/vsysfs-{os.geteuid()}"
