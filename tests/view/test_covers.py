"""The choice of covers: whatever is left to the kernel is exactly what the view would show there."""

import os
import posixpath
import random
import shutil
import stat
from contextlib import closing
from dataclasses import replace

import pytest

from tests.support.audit import snapshot_of_folder, snapshot_of_view
from tests.support.hosts import random_description
from tests.view.test_properties import random_assignment
from vsysfs.host.files import open_host
from vsysfs.host.scan import scan
from vsysfs.host.sim import description as d
from vsysfs.host.sim.builder import build
from vsysfs.host.tree import Tree
from vsysfs.policy.assignment import Assignment
from vsysfs.view.covers import MAX_BYPASSES, Covers, Setting, choose_covers
from vsysfs.view.mentions import find_mentions
from vsysfs.view.paths import within
from vsysfs.view.plan import Planner
from vsysfs.view.scope import DeviceLayout, Scope
from vsysfs.view.view import View


def is_served(path, covers):
    return any(within(path, folder) for folder in covers.served) and not any(
        within(path, folder) for folder in covers.bypasses
    )


def shapes(snapshot):
    """Each path in /sys with its type, and with its text if it is a link."""
    return {
        path[4:]: item if item.kind == stat.S_IFLNK else item.kind
        for path, item in snapshot.items()
        if path.startswith("sys/")
    }


def mistakes(real, seen, covers):
    """The paths that differ between the real tree and the view, although the kernel lists their folder."""
    differing = (path for path in {*real, *seen} if real.get(path) != seen.get(path))
    listed = (path for path in differing if not is_served(posixpath.dirname(path), covers))
    # The mounter adds the folders of kernel/ that the real one lacks.
    return sorted(path for path in listed if not (path.startswith("kernel/") and path in covers.served))


@pytest.fixture
def own_sysfs(tmp_path_factory):
    """That of a network namespace with nothing but `lo`."""
    folder = tmp_path_factory.mktemp("netns") / "sys"
    (folder / "devices/virtual/net/lo").mkdir(parents=True)
    (folder / "class/net").mkdir(parents=True)
    (folder / "class/net/lo").symlink_to("../../devices/virtual/net/lo")
    with closing(Tree.open(folder)) as tree:
        yield tree, shapes(snapshot_of_folder(folder.parent))


OTHER_KINDS = {
    "amd": (d.Switch((d.AmdGpu(partitions=2), d.AmdGpu(), d.AmdGpu(), d.Nvme())),),
    "gaudi": (d.Gaudi(), d.Gaudi(nodes="virtual"), d.Gaudi()),
    "slingshot": (d.Cassini(), d.Cassini(), d.Gpu()),
    "omni-path": (d.OmniPath(), d.OmniPath(ports=2), d.OmniPath(), d.Gpu()),
    "efa": (d.Switch((d.Gpu(), d.Gpu(), d.Efa(), d.Efa())),) * 3,
    "iser": (d.Switch((d.Nic(disks=1), d.Nic(disks=2), d.Nic(disks=1), d.Gpu())),),
}


@pytest.mark.parametrize("seed", [*range(10), *OTHER_KINDS])
def test_the_kernel_serves_only_what_the_view_would_show(seed, tmp_path, own_sysfs):
    rng = random.Random(seed)
    small(tmp_path, *OTHER_KINDS[seed]) if seed in OTHER_KINDS else build(random_description(rng), tmp_path)
    on_host = shapes(snapshot_of_folder(tmp_path))
    interfaces = ("class/net/", "devices/virtual/net/")
    in_netns = {path: shape for path, shape in on_host.items() if not path.startswith(interfaces)}
    with closing(open_host(str(tmp_path))) as host:
        layout = DeviceLayout(scan(host))
        for tree, real in ((None, on_host), (own_sysfs[0], in_netns | own_sysfs[1])):
            view = View(host, layout, random_assignment(rng, layout.inventory), tree)
            plan = Planner(host, layout).plan(view, "1", own_dev=True, container=False)
            covers, seen = Covers(plan["served"], plan["bypasses"]), shapes(snapshot_of_view(view))

            assert mistakes(real, seen, covers) == []
            assert all(
                is_served(path, covers)
                for path in host.sys.read_errors
                if path in real and "/lo/" not in path
            )
            assert all(is_served(folder, covers) for folder in view.scope.guarded_folders)
            assert mistakes(real, seen, Covers([], [])), "the check finds nothing even with no cover"


class Node:
    """A simulated host, judged as if it were the live one."""

    def __init__(self, folder):
        self.folder = folder
        with closing(open_host(str(folder))) as host:
            self.inventory = scan(host)
            self.layout = DeviceLayout(self.inventory)
            self.mentions = find_mentions(host, self.layout)._replace(unreadable=frozenset())

    def covers(self, gpus=(), rdma=(), **setting):
        assignment = Assignment(
            gpus=frozenset(self.inventory.gpus[index].address for index in gpus),
            ports=frozenset(port.id for port in self.inventory.ports if port.adapter.name in rdma),
        )
        return choose_covers(Scope(self.layout, assignment), self.mentions, Setting(**setting))

    def port(self, name):
        return next(f"{adapter.path}/ports/1" for adapter in self.inventory.adapters if adapter.name == name)


@pytest.fixture(scope="module")
def node(h100):
    return Node(h100)


def small(folder, *cards, integrated=()):
    roots = (d.Root(0, cards, integrated),)
    build(d.Description(roots, sockets=1, cores=1, gids=2, pkeys=2, peermem=None, imex_channels=0), folder)
    return folder


