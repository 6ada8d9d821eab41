"""What a test needs from the machine. Where it is missing the test skips, but in CI it fails."""

import os
import shutil
from pathlib import Path

import pytest

# An ordinary user's PATH leaves out the folders that hold runc, ibstat and others.
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def need(condition: object, reason: str) -> None:
    if condition:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def need_tool(name: str) -> str:
    """The path of a program."""
    path = shutil.which(name, path=SYSTEM_PATH) or shutil.which(name)
    need(path, f"{name} is not installed")
    return str(path)


def need_root() -> None:
    need(os.geteuid() == 0, "needs root")


def captures_dir() -> Path:
    return _folder_named_by("VSYSFS_CAPTURES", "sysfs captures of real hosts")


def topologies_dir() -> Path:
    return _folder_named_by("VSYSFS_TOPOLOGIES", "topology files of real hosts")


def cases_dir() -> Path:
    return _folder_named_by("VSYSFS_CASES", "small hosts that model users' reports")


def lab_path() -> Path:
    """Where the .ci/setup-* scripts keep kernels and binaries."""
    return Path(os.environ.get("VSYSFS_LAB", "/var/cache/vsysfs-lab"))


def lab_dir() -> Path:
    """The lab, which must exist."""
    folder = lab_path()
    need(folder.is_dir(), f"{folder} does not exist: run the .ci/setup-* scripts, or set VSYSFS_LAB")
    return folder


def _folder_named_by(variable: str, content: str) -> Path:
    value = os.environ.get(variable)
    need(value, f"set {variable} to a folder of {content}")
    folder = Path(str(value)).resolve()
    need(folder.is_dir(), f"{variable} names {folder}, which is not a folder")
    return folder
