"""Views with `rebuild_pci`: their shape, and the distances that libraries take from their paths."""

import dataclasses
import posixpath
import random
import stat
from contextlib import closing

import pytest

from tests.support.audit import audit, names_in, resolve, snapshot_of_view
from tests.support.guests import GUESTS, paired
from tests.support.hosts import random_description
from tests.support.policies import Machine
from tests.support.small_node import SmallNode
from tests.view.test_properties import in_use, random_assignment
from vsysfs.host.files import open_host
from vsysfs.host.inventory import Role
from vsysfs.host.scan import scan
from vsysfs.host.sim.builder import build
from vsysfs.view.view import View

pytestmark = pytest.mark.slow

EVERYTHING = "gpus: all, rdma: all, rebuild_pci: true"
FROM_THE_FILE = ("numa_node", "local_cpu", "max_link_", "current_link_")


def view_of(guest, keys):
    return View(guest.host, guest.inventory, guest.view(keys, guest.top))


def value(seen, path):
    return seen[resolve(seen, path)].content.decode().strip()


def by_bus(seen, address):
    """A function's folder as NCCL finds it, which must be where NVSHMEM finds it."""
    bus = f"sys/class/pci_bus/{address[:-5]}"
    folder = resolve(seen, f"{bus}/../../{address}")
    assert folder and folder == resolve(seen, f"{bus}/device/{address}")
    return folder


def distance(seen, one, other):
    """By the folder that two paths share, and else by their NUMA nodes, as UCX and NVSHMEM judge it."""
    shared = posixpath.commonpath([one, other])
    if shared == "sys/devices":
        return "NODE" if value(seen, f"{one}/numa_node") == value(seen, f"{other}/numa_node") else "SYS"
    if shared.count("/") == 2:
        return "PHB"
    return "PIX" if one.count("/") - shared.count("/") == 2 else "PXB"


def shape_faults(seen):
    """What a kernel's tree would not have, but for real functions that lie in another PCI domain."""
    listed = {
        name: resolve(seen, f"sys/bus/pci/devices/{name}") for name in names_in(seen, "sys/bus/pci/devices")
    }
    for name, folder in listed.items():
        is_spare_port = name.endswith(".7") and "/pcifff" in folder  # on a real bus, for hwloc alone
        if posixpath.basename(folder) != name or not (is_spare_port or by_bus(seen, name) == folder):
            yield f"{name} is at {folder}"
        above = posixpath.dirname(folder)
        # A made-up bridge, or an adapter with a made-up address.
        if name.startswith(("fff", "0000:f")) and f"{above}/config" in seen:
            first, last = seen[f"{above}/config"].content[0x19:0x1B]
            own_last = (
                seen[f"{folder}/config"].content[0x1A] if "0604" in value(seen, f"{folder}/class") else first
            )
            if int(name[5:7], 16) != first or own_last > last:
                yield f"{name} is outside its bridge's buses"
    for path, item in seen.items():
        if item.kind == stat.S_IFLNK and item.content.endswith(b".."):
            yield f"{path} does not end in its target's name"


@pytest.mark.parametrize("name", GUESTS)
def test_each_gpu_is_beside_its_adapter(cloud, name):
    guest = cloud(name)
    view = view_of(guest, EVERYTHING)
    seen = snapshot_of_view(view)
    assert audit(seen, guest.inventory, view.scope.assignment, in_use(guest.host)) == []
    assert list(shape_faults(seen)) == []
    for gpu, own, numa in guest.rails:
        folder = by_bus(seen, gpu.address)
        assert folder == resolve(seen, f"sys/bus/pci/devices/{gpu.address}")  # as UCX finds it
        assert value(seen, f"{folder}/numa_node") == str(numa)
        for mask, ours in (("cpumap", "local_cpus"), ("cpulist", "local_cpulist")):
            assert value(seen, f"{folder}/{ours}") == value(
                seen, f"sys/devices/system/node/node{numa}/{mask}"
            )
        for _, adapter, its_numa in guest.rails:
            device = resolve(seen, f"sys/class/infiniband/{adapter.name}/device")
            assert device == resolve(seen, f"sys/bus/pci/devices/{posixpath.basename(device)}")
            expected = "PIX" if adapter is own else "NODE" if its_numa == numa else "SYS"
            assert distance(seen, folder, device) == expected


@pytest.mark.parametrize("name", GUESTS)
def test_a_view_of_one_rail_has_only_its_bridges_and_the_same_as_any_view(cloud, name):
    guest = cloud(name)
    one = view_of(guest, "gpus: [3], rdma: nearest, rebuild_pci: true, peer_stubs: false")
    every = view_of(guest, EVERYTHING)
    made_up = {n: e for n, e in one.listing("sys/bus/pci/devices").items() if b"/pcifffe:" in e.data}
    assert len(made_up) == 6  # a root port, a switch with two ports, the GPU and the adapter
    assert one.listing("sys/bus/pci/devices").items() <= every.listing("sys/bus/pci/devices").items()
    assert sum(folder.startswith("pcifffe:") for folder in one.listing("sys/devices")) == 1


