"""What the engines' modules share: the `Setup` that they work on, and what they put in an engine's files."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vsysfs.base.runtime_dir import SYSTEM
from vsysfs.engines.files import Change, Files
from vsysfs.oci.hook_entry import UDEV_VARIABLE, hook_entry
from vsysfs.policy.file.model import Policy

#: The stage at which the hook attaches a view. No `poststop` hook is needed, as the daemon sees each exit.
STAGE = "createRuntime"
UDEV_SETTING = "=".join(UDEV_VARIABLE)
HEADER = "# Written by `vsysfs install`, which replaces it each time.\n"
#: The shell command that warns if vsysfs has been removed and its hook has not. It writes to syslog too,
#: because runtimes drop the output of a hook that succeeds.
MISSING_WARNING = (
    "logger -s -p warning -t vsysfs-hook a container starts with an unfiltered /sys: vsysfs is not installed"
)

Hook = dict[str, Any]  # an entry of an OCI config's `hooks`


@dataclass
class Setup:
    """A machine's files, how to wire them, and what to tell the user afterwards."""

    files: Files
    rootless: bool = False  # for this user's Podman, and not for the whole machine
    runtime_dir: str = SYSTEM
    on_error: str = "fail"
    metrics: str | None = None  # the daemon's --metrics
    policy_path: str | None = None
    policy: Policy = field(default_factory=Policy)
    earlier: list[Change] = field(default_factory=list)  # what the last install of this engine did
    steps: list[str] = field(default_factory=list)  # what the user must still do
    notes: list[str] = field(default_factory=list)  # what they should know

    @property
    def config_dir(self) -> str:
        return _users_folder("XDG_CONFIG_HOME", ".config") if self.rootless else "/etc"

    @property
    def state_dir(self) -> str:
        return _users_folder("XDG_STATE_HOME", ".local/state") if self.rootless else "/var/lib"

    @property
    def record_path(self) -> str:
        return f"{self.state_dir}/vsysfs/installed.json"

    def hook(self, stage: str) -> Hook:
        """Return the hook entry for a stage.

        With `--on-error skip`, containers must start even if vsysfs or its Python has been removed. So the
        entry is then a shell command that first checks that both exist.
        """
        hook = hook_entry(stage, self.runtime_dir, "--on-error", self.on_error)
        if self.on_error != "skip":
            return hook
        warning = f"{MISSING_WARNING}; " if stage == STAGE else ""
        script = f'[ -x "$0" ] && [ -f "$3" ] && exec "$0" "$@"; {warning}{idle_hook(stage)}'
        return {**hook, "path": "/bin/sh", "args": ["/bin/sh", "-c", script, *hook["args"]]}


def idle_hook(stage: str) -> str:
    """Return the shell command of a hook that does nothing. `precreate` must print its input."""
    return "exec /bin/cat" if stage == "precreate" else "exec /bin/cat >/dev/null"


def missing_program(hook: Hook) -> str | None:
    """Return the interpreter or script that a hook entry of ours names, if it is no longer there."""
    args = [str(word) for word in hook.get("args") or ()]
    needed = [str(hook.get("path"))]
    if "-S" in args[2:-1]:  # PYTHON -I -S SCRIPT, perhaps behind a shell
        needed += [args[args.index("-S") - 2], args[args.index("-S") + 1]]
    return next((path for path in needed if not os.path.exists(path)), None)


def _users_folder(variable: str, default: str) -> str:
    return os.environ.get(variable) or os.path.join(os.environ.get("HOME") or Path.home(), default)
