"""The simulated hosts have the shape that a kernel gives, and the wiring of the machines they stand for."""

import os
import random
import re
import stat
import subprocess
from xml.etree import ElementTree

import pytest

from tests.support.hosts import random_description
from tests.support.needs import need_tool, topologies_dir
from vsysfs.host.inventory import Role
from vsysfs.host.sim import description as d
from vsysfs.host.sim.builder import build
from vsysfs.host.sim.layout import Layout
from vsysfs.host.sim.named import NAMED, h100
from vsysfs.host.sim.writer import ROOT_ONLY


def addresses(name, kind):
    return {function.address for function in Layout(NAMED[name]).of(kind)}


def topology(name):
    return ElementTree.parse(topologies_dir() / name)


def entries(folder):
    for parent, folders, files in os.walk(folder):
        yield from (f"{parent}/{name}" for name in folders + files)


def check_shape(folder):
    for path in entries(folder / "sys"):
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            assert os.path.isdir(path) and not os.readlink(path).startswith("/"), path
        elif stat.S_ISREG(mode) and mode & stat.S_IROTH:
            with open(path, "rb") as file:
                data = file.read()
            if path.endswith("/config"):
                assert ROOT_ONLY not in data[:64] and all(data[64:]) and len(data) == 256
            else:
                assert ROOT_ONLY not in data and data[-1:] in (b"", b"\n"), path


def test_h100_has_the_addresses_of_a_real_node():
    real = {pci.get("busid"): pci.get("class") for pci in topology("oci-H100-topology.xml").iter("pci")}
    assert {address for address, kind in real.items() if kind == "0x030200"} == addresses("h100", d.Gpu)
    assert {address for address, kind in real.items() if kind == "0x020000"} < addresses("h100", d.Nic)
    targets = {link.get("target") for link in topology("oci-H100-topology.xml").iter("nvlink")}
    assert targets == addresses("h100", d.NvSwitch)


def test_dgx2_has_every_function_of_a_real_one():
    real = {node.get("pci_busid") for node in topology("hwloc-nvidiaDGX2.xml").iter("object")} - {None}
    assert len(real) > 80
    assert real < {function.address for function in Layout(NAMED["dgx2"]).functions}


def test_hyperv_is_flat_with_the_addresses_of_azures_file(tmp_path, inventory_of):
    build(NAMED["hyperv"], tmp_path)
    functions = inventory_of(tmp_path).functions.values()
    cpus = topology("azure-ndv5-topo.xml").iter("cpu")
    real = {pci.get("busid"): int(cpu.get("numaid")) for cpu in cpus for pci in cpu.findall("pci/pci")}
    assert {function.address: function.numa for function in functions} == real
    assert len({function.root for function in functions}) == 16
    assert all(not f.ancestors and re.search(r"VMBUS:00/[^/]+/pci[^/]+$", f.root) for f in functions)


def test_h100_is_as_awkward_as_a_real_node(h100, h100_inventory):
    check_shape(h100)
    assert len(addresses("h100", d.Chipset)) >= 100
    numbers = [int(a.uverbs.path.removeprefix("infiniband/uverbs")) for a in h100_inventory.adapters]
    assert numbers != sorted(numbers)
    leaks = """bus/pci/drivers/*/{gpu} class/drm/renderD* class/i2c-dev/* bus/i2c/devices/*
        class/hwmon/* class/ptp/*
        class/infiniband_srp/* class/fwctl/* dev/char/231:* bus/auxiliary/drivers/*/mlx5_core.rdma.*
        kernel/iommu_groups/*/devices/{gpu} class/iommu/*/devices/{gpu} class/devlink/*--pci:{gpu}
        bus/pci/devices/0000:00:00.0/consumer:pci:{gpu} bus/pci/devices/*/virtfn0 bus/pci/devices/*/physfn
        bus/pci/devices/*/dep_link bus/acpi/devices/*/physical_node class/pci_bus/0000:0f kernel/debug/mlx5/*
        kernel/pci_switch_link/virtual_switch_links/*/* class/net/*/lower_* bus/pci/devices/*/sriov/0"""
    for pattern in leaks.format(gpu="0000:0f:00.0").split():
        assert list(h100.glob(f"sys/{pattern}")), pattern
    for pattern in ("bus/pci/slots/*/address", "kernel/irq/*/actions", "kernel/irq/*/chip_name"):
        assert any("0000:0c:00" in path.read_text() for path in h100.glob(f"sys/{pattern}")), pattern


