"""Real programs, in a view of the simulated 8-GPU host and on that host itself."""

import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.mounted import run_argv
from tests.support.needs import need_tool

GPUS, ADAPTERS = {"0000:44:00.0", "0000:5b:00.0"}, {"0000:41:00.0", "0000:58:00.0"}
PROBE = Path(__file__).with_name("nccl_probe.py")


def on_host(h100):
    """What goes before a command to run it with the simulated host's whole tree as /sys."""
    return ["unshare", "--mount", "sh", "-c", f'mount --bind {h100}/sys /sys && exec "$@"', "sh"]


def outputs(sandbox, prefix, commands, **options):
    for command in commands:
        need_tool(command.split()[0])
    script = "; echo @@@; ".join(commands)
    result = sandbox.run([*prefix, "sh", "-ec", script], env={"HWLOC_COMPONENTS": "-x86"}, **options)
    return result.stdout.split("@@@\n")


def places(xml):
    """Each PCI device's chain of bridges, NUMA nodes and OS devices, as lstopo has them."""
    found = {}

    def walk(node, above, nodeset):
        address = node.get("pci_busid")
        if node.get("type") == "PCIDev":
            found[address] = (
                above,
                nodeset,
                sorted(child.get("name") for child in node.iter("object") if child != node),
            )
        for child in node.findall("object"):
            walk(child, (*above, address) if address else above, node.get("nodeset", nodeset))

    walk(ElementTree.fromstring(xml), (), None)
    return found


@pytest.mark.parametrize("user", [False, True], ids=["root", "user"])
def test_programs_find_two_gpus_and_their_adapters(sandbox, h100, h100_inventory, user):
    commands = ["lspci -D -PP -n", "lspci -t", "lstopo-no-graphics --whole-io --of xml", "ibstat"]
    in_view = run_argv(sandbox, "gpus: [2, 3], rdma: nearest", host=h100)
    paths, tree, xml, ibstat, ibv = outputs(sandbox, in_view, [*commands, "ibv_devices"], user=user)
    host_paths, host_tree, host_xml, host_ibstat = outputs(sandbox, on_host(h100), commands)

    managed = {device.address for device in (*h100_inventory.gpus, *h100_inventory.adapters)}
    assert set(paths.splitlines()) < set(host_paths.splitlines())
    assert {a for a in managed if re.search(f"/{a[5:]} ", paths)} == GPUS | ADAPTERS
    for address in managed:
        bus = re.compile(rf"\[{address[5:7]}\]--")
        assert bus.search(host_tree)
        assert bool(bus.search(tree)) == (address in GPUS | ADAPTERS)

    seen, whole = places(xml), places(host_xml)
    assert managed <= whole.keys()
    assert managed & seen.keys() == GPUS | ADAPTERS
    assert seen.items() <= whole.items()
    assert seen["0000:41:00.0"][2] == ["ibp65s0", "mlx5_2"]

    blocks = ibstat.split("CA '")[1:]
    assert [block.split("'")[0] for block in blocks] == ["mlx5_2", "mlx5_3"]
    assert set(blocks) < set(host_ibstat.split("CA '"))
    assert sorted(re.findall(r"mlx5_\d+", ibv)) == ["mlx5_2", "mlx5_3"]


@pytest.mark.parametrize(
    ("rdma", "adapters"),
    [("nearest", ["mlx5_2", "mlx5_3"]), ("[mlx5_9]", ["mlx5_9"]), ("[mlx5_17]", ["mlx5_17"])],
    ids=["rails", "second-port", "vf"],
)
def test_nccl_reads_what_it_reads_on_the_host(sandbox, h100, rdma, adapters):
    probe = [sys.executable, PROBE, *GPUS, *adapters]
    in_view = run_argv(sandbox, f"gpus: [2, 3], rdma: {rdma}", host=h100)
    seen, whole = (json.loads(sandbox.run([*prefix, *probe]).stdout) for prefix in (in_view, on_host(h100)))

    # Only the kernel's errors differ: the plain tree has no way to give one.
    for name in adapters:
        types = seen["devices"][name].pop("gid_types")
        assert types[-1] == "Invalid argument"
        assert types[0] == whole["devices"][name].pop("gid_types")[0]
        assert seen["devices"][name]["subsystem"] == "/sys/bus/pci"
    assert seen["devices"] == whole["devices"]
    assert seen["devices"]["0000:44:00.0"][0]["class"] == "0x030200\n"
    assert seen["peermem"] == [True, True]