def test_a_host_with_nothing_to_hide_gets_no_cover_unless_the_job_has_its_dev(tmp_path):
    node = Node(small(tmp_path, d.Nvme(), d.Ethernet("eno1"), None))
    assert node.covers() == node.covers(own_network=True) == ([], [])
    assert {"bus/pci", "class"} <= {*node.covers(own_dev=False).served}


def test_a_network_card_that_is_yet_to_be_classified_covers_nothing_on_such_a_host(tmp_path):
    """Clouds plug in cards all day, and a cover would stay for good."""
    with closing(open_host(str(small(tmp_path, d.Ethernet("eno1"))))) as host:
        found = scan(host)
        known = {address: f for address, f in found.functions.items() if f.pci_class >> 16 != 2}
        layout = DeviceLayout(replace(found, functions=known))
        mentions = find_mentions(host, layout)._replace(unreadable=frozenset())
    assert mentions.hides_interfaces
    for setting in (Setting(), Setting(own_network=True, mount_points=["class/net"])):
        assert choose_covers(Scope(layout, Assignment()), mentions, setting) == ([], [])


def test_a_plain_pf_loses_its_links_to_hidden_vfs(tmp_path):
    """As when RDMA is switched off for a card's PF, and on for its VFs."""
    sys = small(tmp_path, d.Nic("Ethernet", vfs=2)) / "sys"
    pf = next(f for f in Node(tmp_path).inventory.functions.values() if f.sriov)
    (sys / pf.path / "vendor").write_text("0x8086\n")
    for folder in (sys / pf.path).glob("infiniband*"):
        shutil.rmtree(folder)
    for link in sys.glob("class/infiniband*/*"):
        if not link.exists():
            link.unlink()

    node = Node(tmp_path)

    assert [f.role.managed for f in node.inventory.functions.values() if f.pci_class >> 16 == 2] == [0, 1, 1]
    assert is_served(pf.path, node.covers())


def test_a_container_without_devices_has_its_everyday_folders_from_the_kernel(node):
    covers = node.covers(own_network=True)
    for path in (
        *("class/net", "devices/virtual/net/lo", "class/dmi", "devices/virtual/dmi/id", "block"),
        *("class/block", "devices/pci0000:00", "devices/system/cpu", "fs/cgroup"),
    ):
        assert not is_served(path, covers), path


def test_what_libraries_search_is_served_even_in_a_view_of_everything(tmp_path):
    covers = Node(small(tmp_path, d.Gpu())).covers([0])
    assert {"bus/pci", "class/drm", "class/infiniband", "class/infiniband_verbs"} <= {*covers.served}
    assert "module" not in covers.served


def test_an_assigned_port_and_gpu_are_the_kernels_but_for_counters_that_it_would_leave_out(node):
    port = node.port("mlx5_0")
    on_host, isolated = (node.covers([0, 1], ["mlx5_0", "mlx5_1"], own_network=own) for own in (False, True))
    assert not is_served(port, on_host)
    assert is_served(port, isolated)
    assert not is_served(f"{port}/gids", isolated)
    assert not is_served(node.inventory.gpus[0].function.path, on_host)


def test_no_bypass_lies_over_a_mask(node):
    port = node.port("mlx5_0")
    covers = node.covers(rdma=["mlx5_0"], mount_points=[f"{port}/gids/0"])
    assert is_served(f"{port}/gids", covers)
    assert not is_served(f"{port}/counters", covers)


def test_a_folder_is_served_where_a_vf_or_a_card_can_arrive(tmp_path):
    small(tmp_path, d.Nic(), d.Nvme(), d.Gpu())
    plain = Node(tmp_path)
    nic, drive = (f for f in plain.inventory.functions.values() if f.pci_class >> 16 in (1, 2))
    folders = [posixpath.dirname(function.path) for function in (nic, drive)]

    def served(node):
        covers = node.covers([0], ["mlx5_0"])
        return [is_served(folder, covers) for folder in folders], is_served(drive.path, covers)

    assert served(plain) == ([False, False], False)
    (tmp_path / "sys" / nic.path / "sriov_totalvfs").write_text("8\n")
    [slot] = [name for name, address in plain.inventory.slots.items() if drive.address.startswith(address)]
    (tmp_path / f"sys/bus/pci/slots/{slot}/power").write_text("1\n")
    assert served(Node(tmp_path)) == ([True, True], False)


def test_a_class_that_vsysfs_has_never_heard_of_is_served_once_it_links_to_a_gpu(tmp_path):
    node = Node(small(tmp_path, d.Gpu()))
    (tmp_path / "sys/class/sensor").mkdir()
    assert "class/sensor" not in Node(tmp_path).covers().served
    sensor = f"{node.inventory.gpus[0].function.path}/sensor/sensor0"
    os.makedirs(tmp_path / "sys" / sensor)
    (tmp_path / "sys/class/sensor/sensor0").symlink_to(f"../../{sensor}")
    assert "class/sensor" in Node(tmp_path).covers().served


def test_the_mount_table_stays_short_and_assigned_devices_come_first(tmp_path):
    chipset = d.Chipset(functions=8)
    node = Node(small(tmp_path, d.Gpu(), d.Gpu(), integrated=(chipset,) * 12))
    covers = node.covers([1])
    assert len(covers.bypasses) == MAX_BYPASSES
    assert not is_served(node.inventory.gpus[1].function.path, covers)
