"""How an OCI config names our hook."""

import os
import sys
from typing import Any

HOOK_SCRIPT = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "hook.py")
TIMEOUT = 120

#: libudev finds no device on a filesystem that is not sysfs, unless this is set.
UDEV_VARIABLE = ("SYSTEMD_DEVICE_VERIFY_SYSFS", "0")


def hook_entry(stage: str, runtime_dir: str | os.PathLike[str], *extra: str) -> dict[str, Any]:
    """Return the entry for a config's `hooks` that runs our hook at this stage.

    The environment must not affect the hook. So Python runs isolated, and `env` is not left empty, since runc
    would then pass on an environment of its own.
    """
    return {
        "path": sys.executable,
        "args": [
            sys.executable,
            "-I",
            "-S",
            HOOK_SCRIPT,
            stage,
            "--runtime-dir",
            os.fspath(runtime_dir),
            *extra,
        ],
        "env": ["LC_ALL=C.UTF-8"],
        "timeout": TIMEOUT,
    }


def is_ours(entry: dict[str, Any]) -> bool:
    """Whether an entry of `hooks` runs this hook, wherever it is installed."""
    words = [entry.get("path", ""), *(entry.get("args") or ())]
    return any(word.endswith(("vsysfs/hook.py", "vsysfs-hook")) for word in words)
