"""What the wrappers of runc, crun and Podman share: an image, a container and a description of one."""

import functools
import os
import secrets
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.needs import lab_dir, need, need_tool
from tests.support.sandbox import UID, runtime_dir_of

IDLE = ("sleep", "3600")


class StartFailed(AssertionError):
    """The engine did not start the container. The text is what it printed."""


#: Those of the simulated hosts' GPUs, RDMA adapters and rdma_cm.
BOUND_MAJORS = (195, 231, 10)


@dataclass
class Spec:
    """A container, in terms that every engine has. Devices and binds are "PATH" or "OUTSIDE:INSIDE"."""

    devices: list = field(default_factory=list)
    binds: list = field(default_factory=list)
    allow_bound: bool = False  # the device rules allow NVIDIA's and RDMA nodes, for those that binds bring
    env: dict = field(default_factory=dict)
    annotations: dict = field(default_factory=dict)
    privileged: bool = False
    host_network: bool = False
    rootfs: Path | None = None  # default: a new one from `make_rootfs`


class Container:
    """A container that idles until it is removed."""

    def __init__(self, engine, id):
        self.engine, self.id = engine, id

    def exec(self, argv, **options):
        return self.engine.command("exec", self.id, *argv, **options)

    def sh(self, script, **options):
        """The output of a shell script that must succeed."""
        return self.exec(["sh", "-ec", script], **options).stdout

    def ls(self, folder):
        """The names in a folder; none if it does not exist."""
        return set(self.sh(f"if [ -e {folder} ]; then ls -A {folder}; fi").split())

    @property
    def pid(self):
        """As the sandbox numbers it."""
        return self.engine.pid_of(self.id)

    def remove(self):
        self.engine.remove(self.id)


def program(name, new=False):
    """The distribution's runc, crun or podman, or the recent release that .ci/setup-runtimes installs."""
    if not new:
        return need_tool(name)
    path = lab_dir() / "runtimes/bin" / name
    need(path.exists(), f"{path} is missing: run .ci/setup-runtimes")
    return str(path)


def vsysfs_hooks(*extra, user=False, runtime_dir=None, stages=("createRuntime",)):
    """The `hooks` of an OCI config that lead to the daemon. `extra` are arguments of the hook."""
    from vsysfs.oci.hook_entry import hook_entry

    return {stage: [hook_entry(stage, runtime_dir or runtime_dir_of(user), *extra)] for stage in stages}


def make_rootfs(parent, user=False):
    """A new image that holds static busybox and nothing else."""
    rootfs = Path(parent) / f"rootfs-{secrets.token_hex(4)}"
    folders = [rootfs, *(rootfs / name for name in ("bin", "dev", "etc", "proc", "sys", "tmp"))]
    for folder in folders:
        folder.mkdir()
        folder.chmod(0o755)
        if user:
            os.chown(folder, UID, UID)
    shutil.copy(need_tool("busybox"), rootfs / "bin/busybox")
    for applet in _applets():
        (rootfs / "bin" / applet).symlink_to("busybox")
    return rootfs


def outside_and_inside(pair):
    outside, _, inside = str(pair).partition(":")
    return outside, inside or outside


@functools.cache
def _applets():
    busybox = need_tool("busybox")
    need(subprocess.run(["ldd", busybox], capture_output=True).returncode, "busybox-static is not installed")
    return set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}
