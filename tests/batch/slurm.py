"""A one-node Slurm cluster in a sandbox, with the simulated host's GPUs."""

import socket

from tests.support.needs import lab_dir, need
from tests.support.wait import wait_for

_SETTINGS = """\
ClusterName=test
SlurmctldHost={name}(127.0.0.1)
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
MailProg=/bin/true
# The machine's cgroups are not the test's to change, so no device is constrained.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
GresTypes=gpu
NodeName={name} NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:{gpus}
PartitionName=all Nodes=ALL Default=YES
"""


def start_slurm(sandbox, inventory):
    """Afterwards `srun` and `sbatch` work in the sandbox, whose /dev must hold the GPUs' nodes."""
    lab = lab_dir() / "slurm"
    need(lab.is_dir(), f"{lab} is missing: run .ci/setup-slurm")
    name = socket.gethostname().partition(".")[0]
    sandbox.sh(
        f"mkdir -p /run/munge /run/slurm/state /run/slurm/spool /etc/slurm /run/programs/sbin;"
        f"for name in slurmctld slurmd slurmstepd; do ln -s $name-wlm /run/programs/sbin/$name; done;"
        f"mount -t overlay overlay -o lowerdir=/run/programs:{lab}:/usr /usr;"
        f"echo 127.0.0.1 localhost {name} >/run/hosts; mount --bind /run/hosts /etc/hosts;"
        # With no other address, the resolver takes IPv4 to be absent.
        "ip address add 192.0.2.1/32 dev lo;"
        "mount -t tmpfs tmpfs /sys/fs/cgroup; echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf;"
        "mungekey --keyfile=/run/munge/key;"
        "munged --force --key-file=/run/munge/key --log-file=/run/munge/log --seed-file=/run/munge/seed"
    )
    sandbox.path("/etc/slurm/slurm.conf").write_text(_SETTINGS.format(name=name, gpus=len(inventory.gpus)))
    nodes = (node.path for gpu in inventory.gpus for node in gpu.nodes if node.path.startswith("nvidia"))
    sandbox.path("/etc/slurm/gres.conf").write_text("".join(f"Name=gpu File=/dev/{node}\n" for node in nodes))
    sandbox.sh("chmod a+r /etc/slurm/*")

    log_file = sandbox.folder / "slurm.log"
    with log_file.open("w") as log:
        sandbox.popen(["slurmctld", "-D"], stdout=log, stderr=log)
        wait_for(lambda: "Running as primary" in log_file.read_text(), log_file.read_text)
        sandbox.popen(["slurmd", "-D"], stdout=log, stderr=log)
    state = ["sinfo", "--noheader", "--format=%T"]
    wait_for(lambda: sandbox.run(state, check=False).stdout == "idle\n", log_file.read_text)
