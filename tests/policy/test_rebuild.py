"""`rebuild_pci`: which files fit a host, and what is made of them."""

import json
import re

import pytest

from tests.support.guests import paired
from tests.support.needs import topologies_dir
from tests.support.policies import one_view, parse
from vsysfs.base.errors import BadInput
from vsysfs.base.typed_json import from_json, to_json
from vsysfs.host.load import loaded_host
from vsysfs.host.scan import scan
from vsysfs.host.sim import description as d
from vsysfs.host.sim.named import NAMED
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.topology.distance import distance
from vsysfs.policy.topology.pci_tree import Link
from vsysfs.policy.topology.topology_file import cut, load_topology

KEYS = "gpus: [0], rebuild_pci: true"


def moves(machine, text, folder):
    """By real address, the moves that a topology file with this text brings."""
    (folder / "t.xml").write_text(text)
    tree = machine.view("rebuild_pci: true", f"topology: {folder}/t.xml").pci_tree
    return {move.function.address: move for move in tree.moves(machine.inventory)}


def on_one_switch(*addresses):
    devices = "".join(f'<pci busid="{address}"/>' for address in addresses)
    return f'<system><cpu numaid="0"><pci busid="ffff:ff:01.0">{devices}</pci></cpu></system>'


def test_it_is_off_by_default_and_needs_a_topology(cloud):
    guest = cloud("one bus")
    assert guest.view("gpus: [0]", guest.top).pci_tree is None
    with pytest.raises(BadInput, match=r"policy.yaml:1: views\[0\].rebuild_pci: needs the file"):
        one_view(KEYS)


def test_the_tree_is_saved_whole(cloud):
    guest = cloud("one bus")
    assignment = guest.view(KEYS, guest.top)
    assert assignment.pci_tree
    assert from_json(Assignment, json.loads(json.dumps(to_json(assignment)))) == assignment


NODE_1, GPU_3 = '<cpu numaid="1">', r'<pci busid="0000:00:05.0".*\n'
MISFITS = {
    "a lacking adapter": ("0000:00:06.0", "0000:00:16.0", "t.xml:5: this host has no 0000:00:16.0"),
    "an unlisted GPU": (GPU_3, "", "t.xml: it lacks this host's GPU 0000:00:05.0"),
    "another class": ('06.0" class="0x020700', '06.0" class="0x030200', "t.xml:5: 0000:00:06.0 is another"),
    "an adapter as a disk": (
        '06.0" class="0x0207',
        '06.0" class="0x0108',
        "t.xml:5: 0000:00:06.0 is another",
    ),
    "an adapter as a switch": ('06.0" class="0x0207', '06.0" class="0x0604', "t.xml:5: 0000:00:06.0 is no"),
    "an adapter in no CPU": (
        r'(?s)(<pci busid="0000:00:09.0".*?\n)(.*</cpu>)',
        r"\2\1",
        ":09.0 is no switch",
    ),
    "a negative mask": (NODE_1, '<cpu numaid="1" affinity="-c">', "t.xml:12: '-c' is not a mask of CPUs"),
    "a lacking node": (NODE_1, '<cpu numaid="2">', "t.xml:12: this host has no NUMA node '2'; it has 0-1"),
    "no node": (NODE_1, "<cpu>", "t.xml:12: this host has no NUMA node ''"),
    "other CPUs": (NODE_1, '<cpu numaid="1" affinity="3">', "has the CPUs '0-1', but on this host '2-3'"),
    "a bad mask": (NODE_1, '<cpu numaid="1" affinity="2-3">', "t.xml:12: '2-3' is not a mask of CPUs"),
    "linked switches": ("</pci>", '<pcilink target="ffff:ff:02.0"/></pci>', "t.xml:6: a <pcilink>"),
}


@pytest.mark.parametrize("what", MISFITS)
def test_a_file_that_does_not_fit_is_an_error_only_for_a_rebuilt_view(cloud, tmp_path, what):
    guest, (old, new, expected) = cloud("one bus"), MISFITS[what]
    (tmp_path / "t.xml").write_text(re.sub(old, new, paired(guest.inventory)))
    top = f"topology: {tmp_path}/t.xml"
    with pytest.raises(BadInput, match=r"^policy.yaml:1: cannot rebuild the PCI tree from /") as caught:
        guest.view(KEYS, top)
    assert expected in str(caught.value)
    assert guest.view("gpus: [0], rdma: nearest", top).gpus

    policy = one_view("rebuild_pci: true", top)
    assert guest.container(policy).pci_tree is None  # it has no device, and must start
    with pytest.raises(BadInput, match="cannot rebuild"):
        guest.container(policy, guest.nodes(0))


@pytest.mark.parametrize(
    "mask", ["ffffffff,ffff0000,0", "0xffffffff,0xffff0000,0x0", "FFFFFFFFFFFF000000000000"]
)
def test_a_mask_as_people_type_it(cloud, tmp_path, mask):
    guest = cloud("hyperv")
    text = guest.file.read_text().replace("ffffffff,ffff0000,00000000", mask)
    assert moves(guest, text, tmp_path)["000c:00:00.0"].root.cpu_list == "48-95"


def test_a_tree_has_255_buses_at_most(machine, tmp_path):
    guest = machine(d.Root(0, (), (d.Gpu(),) * 5))
    chain = '<pci busid="ffff:ff:01.0">' * 28, "</pci>" * 28
    gpus = "".join(f'<pci busid="{gpu.address}"/>'.join(chain) for gpu in guest.inventory.gpus)
    with pytest.raises(BadInput, match="more than 255 PCI buses"):
        moves(guest, f'<system><cpu numaid="0">{gpus}</cpu></system>', tmp_path)


