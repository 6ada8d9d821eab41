"""Real programs in views with `rebuild_pci`."""

import json
import re
import stat
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.mount.test_programs import outputs
from tests.support.audit import snapshot_of_view
from tests.support.guests import GUESTS, paired
from tests.support.mounted import on_host, run_argv, write_policy
from tests.support.nvidia import inventory_of
from tests.support.sandbox import VSYSFS
from vsysfs.host.sim import description as d
from vsysfs.host.sim.builder import build
from vsysfs.policy.topology.distance import Distance
from vsysfs.view.view import View

LSTOPO = "lstopo-no-graphics --whole-io --disallowed --of xml"
KEYS = "gpus: [1, {last}], rdma: nearest, rebuild_pci: true"


def in_view(sandbox, guest):
    keys = KEYS.format(last=len(guest.rails) - 1)
    return run_argv(sandbox, keys, host=guest.host.folder, top=guest.top)


def numa_nodes(parent, mask=0):
    """Yield the address or name of each of lstopo's devices, with the mask of its NUMA nodes."""
    for part in parent.findall("object"):
        if part.get("type") in ("PCIDev", "OSDev"):
            yield part.get("pci_busid", part.get("name")), mask
        yield from numa_nodes(part, int(part.get("nodeset", hex(mask)), 16))


@pytest.mark.parametrize(("name", "user"), list(zip(GUESTS, (True, False, False), strict=True)))
def test_programs_run_clean_and_hwloc_finds_each_devices_numa_node(sandbox, cloud, name, user):
    guest = cloud(name)
    commands = ["lspci -D -n", "lspci -t", "lspci -vv", LSTOPO, "ibstat -l", "ibv_devices"]
    with_errors = [f"{command} 2>>{sandbox.folder}/errors" for command in commands]
    (sandbox.folder / "errors").touch()
    (sandbox.folder / "errors").chmod(0o666)
    listed, _, _, xml, ibstat, ibv = outputs(sandbox, in_view(sandbox, guest), with_errors, user=user)
    assert [
        line for line in (sandbox.folder / "errors").read_text().splitlines() if "libkmod" not in line
    ] == []

    rails, found = [guest.rails[1], guest.rails[-1]], dict(numa_nodes(ElementTree.fromstring(xml)))
    assert ibstat.split() == sorted(re.findall(r"mlx5_\w+", ibv)) == [adapter.name for _, adapter, _ in rails]
    assert len(re.findall(r" 0302: ", listed)) == len(re.findall(r" 0207: ", listed)) == 2
    for gpu, adapter, numa in rails:
        # hwloc gives all of a root bus one place, and devices that shared one stay on it.
        assert found[adapter.name] == found[gpu.address] == (1 << numa if name == "hyperv" else 0b11)


def hwloc_distances(xml):
    """Return how near each adapter is to each GPU, by their deepest shared object, like `nvidia-smi topo`."""
    gpus, adapters = {}, {}

    def walk(element, above):
        if element.get("pci_type", "").startswith("0302"):
            gpus[element.get("pci_busid")] = above
        if element.get("name", "").startswith("mlx5_"):
            adapters[element.get("name")] = above
        for child in element.findall("object"):
            walk(child, [*above, element])

    def distance(one, other):
        shared = [element for element in one if element in other][-1]
        if shared.get("type") == "Bridge":
            return Distance.PIX if shared.get("pci_busid") else Distance.PHB
        return Distance.NODE if int(shared.get("nodeset"), 16).bit_count() == 1 else Distance.SYS

    walk(ElementTree.fromstring(xml), [])
    return {(gpu, name): distance(gpus[gpu], adapters[name]) for gpu in gpus for name in adapters}


def check_no_distance_is_worse(sandbox, host, top):
    def distances(rebuild):
        argv = run_argv(sandbox, f"gpus: all, rdma: all, rebuild_pci: {rebuild}", host=host, top=top)
        return hwloc_distances(outputs(sandbox, argv, [LSTOPO])[0])

    plain, rebuilt = distances("false"), distances("true")
    assert len(plain) >= 16 and plain.keys() == rebuilt.keys()
    assert [pair for pair in plain if rebuilt[pair] > plain[pair]] == []


@pytest.mark.parametrize("name", GUESTS)
def test_hwloc_finds_no_adapter_farther_from_a_gpu_than_without(sandbox, cloud, name):
    check_no_distance_is_worse(sandbox, cloud(name).host.folder, cloud(name).top)


