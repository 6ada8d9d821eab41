"""What the benchmark measures on: hosts with a daemon each, and containers with a probe in them."""

import contextlib
import os
import secrets
import subprocess
import time
from pathlib import Path

from tests.containers.rig import Devices
from tests.support.containers import Spec, make_rootfs, vsysfs_hooks
from tests.support.daemon import Daemon
from tests.support.needs import need_tool
from tests.support.oci import Runtime
from vsysfs.host.load import loaded_host
from vsysfs.host.scan import scan
from vsysfs.host.sim.builder import build

#: The GPUs of each 2-GPU view, in turn.
PAIRS = ((0, 1), (2, 3), (4, 5), (6, 7))
TOP_FOLDERS = ("block", "bus", "class", "dev", "devices", "module")


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Probe:
    """probe.c, started by `argv`: in `container`, if it has one of its own."""

    def __init__(self, sandbox, argv, container=None):
        self.container = container
        self._process = sandbox.popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.result()

    def send(self, *words):
        print(*words, file=self._process.stdin, flush=True)

    def result(self):
        line = self._process.stdout.readline()
        assert line, "the probe failed: see its message above"
        return float(line)

    def ask(self, *words):
        self.send(*words)
        return self.result()

    def leave(self):
        """Ends the probe. The container goes on."""
        self._process.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.leave()
        if self.container:
            self.container.remove()


class Lab(contextlib.ExitStack):
    def __init__(self, sandbox):
        super().__init__()
        self.sandbox = sandbox
        self.rootfs = make_rootfs(sandbox.folder)
        self.program, source = self.rootfs / "bin/probe", Path(__file__).with_name("probe.c")
        subprocess.run([need_tool("gcc"), "-O2", "-o", self.program, source], check=True)
        self.runc = self.enter_context(Runtime(sandbox))

    def simulate(self, description):
        folder = self.sandbox.folder / f"host-{secrets.token_hex(3)}"
        folder.mkdir()
        build(description, folder)
        return folder

    def probe(self, *, hooks=None, binds=(), devices=()):
        """Starts a container that has this machine's programs."""
        programs = [folder for folder in ("/usr", "/lib", "/lib64", "/etc") if os.path.exists(folder)]
        container = self.runc.start(
            lambda config: config.update(hooks=hooks or {}),
            rootfs=self.rootfs,
            binds=[*programs, *binds],
            devices=devices,
        )
        return Probe(self.sandbox, [*self.runc.argv, "exec", container.id, "/bin/probe"], container)

    def plain(self, host):
        """A container with no view, that has a simulated host's own files in /sys."""
        return self.probe(binds=[f"{host}/sys/{name}:/sys/{name}" for name in TOP_FOLDERS])

    def time_runc(self, hooks, devices):
        def edit(config):
            config["process"]["args"], config["hooks"] = ["true"], hooks

        id = f"c{secrets.token_hex(5)}"
        bundle = self.runc.bundle(id, Spec(rootfs=self.rootfs, devices=devices), edit)
        return seconds(lambda: self.runc.command("run", "--bundle", bundle, id))


class Served:
    """A simulated host with its daemon in a cgroup of its own."""

    def __init__(self, lab, host):
        self.lab, self.host = lab, host
        name = secrets.token_hex(3)
        cgroup = f"/sys/fs/cgroup{lab.sandbox.cgroup}/daemon-{name}"
        self.cgroup = lab.sandbox.path(cgroup)
        self.cgroup.mkdir(parents=True)
        with loaded_host(str(host)) as opened:
            self.inventory = scan(opened)
        self.runtime_dir = f"/run/vsysfs-{name}"
        self.hooks = vsysfs_hooks(runtime_dir=self.runtime_dir)
        join = ["sh", "-ec", f'echo $$ >{cgroup}/cgroup.procs; exec "$@"', "sh"]
        self.daemon = Daemon(lab.sandbox, host=host, prefix=join, runtime_dir=self.runtime_dir)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.daemon.stop()

    def nodes(self, number=0):
        """Two GPUs and their adapters. Call `make_nodes` first."""
        gpus = PAIRS[number % len(PAIRS)]
        return Devices(self.inventory).nodes(gpus, [f"mlx5_{gpu}" for gpu in gpus])

    def make_nodes(self):
        self.lab.sandbox.make_nodes(self.inventory)

    def view(self, number=0, binds=()):
        return self.lab.probe(hooks=self.hooks, binds=binds, devices=self.nodes(number))

    def view_of_all_rails(self):
        rails = range(len(self.inventory.gpus))
        nodes = Devices(self.inventory).nodes(rails, [f"mlx5_{rail}" for rail in rails])
        return self.lab.probe(hooks=self.hooks, devices=nodes)

    def time_hooks(self):
        """What the hook adds to `runc run`."""
        return self.lab.time_runc(self.hooks, self.nodes()) - self.lab.time_runc({}, self.nodes())

    def cpu_seconds(self):
        return int((self.cgroup / "cpu.stat").read_text().split("usage_usec")[1].split()[0]) / 1e6

    def mebibytes(self):
        """What its processes have resident, shared pages included, and the files of its runtime folder."""
        kibibytes = int(self.lab.sandbox.sh(f"du -sk {self.runtime_dir}").split()[0])
        for pid in (self.cgroup / "cgroup.procs").read_text().split():
            with contextlib.suppress(OSError, IndexError):  # a probe of its health, which has just ended
                kibibytes += int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0])
        return kibibytes / 1024