def test_a_view_that_narrows_another_keeps_its_tree(cloud):
    guest = cloud("one bus")
    policy = parse(f"{guest.top}\nviews: [{{name: a, match: {{}}, rebuild_pci: true}}, {{name: b, gpus: 0}}]")
    assert guest.container(policy, guest.nodes(0, 1), views=("b",)).pci_tree


def test_a_job_that_names_the_file_is_warned_if_adapters_are_renumbered(cloud):
    shared, own = cloud("one bus"), cloud("root ports")
    assert "unset NCCL_TOPO_FILE" in shared.view(KEYS, shared.top, NCCL_TOPO_FILE="/t.xml").doubt
    assert own.view(KEYS, own.top, NCCL_TOPO_FILE="/t.xml").doubt == shared.view(KEYS, shared.top).doubt == ""


def test_made_up_addresses_avoid_the_domains_of_the_host_and_of_the_file(machine, tmp_path):
    guest = machine(d.Root(0, (), (d.Gpu(),), domain=0xFFFE, vmbus=True))
    [move] = moves(guest, on_one_switch("fffe:00:00.0"), tmp_path).values()
    assert move.path == "devices/pcifffd:01/fffd:01:00.0/fffd:02:00.0/fffd:03:00.0/fffe:00:00.0"


def test_a_card_moves_whole_and_what_the_file_leaves_out_stays(machine, tmp_path):
    guest = machine(d.Root(0, (d.Gpu(audio=True), d.Nic(functions=2, vfs=1), d.Nic("Ethernet"))))
    found = moves(guest, on_one_switch("0000:01:00.0", "0000:02:00.0"), tmp_path)
    by_port = {address[5:]: move.card.port[-4:] for address, move in found.items()}
    assert by_port == {"01:00.0": "00.0", "01:00.1": "00.0", **{f"02:00.{n}": "01.0" for n in range(4)}}
    assert not any(move.renumbered for move in found.values())


def test_on_a_shared_bus_only_adapters_that_nccl_would_fuse_are_renumbered(machine, tmp_path):
    cards = d.Chipset(), d.Gpu(), d.Nic(functions=2), d.Nic(driver="vfio-pci"), d.Ethernet()
    guest = machine(d.Root(0, (), cards))
    found = moves(guest, on_one_switch(*(f"0000:00:0{slot}.0" for slot in range(1, 5))), tmp_path)
    assert len(found) == 5
    renumbered = {address: move.shown_address for address, move in found.items() if move.renumbered}
    assert renumbered == {"0000:00:02.0": "0000:ff:00.0", "0000:00:02.1": "0000:ff:00.1"}


def test_an_adapter_with_vfs_on_a_shared_bus_is_refused(machine, tmp_path):
    guest = machine(d.Root(0, (), (d.Gpu(), d.Nic(vfs=2))))
    with pytest.raises(BadInput, match="its VFs cannot follow"):
        moves(guest, on_one_switch("0000:00:00.0", "0000:00:01.0"), tmp_path)


def test_a_host_with_data_direct_is_refused(machine, tmp_path):
    host = machine(*NAMED["gb300"].roots)
    with pytest.raises(BadInput, match="is a Data Direct function"):
        moves(host, on_one_switch(*(gpu.address for gpu in host.inventory.gpus)), tmp_path)


@pytest.mark.parametrize(
    ("attributes", "link"),
    [
        ('link_speed="8 GT/s" link_width="16"', Link("8.0 GT/s PCIe", 16)),
        ('link_speed="32 GT/s PCIe/s" link_width="8"', Link("32.0 GT/s PCIe", 8)),
        ('link_speed="Unknown" link_width="0"', Link()),
    ],
)
def test_links_as_providers_write_them(tmp_path, attributes, link):
    (tmp_path / "t.xml").write_text(on_one_switch("0000:00:01.0").replace("/>", f" {attributes}/>"))
    assert load_topology(tmp_path / "t.xml").seats["0000:00:01.0"].device.link == link


def test_hwlocs_dump_of_a_dgx2_gives_the_distances_of_the_simulated_one():
    path = topologies_dir() / "hwloc-nvidiaDGX2.xml"
    topology = load_topology(path)
    with loaded_host("dgx2") as host:
        inventory = scan(host)
    gpus = [gpu.address for gpu in inventory.gpus]
    assert set(gpus) <= set(topology.seats)
    found = {(a, b): distance(inventory, topology, a, b) for a in gpus for b in gpus if a != b}
    assert found == {pair: distance(inventory, None, *pair) for pair in found}
    assert set(map(str, found.values())) == {"PIX", "PXB", "NODE", "SYS"}
    with pytest.raises(BadInput, match="this XML is hwloc's"):
        cut(topology, gpus)


@pytest.mark.parametrize(
    ("file", "adapter", "numa", "switches", "link"),
    [
        ("daos-multiport_hfi_topology.xml", "0000:83:00.0", "1", 0, Link()),  # hwloc 1
        ("nixl-p5.48xl-topo.xml", "0000:4f:00.0", "0", 1, Link("8.0 GT/s PCIe", 16)),
        ("prrte-turin-4gpu-nvml.xml", "0000:03:00.0", "1", 1, Link("32.0 GT/s PCIe", 16)),
    ],
)
def test_an_adapter_in_hwlocs_dumps(file, adapter, numa, switches, link):
    seat = load_topology(topologies_dir() / file).seats[adapter]
    assert (seat.cpu.numa, len(seat.switches), seat.device.link, seat.required) == (
        numa,
        switches,
        link,
        True,
    )
