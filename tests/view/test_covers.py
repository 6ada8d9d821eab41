"""The choice of mounts: the daemon serves each folder that differs in a view, and hardly any other."""

import os
import posixpath
import random
import shutil
import stat
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from tests.support.audit import snapshot_of_folder, snapshot_of_view
from tests.support.guests import GUESTS
from tests.support.hosts import random_description
from tests.support.policies import Machine
from tests.view.test_properties import random_assignment
from vsysfs.host.files import open_host
from vsysfs.host.scan import scan
from vsysfs.host.sim import description as d
from vsysfs.host.sim.builder import build
from vsysfs.host.tree import Tree
from vsysfs.view import bypasses
from vsysfs.view.bypasses import Mounts, lay_out
from vsysfs.view.covers import Setting, choose_served
from vsysfs.view.mentions import Mentions
from vsysfs.view.plan import Planner
from vsysfs.view.scope import DeviceLayout
from vsysfs.view.view import View


def is_served(path, mounts):
    """Whether the nearest mount at or above a path is a cover."""
    while path and path not in mounts.covers and path not in mounts.bypasses:
        path = posixpath.dirname(path)
    return bool(path) and path not in mounts.bypasses


def shapes(snapshot):
    """Each path in /sys with its type, and with its text if it is a link."""
    return {
        path[4:]: item if item.kind == stat.S_IFLNK else item.kind
        for path, item in snapshot.items()
        if path.startswith("sys/")
    }


def differing_folders(real, seen):
    """The folders of both trees that list a name which only one has, or which differs."""
    folders = {posixpath.dirname(path) for path in {*real, *seen} if real.get(path) != seen.get(path)}
    return {folder for folder in folders if real.get(folder) == seen.get(folder) == stat.S_IFDIR}


def check_plan(view, real, *, exact):
    plan = Planner(view.host, view.scope.layout).plan(view, "1", own_dev=True, container=False)
    mounts, seen = Mounts(plan["served"], plan["bypasses"]), shapes(snapshot_of_view(view))
    differing = differing_folders(real, seen)
    assert differing, "the view hides nothing"
    # The mounter adds what the first lack, and debugfs is no part of sysfs.
    grafted = {*map(posixpath.dirname, plan["grafts"]), "kernel/debug"}
    assert [folder for folder in differing - grafted if not is_served(folder, mounts)] == []
    assert all(is_served(folder, mounts) for folder in view.scope.guarded_folders)
    assert all(
        is_served(posixpath.dirname(path), mounts) or path in mounts.covers for path in mounts.bypasses
    )
    if exact:
        devices = (path for path in real.keys() & seen.keys() if path.startswith("devices/pci"))
        folders = (path for path in devices if seen[path] == real[path] == stat.S_IFDIR)
        unreadable = set(map(posixpath.dirname, view.host.sys.read_errors))
        assert {folder for folder in folders if is_served(folder, mounts)} - differing - unreadable == set()
    return mounts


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


