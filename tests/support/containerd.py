"""Real containerd in a sandbox, driven as kubelet drives it."""

import contextlib
import json
import os
import secrets
import subprocess
from pathlib import Path

from tests.support import containerd_config, cri
from tests.support.containerd_config import IMAGE
from tests.support.containers import Container, outside_and_inside
from tests.support.needs import SYSTEM_PATH, need_tool
from tests.support.sandbox import Sandbox
from tests.support.wait import wait_for

SERIES = ("1.7", "2")
NRI_SOCKET = "/run/nri/nri.sock"
CONFIG = "/etc/containerd/config.toml"

_NODE = 2  # CRI's word for sharing a namespace with the host
_MASKED = ["/proc/kcore", "/sys/firmware", "/sys/devices/virtual/powercap"]  # some of kubelet's


@contextlib.contextmanager
def node_sandbox(folder):
    """A sandbox with the machine's own cgroup layout, for CRI wants the cpu controller wherever that is."""
    sandbox = Sandbox(folder)
    try:
        with sandbox:
            sandbox.sh("grep -qw cpu /sys/fs/cgroup/cgroup.controllers || umount -l /sys/fs/cgroup")
            yield sandbox
    finally:
        for parent in Path("/sys/fs/cgroup").glob(f"*{sandbox.cgroup}"):
            for group, _, _ in os.walk(parent, topdown=False):
                os.rmdir(group)


class Containerd:
    """Has its usual paths, which are the sandbox's own. Call `start` once its config is as you want it."""

    def __init__(self, sandbox, series="2", **settings):
        need_tool("runc")
        self.sandbox = sandbox
        self.env = {"PATH": f"{containerd_config.binaries(series)}:{SYSTEM_PATH}"}
        self._log_file = sandbox.folder / "containerd.log"
        sandbox.sh(
            "mkdir -p /etc/containerd /etc/cni/net.d /var/lib/containerd /run/cdi;"
            "for d in /etc/containerd /etc/cni/net.d /var/lib/containerd; do mount -t tmpfs tmpfs $d; done"
        )
        sandbox.path(CONFIG).write_text(containerd_config.config(**settings))
        sandbox.path("/etc/cni/net.d/pods.conflist").write_text(json.dumps(containerd_config.NETWORK))

    @property
    def log(self):
        return self._log_file.read_text()

    def start(self):
        with self._log_file.open("a") as log:
            self.process = self.sandbox.popen(["containerd"], env=self.env, stdout=log, stderr=log)
        wait_for(self._ready, lambda: f"containerd:\n{self.log}")
        if not self._has_image():
            archive = containerd_config.write_image(self.sandbox.folder / "image.tar")
            self.sandbox.run(["ctr", "-n", "k8s.io", "images", "import", archive], env=self.env)
            wait_for(self._has_image, "the image")
        return self

    def stop(self):
        self.process.terminate()
        self.process.wait(30)

    def call(self, method, **fields):
        return cri.call(self.sandbox.path("/run/containerd/containerd.sock"), method, **fields)

    def pod(self, **options):
        return Pod(self, **options)

    def run(self, *, namespace="default", labels=None, annotations=None, host_network=False, **options):
        """A started container in a pod of its own."""
        pod = self.pod(
            namespace=namespace,
            labels=labels,
            annotations=annotations,
            host_network=host_network,
            privileged=options.get("privileged", False),
        )
        return pod.create(**options).start()

    def _ready(self):
        assert self.process.poll() is None, self.log
        try:
            return all(c.status for c in self.call("Status").status.conditions if c.type.endswith("Ready"))
        except cri.CriError:
            return False

    def _has_image(self):
        return self.call("ImageStatus", image={"image": IMAGE}).image.id


class Pod:
    def __init__(
        self,
        runtime,
        namespace="default",
        labels=None,
        annotations=None,
        host_network=False,
        privileged=False,
        name=None,
    ):
        self.runtime = runtime
        self.name = name or f"pod-{secrets.token_hex(3)}"
        self._namespaces = {"pid": 1, "network": _NODE if host_network else 0}
        # kubelet repeats the names as labels, and CRI-O reads only those.
        self._names = {"io.kubernetes.pod.name": self.name, "io.kubernetes.pod.namespace": namespace}
        self.config = {
            "metadata": {"name": self.name, "uid": self.name, "namespace": namespace},
            "labels": self._names | (labels or {}),
            "annotations": annotations,
            "log_directory": f"/run/pods/{self.name}",
            "linux": {
                "cgroup_parent": runtime.sandbox.cgroup,
                "security_context": {"namespace_options": self._namespaces, "privileged": privileged},
            },
        }
        self.id = runtime.call("RunPodSandbox", config=self.config).pod_sandbox_id

    def create(
        self, name="main", *, devices=(), binds=(), cdi=(), env=None, privileged=False, masked=(), first=":"
    ):
        """Devices and binds are "PATH" or "OUTSIDE:INSIDE". It runs the script `first`, and then idles."""

        def paths(pair):
            return dict(zip(("host_path", "container_path"), outside_and_inside(pair), strict=True))

        config = {
            "metadata": {"name": name},
            "labels": self._names | {"io.kubernetes.container.name": name},
            "image": {"image": IMAGE},
            "command": ["sh", "-c", f"({first}) >/tmp/out; mv /tmp/out /tmp/first; exec sleep 3600"],
            "envs": [{"key": key, "value": value.encode()} for key, value in (env or {}).items()],
            "devices": [paths(device) | {"permissions": "rw"} for device in devices],
            "mounts": [paths(bind) for bind in binds],
            "CDI_devices": [{"name": device} for device in cdi],
            "linux": {
                "security_context": {
                    "namespace_options": self._namespaces,
                    "privileged": privileged,
                    "masked_paths": [] if privileged else [*_MASKED, *masked],
                }
            },
        }
        reply = self.runtime.call(
            "CreateContainer", pod_sandbox_id=self.id, config=config, sandbox_config=self.config
        )
        return CriContainer(self, reply.container_id)


class CriContainer(Container):
    def __init__(self, pod, id):
        super().__init__(pod.runtime, id)
        self.pod = pod

    def start(self):
        self.engine.call("StartContainer", container_id=self.id)
        return self

    def exec(self, argv, *, check=True):
        reply = self.engine.call("ExecSync", container_id=self.id, cmd=argv, timeout=30)
        result = subprocess.CompletedProcess(
            argv, reply.exit_code, reply.stdout.decode(), reply.stderr.decode()
        )
        assert not (check and result.returncode), result
        return result

    def first_output(self):
        """What the script `first` printed: what the workload saw in its first moment."""
        return self.sh("until [ -e /tmp/first ]; do sleep 0.01; done; cat /tmp/first")

    @property
    def pid(self):
        return json.loads(
            self.engine.call("ContainerStatus", container_id=self.id, verbose=True).info["info"]
        )["pid"]

    def remove(self):
        self.engine.call("RemoveContainer", container_id=self.id)
