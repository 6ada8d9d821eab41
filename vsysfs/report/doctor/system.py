"""Checks whether this kernel and this user can serve views.

`root` is the folder that holds dev/ and proc/.
"""

import os
import re
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from vsysfs.base import linux
from vsysfs.host.inventory import Inventory
from vsysfs.host.tree import Host
from vsysfs.report.doctor.finding import Finding

#: Each setting under /proc/sys that can forbid user namespaces, with the value that does so and the remedy.
_NAMESPACE_SWITCHES = (
    ("user.max_user_namespaces", "0", "sysctl -w user.max_user_namespaces=15000"),
    ("kernel.unprivileged_userns_clone", "0", "sysctl -w kernel.unprivileged_userns_clone=1"),
    (
        "kernel.apparmor_restrict_unprivileged_userns",
        "1",
        "give vsysfs an AppArmor profile that allows `userns`, "
        "or: sysctl -w kernel.apparmor_restrict_unprivileged_userns=0",
    ),
)


def check_kernel(release: str) -> Iterator[Finding]:
    version = tuple(int(number) for number in re.findall(r"\d+", release)[:2])
    if version < (5, 12):
        yield Finding(
            "error",
            "kernel",
            f"Linux {release} lacks mount_setattr, which attaching a view needs.",
            "Boot Linux 5.12 or later.",
        )
    elif version < (6, 9):
        yield Finding(
            "note",
            "kernel",
            f"Linux {release} cannot resend FUSE requests, so a call that is in flight when the worker "
            "crashes may fail.",
            "Boot Linux 6.9 or later to have such calls repeated.",
        )
    else:
        yield Finding("ok", "kernel", f"Linux {release} has all that vsysfs uses.")


def check_fuse(root: Path) -> Iterator[Finding]:
    try:
        os.close(os.open(root / "dev/fuse", os.O_RDWR))
    except OSError as error:
        if isinstance(error, PermissionError):
            remedy = "As root: chmod 666 /dev/fuse. In a container, add --device /dev/fuse."
        else:
            remedy = "As root: modprobe fuse. In a container, add --device /dev/fuse."
        yield Finding("error", "fuse", f"Cannot open /dev/fuse: {error.strerror}.", remedy)
    else:
        yield Finding("ok", "fuse", "/dev/fuse opens.")


def check_sysfs(host: Host) -> Iterator[Finding]:
    if host.live and not host.sys.names("devices"):
        remedy = "Mount sysfs at /sys, and let this process call openat2 (a seccomp profile may forbid it)."
        yield Finding("error", "sysfs", "Cannot list /sys/devices, so no device can be found.", remedy)


def check_control_nodes(host: Host, inventory: Inventory) -> Iterator[Finding]:
    """Check that /dev has NVIDIA's nodes. In a user namespace nvidia-modprobe cannot make them for a job."""
    minors = sorted(gpu.minor for gpu in inventory.gpus if gpu.minor is not None)
    if not minors:
        return
    needed = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", *(f"nvidia{minor}" for minor in minors)]
    present = host.dev_nodes("")
    missing = [name for name in needed if name not in present]
    if not missing:
        yield Finding("ok", "nvidia", "/dev has the GPUs' nodes, nvidiactl and nvidia-uvm.")
        return
    message = f"/dev lacks {', '.join(missing)}, which a job without root cannot make in a view."
    if all(node.path != "nvidia-uvm" for node in inventory.control_nodes):
        message += " The module nvidia_uvm is not loaded, so no grant or CDI spec includes its nodes."
    yield Finding(
        "warning", "nvidia", message, "Run this at each boot: nvidia-smi -L; nvidia-modprobe -u -c 0"
    )


def check_permissions(root: Path, search_path: str | None) -> Iterator[Finding]:
    if linux.may_mount():
        yield Finding("ok", "mount", "This user may mount (CAP_SYS_ADMIN).")
        return
    yield _fusermount(search_path)
    if _may_mount_in_user_namespace():
        yield Finding("ok", "userns", "User namespaces work, so `vsysfs run` needs no root.")
    else:
        yield forbidden_namespaces(root)


def _fusermount(search_path: str | None) -> Finding:
    path = shutil.which("fusermount3", path=search_path)
    if path is None:
        problem, remedy = "fusermount3 is not installed", "Install the package fuse3."
    elif not os.stat(path).st_mode & stat.S_ISUID:
        problem, remedy = f"{path} is not setuid", f"As root: chmod u+s {path}"
    else:
        return Finding("ok", "mount", f"This user can mount through {path}.")
    return Finding("warning", "mount", f"{problem}, so `mount`, `serve` and `demo` need root.", remedy)


def _may_mount_in_user_namespace() -> bool:
    """Whether a child process gets the right to mount in a new user namespace.

    That the namespace can be made proves nothing: AppArmor allows that, and then withholds its capabilities.
    """
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    allowed = False
    try:
        linux.unshare(linux.CLONE_NEWUSER | linux.CLONE_NEWNS)
        allowed = linux.may_mount()
    finally:
        os._exit(0 if allowed else 1)


def forbidden_namespaces(root: Path) -> Finding:
    """Return the warning that user namespaces do not work, with the setting to blame if there is one."""
    message = "This user cannot mount in a user namespace, so `vsysfs run` needs root"
    for name, forbidding, remedy in _NAMESPACE_SWITCHES:
        path = root / "proc/sys" / name.replace(".", "/")
        if path.exists() and path.read_text().strip() == forbidding:
            return Finding("warning", "userns", f"{message}: {name} is {forbidding}.", f"As root: {remedy}")
    remedy = "Allow unshare and mount in the seccomp, AppArmor or SELinux profile that confines this process."
    return Finding("warning", "userns", f"{message}.", remedy)
