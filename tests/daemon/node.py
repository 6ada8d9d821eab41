"""A node on which to mistreat the daemon: the simulated 8-GPU host, runc, and containers that read."""

import json
import os
import re
import secrets
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.containers.rig import Devices
from tests.support.containers import vsysfs_hooks
from tests.support.daemon import Daemon
from tests.support.mounted import processes
from tests.support.needs import need, need_tool
from tests.support.oci import Runtime
from tests.support.wait import wait_for

READER = Path(__file__).with_name("reader.py")
MASKED_FOLDER, MASKED_FILE = "/sys/dev/block", "/sys/devices/virtual/dmi/id/sys_vendor"


def need_resend():
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    need(release >= (6, 9), "before Linux 6.9 a killed worker's requests fail; tests/guest covers that")


def start_reader(sandbox, prefix, host, adapter, root="", *, upgraded=False):
    """Starts reader.py on an adapter that the view at `root` has, and waits for its first round."""
    port = f"class/infiniband/{adapter}/ports/1"
    paths = [
        f"{port}/{name}" for name in ("state", "gids/0", "counters/port_rcv_data", "../../device/vendor")
    ]
    paths.append("class/infiniband_verbs/abi_version")
    values = {f"{root}/sys/{path}": (host / "sys" / path).read_text() for path in paths}
    job = {
        "root": root,
        "upgraded": upgraded,
        "adapter": adapter,
        "values": values,
        "port": sorted(os.listdir(host / "sys" / port)),
    }
    argv = [*prefix, "/usr/bin/python3", "-S", "-c", READER.read_text(), json.dumps(job)]
    reader = sandbox.popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert reader.stdout.readline() == "reading\n"
    return reader


def finish_reader(reader):
    """Asserts that it met no fault, and returns its number of rounds."""
    report = json.loads(reader.communicate("", timeout=60)[0])
    assert report["faults"] == [], report
    return report["rounds"]


def workers(sandbox):
    return {pid for pid, words in processes(sandbox).items() if "vsysfs.launch.worker" in words}


@contextmanager
def frozen(sandbox, pid):
    """Holds a process in a frozen cgroup, where SIGCONT does not wake it but SIGKILL ends it."""
    cgroup = f"/sys/fs/cgroup{sandbox.cgroup}/frozen-{secrets.token_hex(3)}"
    sandbox.sh(f"mkdir -p {cgroup}; cd {cgroup}; echo {pid} >cgroup.procs; echo 1 >cgroup.freeze")
    try:
        wait_for(lambda: "frozen 1" in sandbox.path(f"{cgroup}/cgroup.events").read_text(), "the freezer")
        yield
    finally:
        sandbox.path(f"{cgroup}/cgroup.freeze").write_text("0")


def kill_workers(sandbox, times, rng, daemon=None):
    """Kills each new worker at a random moment: as it starts, once it serves, or once it takes containers."""
    killed = set()
    for _ in range(times):
        pid = wait_for(lambda: min(workers(sandbox) - killed, default=None), "a new worker")
        moment = rng.random()
        if moment < 0.85:
            wait_for(lambda pid=pid: _has_run(sandbox, pid), "the worker to serve")
        if moment < 0.4 and daemon:
            wait_for(lambda pid=pid: f"worker {pid} serves" in daemon.log, "the worker to be ready")
        sandbox.sh(f"sleep {rng.random() * 0.1:.3f}; kill -9 {pid}")
        killed.add(pid)


def _has_run(sandbox, pid):
    """Only a worker that answers the kernel has a third descriptor of /dev/fuse."""
    try:
        return sum(os.readlink(fd).endswith("/fuse") for fd in sandbox.path(f"/proc/{pid}/fd").iterdir()) >= 3
    except FileNotFoundError:
        return False


def as_root_in(container):
    """What goes before a command to run it in a container's mount namespace, and in none of its others."""
    return ["nsenter", f"--target={container.pid}", "--mount", "env", "PATH=/bin"]


