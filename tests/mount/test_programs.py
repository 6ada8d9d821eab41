"""Real programs, in a view of the simulated 8-GPU host and on that host itself."""

import re

import pytest

from tests.nvidia.answers import running
from tests.support.mounted import on_host, run_argv
from tests.support.needs import need_tool
from vsysfs.verify.program import Job
from vsysfs.verify.programs import lstopo

GPUS, ADAPTERS = {"0000:44:00.0", "0000:5b:00.0"}, {"0000:41:00.0", "0000:58:00.0"}


def outputs(sandbox, prefix, commands, **options):
    for command in commands:
        need_tool(command.split()[0])
    script = "; echo @@@; ".join(commands)
    result = sandbox.run([*prefix, "sh", "-ec", script], env={"HWLOC_COMPONENTS": "-x86"}, **options)
    return result.stdout.split("@@@\n")


def places(sandbox, prefix, inventory, **options):
    """What lstopo says of each PCI device, by the question that it answers."""
    need_tool("lstopo-no-graphics")
    with running(sandbox, prefix, {"HWLOC_COMPONENTS": "-x86"}, **options) as run:
        return {
            question: answer
            for question, answer in lstopo.ask(run, Job(inventory)).items()
            if question.devices
        }


@pytest.mark.parametrize("user", [False, True], ids=["root", "user"])
def test_programs_find_two_gpus_and_their_adapters(sandbox, h100, h100_inventory, user):
    commands = ["lspci -D -PP -n", "lspci -t", "ibstat"]
    in_view = run_argv(sandbox, "gpus: [2, 3], rdma: nearest", host=h100)
    paths, tree, ibstat, ibv = outputs(sandbox, in_view, [*commands, "ibv_devices"], user=user)
    host_paths, host_tree, host_ibstat = outputs(sandbox, on_host(h100), commands)

    managed = {device.address for device in (*h100_inventory.gpus, *h100_inventory.adapters)}
    assert set(paths.splitlines()) < set(host_paths.splitlines())
    assert {a for a in managed if re.search(f"/{a[5:]} ", paths)} == GPUS | ADAPTERS
    for address in managed:
        bus = re.compile(rf"\[{address[5:7]}\]--")
        assert bus.search(host_tree)
        assert bool(bus.search(tree)) == (address in GPUS | ADAPTERS)

    seen = places(sandbox, in_view, h100_inventory, user=user)
    whole = places(sandbox, on_host(h100), h100_inventory)
    assert managed <= {question.devices[0] for question in whole}
    assert managed & {question.devices[0] for question in seen} == GPUS | ADAPTERS
    assert seen.items() <= whole.items()
    names = {
        name for question in seen if question.devices[0] == "0000:41:00.0" for name in question.devices[1:]
    }
    assert names == {"ibp65s0", "mlx5_2"}

    blocks = ibstat.split("CA '")[1:]
    assert [block.split("'")[0] for block in blocks] == ["mlx5_2", "mlx5_3"]
    assert set(blocks) < set(host_ibstat.split("CA '"))
    assert sorted(re.findall(r"mlx5_\d+", ibv)) == ["mlx5_2", "mlx5_3"]
