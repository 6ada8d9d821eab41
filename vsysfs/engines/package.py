"""What the .deb and the .rpm do to a machine that vsysfs serves, besides changing their files.

Usage: python -m vsysfs.engines.package installed|removing

Neither action touches the daemon or the hooks of another installation of vsysfs, such as a DaemonSet's pod.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from vsysfs.base import control
from vsysfs.base.channel import readable
from vsysfs.base.errors import Failure, describe
from vsysfs.base.pidfd import pidfd_open, pidfd_send_signal
from vsysfs.base.processes import namespace
from vsysfs.base.runtime_dir import SYSTEM
from vsysfs.base.text import say
from vsysfs.engines.files import Files
from vsysfs.engines.install import installer_for
from vsysfs.engines.record import InstalledPart, InstallRecord, read_record
from vsysfs.engines.service import UNIT, Systemd
from vsysfs.engines.supported import ENGINES
from vsysfs.engines.wiring import Setup
from vsysfs.keeper.renewal import KEEPER_MODULE

_BIN = f"{os.path.dirname(sys.executable)}/"
_STOP_SECONDS = 120


def installed() -> None:
    """Have a running daemon load the new code. If it cannot, it goes on with the old, and we warn."""
    try:
        record = _record()
        folder = record.runtime_dir or SYSTEM
        if engines := [
            name for name in record.parts if name in ENGINES and _names_our_code(record.parts[name])
        ]:
            installer_for(engines[0], None, dry_run=False).renew_unit()
        if not ((keeper := _keeper(folder)) and _runs_our_code(keeper)):
            return
        if _can_renew_itself(keeper):
            _vsysfs("restart", "--runtime-dir", folder)
        elif Systemd(user=False).is_running() and _is_in_unit(keeper):
            Systemd(user=False).run("restart", UNIT)
        else:
            say("warning: the daemon cannot load this release; replace it with `vsysfs serve --take-over`")
    except (Failure, OSError) as error:
        say(f"warning: {describe(error)}; the daemon runs its old code until `vsysfs restart`")


def removing() -> None:
    """Unwire the engines, give containers the real /sys, and stop the daemon.

    If this raises Failure, the package manager keeps the package.
    """
    record, systemd = _record(), Systemd(user=False)
    folder = record.runtime_dir or SYSTEM
    keeper = _keeper(folder)
    naming_us = [name for name, part in record.parts.items() if _names_our_code(part)]
    owns_daemon = _runs_our_code(keeper) if keeper else naming_us or not record.parts
    # All engines share the daemon, whichever installation wired them.
    for engine in sorted(ENGINES.keys() & (record.parts if owns_daemon else naming_us)):
        _unwire(engine)
    if not owns_daemon or not os.path.isdir(folder):
        return
    _vsysfs("detach", "--all", "--runtime-dir", folder)
    if systemd.is_running() and _is_in_unit(keeper):
        systemd.run("stop", UNIT, check=False)
    if keeper := _keeper(folder):
        _stop(keeper)
    # An engine that has not read its files again still runs the hook, so a new container may have got a view.
    _vsysfs("detach", "--all", "--runtime-dir", folder, quiet=True)


def _record() -> InstallRecord:
    setup = Setup(Files(Path("/")))
    return read_record(setup.files, setup.record_path)


def _names_our_code(part: InstalledPart) -> bool:
    """Whether the files that an install wrote start this package's Python, and not another's."""
    return any(_BIN in (change.after or "") for change in part.changes)


def _unwire(engine: str) -> None:
    installer_for(engine, None, dry_run=False).uninstall()
    reread = ENGINES[engine].reread
    print(f"unwired {engine}" + (f"; left to do: {reread}" if reread else ""), flush=True)


def _keeper(folder: str) -> int | None:
    """Return the pid of the daemon that answers in a runtime folder."""
    try:
        return int(control.request(folder, {"op": "status"}, name=control.KEEPER_SOCKET)["keeper_pid"])
    except Failure:
        return None


def _runs_our_code(pid: int) -> bool:
    # Our container image has the same paths as the package, so compare the mount namespaces too.
    here = namespace(pid, "mnt") == namespace("self", "mnt")
    return here and Path(f"/proc/{pid}/cmdline").read_bytes().startswith(os.fsencode(_BIN))


def _can_renew_itself(keeper: int) -> bool:
    return KEEPER_MODULE.encode() in Path(f"/proc/{keeper}/cmdline").read_bytes()


def _is_in_unit(keeper: int | None) -> bool:
    """Whether the daemon runs in our systemd unit. With no daemon, assume that systemd will start one."""
    return keeper is None or f"/{UNIT}" in Path(f"/proc/{keeper}/cgroup").read_text()


def _stop(pid: int) -> None:
    with suppress(ProcessLookupError), open(pidfd_open(pid), "rb", buffering=0) as process:
        pidfd_send_signal(process.fileno(), signal.SIGTERM)
        if not readable(process.fileno(), _STOP_SECONDS):
            raise Failure(f"the daemon, process {pid}, does not stop")


def _vsysfs(*args: str, quiet: bool = False) -> None:
    command = [sys.executable, "-P", "-m", "vsysfs", *args]
    if subprocess.run(command, stdout=subprocess.DEVNULL if quiet else None).returncode:
        raise Failure(f"`vsysfs {args[0]}` failed")


if __name__ == "__main__":
    try:
        {"installed": installed, "removing": removing}[sys.argv[1]]()
    except (Failure, OSError) as error:
        sys.exit(f"vsysfs: {describe(error)}")