def test_an_adapter_on_a_shared_bus_gets_a_bus_of_its_own_and_answers_to_both_addresses(cloud):
    guest = cloud("one bus")
    view, real = view_of(guest, "rdma: mlx5_0, rebuild_pci: true"), guest.adapter("mlx5_0").address
    for folder in ("sys/bus/pci/devices", "sys/bus/pci/drivers/mlx5_core"):
        listing = view.listing(folder)
        assert real not in listing
        assert view.lookup(f"{folder}/{real}") == listing["0000:ff:00.0"]
        assert listing["0000:ff:00.0"].data.endswith(b"/fffe:02:00.0/0000:00:00.7/0000:ff:00.0")
    assert view.lookup(f"sys/devices/pci0000:00/{real}") is None
    assert view.lookup("sys/devices/pci0000:00/0000:ff:00.0") is None
    assert view.lookup(f"sys/bus/pci/devices/{guest.adapter('mlx5_1').address}") is None
    assert view.lookup("sys/bus/pci/devices/0000:fe:00.0") is None


def test_the_link_speeds_are_the_files(cloud):
    guest = cloud("one bus")
    seen = snapshot_of_view(view_of(guest, "gpus: [0], rebuild_pci: true"))
    folder = by_bus(seen, guest.inventory.gpus[0].address)
    for place in (folder, f"{folder}/..", f"{folder}/../..", f"{folder}/../../.."):
        assert {value(seen, f"{place}/{kind}_link_speed") for kind in ("max", "current")} == {
            "16.0 GT/s PCIe"
        }


def test_a_device_that_has_left_takes_its_bridges_along(cloud):
    guest = cloud("hyperv")
    assignment, gone = guest.view(EVERYTHING, guest.top), guest.adapter("mlx5_ib0")
    now = dataclasses.replace(
        guest.inventory,
        functions={a: f for a, f in guest.inventory.functions.items() if a != gone.address},
        devices=tuple(device for device in guest.inventory.devices if device is not gone),
    )
    switch = "sys/devices/pcifffe:01/fffe:01:00.0/fffe:02:00.0"
    for inventory, ports in ((guest.inventory, 2), (now, 1)):
        names = View(guest.host, inventory, assignment).listing(switch)
        assert sum(name.startswith("fffe:03:") for name in names) == ports


def test_a_containers_own_interface_moves_with_its_function_and_brings_its_bridges(tmp_path):
    with SmallNode(tmp_path, live=True) as node:
        inventory = node.machine.inventory
        (tmp_path / "t.xml").write_text(
            paired(
                dataclasses.replace(inventory, devices=(*inventory.gpus, *inventory.adapters[:2]))
            ).replace('numaid="1"', 'numaid="0"')
        )
        assignment = node.machine.view("gpus: [0], rebuild_pci: true", f"topology: {tmp_path}/t.xml")
        own = node.netns_sysfs(net1=node.machine.adapter("mlx5_1").function.path)
        seen = snapshot_of_view(View(node.host, inventory, assignment, own))
    assert resolve(seen, "sys/class/net/net1/device").startswith("sys/devices/pcifffe:06/")
    assert value(seen, "sys/class/net/net1/mtu") == "1234"
    assert [p for p, item in seen.items() if item.kind == stat.S_IFLNK and not resolve(seen, p)] == []


def random_topology(rng, inventory, sockets):
    """A file with every GPU and most network cards, nested at random."""
    cards = [gpu.address for gpu in inventory.gpus]
    for function in inventory.functions.values():
        is_first = function.address.endswith(".0") and not function.physfn
        if is_first and function.pci_class >> 16 == 2 and rng.random() < 0.8:
            cards.append(function.address)
    rng.shuffle(cards)
    items = [f'<pci busid="{address}" link_width="8"/>' for address in cards]
    for number in range(rng.randint(0, 4)):
        size = rng.randint(1, len(items))
        items = [*items[size:], f'<pci busid="ffff:ff:0{number}.0">{"".join(items[:size])}</pci>']
    cpus = (f'<cpu numaid="{rng.randrange(-1, sockets)}">{item}</cpu>' for item in items)
    return f"<system>{''.join(cpus)}</system>"


@pytest.mark.parametrize("seed", range(12))
def test_any_host_rebuilt_by_any_file_keeps_its_promises(seed, tmp_path):
    rng = random.Random(seed)
    description = random_description(rng)
    build(description, tmp_path / "host")
    with closing(open_host(str(tmp_path / "host"))) as host:
        inventory = scan(host)
        (tmp_path / "t.xml").write_text(random_topology(rng, inventory, description.sockets))
        tree = Machine(host, inventory).view("rebuild_pci: true", f"topology: {tmp_path}/t.xml").pci_tree
        plain = random_assignment(rng, inventory)
        assignment = dataclasses.replace(plain, pci_tree=tree)
        seen, before = (snapshot_of_view(View(host, inventory, each)) for each in (assignment, plain))
        assert audit(seen, inventory, assignment, in_use(host)) == []
    assert list(shape_faults(seen)) == []

    for kind in names_in(before, "sys/class") - {"pci_bus"}:
        assert names_in(seen, f"sys/class/{kind}") == names_in(before, f"sys/class/{kind}")
    moves = list(tree.moves(inventory))
    assert {move.function.role for move in moves} >= {Role.GPU}
    for move in moves:
        old, new = f"sys/{move.function.path}", f"sys/{move.path}"
        for path in (path for path in before if path.startswith(f"{old}/")):
            item = seen[new + path.removeprefix(old)]
            if item.kind != stat.S_IFLNK and not posixpath.basename(path).startswith(FROM_THE_FILE):
                assert item == before[path], path