@pytest.mark.parametrize(
    "roots",
    [
        [d.Root(0x40 * (n + 1), (), (d.Gpu(), d.Gpu(), d.Nic(), d.Nic()), numa=n) for n in range(2)],
        [d.Root(0x10, (), (d.Gpu(),) * 4), d.Root(0x40, (), (d.Nic(),) * 4)],
    ],
    ids=["a bus for each NUMA node", "a bus of GPUs and a bus of adapters"],
)
def test_nor_on_a_guest_with_several_shared_buses(sandbox, roots):
    host, file = sandbox.folder / "host", sandbox.folder / "guest.xml"
    build(d.Description(tuple(roots), iommu=False, gids=4, pkeys=2), host)
    file.write_text(paired(inventory_of(host)))
    check_no_distance_is_worse(sandbox, host, f"topology: {file}")


def test_the_guides_policy_prints_what_the_guide_shows(sandbox, cloud):
    guide, guest = (Path(__file__).parents[2] / "docs/cloud.md").read_text(), cloud("hyperv")
    policy = sandbox.folder / "policy.yaml"
    text = re.search(r"```yaml\n(.*?)```", guide, re.DOTALL)[1]
    policy.write_text(re.sub("topology: .*", guest.top, text))
    shown = re.search(r"\$ vsysfs check \S+\n\.\.\.\n(.*?)\.\.\.\n", guide, re.DOTALL)[1]
    assert shown in sandbox.run([VSYSFS, "check", policy, "--host", guest.host.folder]).stdout


def test_hwlocs_dump_of_a_true_tree_rebuilds_it(sandbox):
    """The file is lstopo's own, of a simulated host that has every distance."""
    pair, host = d.Switch((d.Gpu(), d.Nic())), sandbox.folder / "host"
    roots = (
        d.Root(0x10, (d.Switch((pair, d.Nic())), d.Nic())),
        d.Root(0x40, (pair,)),
        d.Root(0x80, (pair,), numa=1),
    )
    build(d.Description(roots, iommu=False, gids=4, pkeys=2), host)
    [xml] = outputs(sandbox, on_host(host), [LSTOPO])
    (sandbox.folder / "dump.xml").write_text(xml)
    keys, top = "gpus: all, rdma: all, rebuild_pci: true", f"topology: {sandbox.folder}/dump.xml"
    script = f"{VSYSFS} devices --json; realpath /sys/class/infiniband/mlx5_0/device >&2"
    result = sandbox.run([*run_argv(sandbox, keys, host=host, top=top), "sh", "-ec", script])
    assert result.stderr.startswith("/sys/devices/pciffff:")
    found = json.loads(result.stdout)["distances"]
    assert found == json.loads(sandbox.run([VSYSFS, "devices", "--json", "--host", host]).stdout)["distances"]
    assert {name for row in found.values() for name in row.values()} == {"PIX", "PXB", "PHB", "NODE", "SYS"}


def test_a_run_within_a_rebuilt_view_keeps_its_tree(sandbox, cloud):
    guest = cloud("one bus")
    gpu = guest.rails[1][0].address
    inner = write_policy(sandbox, f"gpus: ['{gpu}'], rdma: nearest, rebuild_pci: true", guest.top)
    script = f"realpath /sys/class/infiniband/*/device /sys/class/pci_bus/0000:00/device/{gpu}"
    result = sandbox.run([*in_view(sandbox, guest), VSYSFS, "run", inner, "--", "sh", "-ec", script])
    switch = "/sys/devices/pcifffe:06/fffe:06:00.0/fffe:07:00.0"
    assert result.stdout.split() == [f"{switch}/0000:00:01.7/0000:fe:00.0", f"{switch}/fffe:08:00.0/{gpu}"]


@pytest.mark.parametrize("name", ["one bus", "root ports"])
def test_the_mounts_show_just_what_the_view_does(sandbox, cloud, name):
    guest = cloud(name)
    folders = ("bus", "class", "dev", "devices")
    script = f"find {' '.join(f'/sys/{folder}' for folder in folders)} -mindepth 1 -printf '%p %l\\n'"
    found = sandbox.run([*in_view(sandbox, guest), "sh", "-c", script]).stdout.splitlines()
    view = View(guest.host, guest.inventory, guest.view(KEYS.format(last=3), guest.top))
    expected = {
        f"/{path} {item.content.decode() if item.kind == stat.S_IFLNK else ''}"
        for folder in folders
        for path, item in snapshot_of_view(view, f"sys/{folder}").items()
    }
    assert set(found) ^ expected == set()
