"""The daemon and runc in a guest. Containers run the machine's own programs, and see the shared folder."""

import contextlib
import os
import re
import secrets
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.support.containers import Spec
from tests.support.oci import Runtime

CHECKOUT = Path(__file__).parents[2]
ROOTFS = Path("/run/rootfs")
CGROUP = "/containers"


class GuestDaemon:
    """`vsysfs serve`, for as long as the guest runs."""

    def __init__(self, guest, policy):
        self.guest = guest
        self.policy_file = guest.shared / "serve.yaml"
        self.policy_file.write_text(policy)
        self.start()

    def start(self):
        patch = Path(__file__).with_name("disks_in_plan")
        self.job = self.guest.start(f"PYTHONPATH={patch} exec vsysfs serve --policy {self.policy_file}")
        self.job.wait_for_output(" serves ")

    @property
    def keeper(self):
        return self.job.pid

    @property
    def worker(self):
        """The pid of the last one that got ready. The log tells it far sooner than `vsysfs status` starts."""
        return int(re.findall(r"worker (\d+) serves", self.job.stderr)[-1])

    def wait_for_successor(self, worker):
        self.guest.until(lambda: self.worker != worker, self.job)

    def serve_disks(self, *containers):
        script = Path(__file__).with_name("serve_disks.py")
        for container in containers:
            self.guest.run(f"{sys.executable} {script} {self.keeper} $(cat /run/{container.name}.pid)")

    @contextlib.contextmanager
    def stopped(self):
        """The keeper stops too, or it would take the worker for hung."""
        self.guest.run(f"kill -STOP {self.keeper} {self.worker}")
        try:
            yield
        finally:
            self.guest.run(f"kill -CONT {self.worker} {self.keeper}")


class GuestContainer:
    """A container that idles until it is removed. `run`, `start` and `eventually` are as the guest's."""

    def __init__(self, guest, name):
        self.guest, self.name = guest, name

    def exec(self, command):
        """Starts a program with `runc exec`, which takes the guest a second."""
        return self.guest.start(f"exec runc exec {self.name} {command}")

    def command(self, script):
        """Joins the container's device cgroup and namespaces, in a fraction of that time."""
        return (
            f"echo $$ >/sys/fs/cgroup{CGROUP}/{self.name}/cgroup.procs\n"
            f"export HOME=/tmp; read -r pid </run/{self.name}.pid || [ $pid ]\n"
            f"exec /run/busybox nsenter -t $pid -m -u -i -n -p /bin/sh -ec {shlex.quote(script)}"
        )

    def start(self, script):
        return self.guest.start(self.command(script))

    def run(self, script, **options):
        return self.guest.run(self.command(script), **options)

    def eventually(self, test, **options):
        self.run(f"until {test}; do sleep 0.2; done", **options)

    def ls(self, *folders):
        """The names in each folder; none if it does not exist."""
        output = self.run("\n".join(f"echo $([ ! -e {path} ] || ls -A {path})" for path in folders)).stdout
        return [set(line.split()) for line in output.splitlines()]

    def remove(self):
        self.guest.run(f"runc delete --force {self.name}")


class GuestRunc:
    def __init__(self, guest, hooks):
        self.guest = guest
        self._bundles = Runtime(SimpleNamespace(folder=guest.shared, cgroup=CGROUP), hooks=hooks)
        guest.run(f"mkdir -p {ROOTFS}/tmp; cd {ROOTFS}; ln -sf usr/bin usr/sbin usr/lib usr/lib64 .")

    def start(self, name, devices=(), *, host_network=True, **changes):
        """`devices` are nodes of the guest, which this side cannot examine. `changes` go into the config."""
        name = name or f"c{secrets.token_hex(4)}"
        numbers = self.guest.run("\n".join(f"stat -c %r {path}" for path in devices)).stdout.split()

        def edit(config):
            config.update(changes, hostname=name)
            config["process"]["env"] = [f"PATH={sys.prefix}/bin:/usr/sbin:/usr/bin", "HOME=/tmp"]
            config["mounts"] += [
                {"destination": path, "type": "tmpfs", "source": "tmpfs"} for path in ("/dev/shm", "/run")
            ]
            for path, rdev in zip(devices, map(int, numbers), strict=True):
                node = {"type": "c", "major": os.major(rdev), "minor": os.minor(rdev)}
                config["linux"]["devices"].append({"path": path, "fileMode": 0o666, **node})
                config["linux"]["resources"]["devices"].append({"allow": True, "access": "rwm", **node})

        spec = Spec(
            binds=sorted(
                {"/usr", "/etc", sys.base_prefix, sys.prefix, str(CHECKOUT), str(self.guest.shared)}
            ),
            host_network=host_network,
            rootfs=ROOTFS,
        )
        bundle = self._bundles.bundle(name, spec, edit)
        self.guest.run(f"runc run --detach --pid-file /run/{name}.pid --bundle {bundle} {name}")
        return GuestContainer(self.guest, name)
