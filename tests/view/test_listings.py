"""Exact listings of views: on the host's network, with a container's own sysfs, and with masks."""

import dataclasses
import errno
import stat

import pytest

from tests.support.audit import resolve, snapshot_of_view
from tests.support.small_node import SmallNode
from vsysfs.view.rules import Rules
from vsysfs.view.view import read

RAIL = "gpus: [0], rdma: [mlx5_0], peer_stubs: false"
SWITCH = "devices/pci0000:00/0000:00:00.0/0000:01:00.0"
GPU, HCA = f"{SWITCH}/0000:02:00.0/0000:03:00.0", f"{SWITCH}/0000:02:01.0/0000:04:00.0"
PF, VF = (f"devices/pci0000:00/0000:00:02.0/0000:09:00.{function}" for function in (0, 1))
RAIL_FUNCTIONS = ["00:00.0", "00:03.0", "01:00.0", "02:00.0", "02:01.0", "03:00.0", "04:00.0", "0a:00.0"]


@pytest.fixture
def node(tmp_path):
    with SmallNode(tmp_path, live=True) as node:
        yield node


def names(view, folder):
    return " ".join(view.listing(f"sys/{folder}"))


def links(view, folder):
    return {name: entry.data.decode() for name, entry in view.listing(f"sys/{folder}").items()}


def dangling(view):
    seen = snapshot_of_view(view)
    return [path for path, item in seen.items() if item.kind == stat.S_IFLNK and not resolve(seen, path)]


def test_one_rail(node):
    view = node.view(RAIL)
    expected = {
        "bus/pci/devices": " ".join(f"0000:{function}" for function in RAIL_FUNCTIONS),
        "bus/pci/slots": "1 2 6",
        "class/infiniband": "mlx5_0",
        "class/infiniband_verbs": "abi_version uverbs1",
        "class/infiniband_mad": "abi_version",
        "devices/virtual/infiniband": "",
        "kernel/irq": "0 32 33 38",
        "kernel/iommu_groups": "0 16 3 4 5 6 7 8",
        "kernel/mm/memory_peers": "nv_mem nv_mem_nc",
        "kernel/debug": "",
    }
    assert {folder: names(view, folder) for folder in expected} == expected
    assert list(view.listing("dev/infiniband")) == ["rdma_cm", "uverbs1"]


def test_the_pf_of_an_assigned_vf_is_a_stub(node):
    view = node.view("rdma: [mlx5_3]")
    assert names(view, PF) == (
        "class current_link_speed current_link_width device local_cpulist local_cpus max_link_speed"
        " max_link_width numa_node revision subsystem subsystem_device subsystem_vendor vendor"
    )
    assert view.lookup("sys/bus/pci/devices/0000:09:00.0") is None
    assert view.lookup(f"sys/{VF}/physfn") is None


def test_on_the_hosts_network_a_hidden_interface_in_use_shows_as_a_virtual_one(node):
    view = node.view(RAIL)
    assert links(view, "class/net") == {
        "eno1": "../../devices/pci0000:00/0000:00:03.0/0000:0a:00.0/net/eno1",
        "enp9s0": "../../devices/virtual/net/enp9s0",
        "ibp4s0": f"../../{HCA}/net/ibp4s0",
        "lo": "../../devices/virtual/net/lo",
    }
    assert names(view, "devices/virtual/net") == "enp9s0 lo"
    moved = view.listing("sys/devices/virtual/net/enp9s0")
    assert set(moved) == set(node.host.sys.names(f"{PF}/net/enp9s0")) - {"device"}
    assert moved["subsystem"].data == b"../../../../class/net"
    assert view.read("sys/devices/virtual/net/enp9s0/mtu") == node.host.sys.read(f"{PF}/net/enp9s0/mtu")


def test_a_container_has_its_own_interfaces_and_the_assigned_ports(node):
    view = node.view(RAIL, node.netns_sysfs(eno1="devices/virtual"))
    assert links(view, "class/net") == {
        "eno1": "../../devices/virtual/net/eno1",
        "ibp4s0": f"../../{HCA}/net/ibp4s0",
        "lo": "../../devices/virtual/net/lo",
    }
    assert names(view, "devices/virtual/net") == "eno1 lo"
    assert names(view, "devices/virtual/net/lo") == "mtu subsystem"
    assert names(view, "devices/pci0000:00/0000:00:03.0/0000:0a:00.0/net") == ""
    assert view.read("sys/devices/virtual/net/lo/mtu") == b"1234\n"
    assert dangling(view) == []


def test_a_containers_interface_wins_a_name_over_an_assigned_ports(node):
    view = node.view(RAIL, node.netns_sysfs(ibp4s0="devices/virtual"))
    assert links(view, "class/net")["ibp4s0"] == "../../devices/virtual/net/ibp4s0"
    assert names(view, f"{HCA}/net") == ""


