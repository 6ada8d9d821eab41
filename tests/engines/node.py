"""A rootless Podman container that boots systemd, with containerd as one of its services."""

import json
import os
import sys
from pathlib import Path

import vsysfs
from tests.support import containerd_config, cri
from tests.support.containerd import CONFIG, Containerd
from tests.support.needs import SYSTEM_PATH, lab_dir, need_tool
from tests.support.sandbox import UID
from tests.support.wait import wait_for

BASE_SPEC = "/etc/containerd/cri-base.json"
_UNITS = "/etc/systemd/system"
_LOG = "/run/services.log"
_CRI = 'plugins."io.containerd.grpc.v1.cri"'

# It waits, so that a test can furnish /etc and give it a cgroup.
_INIT = """#!/bin/sh -e
read go </boot.fifo
mount --make-rshared /
exec unshare --cgroup sh -ec 'mount -t tmpfs tmpfs /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup
    exec {systemd} --unit=multi-user.target'
"""


class Node:
    """Has the methods of a sandbox. Its image is this machine's /usr, without the units."""

    cgroup = ""

    def __init__(self, podman, *flags, share=(), host_network=False):
        self._outer, self.folder = podman.sandbox, podman.sandbox.folder
        self._host_network = host_network
        shared = ["/usr", sys.prefix, sys.base_prefix, lab_dir(), self.folder, *share]
        self._pid = podman.start(
            *(f"--volume={path}:{path}:ro" for path in dict.fromkeys(map(str, shared))),
            *(f"--tmpfs={path}:notmpcopyup" for path in ("/usr/local", "/usr/lib/systemd/system")),
            *("--entrypoint=/init", *flags),
            privileged=True,
            host_network=host_network,
            rootfs=self._make_rootfs(),
        ).pid
        for target in ("sysinit", "basic", "multi-user", "shutdown"):
            self.write_unit(f"{target}.target", "[Unit]\nDefaultDependencies=no\n")
        self.write_unit("service.d/log.conf", f"[Service]\nStandardOutput=append:{_LOG}\n")

    @classmethod
    def with_vsysfs(cls, podman, *share):
        """As a machine on which this checkout is installed."""
        return cls(podman, "--tmpfs=/run", share=[Path(vsysfs.__file__).parents[1], *share])

    @property
    def log(self):
        return self.sh(f"cat {_LOG} || true")

    def write_unit(self, name, text):
        self.sh(f"mkdir -p $(dirname {_UNITS}/{name}); cat >{_UNITS}/{name}", input=text)

    def replay(self, host, unit):
        """Adds `--host` to the daemon's command in the text of its unit, as `systemctl edit` would."""
        [start] = (line for line in unit.splitlines() if line.startswith("ExecStart="))
        self.write_unit("vsysfs.service.d/host.conf", f"[Service]\nExecStart=\n{start} --host {host}\n")

    def boot(self):
        group = f"/sys/fs/cgroup{self._outer.cgroup}/node"
        self._outer.sh(
            f"mkdir -p {group}; chown -R {UID}:{UID} {group}; echo {self._pid} >{group}/cgroup.procs"
        )
        self.sh("ip link set lo up; touch /etc/resolv.conf /etc/hosts; echo >/boot.fifo")
        booted = ["systemctl", "is-active", "multi-user.target"]
        wait_for(lambda: not self.run(booted, check=False).returncode, lambda: f"systemd:\n{self.log}", 90)

    def path(self, inside):
        return self._outer.path(f"/proc/{self._pid}/root{inside}")

    def run(self, argv, *, env=None, **options):
        variables = [f"{name}={value}" for name, value in ({"PATH": SYSTEM_PATH} | (env or {})).items()]
        enter = ["nsenter", f"--target={self._pid}", "--user", "--mount", "--pid", "--ipc", "--uts"]
        enter += [] if self._host_network else ["--net"]
        return self._outer.run([*enter, "env", "-i", *variables, *argv], user=True, **options)

    def sh(self, script, **options):
        return self.run(["sh", "-ec", script], **options).stdout

    def _make_rootfs(self):
        rootfs = self.folder / "node"
        for folder in (rootfs, *(rootfs / name for name in ("etc", "tmp", "var", "var/lib"))):
            folder.mkdir()
            os.chown(folder, UID, UID)
        for name in ("bin", "sbin", "lib", "lib64"):
            (rootfs / name).symlink_to(f"usr/{name}")
        (rootfs / "var/run").symlink_to("/run")
        os.mkfifo(rootfs / "boot.fifo")
        (rootfs / "init").write_text(_INIT.format(systemd=need_tool("systemd")))
        for name in ("init", "boot.fifo"):
            (rootfs / name).chmod(0o700)
            os.chown(rootfs / name, UID, UID)
        return rootfs


class NodesContainerd(Containerd):
    """Starts when the node boots. With `kinds_hook`, it has a base spec with a hook, as kind's has."""

    def __init__(self, node, series, *, kinds_hook=False):
        self.sandbox = node
        path = f"{containerd_config.binaries(series)}:{SYSTEM_PATH}"
        self.env = {"PATH": path, "CONTAINERD_SNAPSHOTTER": "native"}
        node.sh("mkdir /etc/containerd /var/lib/containerd; mount -t tmpfs tmpfs /var/lib/containerd")
        # The node's cgroup has no controllers.
        config = containerd_config.config(nri=False).replace(
            f"[{_CRI}]\n", f"[{_CRI}]\ndisable_cgroup = true\n"
        )
        config += f'[{_CRI}.containerd]\nsnapshotter = "native"\n'
        if kinds_hook:
            spec = json.loads(node.run(["ctr", "oci", "spec"], env=self.env).stdout)
            del spec["process"]["rlimits"]
            hook = {"path": "/usr/bin/touch", "args": ["touch", "product_name"]}
            node.sh(f"cat >{BASE_SPEC}", input=json.dumps(spec | {"hooks": {"createContainer": [hook]}}))
            config += f'[{_CRI}.containerd.runtimes.runc]\nruntime_type = "io.containerd.runc.v2"\n'
            config += f'base_runtime_spec = "{BASE_SPEC}"\n'
        node.sh(f"cat >{CONFIG}", input=config)
        node.write_unit(
            "containerd.service",
            f"[Service]\nExecStart={containerd_config.binaries(series)}/containerd --log-level=warn\n"
            f"Environment=PATH={path}\nType=notify\nDelegate=yes\nKillMode=process\n",
        )
        node.write_unit("multi-user.target.d/containerd.conf", "[Unit]\nWants=containerd.service\n")

    def start(self):
        """Waits until it takes pods."""
        wait_for(self._takes_calls, lambda: f"containerd:\n{self.sandbox.log}", 90)
        if not self._knows_image():
            archive = containerd_config.write_image(self.sandbox.folder / "image.tar")
            archive.chmod(0o644)
            self.sandbox.run(["ctr", "-n", "k8s.io", "images", "import", archive], env=self.env)
            wait_for(self._knows_image, "the image")
        return self

    def _takes_calls(self):
        try:
            return self.call("Status")
        except cri.CriError:
            return False

    def _knows_image(self):
        return self.call("ImageStatus", image={"image": containerd_config.IMAGE}).image.id