@pytest.mark.parametrize("seed", [*range(12), *OTHER_KINDS])
def test_the_daemon_serves_just_the_folders_that_differ(seed, tmp_path, own_sysfs):
    rng = random.Random(seed)
    small(tmp_path, *OTHER_KINDS[seed]) if seed in OTHER_KINDS else build(random_description(rng), tmp_path)
    on_host = shapes(snapshot_of_folder(tmp_path))
    interfaces = ("class/net/", "devices/virtual/net/")
    in_netns = {path: shape for path, shape in on_host.items() if not path.startswith(interfaces)}
    with closing(open_host(str(tmp_path))) as host:
        layout = DeviceLayout(scan(host))

        def view(host, tree=None):
            return View(host, layout, random_assignment(rng, layout.inventory), tree)

        mounts = check_plan(view(host), on_host, exact=True)
        assert all(is_served(path, mounts) for path in host.sys.read_errors)
        check_plan(view(replace(host, folder=None)), on_host, exact=True)
        check_plan(view(host, own_sysfs[0]), in_netns | own_sysfs[1], exact=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", GUESTS)
def test_so_it_does_with_a_rebuilt_pci_tree(cloud, name):
    guest = cloud(name)
    assignment = guest.view("gpus: [0, 1], rdma: nearest, rebuild_pci: true", guest.top)
    view = View(guest.host, guest.inventory, assignment)
    mounts = check_plan(view, shapes(snapshot_of_folder(guest.host.folder)), exact=False)
    assert not is_served("devices/virtual/dmi/id", mounts)


class Node(ExitStack):
    """A simulated host, judged as if it were the live one."""

    def __init__(self, folder):
        super().__init__()
        self.sys = folder / "sys"
        host = self.enter_context(closing(open_host(str(folder))))
        self.inventory = scan(host)
        self.machine = Machine(host, self.inventory)
        self.host = replace(host, folder=None, sys=Tree(host.sys.fd))

    def own_network(self):
        """A sysfs as the kernel gives it to a container: with no interface, and no port counters."""
        lacking = shutil.ignore_patterns("counters", "hw_counters", "ib?*s0", "en*")
        folder = shutil.copytree(self.sys, self.sys.parent / "netns", symlinks=True, ignore=lacking)
        return self.enter_context(closing(Tree.open(folder)))

    def mounts(self, keys="gpus: none", netns=None, **setting):
        view = View(self.host, self.inventory, self.machine.view(keys), netns)
        served = choose_served(view, Mentions(self.host, view.scope.layout), Setting(**setting))
        return lay_out(view, served, Setting(**setting))

    def adapter(self, name):
        return next(adapter for adapter in self.inventory.adapters if adapter.name == name)


@pytest.fixture
def node_of():
    with ExitStack() as stack:
        yield lambda folder: stack.enter_context(Node(folder))


def small(folder, *cards, integrated=()):
    roots = (d.Root(0, cards, integrated),)
    build(d.Description(roots, sockets=1, cores=1, gids=2, pkeys=2, peermem=None, imex_channels=0), folder)
    return folder


def test_a_host_with_nothing_to_hide_gets_no_cover_unless_the_job_has_its_dev(tmp_path, node_of):
    node = node_of(small(tmp_path, d.Nvme(), d.Ethernet("eno1"), None))
    assert node.mounts() == node.mounts(netns=node.own_network()) == ([], {})
    mounts = node.mounts(own_dev=False)
    assert {"bus/pci/devices", "class"} <= {*mounts.covers}
    assert not is_served("class/net", mounts)


def test_a_network_card_that_is_yet_to_be_classified_covers_nothing_on_such_a_host(tmp_path, node_of):
    """Clouds plug in cards all day."""
    node = node_of(small(tmp_path, d.Ethernet("eno1")))
    known = {address: f for address, f in node.inventory.functions.items() if f.pci_class >> 16 != 2}
    node.inventory = replace(node.inventory, functions=known)
    assert node.mounts() == node.mounts(netns=node.own_network(), mount_points=["class/net"]) == ([], {})


def test_a_plain_pf_loses_its_links_to_hidden_vfs(tmp_path, node_of):
    """As when RDMA is switched off for a card's PF, and on for its VFs."""
    sys = small(tmp_path, d.Nic("Ethernet", vfs=2)) / "sys"
    pf = next(f for f in node_of(tmp_path).inventory.functions.values() if f.sriov)
    (sys / pf.path / "vendor").write_text("0x8086\n")
    for folder in (sys / pf.path).glob("infiniband*"):
        shutil.rmtree(folder)
    for link in sys.glob("class/infiniband*/*"):
        if not link.exists():
            link.unlink()

    node = node_of(tmp_path)

    assert [f.role.managed for f in node.inventory.functions.values() if f.pci_class >> 16 == 2] == [0, 1, 1]
    assert is_served(pf.path, node.mounts())


def test_a_job_has_its_own_devices_and_its_everyday_folders_from_the_kernel(h100, node_of):
    node = node_of(h100)
    adapter = node.adapter("mlx5_0")
    mounts = node.mounts("gpus: [0, 1], rdma: nearest")
    for path in (
        *(node.inventory.gpus[0].function.path, adapter.function.path, f"{adapter.path}/ports/1"),
        *(posixpath.dirname(adapter.function.path), "devices/virtual/net/lo", "devices/virtual/dmi/id"),
        *("block", "class/dmi", "devices/pci0000:00", "devices/system/cpu", "bus/pci/drivers/nvme"),
    ):
        assert not is_served(path, mounts), path


def test_what_libraries_search_is_served_even_in_a_view_of_everything(tmp_path, node_of):
    mounts = node_of(small(tmp_path, d.Gpu())).mounts("gpus: all")
    assert {"bus/pci/devices", "class/drm", "class/infiniband", "class/infiniband_verbs"} <= {*mounts.covers}
    assert "module" not in mounts.covers


def test_in_a_containers_network_the_daemon_adds_counters_and_interfaces(tmp_path, node_of):
    node = node_of(small(tmp_path, d.Nic(), d.Nic()))
    adapter, netns = node.adapter("mlx5_0"), node.own_network()
    port, function = f"{adapter.path}/ports/1", adapter.function.path
    mounts = node.mounts("rdma: [mlx5_0]", netns)
    paths = (function, f"{function}/net", adapter.path, port, f"{port}/counters", f"{port}/gids", "class/net")
    assert [is_served(path, mounts) for path in paths] == [False, True, False, True, True, False, True]
    assert not is_served("class/net", node.mounts(netns=netns))


def test_no_bypass_lies_over_a_mask(tmp_path, node_of):
    node = node_of(small(tmp_path, integrated=(d.Chipset(), d.Gpu(), d.Nic())))
    port = f"{node.adapter('mlx5_0').path}/ports/1"
    mounts = node.mounts("rdma: all", mount_points=[f"{port}/gids/0"])
    assert is_served(f"{port}/gids", mounts)
    assert not is_served(f"{port}/counters", mounts)


def test_a_bridge_is_served_while_a_card_can_arrive_in_its_slot(tmp_path, node_of):
    plain = node_of(small(tmp_path, d.Nvme(), d.Gpu()))
    [drive] = (f for f in plain.inventory.functions.values() if f.pci_class >> 16 == 1)
    [slot] = [name for name, address in plain.inventory.slots.items() if drive.address.startswith(address)]
    (tmp_path / f"sys/bus/pci/slots/{slot}/power").write_text("1\n")
    bridge = posixpath.dirname(drive.path)
    assert not is_served(bridge, node_of(tmp_path).mounts("gpus: all"))

    shutil.rmtree(tmp_path / "sys" / drive.path)
    (tmp_path / "sys/bus/pci/devices" / drive.address).unlink()
    assert is_served(bridge, node_of(tmp_path).mounts("gpus: all"))


def test_a_class_that_vsysfs_has_never_heard_of_is_served_once_it_links_to_a_gpu(tmp_path, node_of):
    node = node_of(small(tmp_path, d.Gpu()))
    (tmp_path / "sys/class/sensor").mkdir()
    assert "class/sensor" not in node.mounts().covers
    sensor = f"{node.inventory.gpus[0].function.path}/sensor/sensor0"
    os.makedirs(tmp_path / "sys" / sensor)
    (tmp_path / "sys/class/sensor/sensor0").symlink_to(f"../../{sensor}")
    assert "class/sensor" in node.mounts().covers
    assert "class/sensor" not in node.mounts("gpus: all").covers


def test_root_gets_the_real_files_of_a_served_folder_as_far_as_it_could_use_them(tmp_path, node_of):
    node = node_of(small(tmp_path, d.Nic("Ethernet", vfs=1)))
    pf = node.adapter("mlx5_0").function.path
    (tmp_path / "sys" / pf / "numa_node").chmod(0o644)
    (tmp_path / "sys/module/zram/parameters").mkdir(parents=True)
    paths = [*(f"{pf}/{name}" for name in ("vendor", "config", "vpd", "numa_node")), "module/zram/parameters"]

    def real(**setting):
        mounts = node.mounts("rdma: [mlx5_0], peermem: always", **setting)
        return [posixpath.basename(path) for path in paths if not is_served(path, mounts)]

    assert real(writable=True) == []
    assert real(may_be_root=True) == ["config", "vpd"]
    assert real(may_be_root=True, writable=True) == ["config", "vpd", "numa_node", "parameters"]


def test_the_mount_table_has_a_limit_and_assigned_devices_come_first(tmp_path, node_of, monkeypatch):
    monkeypatch.setattr(bypasses, "MAX_BYPASSES", 4)
    node = node_of(small(tmp_path, integrated=(d.Chipset(functions=8), d.Gpu(), d.Gpu())))
    mounts = node.mounts("gpus: [1], peer_stubs: false")
    assert len(mounts.bypasses) == 4
    assert not is_served(node.inventory.gpus[1].function.path, mounts)
