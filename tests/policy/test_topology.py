"""NCCL topology files."""

from xml.etree import ElementTree

import pytest

from tests.support.needs import topologies_dir
from tests.support.policies import mlx5
from vsysfs.base.errors import BadInput
from vsysfs.host.sim.named import NAMED
from vsysfs.policy.file.load import load_policy
from vsysfs.policy.selection.decide import assign_view
from vsysfs.policy.topology.distance import distance
from vsysfs.policy.topology.topology_file import cut, load_topology

# It contradicts the simulated H100's own tree, where GPU 0 (0f) is beside mlx5_0 (0c).
REWIRED = """\
<system version="1">
  <cpu numaid="0">
    <pci busid="ffff:ff:01.0" class="0x060400">
      <pci busid="ffff:ff:02.0" class="0x060400">
        <pci busid="0000:0F:00.0" class="0x030200">
          <gpu dev="0"><nvlink target="0000:2d:00.0"/><nvlink target="0000:1a:00.0"/></gpu>
        </pci>
        <pci busid="0000:e1:00.0" class="0x020000"/>
      </pci>
      <pci busid="0000:2a:00.0" class="0x020700"/>
    </pci>
    <pci busid="0000:0c:00.0" class="0x020700"/>
  </cpu>
  <cpu numaid="1"><pci busid="0000:2d:00.0" class="0x030200"/></cpu>
</system>
"""


@pytest.fixture(scope="module")
def guest(machine):
    return machine(*NAMED["hyperv"].roots)


@pytest.fixture
def rewired(tmp_path):
    (tmp_path / "topo.xml").write_text(REWIRED)
    return load_topology(tmp_path / "topo.xml")


def busids(xml):
    return [element.get("busid").lower() for element in ElementTree.fromstring(xml).iter("pci")]


def test_a_flat_guest_knows_only_numa_nodes(guest):
    assert guest.shown(guest.view("gpus: 5, rdma: nearest")) == [5, *(f"mlx5_ib{n}" for n in (4, 5, 6, 7))]


@pytest.mark.parametrize("gpu", range(8))
def test_azures_file_pairs_each_gpu_with_its_adapter(guest, gpu):
    path = topologies_dir() / "azure-ndv5-topo.xml"
    found = guest.view(f"gpus: {gpu}, rdma: nearest", f"topology: {path}")
    assert guest.shown(found) == [gpu, f"mlx5_ib{gpu}"]
    addresses = [*found.gpus, *(key for key, _ in found.ports)]
    assert busids(cut(load_topology(path), addresses)) == [f"ffff:ff:0{gpu + 1}.0", *addresses]


def test_a_dumped_file_agrees_with_the_tree_that_it_was_dumped_from(node):
    topology = load_topology(topologies_dir() / "oci-H100-topology.xml")
    for gpu in node.inventory.gpus:
        for name in mlx5(*range(8)):
            pair = gpu.address, node.adapter(name).address
            assert set(pair) <= set(topology.seats)
            assert distance(node.inventory, topology, *pair) == distance(node.inventory, None, *pair)


def test_the_file_wins_over_sysfs(node, rewired):
    others = ["0000:e1:00.0", "0000:e1:00.1", "0000:e1:01.1", "0000:2a:00.0", "0000:0c:00.0", "0000:2d:00.0"]
    found = [
        str(distance(node.inventory, rewired, "0000:0f:00.0", other)) for other in [*others, "0000:41:00.0"]
    ]
    assert found == ["PIX", "PIX", "PIX", "PXB", "NODE", "SYS", "NODE"]


def test_the_file_is_relative_to_the_policy(node, rewired, tmp_path):
    (tmp_path / "p.yaml").write_text("topology: topo.xml\nviews: [{name: a, gpus: 0, rdma: nearest}]")
    found = assign_view(load_policy(tmp_path / "p.yaml"), None, node.host, node.inventory, {})
    assert node.shown(found) == [0, "mlx5_1"]
    assert found.reasons["0000:2a:00.0:1"].endswith("PXB (mlx5_8 is nearer but slower), by topo.xml")


def test_a_cut_file_names_no_other_device(rewired):
    xml = cut(rewired, ["0000:0f:00.0", "0000:e1:00.1"])
    assert busids(xml) == ["ffff:ff:01.0", "ffff:ff:02.0", "0000:0f:00.0", "0000:e1:00.0"]
    assert "2d:00" not in xml and '<nvlink target="0000:1a:00.0"/>' in xml
    assert xml.count("<cpu ") == 2
    assert len(busids(cut(rewired, rewired.seats))) == 7


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(rewired, tmp_path, encoding):
    (tmp_path / "saved.xml").write_text(REWIRED, encoding, newline="\r\n")
    assert load_topology(tmp_path / "saved.xml").seats == rewired.seats


BAD = {
    "entities": ('<!DOCTYPE s [<!ENTITY a "aaaa">]>\n<system>&a;</system>', ":1: a DOCTYPE that declares"),
    "size": (REWIRED + " " * 1024 * 1024, "larger than 1 MiB"),
    "depth": ("<system>" + "<a>" * 5000, "nested more than 32"),
    "other XML": ('<?xml version="1.0"?>\n<graphs/>', ":2: this XML is neither NCCL's"),
    "hwloc with no device": ('<!DOCTYPE topology SYSTEM "hwloc2.dtd">\n<topology/>', "lstopo --whole-io"),
    "cut short": (REWIRED[:-20], ":14: not valid XML"),
    "busid": (REWIRED.replace("0000:2a:00.0", "2a"), ":10: busid '2a' is not a PCI address"),
    "twice": (REWIRED.replace("2a:00", "0c:00"), ":12: 0000:0c:00.0 is listed in two places; see line 10"),
    "dashes": (f"<!-- ---- GPUs ---- -->\n{REWIRED}", ":1: not valid XML: a comment may not hold two dashes"),
    "Latin-1": (f"<!-- \xa9 2024 -->\n{REWIRED}", ":1: not valid XML: save the file as UTF-8"),
    "no device": ("<system/>", "lists no device"),
    "encoding": ('<?xml version="1.0" encoding="nonsense"?><system/>', "save the file as UTF-8"),
    "missing": (None, "No such file"),
}


@pytest.mark.parametrize("what", BAD)
def test_a_bad_file_is_a_mistake_in_the_policy(tmp_path, what):
    text, expected = BAD[what]
    if text:
        (tmp_path / "topo.xml").write_text(text, "latin-1")
    (tmp_path / "p.yaml").write_text("version: 1\ntopology: topo.xml\n")
    with pytest.raises(BadInput, match=r"p\.yaml:2: topology: .*topo\.xml") as caught:
        load_policy(tmp_path / "p.yaml")
    assert expected in str(caught.value)
