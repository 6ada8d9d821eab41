"""Which release of vsysfs this is, and whether another has been installed since."""

import os
import zlib
from pathlib import Path

#: The release. It stands here, and pyproject.toml reads it, because a Usernetes node has only the source.
VERSION = "0.2.0"


def code_stamp() -> int:
    """Return a number that changes when a file of the package is replaced."""
    package, stamp = Path(__file__).parents[1], 0
    for folder, folders, names in os.walk(package):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            try:
                status = os.stat(f"{folder}/{name}")
            except OSError:  # an upgrade is under way
                continue
            stamp = zlib.crc32(os.fsencode(f"{name} {status.st_size} {status.st_mtime_ns}"), stamp)
    return stamp
