"""The twin test on a real kernel's bridges, hot-plug slots, DRM cards and Soft-RoCE adapters."""

import re
import shlex

import pytest

from tests.guest.hardware import GPU_ID, RAILS, nodes_of, one_kernel
from tests.twin.report import compare_argv, parsed

pytestmark = [pytest.mark.guest, one_kernel]

OTHER, OWN = RAILS
POLICY = f"""
version: 1
classify: {{gpu: ["{GPU_ID}"]}}
views:
  - {{name: rail, gpus: ["{OWN.gpu}"], rdma: nearest}}
"""
#: What names the other rail's GPU, the bridge above that, its adapter, or a node that is not assigned.
NOT_OURS = re.compile(
    rf"0000:{OTHER.bus + 2:02x}:00\.0|{OTHER.gpu}|{OTHER.ibdev}"
    "|uverbs0|umad|issm|kernel/(irq|iommu_groups)/|/slots/"
)
#: An emulated guest is slow. These are most of its paths, and the test of this machine walks their like.
SKIPPED = [
    *("kernel/slab", "kernel/btf", "kernel/mm", "module", "firmware", "fs", "devices/system"),
    *("devices/platform", "devices/virtual/tty", "bus/memory", "devices/pci0000:00"),
    *(
        f"devices/virtual/infiniband/{rail.ibdev}/ports/1/{table}"
        for rail in RAILS
        for table in ("gids", "gid_attrs")
    ),
]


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
    print(report)
    assert [path for path, _ in report.known["libudev"] if any(name in path for name in own)] == []
    return report


@pytest.mark.parametrize("uid", [0, pytest.param(65534, marks=pytest.mark.on_request)], ids=["root", "user"])
def test_under_run(guest, uid):
    (guest.shared / "twin.yaml").write_text(POLICY)
    guest.run(
        "chmod 666 /dev/fuse /dev/infiniband/uverbs* /dev/infiniband/rdma_cm; install -m 644 twin.yaml /run"
    )
    plain = ["unshare", "--map-current-user"] if uid else []
    prefix = f"setpriv --reuid {uid} --regid {uid} --clear-groups"
    assert twin(guest, ["vsysfs", "run", "twin.yaml", "--"], plain, prefix).made_up == []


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
    assert {path.rpartition("/")[2] for path in report.made_up} == {"counters", "hw_counters", OWN.netdev}
