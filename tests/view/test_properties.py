"""Generated hosts and assignments: no view leaks a name or lends a privilege, and none loses what is its."""

import posixpath
import random
import stat
from contextlib import closing

import pytest

from tests.support.audit import Item, audit, names_in, snapshot_of_folder, snapshot_of_view
from tests.support.hosts import random_description
from vsysfs.host.files import open_host
from vsysfs.host.scan import scan
from vsysfs.host.sim.builder import build
from vsysfs.policy.assignment import Assignment
from vsysfs.view.view import View


def random_assignment(rng, inventory):
    def some(items):
        return frozenset(item for item in items if rng.random() < 0.4)

    ports = some((adapter.key, port.number) for adapter in inventory.adapters for port in adapter.ports)
    return Assignment(
        gpus=some(gpu.address for gpu in inventory.gpus),
        nvswitches=some(switch.address for switch in inventory.nvswitches),
        ports=ports,
        mad=some((*port, kind) for port in sorted(ports) for kind in ("umad", "issm")),
        peermem=rng.choice(["auto", "always", "never"]),
        peer_stubs=rng.random() < 0.2,
    )


def in_use(host):
    enslaved = {name for name in host.sys.names("class/net") if host.sys.resolve(f"class/net/{name}/master")}
    return host.addressed() | enslaved


@pytest.mark.parametrize("seed", range(24))
def test_a_view_shows_its_own_and_nothing_else(seed, tmp_path):
    rng = random.Random(seed)
    build(random_description(rng), tmp_path)
    on_host = snapshot_of_folder(tmp_path)
    with closing(open_host(str(tmp_path))) as host:
        inventory = scan(host)
        for _ in range(2):
            assignment = random_assignment(rng, inventory)
            seen = snapshot_of_view(View(host, inventory, assignment))

            assert audit(seen, inventory, assignment, in_use(host)) == []
            assert in_use(host) <= names_in(seen, "sys/class/net")
            for path, item in seen.items():
                if item.kind == stat.S_IFREG and isinstance(item.content, bytes) and path in on_host:
                    whole = on_host[path].content
                    assert item.content == (whole[:64] if posixpath.basename(path) == "config" else whole), (
                        path
                    )
            unmanaged = ("sys/devices/system/", "sys/devices/virtual/dmi/", "sys/class/nvme/", "sys/block/")
            assert {path for path in on_host if path.startswith(unmanaged)} <= seen.keys()


@pytest.mark.parametrize(
    ("path", "item", "fault"),
    [
        ("sys/class/x", Item(stat.S_IFLNK, b"../devices/gone"), "dangles"),
        ("sys/kernel/x", Item(stat.S_IFREG, b"mlx5_comp0@pci:0000:0c:00.0\n"), "names 0000:0c:00.0"),
        ("sys/kernel/mlx5_1", Item(stat.S_IFDIR, None), "names mlx5_1"),
        ("sys/kernel/x", Item(stat.S_IFREG, b"<root-only>"), "root's bytes"),
        ("dev/infiniband/rdma_cm", Item(stat.S_IFCHR, 1), "/dev has"),
    ],
)
def test_the_audit_finds_a_planted_fault(empty_view, h100_inventory, path, item, fault):
    assert audit(empty_view, h100_inventory, Assignment(), ["ens1f0np0"]) == []
    [found] = audit(empty_view | {path: item}, h100_inventory, Assignment(), ["ens1f0np0"])
    assert fault in found


@pytest.fixture(scope="module")
def empty_view(h100, h100_inventory):
    with closing(open_host(str(h100))) as host:
        return snapshot_of_view(View(host, h100_inventory, Assignment()))