def test_an_interface_that_moves_in_brings_its_function_but_not_its_adapter(node):
    view = node.view(RAIL, node.netns_sysfs())
    assert view.lookup(f"sys/{VF}") is None
    node.add_interface("net1", VF)
    assert links(view, "class/net")["net1"] == f"../../{VF}/net/net1"
    assert names(view, f"{VF}/net") == "net1"
    assert names(view, f"{VF}/net/net1") == "device mtu subsystem"
    assert names(view, "class/infiniband") == "mlx5_0"
    for path in (VF, f"{VF}/vendor", "bus/pci/devices/0000:09:00.1"):
        verdict = view.verdict(f"sys/{path}")
        assert verdict.entry and not verdict.stable, path
    assert dangling(view) == []


def test_on_a_replayed_host_all_of_a_containers_interfaces_are_virtual(tmp_path):
    with SmallNode(tmp_path, live=False) as node:
        view = node.view(RAIL, node.netns_sysfs(net1=VF))
        assert links(view, "class/net")["net1"] == "../../devices/virtual/net/net1"
        assert names(view, "devices/virtual/net/net1") == "mtu subsystem"
        assert view.lookup(f"sys/{VF}") is None
        assert dangling(view) == []


def test_masked_paths_are_empty(node):
    view = node.view(RAIL, masked=["/sys/firmware/", f"/sys/{GPU}/numa_node", "/sys/class/net/lo", "/sys/x"])
    assert view.lookup("sys/firmware") and names(view, "firmware") == ""
    assert view.explain("sys/firmware/acpi").state == "hidden"
    assert view.read(f"sys/{GPU}/numa_node") == b""
    assert links(view, "class/net")["lo"] == "../../devices/virtual/net/lo"
    assert view.lookup("sys/x") is None


@pytest.mark.parametrize(
    ("path", "on_hosts_network", "in_container"),
    [
        (f"{GPU}/vendor", True, True),
        (f"{GPU}/missing", True, True),
        ("class/infiniband/mlx5_0", True, True),
        ("class/infiniband/missing", True, False),  # an adapter can move into the container unannounced
        ("class/infiniband/mlx5_1", False, False),
        ("class/net", False, False),
        ("class/net/lo", False, False),
        (f"{HCA}/net/ibp4s0/mtu", False, False),
        (f"{HCA}/msi_irqs/33", False, False),
        ("kernel/irq", True, True),
        ("kernel/irq/32", False, False),
        ("module/netconsole", True, True),
    ],
)
def test_what_may_be_cached(node, path, on_hosts_network, in_container):
    assert node.view(RAIL).verdict(f"sys/{path}").stable == on_hosts_network
    assert node.view(RAIL, node.netns_sysfs()).verdict(f"sys/{path}").stable == in_container


def test_a_stranger_that_takes_a_software_adapters_name_is_not_read(node):
    view, folder = node.view("rdma: [rxe0]"), node.sys / "devices/virtual/infiniband/rxe0"
    verdict = view.verdict("sys/devices/virtual/infiniband/rxe0/node_guid")
    assert read(verdict) == (folder / "node_guid").read_bytes()
    folder.rename(node.folder / "old")
    folder.mkdir()
    (folder / "node_guid").write_text("a stranger's\n")
    with pytest.raises(OSError) as caught:
        read(verdict)
    assert caught.value.errno == errno.ENODEV
    assert names(view, "class/infiniband") == ""


@pytest.mark.parametrize(
    "keys", [RAIL, "rdma: [mlx5_3]", "gpus: [0], peer_stubs: true", "gpus: all, rdma: all"]
)
@pytest.mark.parametrize("interfaces", [None, {}, {"net1": VF, "ibp4s0": "devices/virtual"}])
@pytest.mark.parametrize("live", [True, False])
def test_a_listing_leaves_out_by_name_only_what_a_verdict_hides(node, monkeypatch, keys, interfaces, live):
    (node.sys / "class/net/bonding_masters").write_text("\n")
    (node.sys / "class/infiniband/scif0").symlink_to("../../devices/not/captured")
    node.host = dataclasses.replace(node.host, folder=None if live else str(node.folder))
    view = node.view(keys, None if interfaces is None else node.netns_sysfs(**interfaces))
    quick = snapshot_of_view(view)
    monkeypatch.setattr(Rules, "hidden_by_name", lambda *_: set())
    assert quick == snapshot_of_view(view)


@pytest.mark.parametrize("folder", ["bus/pci/devices", "class/infiniband", "class/net"])
def test_a_listing_that_libraries_scan_judges_only_what_shows(node, monkeypatch, folder):
    view, judged, hide_path = node.view(RAIL, node.netns_sysfs()), set(), Rules.hide_path
    monkeypatch.setattr(Rules, "hide_path", lambda rules, o: judged.add(o.path) or hide_path(rules, o))
    shown = view.children(f"sys/{folder}")
    assert judged == {f"{folder}/{name}" for name in shown}
    assert set(node.host.sys.names(folder)) - shown.keys()