class Inner:
    """A shell in a mount namespace that was made from a container's, as enroot and Apptainer make theirs.

    With "locked" it has a user namespace too, and with "elsewhere" its only /sys is at /tmp.
    """

    def __init__(self, container, kind="copy"):
        self._sys = "/tmp" if kind == "elsewhere" else "/sys"
        unshare = ["unshare", "-m", *(["-U"] if kind == "locked" else []), "sh"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        network = ["nsenter", f"--target={container.pid}", "--net"]
        self._shell = container.engine.sandbox.popen([*network, *as_root_in(container), *unshare], **pipes)
        move = "mount -o rbind /sys /tmp && umount -l /sys" if kind == "elsewhere" else "true"
        assert self.sh(f"{move} && echo ready") == "ready"
        for name in ("uid_map", "gid_map") if kind == "locked" else ():
            Path(f"/proc/{self._shell.pid}/{name}").write_text("0 0 1")

    def sh(self, script):
        """The output of a script, with its errors, as one line."""
        print(f"echo $({{ {script}; }} 2>&1)", file=self._shell.stdin, flush=True)
        return self._shell.stdout.readline().strip()

    def adapters(self):
        return self.sh(f"ls {self._sys}/class/infiniband")

    def interfaces(self):
        return self.sh(f"ls {self._sys}/class/net")

    def end(self):
        self._shell.communicate("")


class Node:
    def __init__(self, sandbox, host, inventory):
        need_tool("runc")
        assert os.listdir(f"{host}{MASKED_FOLDER}") and Path(f"{host}{MASKED_FILE}").read_text()
        sandbox.make_nodes(inventory)
        self.sandbox, self.host = sandbox, host
        self.devices = Devices(inventory)
        self.runtime = Runtime(sandbox, hooks=vsysfs_hooks())
        self._daemons = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        logs = "".join(daemon.log for daemon in self._daemons)
        print(logs[-5000:])
        for daemon in self._daemons:
            daemon.process.kill()  # frees any reader that is stuck
        self.runtime.__exit__()
        assert "Traceback" not in logs

    def serve(self, *args, **options):
        self._daemons.append(Daemon(self.sandbox, *args, host=self.host, **options))
        return self._daemons[-1]

    def start(self, rail):
        """A container with one GPU, its adapter, and the machine's Python."""
        binds = [folder for folder in ("/usr", "/lib", "/lib64") if os.path.exists(folder)]
        return self.runtime.start(
            lambda config: config["linux"].update(maskedPaths=[MASKED_FOLDER, MASKED_FILE]),
            devices=self.devices.nodes([rail], [f"mlx5_{rail}"]),
            binds=binds,
        )

    def has_its_view(self, container, rail):
        masked = container.sh(f"ls {MASKED_FOLDER}; cat {MASKED_FILE}")
        found = masked, self.devices.seen_by(container)
        right = found == ("", self.devices.only([rail], [f"mlx5_{rail}"]))
        if not right:
            print(f"{container.id} on rail {rail} sees {found}")
        return right

    def enter(self, container):
        return [*self.runtime.argv, "exec", container.id]

    def read_in(self, container, rail, **options):
        return start_reader(self.sandbox, self.enter(container), self.host, f"mlx5_{rail}", **options)

    def kill_everything(self, daemon):
        def ours():
            return [pid for pid, words in processes(self.sandbox).items() if "from vsysfs." in words]

        self.sandbox.kill_together(*sorted(ours()))
        daemon.process.wait(30)
        wait_for(lambda: not ours(), "the daemon's processes to end")

    def python(self, code, *args, **options):
        """Runs a program beside the daemon, where it may use the sockets."""
        script = self.sandbox.folder / f"script-{secrets.token_hex(3)}.py"
        script.write_text(code)
        return self.sandbox.run(["python3", script, *args], **options).stdout
