from xml.etree import ElementTree

import pytest

from tests.support.needs import topologies_dir


@pytest.fixture
def ndv5():
    return topologies_dir() / "azure-ndv5-topo.xml"


def switches(xml):
    root = ElementTree.fromstring(xml)
    return [[device.get("busid") for device in switch] for switch in root.findall("cpu/pci")]


def test_each_gpu_is_cut_out_with_the_adapter_that_the_file_gives_it(vsysfs, hyperv, policy, ndv5):
    pairs = switches(ndv5.read_text())
    path = policy(*(f"name: g{n}, gpus: [{n}], rdma: nearest" for n in range(8)), top=f"topology: {ndv5}")
    assert len(pairs) == 8
    for n, pair in enumerate(pairs):
        result = vsysfs("topo", "--nccl", ndv5, path, "--view", f"g{n}", "--host", hyperv)
        assert (switches(result.out), result.err) == ([pair], "")


def test_a_policy_that_would_do_better_with_the_file_is_told_so(vsysfs, hyperv, policy, ndv5):
    result = vsysfs("topo", "--nccl", ndv5, policy("name: a, gpus: [0], rdma: nearest"), "--host", hyperv)
    assert len(switches(result.out)) == 4
    assert result.err.endswith(f"topology: {ndv5}\n")


def test_with_no_policy_it_keeps_what_sys_shows(vsysfs, hyperv, ndv5):
    found = vsysfs("topo", "--nccl", ndv5, "--host", hyperv, "--json").json
    assert switches(found["xml"]) == switches(ndv5.read_text())
    assert (len(found["kept"]), found["missing"]) == (16, [])


def test_a_device_that_the_file_lacks_is_named(vsysfs, h100, policy):
    path = policy("name: a, gpus: [0], rdma: [mlx5_0, mlx5_8]")
    result = vsysfs("topo", "--nccl", topologies_dir() / "oci-H100-topology.xml", path, "--host", h100)
    assert "does not list 0000:e1:00.0" in result.err
    root = ElementTree.fromstring(result.out)
    assert [pci.get("busid") for pci in root.iter("pci") if pci.find("pci") is None] == [
        "0000:0f:00.0",
        "0000:0c:00.0",
    ]


def test_another_machines_file_is_refused(vsysfs, h100, ndv5):
    assert "lists none of the view's devices" in vsysfs("topo", "--nccl", ndv5, "--host", h100, code=2).err


def test_an_hwloc_file_is_refused(vsysfs):
    assert "hwloc" in vsysfs("topo", "--nccl", topologies_dir() / "hwloc-nvidiaDGX2.xml", code=2).err
