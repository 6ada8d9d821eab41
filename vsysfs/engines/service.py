"""The systemd unit that runs the daemon."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from vsysfs.attach.errors import Failure, describe
from vsysfs.attach.runtime_dir import SYSTEM
from vsysfs.engines.site import HEADER, Site

UNIT = "vsysfs.service"
_ENGINES = ("containerd", "crio", "docker", "kubelet", "podman", "podman-restart")


def serve_command(python: str, runtime_dir: str, policy: str | None) -> list[str]:
    options = ["--policy", policy] if policy else []
    return [python, "-P", "-m", "vsysfs", "serve", "--runtime-dir", runtime_dir, *options]


def unit_text(command: Sequence[str], *settings: str, user: bool = False) -> str:
    lines = [
        "[Unit]",
        "Description=Per-container views of /sys and /dev/infiniband",
        f"Before={' '.join(f'{engine}.service' for engine in _ENGINES)}",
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
        *([] if user else ["OOMScoreAdjust=-999"]),
        *settings,
        "",
        "[Install]",
        f"WantedBy={'default' if user else 'multi-user'}.target",
    ]
    return HEADER + "\n".join(lines) + "\n"


def command_line(command: Sequence[str]) -> str:
    """systemd expands % everywhere, and $ in all but the program's name."""
    words = [command[0], *(word.replace("$", "$$") for word in command[1:])]
    return " ".join(_quoted(word.replace("%", "%%")) for word in words)


def _quoted(word: str) -> str:
    return word if shlex.quote(word) == word else '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'


class Service:
    def path(self, site: Site) -> str:
        return f"{site.config}/systemd/{'user' if site.home else 'system'}/{UNIT}"

    def command(self, site: Site) -> list[str]:
        # Only from Podman's user namespace can a user serve containers that run under other ids.
        prefix = [shutil.which("podman") or "podman", "unshare"] if site.home else []
        return [*prefix, *serve_command(sys.executable, site.runtime_dir, site.policy_path)]

    def wire(self, site: Site) -> None:
        path = self.path(site)
        if site.files.read(path) is not None:
            command = shlex.join(self.command(site))
            site.notes.append(f"{site.files.shown(path)} is your own, and stays. It must run: {command}")
            return
        # The saved views are in this folder. systemd never removes one that it was not told of.
        managed = ["RuntimeDirectory=vsysfs", "RuntimeDirectoryMode=0700", "RuntimeDirectoryPreserve=yes"]
        settings = managed if site.runtime_dir == SYSTEM and not site.home else []
        site.files.write(path, unit_text(self.command(site), *settings, user=site.home is not None))

    def unwire(self, site: Site) -> None:
        if (site.files.read(self.path(site)) or "").startswith(HEADER):
            site.files.write(self.path(site), None)


@dataclass(frozen=True)
class Systemd:
    """The machine's or the user's service manager."""

    user: bool
    program: str = "systemctl"

    def line(self, *args: str) -> str:
        return shlex.join(["systemctl", *self._scope(), *args])

    def is_active(self) -> bool:
        return self._call("is-active", "--quiet", UNIT).returncode == 0

    def run(self, *args: str) -> None:
        result = self._call(*args)
        if result.returncode:
            journal = shlex.join(["journalctl", *self._scope(), "-u", UNIT])
            reason = result.stderr.strip().partition("\n")[0]
            raise Failure(f"`{self.line(*args)}` failed ({reason}); see `{journal}`")

    def _scope(self) -> list[str]:
        return ["--user"] if self.user else []

    def _call(self, *args: str) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [self.program, *self._scope(), *args], capture_output=True, text=True, timeout=120
            )
        except subprocess.TimeoutExpired as error:
            raise Failure(describe(error)) from None