def test_a_thousand_vfs_spill_onto_further_buses():
    functions = Layout(h100(vfs=1000)).functions
    assert len({function.address for function in functions if function.physfn}) == 1000
    assert next(f.below for f in functions if f.address == "0000:e0:00.0") == (0xE1, 0xE4)


def test_root_buses_that_overlap_are_refused(tmp_path):
    with pytest.raises(ValueError, match="too few bus numbers"):
        build(d.Description((d.Root(0, (d.Gpu(), d.Gpu())), d.Root(2))), tmp_path)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_host_scans_to_what_was_described(tmp_path, inventory_of, seed):
    description = random_description(random.Random(seed))
    before = os.umask(0o077)
    try:
        build(description, tmp_path)
    finally:
        os.umask(before)
    check_shape(tmp_path)
    assert stat.S_IMODE((tmp_path / "sys/class/infiniband_verbs").stat().st_mode) == 0o755
    roles = {d.Gpu: Role.GPU, d.Nic: Role.RDMA, d.NvSwitch: Role.NVSWITCH}

    def role(function):
        if isinstance(function.card, d.Gpu) and function.index:
            return Role.GPU_PART
        return Role.BRIDGE if function.below else roles.get(type(function.card), Role.OTHER)

    found = inventory_of(tmp_path)
    assert [(f.path, f.role, f.physfn) for f in found.functions.values()] == [
        (f.path, role(f), f.physfn and f.physfn.address) for f in Layout(description).functions
    ]
    assert {adapter.uverbs.path for adapter in found.adapters} == {
        f"infiniband/{path.name}" for path in tmp_path.glob("sys/class/infiniband_verbs/uverbs*")
    }


def test_real_tools_read_h100(h100, h100_inventory):
    def run(tool, *arguments):
        script = """mount --bind "$0/sys" /sys && mount -t tmpfs none /dev && mkdir /dev/infiniband &&
            (cd /dev/infiniband && touch $(ls /sys/class/infiniband_verbs)) && exec "$@" """
        # In a new network namespace, so that libibverbs hears of no real adapter.
        command = [need_tool("unshare"), "-rmn", "sh", "-c", script, h100, need_tool(tool), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env={"PATH": os.defpath})
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    names = {adapter.name for adapter in h100_inventory.adapters}
    assert set(re.findall(r"^CA '(\w+)'", run("ibstat"), re.MULTILINE)) == names
    assert set(re.findall(r"mlx5_\d+", run("ibv_devices"))) == names
    assert re.search(r"\[0000:07\]-+00.0-\[08-0f\]-+00.0-\[09-0f\]-.*\[0c\]-+00.0\n", run("lspci", "-t"))

    command = [need_tool("lstopo-no-graphics"), "--of", "xml"]
    drawn = subprocess.run(command, capture_output=True, check=True, env={"HWLOC_FSROOT": str(h100)})
    assert not drawn.stderr
    packages = ElementTree.fromstring(drawn.stdout).findall(".//object[@type='Package']")
    assert [len(package.findall(".//object[@type='PU']")) for package in packages] == [64, 64]
    below = [{node.get("name") for node in package.iter("object")} & names for package in packages]
    assert below[0] == {f"mlx5_{n}" for n in range(4)} == names - below[1]


@pytest.mark.parametrize("name", ["gb200", "gb300"])
def test_hwloc_knows_a_trays_gpu_memory_from_its_cpus_memory(tmp_path, name):
    build(NAMED[name], tmp_path)
    env = {"HWLOC_FSROOT": str(tmp_path), "HWLOC_COMPONENTS": "-x86", "HWLOC_KEEP_NVIDIA_GPU_NUMA_NODES": "1"}
    xml = subprocess.check_output([need_tool("lstopo-no-graphics"), "--of", "xml"], env=env)
    nodes = ElementTree.fromstring(xml).iterfind(".//object[@type='NUMANode']")
    kinds = {int(node.get("os_index")): node.get("subtype") for node in nodes}
    assert kinds == {0: None, 1: None} | dict.fromkeys((2, 10, 18, 26), "GPUMemory")
