"""A view tells the one cause for which it lacks a device, and `has_devices` tells containers apart."""

import pytest

from tests.support.policies import parse
from vsysfs.base.errors import BadInput
from vsysfs.policy.selection.decide import Skipped, assign_view
from vsysfs.policy.selection.locate import path_of_device
from vsysfs.policy.selection.matching import shadowed_by
from vsysfs.report.explain import Step, walk
from vsysfs.view.view import View

POLICY = """\
limit:
  gpus: [0-6]
  rdma: {exclude: [mlx5_1]}
views:
  - name: a
    match: {}
    gpus: [0, 1, 2, 7]
    rdma: {link_layer: InfiniBand, exclude: [mlx5_2], nearest: 1}
    umad: false
"""
CAUSES = {
    "GPU3": "policy.yaml:7: gpus: not in the list [0, 1, 2, 7]",
    "7": "policy.yaml:2: gpus: cut by `limit`: not in the list [0-6]",
    "mlx5_1": "policy.yaml:3: rdma: cut by `limit`: left out by `exclude: [mlx5_1]`",
    "mlx5_2": "policy.yaml:8: rdma: left out by `exclude: [mlx5_2]`",
    "mlx5_8": "policy.yaml:8: rdma: left out by `link_layer: [InfiniBand]`",
    "mlx5_7": "policy.yaml:8: rdma: not among the nearest to its GPUs",
}
NOT_GRANTED = "it was not granted to this container"


def cause(node, assignment, name):
    view = View(node.host, node.inventory, assignment)
    path = name if "/" in name else path_of_device(name, node.inventory)
    last = walk(path, lambda here: Step.of(here, view.explain(here).as_dict()))[-1]
    assert last.state == "hidden", last
    return last.reason.partition(" (")[2].removesuffix(")")


def test_in_a_container(node):
    umad = node.adapter("mlx5_0").ports[0].umad
    nodes = node.nodes(0, 3, 7, "mlx5_0", "mlx5_1", "mlx5_2", "mlx5_7", "mlx5_8") | {umad.rdev}
    found = node.container(parse(POLICY), nodes)
    assert node.shown(found) == [0, "mlx5_0"]
    wanted = CAUSES | {
        "GPU1": NOT_GRANTED,
        "mlx5_3": NOT_GRANTED,
        "/sys/class/infiniband/mlx5_2/ports/1/state": CAUSES["mlx5_2"],
        f"/dev/{node.adapter('mlx5_7').uverbs.path}": CAUSES["mlx5_7"],
        umad.path.rpartition("/")[2]: "policy.yaml:9: umad: false",
    }
    assert {name: cause(node, found, name) for name in wanted} == wanted


def test_in_a_view_of_the_whole_host(node):
    found = assign_view(parse(POLICY), None, node.host, node.inventory, {})
    assert {name: cause(node, found, name) for name in CAUSES} == CAUSES


def test_a_device_has_many_names_and_one_path(node):
    gpu, adapter = node.inventory.gpus[2], node.adapter("mlx5_3")
    for names, path in [
        (
            ["2", "gpu2", f"nvidia{gpu.minor}", gpu.uuid, gpu.address[5:].upper()],
            f"bus/pci/devices/{gpu.address}",
        ),
        (["mlx5_3", "mlx5_3:1", adapter.address, adapter.ports[0].netdevs[0].name], adapter.path),
    ]:
        assert {path_of_device(name, node.inventory) for name in names} == {f"/sys/{path}"}
    with pytest.raises(BadInput, match="mlx5_3"):
        path_of_device("mlx5-3", node.inventory)


def test_has_devices_spares_containers_without_one(node):
    policy = parse("views: [{name: idle, match: {has_devices: false}, skip: true}, {name: all, match: {}}]")
    control = {n.rdev for n in (*node.inventory.control_nodes, node.inventory.rdma_cm)}
    for nodes in (set(), control):
        assert node.container(policy, nodes) == Skipped("policy.yaml:1: view 'idle' skips it")
    channel = next(iter(node.inventory.imex_channels.values()))
    for nodes in (node.nodes(2), node.nodes("mlx5_3"), {channel.rdev}):
        assert node.container(policy, nodes).view == "all"
    assert node.container(policy, privileged=True) == Skipped("a privileged container")
    idle, everyone = policy.views
    assert (shadowed_by(everyone, [idle]), shadowed_by(idle, [everyone])[False]) == ({False: ()}, ("all",))


def test_has_devices_cannot_decide_a_grant():
    with pytest.raises(BadInput, match="has_devices"):
        parse("views: [{name: a, match: {has_devices: false}, grant: true, gpus: [0]}]")
