"""The systemd unit that runs the daemon."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

from vsysfs.base.errors import Failure, describe
from vsysfs.base.runtime_dir import SYSTEM
from vsysfs.engines.supported import ENGINES
from vsysfs.engines.wiring import HEADER, Setup
from vsysfs.keeper.folder import SOCKETS
from vsysfs.keeper.store import CONNECTION, QUEUE

UNIT = "vsysfs.service"
_SYSTEMCTL_SECONDS = 120
#: How many descriptors systemd keeps for the daemon; a view takes three. It cannot be many more, because
#: systemd passes all their names in one variable, which holds 128 KiB.
_STORED_DESCRIPTORS = 2400
_DOWN_SINCE = "/run/vsysfs.down"
# Once no daemon has run for a minute, this has systemd close the FUSE connection and the sockets, so that
# readers stop waiting. It is a shell command, because the installed code may be unable to start at all.
_GIVE_UP = (
    f"test -e {_DOWN_SINCE} || touch {_DOWN_SINCE}; find {_DOWN_SINCE} -mmin +1 | grep -q . || exit 0;"
    f" for name in {QUEUE} {CONNECTION} {' '.join(SOCKETS)};"
    " do systemd-notify FDSTOREREMOVE=1 FDNAME=$$name; done"
)
_DESCRIPTOR_STORE = (
    "# systemd holds the views while the daemon restarts, so that readers only pause.",
    f"FileDescriptorStoreMax={_STORED_DESCRIPTORS}",
    f"Environment=FDSTORE={_STORED_DESCRIPTORS}",
    "LimitNOFILE=524288",
    "# If no daemon has started for a minute, it lets go of them, so that readers get an error.",
    f"ExecStopPost=-/bin/sh -c '{_GIVE_UP}'",
    f"ExecStartPost=-/bin/rm -f {_DOWN_SINCE}",
)


def serve_command(python: str, runtime_dir: str, policy: str | None, metrics: str | None) -> list[str]:
    options = [*(["--policy", policy] if policy else []), *(["--metrics", metrics] if metrics else [])]
    return [python, "-P", "-m", "vsysfs", "serve", "--runtime-dir", runtime_dir, *options]


def unit_text(command: Sequence[str], *settings: str, user: bool = False) -> str:
    """Return a unit that runs `command`. `settings` are further lines of its [Service]."""
    engines = sorted({unit for engine in ENGINES.values() for unit in engine.units})
    lines = [
        "[Unit]",
        "Description=Per-container views of /sys and /dev/infiniband",
        f"Before={' '.join(f'{engine}.service' for engine in engines)}",
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        "# No ProtectSystem, PrivateTmp or the like: the daemon must see the mounts that engines make.",
        f"ExecStart={command_line(command)}",
        "ExecReload=/bin/sh -c 'kill -HUP ${MAINPID}'",
        "Type=notify",
        "NotifyAccess=all",
        "WatchdogSec=30",
        "Restart=always",
        "RestartSec=1",
        # The process that holds Podman's user namespace may start here, and containers are lost without it.
        f"KillMode={'process' if user else 'mixed'}",
        *([] if user else ["OOMScoreAdjust=-999", *_DESCRIPTOR_STORE]),
        *settings,
        "",
        "[Install]",
        f"WantedBy={'default' if user else 'multi-user'}.target",
    ]
    return HEADER + "\n".join(lines) + "\n"


def command_line(command: Sequence[str]) -> str:
    """Quote a command for a unit. systemd expands % everywhere, and $ in all but the program's name."""
    words = [command[0], *(word.replace("$", "$$") for word in command[1:])]
    return " ".join(_quoted(word.replace("%", "%%")) for word in words)


def _quoted(word: str) -> str:
    return word if shlex.quote(word) == word else '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'


def metrics_in(unit: str) -> str | None:
    """Return the address of --metrics in a unit that we wrote."""
    found = re.search(r'^ExecStart=.* serve .* --metrics "?([^\s"]+)"?(?: --node)?$', unit, re.MULTILINE)
    return found[1].replace("%%", "%") if found else None


def unit_path(setup: Setup) -> str:
    return f"{setup.config_dir}/systemd/{'user' if setup.rootless else 'system'}/{UNIT}"


def command(setup: Setup) -> list[str]:
    # Only from Podman's user namespace can a user serve containers that run under other ids.
    prefix = [shutil.which("podman") or "podman", "unshare"] if setup.rootless else []
    return [*prefix, *serve_command(sys.executable, setup.runtime_dir, setup.policy_path, setup.metrics)]


def wire(setup: Setup) -> None:
    path, serve = unit_path(setup), command(setup)
    if setup.files.read(path) is not None:
        shown = setup.files.shown(path)
        setup.notes.append(f"{shown} is your own, and stays. It must run: {shlex.join(serve)}")
        return
    # The runtime folder has the saved views, so it must outlive the service. Only the default folder needs
    # these settings: systemd never removes a folder that the unit does not name.
    managed = ["RuntimeDirectory=vsysfs", "RuntimeDirectoryMode=0700", "RuntimeDirectoryPreserve=yes"]
    settings = managed if setup.runtime_dir == SYSTEM and not setup.rootless else []
    setup.files.write(path, unit_text(serve, *settings, user=setup.rootless))


def unwire(setup: Setup) -> None:
    if (setup.files.read(unit_path(setup)) or "").startswith(HEADER):
        setup.files.write(unit_path(setup), None)


class Systemd:
    """The machine's or the user's service manager."""

    def __init__(self, user: bool) -> None:
        self._scope = ["--user"] if user else []

    def is_running(self) -> bool:
        users = f"{os.environ.get('XDG_RUNTIME_DIR', '/nonexistent')}/systemd/private"
        return os.path.exists(users if self._scope else "/run/systemd/system")

    def line(self, *args: str) -> str:
        """Return a systemctl command as the user would type it."""
        return shlex.join(["systemctl", *self._scope, *args])

    def run(self, *args: str, check: bool = True) -> bool:
        """Run systemctl, and return whether it succeeded.

        Raises Failure if it hangs or, with `check`, if it fails.
        """
        argv = ["systemctl", *self._scope, *args]
        try:
            result = subprocess.run(argv, capture_output=True, text=True, timeout=_SYSTEMCTL_SECONDS)
        except subprocess.TimeoutExpired as error:
            raise Failure(describe(error)) from None
        if result.returncode and check:
            journal = shlex.join(["journalctl", *self._scope, "-u", UNIT])
            reason = result.stderr.strip().partition("\n")[0]
            raise Failure(f"`{self.line(*args)}` failed ({reason}); see `{journal}`")
        return result.returncode == 0
