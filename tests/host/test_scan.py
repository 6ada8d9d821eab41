"""The inventory of simulated hosts, changed by hand where the simulator has no such device."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys

import pytest

from vsysfs.host import manifest
from vsysfs.host.files import open_host
from vsysfs.host.inventory import Adapter, Inventory, Port, Role
from vsysfs.host.scan import scan
from vsysfs.host.sim import description as d
from vsysfs.host.tree import Folder, Tree

FIRST = "0000:01:00.0"


def function_folder(host, address=FIRST):
    return (host / "sys/bus/pci/devices" / address).resolve()


def netdevs(adapter):
    return [[netdev.name for netdev in port.netdevs] for port in adapter.ports]


def test_gpus_are_indexed_in_pci_order_and_joined_to_their_minors_by_address(h100, h100_inventory):
    gpus = h100_inventory.gpus
    assert [(gpu.index, gpu.address[5:7], gpu.minor) for gpu in gpus[:5]] == [
        (0, "0f", 1),
        (1, "2d", 3),
        (2, "44", 5),
        (3, "5b", 7),
        (4, "89", 0),
    ]
    assert f" {gpus[1].uuid}\n" in (h100 / "proc/driver/nvidia/gpus/0000:2d:00.0/information").read_text()
    assert gpus[1].model == "NVIDIA H100 80GB HBM3"
    assert {node.path: node.rdev for node in gpus[1].nodes} == {
        "nvidia3": os.makedev(195, 3),
        "dri/card2": os.makedev(226, 2),
        "dri/renderD129": os.makedev(226, 129),
    }


def test_nodes_that_all_gpus_share(h100_inventory):
    found = h100_inventory
    assert [(s.address[5:7], s.node.path) for s in found.nvswitches] == [
        (bus, f"nvidia-nvswitch{n}") for n, bus in enumerate(["1a", "1b", "1c", "1d"])
    ]
    controls = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-nvswitchctl"]
    assert [node.path for node in found.control_nodes] == controls
    assert {n: c.rdev for n, c in found.imex_channels.items()} == {
        n: os.makedev(found.imex_major, n) for n in (0, 1)
    }
    assert found.peermem == "570.86.15"


def test_a_vf_and_its_adapter(h100, h100_inventory):
    vf = h100_inventory.functions["0000:e1:00.7"]
    assert (vf.role, vf.physfn, vf.vf_rank, vf.numa) == (Role.RDMA, "0000:e1:00.1", 1, 1)
    assert (vf.root, vf.ancestors) == ("devices/pci0000:e0", ("0000:e0:00.0",))
    assert h100_inventory.functions[vf.physfn].sriov
    adapter = h100_inventory.adapter_by_key[vf.address]
    (port,) = adapter.ports
    assert (adapter.name, port.state, port.link_layer) == ("mlx5_15", "ACTIVE", "Ethernet")
    assert netdevs(adapter) == [["enp225s0f1v1"]]
    assert adapter.inode == (h100 / "sys/class/infiniband/mlx5_15").stat().st_ino
    for node in (adapter.uverbs, port.umad, port.issm):
        folder = h100 / f"sys/dev/char/{os.major(node.rdev)}:{os.minor(node.rdev)}"
        assert (folder / "ibdev").read_text() == "mlx5_15\n"
        assert (node.path, node.inode) == (f"infiniband/{folder.resolve().name}", folder.stat().st_ino)


def test_roles_by_class_and_vendor(small_host, inventory_of, put):
    expected = {
        ("0x030200", "0x10de", "0x2330"): Role.GPU,
        ("0x120000", "0x1002", "0x74a1"): Role.GPU,  # MI300X
        ("0x038000", "0x8086", "0x0bd5"): Role.GPU,
        ("0x120000", "0x8086", "0x7d1d"): Role.OTHER,  # a laptop's NPU
        ("0x030000", "0x1a03", "0x2000"): Role.OTHER,  # a BMC
        ("0x030000", "0x1002", "0x515e"): Role.OTHER,  # an older server's console
        ("0x030000", "0x1234", "0x1111"): Role.OTHER,  # QEMU
        ("0x068000", "0x10de", "0x22a3"): Role.NVSWITCH,
        ("0x068000", "0x8086", "0x7113"): Role.OTHER,
        ("0x020000", "0x15b3", "0x1021"): Role.RDMA,
        ("0x080100", "0x15b3", "0x2100"): Role.OTHER,  # data direct
        ("0x060400", "0x15b3", "0x1979"): Role.BRIDGE,
        ("0x020000", "0x1d0f", "0xefa1"): Role.RDMA,
        ("0x020000", "0x1d0f", "0xec20"): Role.OTHER,  # ENA
        ("0x0c0600", "0x1077", "0x7322"): Role.RDMA,
    }
    host = small_host(integrated=(d.Chipset(),) * len(expected))
    for slot, values in enumerate(expected):
        for name, value in zip(("class", "vendor", "device"), values, strict=True):
            put(function_folder(host, f"0000:00:{slot:02x}.0") / name, value)
    assert [f.role for f in inventory_of(host).functions.values()] == list(expected.values())


@pytest.mark.parametrize("place", ["behind a port", "on the root bus of a guest"])
def test_a_gpus_audio_goes_with_it(small_host, inventory_of, place):
    card = d.Gpu(audio=True)
    found = inventory_of(small_host(card) if place == "behind a port" else small_host(integrated=(card,)))
    (gpu,) = found.gpus
    assert gpu.parts == (gpu.address[:-1] + "1",)
    assert found.functions[gpu.parts[0]].role is Role.GPU_PART


def test_classify_takes_a_cards_other_functions_but_not_a_chipsets(small_host, inventory_of, put):
    host = small_host(d.Chipset(device=0xB, functions=3), integrated=(d.Chipset(device=0xB, functions=2),))
    for address in ("0000:00:00.0", FIRST, "0000:01:00.2"):
        put(function_folder(host, address) / "device", "0x000a")
    found = inventory_of(host, (0x8086, 0xA))
    assert {gpu.address: gpu.parts for gpu in found.gpus} == {
        "0000:00:00.0": (),
        FIRST: ("0000:01:00.1",),
        "0000:01:00.2": ("0000:01:00.1",),
    }
    assert found.functions["0000:00:00.1"].role is Role.OTHER


def test_classify_wins_over_any_class(small_host, inventory_of):
    found = inventory_of(small_host(d.Nic(), d.NvSwitch()), (0x15B3, 0x1021), (0x10DE, 0x22A3))
    assert (len(found.gpus), found.nvswitches) == (2, ())


def test_a_uuid_that_the_driver_does_not_know_yet(small_host, inventory_of, put):
    host = small_host(d.Gpu())
    put(
        host / f"proc/driver/nvidia/gpus/{FIRST}/information",
        "GPU UUID: \t GPU-????????-????\nDevice Minor: 4",
    )
    (gpu,) = inventory_of(host).gpus
    assert (gpu.uuid, gpu.minor) == (None, 4)


def test_ancestry_behind_vmd(small_host, inventory_of):
    found = inventory_of(small_host(integrated=(d.Vmd((d.Gpu(),)), d.Gpu())))
    assert [gpu.address for gpu in found.gpus] == ["0000:00:01.0", "10000:01:00.0"]
    behind = found.functions["10000:01:00.0"]
    assert (behind.root, behind.ancestors) == ("devices/pci0000:00", ("0000:00:00.0", "10000:00:00.0"))


def test_two_ports_on_one_function_with_ipoib_children(small_host, inventory_of, put):
    host = small_host(d.Nic(driver="mlx4_core", ports=2, partition=0x8001, down=(1,)))
    expected = [["ibp1s0", "ibp1s0.8001"], ["ibp1s0d1", "ibp1s0d1.8001"]]
    (adapter,) = inventory_of(host).adapters
    assert netdevs(adapter) == expected
    assert [(port.state, port.umad.path) for port in adapter.ports] == [
        ("ACTIVE", "infiniband/umad0"),
        ("DOWN", "infiniband/umad1"),
    ]
    # Before Linux 4.20, IPoIB left dev_port at 0.
    put(host / "sys/class/net/ibp1s0d1/dev_port", "0")
    put(host / "sys/class/net/ibp1s0d1/dev_id", "0x1")
    assert netdevs(inventory_of(host).adapters[0]) == expected


def test_a_bond_has_one_adapter_for_two_functions(small_host, inventory_of):
    found = inventory_of(small_host(d.Nic("Ethernet", functions=2, bond=True)))
    (adapter,) = found.adapters
    assert (adapter.name, netdevs(adapter)) == ("mlx5_bond_0", [["enp1s0f0", "bond0"]])
    assert found.functions["0000:01:00.1"].role is Role.RDMA


def test_sub_functions_and_representors(small_host, inventory_of):
    found = inventory_of(small_host(d.Nic("Ethernet", vfs=1, switchdev=True, subfunctions=1)))
    assert {adapter.key: (adapter.address, netdevs(adapter)) for adapter in found.adapters} == {
        FIRST: (FIRST, [["enp1s0"]]),
        f"{FIRST}/sf88": (FIRST, [["enp1s0s88"]]),
        "0000:01:00.1": ("0000:01:00.1", [["enp1s0v0"]]),
    }


def test_a_gid_table_does_not_lend_a_vf_the_hosts_interface(small_host, inventory_of, put):
    host = small_host(d.Nic("Ethernet"), d.Ethernet("eth0"))
    shutil.rmtree(function_folder(host) / "net")  # it moved into a pod, and is eth0 there
    put(host / "sys/class/infiniband/mlx5_0/ports/1/gid_attrs/ndevs/0", "eth0")
    assert netdevs(inventory_of(host).adapters[0]) == [[]]


def test_software_adapters_take_the_place_of_their_netdev(small_host, inventory_of, put):
    cards = (d.Ethernet("a", software_rdma="rxe"), d.Ethernet("b", software_rdma="siw"))
    host = small_host(*cards, d.Nic("Ethernet", functions=2, bond=True, vlan=7))
    found = inventory_of(host)
    _, rxe, siw = found.adapters
    assert (rxe.key, rxe.address, rxe.place, netdevs(rxe)) == (f"guid:{rxe.guid}", None, FIRST, [["a"]])
    assert (siw.place, netdevs(siw), siw.ports[0].umad) == ("0000:02:00.0", [["b"]], None)
    assert found.functions[FIRST].role is Role.OTHER

    put(host / "sys/class/infiniband/rxe0/parent", "vlan7-0")
    put(host / "sys/class/infiniband/siw0/node_guid", rxe.guid)
    found = inventory_of(host)
    assert found.adapters[1].place == "0000:03:00.0"
    assert [adapter.key for adapter in found.adapters[1:]] == [f"{rxe.key}/vlan7-0", f"{rxe.key}/iwarp"]


def test_a_scan_can_leave_out_what_asks_the_firmware(small_host):
    with contextlib.closing(open_host(str(small_host(d.Nic())))) as host:
        ports = [scan(host, link_states=wanted).adapters[0].ports[0] for wanted in (True, False)]
    assert [(port.state, bool(port.rate)) for port in ports] == [("ACTIVE", True), ("UNKNOWN", False)]


def test_an_adapter_in_another_network_namespace(small_host, inventory_of):
    (adapter,) = inventory_of(small_host(d.Nic(driver="mlx4_core", ports=2, elsewhere=True))).adapters
    assert (adapter.key, adapter.name, adapter.elsewhere) == (FIRST, "mlx4_0", True)
    assert adapter.path.endswith(f"{FIRST}/infiniband/mlx4_0")
    assert ([port.number for port in adapter.ports], adapter.uverbs.path) == ([1, 2], "infiniband/uverbs0")


@pytest.mark.parametrize("missing", ["sys/class/infiniband_verbs", "sys/class/infiniband", manifest.NAME])
def test_a_part_that_others_imply_may_be_missing(small_host, inventory_of, missing):
    host = small_host(d.Gpu(), d.NvSwitch(), d.Nic(vfs=1), d.Ethernet(software_rdma="rxe"), imex_channels=1)
    whole = inventory_of(host)
    (host / missing).rename(host / "aside")
    assert inventory_of(host) == whole


def test_an_empty_sys_is_a_host_with_nothing(tmp_path, inventory_of):
    (tmp_path / "sys").mkdir()
    assert inventory_of(tmp_path) == Inventory()


@pytest.mark.parametrize("damage", ["fifo", "garbage"])
def test_no_attribute_stops_the_scan(small_host, inventory_of, damage):
    host = small_host(d.Gpu(), d.Nic(ports=2, vfs=1), d.Ethernet(software_rdma="rxe"))
    for path in [*host.glob("sys/**/*"), *host.glob("proc/**/*")]:
        if path.is_file() and not path.is_symlink() and path.name != "ibdev":
            path.unlink()
            if damage == "fifo":
                os.mkfifo(path)
            else:
                path.write_bytes(b"../\xff\0:-1\n")
    found = inventory_of(host)
    assert ([gpu.address for gpu in found.gpus], len(found.adapters)) == ([FIRST], 3)


class Watched(Tree):
    """Calls `self.before` ahead of each access."""

    def examine(self, path):
        self.before()
        return super().examine(path)

    def listdir(self, path):
        self.before()
        return super().listdir(path)

    def read(self, *args, **options):
        self.before()
        return super().read(*args, **options)

    def folder(self, path):
        self.before()
        with super().folder(path) as found:
            return ByPath(self, found.path, found.inode())


class ByPath(Folder):
    """In sysfs, the files of an open folder go with their device. In a renamed folder they would stay."""

    def __init__(self, tree, path, inode):
        super().__init__(tree, path, -1)
        self.inode = lambda: inode

    def names(self):
        return self._tree.names(self.path)

    def text(self, name):
        return self._tree.text(f"{self.path}/{name}")

    def link(self, name):
        with contextlib.suppress(OSError):
            return self._tree.readlink(f"{self.path}/{name}")
        return ""


def scan_as_live(folder, before):
    with contextlib.closing(open_host(str(folder))) as host:
        tree = Watched(host.sys.fd)
        tree.before = before
        return scan(dataclasses.replace(host, sys=tree, folder=None))


def test_a_switch_that_is_unplugged_at_any_moment_of_the_scan(small_host):
    host = small_host(d.Switch((d.Gpu(), d.Nic(vfs=1))), iommu=False)
    switch = function_folder(host)
    calls = []
    whole = scan_as_live(host, lambda: calls.append(1))
    sizes = set()
    for moment in range(len(calls)):
        countdown = iter(range(moment, -len(calls) * 9, -1))
        found = scan_as_live(host, lambda: next(countdown) or switch.rename(host / "aside"))  # noqa: B023
        (host / "aside").rename(switch)
        sizes.add(len(found.functions))
        for address, function in found.functions.items():
            assert function.role is whole.functions[address].role
            assert {*function.ancestors, function.physfn or address} <= set(found.functions)
        assert all(not a.elsewhere and a.address in found.functions for a in found.adapters)
    assert {1, len(whole.functions)} <= sizes


def test_each_further_vf_costs_the_same_few_accesses(small_host):
    def accesses(vfs):
        calls = []
        host = small_host(d.Nic("Ethernet", vfs=vfs, switchdev=True), iommu=False)
        scan_as_live(host, lambda: calls.append(1))
        shutil.rmtree(host)
        return len(calls)

    few, more, many = accesses(2), accesses(4), accesses(12)
    assert (many - more) / 8 == (more - few) / 2 < 30


@pytest.mark.parametrize("ports", [1, 2])
def test_what_is_inferred_for_a_vf_is_what_its_files_say(small_host, inventory_of, ports):
    host = small_host(d.Nic(driver="mlx4_core", ports=ports, vfs=3))
    found = inventory_of(host)
    assert [f.vf_rank for f in found.functions.values() if f.physfn] == [0, 1, 2]
    for adapter in found.adapters:
        function, folder = found.functions[adapter.address], function_folder(host, adapter.address)
        said = [int((folder / name).read_text(), 0) for name in ("class", "vendor", "device", "numa_node")]
        assert [function.pci_class, function.vendor, function.device, function.numa] == said
        assert host / "sys" / function.path == folder
        for port in adapter.ports:
            for node in (port.umad, port.issm):
                said = [(host / "sys" / node.sys_path / name).read_text() for name in ("ibdev", "port")]
                assert said == [f"{adapter.name}\n", f"{port.number}\n"]


def test_no_attribute_or_function_is_read_through_a_link_out(small_host, inventory_of, tmp_path, put):
    host = small_host(d.Nic(), d.Gpu())
    put(tmp_path / "outside/rate", "secret")
    rate = host / "sys/class/infiniband/mlx5_0/ports/1/rate"
    rate.unlink()
    rate.symlink_to(tmp_path / "outside/rate")
    gpu = function_folder(host, "0000:02:00.0")
    gpu.symlink_to(gpu.rename(tmp_path / "outside/gpu"))
    found = inventory_of(host)
    assert (found.adapters[0].ports[0].rate, found.gpus) == (None, ())


def test_the_live_scan_finds_the_functions_that_the_kernel_lists():
    with contextlib.closing(open_host(None)) as host:
        assert set(scan(host).functions) == set(os.listdir("/sys/bus/pci/devices"))
        assert host.dev_nodes("")["null"] == os.stat("/dev/null").st_rdev


def test_the_workers_imports_stay_light():
    code = "import sys, vsysfs.host.files, vsysfs.host.scan; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"pyudev", "tarfile", "vsysfs.host.sim", "vsysfs.host.capture"} & set(loaded.split())


def test_a_changed_copy_of_an_adapter_leaves_the_original_its_ports():
    original = Adapter(key="a", name="a", ports=(Port(1),))
    copy = dataclasses.replace(original, key="b")
    assert (original.ports[0].id, copy.ports[0].id) == (("a", 1), ("b", 1))
