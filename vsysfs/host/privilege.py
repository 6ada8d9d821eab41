"""Says which files of /sys only root may read. The daemon does not serve them, and no capture saves them.

Root in a view can still read them where the real file is mounted.
"""

import os
import re
import stat

from vsysfs.host.tree import Host

#: The kernel gives this much of a function's `config` to a reader without CAP_SYS_ADMIN.
CONFIG_BYTES = 64

_ROOT_ONLY = re.compile(r"resource\d+.*|rom|vpd|legacy_io|legacy_mem")
_WRITE_ONLY = re.compile(
    r"remove|(dev_|bus_)?rescan|reset(_subordinate)?|(un)?bind|(new|remove)_id|drivers_probe"
    r"|(create|delete)_child|(new|delete)_device|delete"
)


def is_refused(host: Host, path: str, status: os.stat_result) -> bool:
    """Whether the file or folder at `path`, relative to /sys, must not be read or listed."""
    if stat.S_ISLNK(status.st_mode):
        return False
    if host.true_modes and not status.st_mode & stat.S_IROTH:
        return True
    if stat.S_ISDIR(status.st_mode):
        return False
    name = path.rpartition("/")[2]
    return bool(_ROOT_ONLY.fullmatch(name) or (not host.true_modes and _WRITE_ONLY.fullmatch(name)))
