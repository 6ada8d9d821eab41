"""Where a daemon keeps its sockets and state."""

import os

SYSTEM = "/run/vsysfs"


def in_user_namespace() -> bool:
    with open("/proc/self/uid_map") as file:
        return file.read().split() != ["0", "0", "4294967295"]


def default_runtime_dir() -> str:
    """Return /run/vsysfs for root, and a user's own folder otherwise, even inside `podman unshare`."""
    private = os.environ.get("XDG_RUNTIME_DIR", "")
    if os.geteuid() == 0 and not (private and in_user_namespace()):
        return SYSTEM
    return f"{private}/vsysfs" if os.access(private, os.W_OK) else f"/tmp/vsysfs-{os.geteuid()}"
