"""The twin test on a real kernel's bridges, hot-plug slots, DRM cards and Soft-RoCE adapters."""

import re
import shlex
import sys

import pytest

from tests.batch.slurm import OLDEST, SETTINGS
from tests.guest.hardware import GPU_ID, RAILS, nodes_of, one_kernel
from tests.support.needs import lab_dir, need
from tests.twin.report import compare_argv, parsed

pytestmark = [pytest.mark.guest, one_kernel]

OTHER, OWN = RAILS
POLICY = f"""
version: 1
classify: {{gpu: ["{GPU_ID}"]}}
views:
  - {{name: rail, match: {{}}, gpus: ["{OWN.gpu}"], rdma: nearest}}
"""
#: What names the other rail's GPU or the card that the hot-plug test adds beside it, the bridges above those,
#: that rail's adapter, or a node that is not assigned.
NOT_OURS = re.compile(
    rf"0000:{OTHER.bus + 2:02x}:0[02]\.0|{OTHER.gpu}|{OTHER.ibdev}"
    "|uverbs0|umad|issm|kernel/iommu_groups/|/slots/"
)
#: An emulated guest is slow. These are most of its paths, and the test of this machine walks their like.
SKIPPED = [
    *("kernel/slab", "kernel/btf", "kernel/mm", "kernel/irq", "module", "firmware", "fs", "devices/system"),
    *("devices/platform", "devices/virtual/tty", "bus/memory", "devices/pci0000:00"),
    *(
        f"devices/virtual/infiniband/{rail.ibdev}/ports/1/{table}"
        for rail in RAILS
        for table in ("gids", "gid_attrs")
    ),
]
WAIT_FOR_CONSOLE = """
import os, select
poller = select.poll()
poller.register(fd := os.open("/sys/class/tty/tty0/active", os.O_RDONLY), select.POLLPRI)
console = 2 if os.read(fd, 64) == b"tty1\\n" else 1
print(bool(poller.poll(0)))
os.system(f"/run/busybox chvt {console}")
print(bool(poller.poll(30_000)))
"""
#: Runs its arguments on a one-node cluster with its own daemon. All of that ends with the pid namespace.
SLURM = """
for folder in /run/vsysfs /run/slurm /run/munge /etc/slurm; do
    mkdir -p $folder; mount -t tmpfs -o mode=755 slurm $folder
done
cd /run/slurm; mkdir -p state spool changes work programs/sbin
for name in slurmctld slurmd slurmstepd; do ln -s $name-wlm programs/sbin/$name; done
mount -t overlay overlay /usr -o lowerdir=$PWD/programs:{lab}:/usr,upperdir=$PWD/changes,workdir=$PWD/work
echo 127.0.0.1 localhost guest >hosts; mount --bind hosts /etc/hosts
echo '{settings}MessageTimeout=60' >/etc/slurm/slurm.conf
printf "Name=gpu File=%s\\n" {cards} >/etc/slurm/gres.conf
echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf
{{
    mungekey --keyfile=/run/munge/key
    munged --force --key-file=/run/munge/key --log-file=/run/munge/log --seed-file=/run/munge/seed
    vsysfs serve --policy {policy} &
    vsysfs install slurm
    slurmctld; slurmd
    until [ "$(sinfo --noheader --format=%T)" = idle ] && vsysfs status; do sleep 1; done
}} >&2
"$@"
"""


def twin(guest, viewed, plain=(), prefix=""):
    output = guest.run(
        f"cd /run; {prefix} {shlex.join(compare_argv(viewed, plain, SKIPPED))}", timeout=280
    ).stdout
    report = parsed(output)
    assert report.faults == []
    assert report.tried_libudev
    real = guest.run(f"cd /sys; realpath {shlex.join(report.hidden)}").stdout.splitlines()
    assert f"/sys/devices/virtual/infiniband/{OTHER.ibdev}" in real
    assert [path for path in real if not NOT_OURS.search(path)] == []
    own = (OWN.gpu, OWN.nic, OWN.ibdev)
    assert [path for path, _ in report.known["libudev"] if any(name in path for name in own)] == []
    return report


def as_user(uid):
    return f"setpriv --reuid {uid} --regid {uid} --clear-groups"


@pytest.fixture
def policy(guest):
    (guest.shared / "twin.yaml").write_text(POLICY)
    guest.run("""
        chmod 666 /dev/fuse /dev/infiniband/uverbs* /dev/infiniband/rdma_cm /dev/dri/card*
        install -m 644 twin.yaml /run
    """)
    return "/run/twin.yaml"


@pytest.mark.parametrize("uid", [0, pytest.param(65534, marks=pytest.mark.on_request)], ids=["root", "user"])
def test_under_run(guest, policy, uid):
    plain = ["unshare", "--map-current-user"] if uid else []
    assert twin(guest, ["vsysfs", "run", policy, "--"], plain, as_user(uid)).made_up == []


def test_root_sets_an_attribute_and_reads_all_of_its_own_card_and_a_poller_wakes(guest, policy):
    """The bridge's folder is the daemon's. A change of console is the one change that any guest can make."""
    script = f"""
        cd /sys/bus/pci/devices/{OWN.nic}; wc -c <config; : <resource0
        cd -P /sys/bus/pci/devices/{OTHER.nic}/../..
        stat -fc %T .; echo 0 >d3cold_allowed; cat d3cold_allowed; echo 1 >d3cold_allowed
        {sys.executable} -c {shlex.quote(WAIT_FOR_CONSOLE)}
    """
    output = guest.run(f"vsysfs run {policy} -- sh -ec {shlex.quote(script)}").stdout
    assert output.split() == ["4096", "fuseblk", "0", "False", "True"]


@pytest.mark.on_request
@pytest.mark.parametrize("uid", [0, 65534], ids=["root", "user"])
def test_in_a_slurm_step(guest, policy, uid):
    lab = lab_dir() / OLDEST
    need(lab.is_dir(), f"{lab} is missing: run .ci/setup-slurm")
    cards = [nodes_of(guest, rail.ibdev, rail.gpu)[-1] for rail in RAILS]
    settings = SETTINGS.format(name="guest", folder="/run/slurm", gres="gpu:2", tasks="none")
    script = SLURM.format(lab=lab, settings=settings, cards=" ".join(cards), policy=policy)
    cluster = shlex.join(["unshare", "--mount-proc", "--pid", "--fork", "sh", "-ec", script, "sh"])
    step = ["srun", "--quiet", "--unbuffered", "--gres=gpu:2"]
    assert twin(guest, step, prefix=f"{cluster} {as_user(uid)}").made_up == []


@pytest.mark.on_request
def test_in_a_container_with_its_own_network(guest, runc):
    nodes = nodes_of(guest, OWN.ibdev, OWN.gpu)
    wired = runc.start(None, nodes, host_network=False)
    bare = runc.start(None, nodes, host_network=False, hooks={})
    try:
        report = twin(guest, *(["runc", "exec", container.name] for container in (wired, bare)))
    finally:
        wired.remove()
        bare.remove()
    port = f"devices/virtual/infiniband/{OWN.ibdev}/ports/1"
    assert {f"{port}/hw_counters", f"class/net/{OWN.netdev}"} <= set(report.made_up)
    assert [path for path in report.made_up if port not in path and not path.endswith(OWN.netdev)] == []
