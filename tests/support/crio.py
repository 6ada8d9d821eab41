"""Real CRI-O in a sandbox. Nothing packages it, so it runs only if `crio` and `pinns` are in PATH."""

import json
import shutil

import pytest

from tests.support import containerd_config, cri
from tests.support.containerd import Containerd
from tests.support.containerd_config import CNI_PLUGINS, IMAGE
from tests.support.needs import need_tool
from tests.support.wait import wait_for

_STORAGE = ["--root=/run/crio-test/storage", "--runroot=/run/crio-test/run", "--storage-driver=vfs"]


class Crio(Containerd):
    """Takes the same calls as containerd does. Call `start` once its config is as you want it."""

    def __init__(self, sandbox, *, nri=True):
        self._program, pinns = shutil.which("crio"), shutil.which("pinns")
        if not (self._program and pinns):
            pytest.skip("CRI-O's crio and pinns are not in PATH")
        self.sandbox, self.env = sandbox, {}
        self._log_file = sandbox.folder / "crio.log"
        sandbox.sh(
            "for d in /etc/crio /etc/cni/net.d /var/lib/crio; do mkdir -p $d; mount -t tmpfs tmpfs $d; done"
        )
        sandbox.path("/etc/cni/net.d/pods.conflist").write_text(json.dumps(containerd_config.NETWORK))
        sandbox.path("/etc/crio/crio.conf").write_text(f"""\
[crio]
log_dir = "/run/crio-test/logs"
internal_wipe = false

[crio.runtime]
cgroup_manager = "cgroupfs"
default_runtime = "runc"
pinns_path = "{pinns}"
enable_criu_support = false
irqbalance_config_restore_file = "disable"

[crio.runtime.runtimes.runc]
runtime_path = "{need_tool("runc")}"
monitor_path = "{need_tool("conmon")}"
monitor_cgroup = "pod"

[crio.image]
pause_image = "{IMAGE}"
pause_command = ""

[crio.network]
plugin_dirs = ["{CNI_PLUGINS}"]

[crio.nri]
enable_nri = {json.dumps(nri)}
nri_plugin_dir = "/run/crio-test/plugins"
nri_plugin_request_timeout = "30s"
""")
        archive = containerd_config.write_image(sandbox.folder / "image.tar")
        sandbox.run([need_tool("podman"), *_STORAGE, "--cgroup-manager=cgroupfs", "load", "-i", archive])

    def start(self):
        with self._log_file.open("a") as log:
            self.process = self.sandbox.popen([self._program, *_STORAGE], stdout=log, stderr=log)
        wait_for(self._ready, lambda: f"CRI-O:\n{self.log}")
        return self

    def call(self, method, **fields):
        return cri.call(self.sandbox.path("/run/crio/crio.sock"), method, **fields)
