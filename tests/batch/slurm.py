"""A one-node Slurm cluster in a sandbox, with the simulated host's GPUs."""

import socket

import pytest

from tests.support.needs import lab_dir, need
from tests.support.wait import wait_for

SETTINGS = """\
ClusterName=test
SlurmctldHost={name}(127.0.0.1)
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmdLogFile={folder}/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/{tasks}
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
GresTypes=gpu,nic,shard
NodeName={name} NodeAddr=127.0.0.1 CPUs=32 Gres={gres}
PartitionName=all Nodes=ALL Default=YES
PartitionName=debug Nodes=ALL
LaunchParameters=use_interactive_step
"""
#: Folders of the lab: Debian 12's Slurm 22.05, and the newest that Debian has.
OLDEST, NEWEST = RELEASES = ("slurm", "slurm-newest")
#: For a test in which the release plays no part.
ON_ONE_RELEASE = pytest.mark.parametrize("cluster", [OLDEST], indirect=True)


def start_slurm(
    sandbox, gpu_nodes, *, nic_nodes=(), constrain=False, release=OLDEST, more=None, flags="", shards=0
):
    """Afterwards `srun` and `sbatch` work in the sandbox. Slurm counts the GPUs in the order given.

    A MIG slice is several nodes with commas between them.

    To `constrain` devices takes a `node_sandbox`, on a machine with the first version of cgroups.
    `more` has further lines for Slurm's files, by name, and `flags` are those of each GPU in gres.conf.
    """
    lab = lab_dir() / release
    need(lab.is_dir(), f"{lab} is missing: run .ci/setup-slurm")
    name = socket.gethostname().partition(".")[0]
    sandbox.sh("mkdir -p /run/cgroup/devices")
    if constrain:
        need(sandbox.path("/sys/fs/cgroup/devices").is_dir(), "needs the devices controller of cgroup v1")
        own = f"/sys/fs/cgroup/devices{sandbox.cgroup}"
        sandbox.sh(f"mkdir {own}; mount --bind {own} /run/cgroup/devices")
    sandbox.sh(
        f"mkdir -p /run/munge /run/slurm/state /run/slurm/spool /etc/slurm /run/programs/sbin;"
        "mkdir -p /run/usr-changes /run/usr-work;"
        f"for name in slurmctld slurmd slurmstepd; do ln -s $name-wlm /run/programs/sbin/$name; done;"
        f"mount -t overlay overlay /usr -o lowerdir=/run/programs:{lab}:/usr,"
        "upperdir=/run/usr-changes,workdir=/run/usr-work;"
        f"echo 127.0.0.1 localhost {name} >/run/hosts; mount --bind /run/hosts /etc/hosts;"
        # With no other address, the resolver takes IPv4 to be absent.
        "ip address add 192.0.2.1/32 dev lo;"
        "mungekey --keyfile=/run/munge/key;"
        "munged --force --key-file=/run/munge/key --log-file=/run/munge/log --seed-file=/run/munge/seed"
    )
    gres = f"gpu:{len(gpu_nodes)}" + (f",nic:{len(nic_nodes)}" if nic_nodes else "")
    flags = flags and f" Flags={flags}"
    lines = [f"Name=gpu {'MultipleFiles' if ',' in node else 'File'}={node}{flags}\n" for node in gpu_nodes]
    lines += [f"Name=nic File={node}\n" for node in nic_nodes]
    if shards:
        gres += f",shard:{shards}"
        lines.append(f"Name=shard Count={shards}\n")
    constraint = "ConstrainDevices=yes\n" if constrain else ""
    files = {
        "slurm.conf": SETTINGS.format(
            name=name, folder=sandbox.folder, gres=gres, tasks="cgroup" if constrain else "none"
        ),
        "gres.conf": "".join(lines),
        "cgroup.conf": f"CgroupPlugin=cgroup/v1\nCgroupMountpoint=/run/cgroup\n{constraint}",
    }
    for file, text in [*files.items(), *(more or {}).items()]:
        sandbox.sh(f"cat >>/etc/slurm/{file}", input=text)

    log_file = sandbox.folder / "slurm.log"
    with log_file.open("w") as log:
        sandbox.popen(["slurmctld", "-D"], stdout=log, stderr=log)
        wait_for(lambda: "Running as primary" in log_file.read_text(), log_file.read_text)
        sandbox.popen(["slurmd", "-D"], stdout=log, stderr=log)
    state = ["sinfo", "--noheader", "--format=%T"]
    wait_for(lambda: sandbox.run(state, check=False).stdout == "idle\n", log_file.read_text)
