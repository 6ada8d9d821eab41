"""A batch job in a QEMU guest, in which an ordinary user runs examples/usernetes/job.sh."""

import contextlib
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.guest.hardware import GPU_ID, RAILS, gpu_node
from tests.kubernetes.cluster import DEADLINE, kubernetes_binaries
from tests.kubernetes.examples import EXAMPLES
from tests.support.needs import lab_dir
from tests.support.sandbox import UID, USER, VSYSFS
from tests.usernetes.disk import CONTROL_PLANE, home_disk, usernetes_parts

HOME = "/home/job"
CHANNELS = "/dev/nvidia-caps-imex-channels"
#: The job has the first GPU. These adapters are on its switch, and rxe1 is beside the other GPU.
JOBS_ADAPTERS = {"rxe0", "rxe2"}
_SECOND_NIC = [
    *("-netdev", "hubport,id=wire2,hubid=0"),
    *("-device", "e1000e,bus=slot02,netdev=wire2,mac=52:54:00:7a:3c:12,romfile="),
]

# What a site's administrator, udev and systemd would have done.
_PREPARE_THE_HOST = f"""
    modprobe -a virtio_blk crc32c_generic ext4 tun
    ip link set "$(ls /sys/bus/pci/devices/{RAILS[0].free}/net)" name nic2 up
    ip address add 192.0.2.12/24 dev nic2
    rdma link add rxe2 type rxe netdev nic2
    mkdir {CHANNELS}
    for n in 0 1 2; do mknod {CHANNELS}/channel$n c 60 $n; done
    chmod 666 /dev/fuse /dev/net/tun /dev/infiniband/* /dev/dri/* {CHANNELS}/*

    echo {USER}:x:{UID}:{UID}::{HOME}:/bin/sh >>/etc/passwd
    echo {USER}:x:{UID}: >>/etc/group
    echo {USER}:3000000:65536 | tee -a /etc/subuid >>/etc/subgid
    install -d -o {UID} -m 700 /run/user/{UID} {HOME}
    mount /dev/vda {HOME}
    cp -r files/.config files/usernetes {HOME}
    chown -R {UID}:{UID} {HOME}/.config {HOME}/usernetes
    chown {UID}:{UID} {HOME}

    cd /sys/fs/cgroup
    mkdir -p job/shell job/containers
    for group in . job job/containers; do echo +cpu +cpuset +memory +pids >$group/cgroup.subtree_control; done
    chown -R {UID}:{UID} job
"""
_PODMAN_SETTINGS = {
    "storage.conf": f'[storage]\ndriver = "overlay"\ngraphroot = "{HOME}/storage"\n',
    "containers.conf": """\
[containers]
pids_limit = 0
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "crun"
""",
}


def write_users_files(folder):
    """Write the user's settings, examples and checkout, and run `install usernetes` there."""
    checkout = shutil.copytree(Path(__file__).with_name("checkout"), folder / "usernetes")
    example = shutil.copytree(EXAMPLES / "usernetes", folder / "example")
    # Only its netdev ties a Soft-RoCE adapter to the PCI tree, and the node's network namespace lacks that.
    # So the limit names what `nearest` would choose. The GPUs are QEMU's display cards.
    policy = example / "policy.yaml"
    text = policy.read_text().replace("rdma: nearest", f"rdma: {sorted(JOBS_ADAPTERS)}")
    policy.write_text(f'{text}classify: {{gpu: ["{GPU_ID}"]}}\n')
    (checkout / "patches").mkdir()
    for name in ("etcd", *CONTROL_PLANE):  # a probe would restart what is only slow
        probes = dict.fromkeys(("livenessProbe", "readinessProbe", "startupProbe"))
        patch = {"spec": {"containers": [{"name": name, **probes}]}}
        (checkout / f"patches/{name}.json").write_text(json.dumps(patch))
    (folder / ".config/containers").mkdir(parents=True)
    for name, text in _PODMAN_SETTINGS.items():
        (folder / ".config/containers" / name).write_text(text)
    install = [VSYSFS, "install", "usernetes", "--policy", policy]
    subprocess.run(install, cwd=checkout, check=True, stdout=subprocess.DEVNULL)
    return checkout, example


class Job:
    """Runs commands as the user, in the checkout and with the variables of a Slurm job that has one GPU."""

    def __init__(self, guest, example):
        self.guest, self.example = guest, example

    def start(self, script):
        variables = {
            "HOME": HOME,
            "USER": USER,
            "XDG_RUNTIME_DIR": f"/run/user/{UID}",
            "PYTHONPATH": usernetes_parts() / "compose",
            "KUBECONFIG": f"{HOME}/usernetes/kubeconfig",
            "SLURM_JOB_ID": 1,
            "SLURM_JOB_GPUS": 0,
            "GID_INDEX": 1,
        }
        return self.guest.start(f"""
            echo $$ >/sys/fs/cgroup/job/shell/cgroup.procs
            cd {HOME}/usernetes
            ulimit -n 65536
            export {shlex.join(f"{name}={value}" for name, value in variables.items())}
            PATH=$PATH:{kubernetes_binaries()}:{lab_dir()}/runtimes/bin
            exec setpriv --reuid={UID} --regid={UID} --clear-groups sh -ec {shlex.quote(script)}
        """)

    def sh(self, script):
        return self.start(script).wait(DEADLINE).stdout

    def in_node(self, script):
        return self.sh(f"podman exec usernetes_node_1 sh -ec {shlex.quote(script)}")

    def get(self, what):
        return json.loads(self.sh(f"kubectl get {what} -o json"))


@contextlib.contextmanager
def batch_job(folder):
    """A job on a host with two GPUs, three Soft-RoCE adapters and three IMEX channels. It has yet to run."""
    checkout, example = write_users_files(folder / "files")
    (folder / "disk").mkdir()
    disk = home_disk(folder / "disk", checkout)
    # The clock counts instructions while the guest is busy, so the load on this machine causes no timeout.
    machine = ["-icount", "shift=0", *_SECOND_NIC]
    machine += ["-drive", f"id=home,file={disk},format=raw,if=none,snapshot=on"]
    machine += ["-device", "virtio-blk-pci,bus=pcie.0,drive=home"]
    with gpu_node(folder / "guest", "6.12", *machine) as guest:
        # Only the guest's copy of these folders is opened to the user.
        ways = {up for path in (example, EXAMPLES, sys.prefix, lab_dir()) for up in Path(path).parents}
        guest.run(f"chmod a+rx {shlex.join(map(str, ways))}; cd {folder}\n{_PREPARE_THE_HOST}", DEADLINE)
        yield Job(guest, example)
