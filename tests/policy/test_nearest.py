"""Distances, `nearest` and `failover`."""

import dataclasses
import random
from pathlib import Path

import pytest

from tests.support.hosts import with_devices
from tests.support.policies import Machine, mlx5, one_view
from vsysfs.host.sim import description as d
from vsysfs.policy.topology.distance import Distance, distance


@pytest.fixture(scope="module")
def tree(machine):
    """GPUs 0 and 1 share a switch with mlx5_0; from them, mlx5_1 to mlx5_4 are each one step farther."""
    inner = d.Switch((d.Gpu(), d.Nic(vfs=3), d.Gpu()))
    outer = d.Switch((inner, d.Switch((d.Nic(), d.Gpu()))))
    return machine(d.Root(0, (outer, d.Nic())), d.Root(0x40, (d.Nic(),)), d.Root(0x80, (d.Nic(),), numa=1))


def with_down(machine, *names):
    adapters = tuple(
        dataclasses.replace(a, ports=(dataclasses.replace(a.ports[0], state="DOWN"),))
        if a.name in names
        else a
        for a in machine.inventory.adapters
    )
    return Machine(machine.host, with_devices(machine.inventory, adapters=adapters))


def test_distances(tree):
    gpu = tree.inventory.gpus[0].address
    found = [distance(tree.inventory, None, gpu, tree.adapter(name).address) for name in mlx5(*range(6))]
    assert [str(one) for one in found] == ["PIX", "PXB", "PHB", "NODE", "SYS", "PIX"]
    assert distance(tree.inventory, None, gpu, None) is Distance.SYS


@pytest.mark.parametrize("gpu", range(8))
def test_each_gpu_gets_its_rail(node, gpu):
    assert node.shown(node.view(f"gpus: {gpu}, rdma: nearest")) == [gpu, f"mlx5_{gpu}"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("gpus: [0, 1], rdma: nearest", [0, 1, "mlx5_0"]),
        ("gpus: [0, 1], rdma: {nearest: 1}", [0, 1, *mlx5(0, 1)]),
        ("gpus: [0, 1, 2], rdma: {nearest: 1}", [0, 1, 2, *mlx5(0, 1, 2)]),
        ("gpus: 0, rdma: {nearest: 3}", [0, *mlx5(0, 1, 2)]),
        ("gpus: 0, rdma: {nearest: 999}", [0, *mlx5(0, 1, 2, 3, 4)]),
        ("gpus: all, rdma: {nearest: 1, numa: 1}", [0, 1, 2, "mlx5_4"]),
        ("gpus: [0, 1], rdma: {nearest: 1, vf: true}", [0, 1, *mlx5(5, 6)]),
        ("gpus: 0, rdma: {nearest: true, exclude: mlx5_0}", [0, "mlx5_1"]),
        ("gpus: 0, rdma: {nearest: 1, exclude: 'mlx5_[0-4]'}", [0, "mlx5_5"]),
        ("gpus: 0, rdma: {nearest: 1, link_layer: Ethernet}", [0]),
        ("rdma: nearest", []),
    ],
)
def test_nearest(tree, keys, expected):
    assert tree.shown(tree.view(keys)) == expected


def test_no_gpu_takes_the_port_beside_another(tree):
    reasons = tree.view("gpus: all, rdma: {nearest: 1}").reasons
    assert reasons[f"{tree.adapter('mlx5_1').key}:1"].endswith(
        f"GPU2 at {tree.inventory.gpus[2].address}, PIX"
    )


def test_all_that_tie_are_kept_but_not_their_vfs(node):
    assert node.shown(node.view("gpus: 7, rdma: {nearest: yes, link_layer: Ethernet}")) == [7, *mlx5(8, 9)]


def test_vfs_are_spread_over_the_ports_of_their_card(node):
    assert node.shown(node.view("gpus: [0, 1], rdma: {nearest: 1, vf: true}")) == [0, 1, *mlx5(10, 14)]


def test_an_active_port_beats_a_nearer_one(node):
    found = with_down(node, "mlx5_2").view("gpus: 2, rdma: nearest")
    assert node.shown(found) == [2, *mlx5(0, 1, 3)]
    assert found.reasons["0000:0c:00.0:1"].endswith("NODE (mlx5_2 is nearer but not active)")


def test_gpus_share_an_active_port_before_one_takes_a_dead_one(node):
    one_up = with_down(node, *mlx5(*range(1, 18)))
    assert node.shown(one_up.view("gpus: [0, 1], rdma: {nearest: 1}")) == [0, 1, "mlx5_0"]


def test_with_every_port_down_distance_still_decides(node):
    assert node.shown(with_down(node, *mlx5(*range(18))).view("gpus: 2, rdma: nearest")) == [2, "mlx5_2"]


def test_the_order_of_the_inventory_changes_nothing(node):
    keys = "gpus: [0, 1, 6], rdma: {nearest: 2}"
    adapters = random.Random(3).sample(node.inventory.adapters, 18)
    shuffled = Machine(node.host, with_devices(node.inventory, adapters=tuple(adapters)))
    assert shuffled.view(keys) == node.view(keys)
    assert node.shown(node.view(keys)) == [0, 1, 6, *mlx5(0, 1, 2, 3, 4, 6)]


def test_a_function_with_no_driver_is_the_last_resort(machine):
    host = machine(d.Root(0, (d.Switch((d.Gpu(), d.Nic(driver=None))), d.Nic())))
    assert host.shown(host.view("gpus: 0, rdma: nearest")) == [0, "mlx5_0"]
    assert host.shown(host.view("gpus: 0, rdma: {nearest: 1, exclude: mlx5_0}")) == [0, "0000:04:00.0"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("mlx5_0", [0]), ("mlx5_8", [8, 9]), ("mlx5_9", [8, 9]), ("mlx5_11", [11, 15]), ("mlx5_17", [13, 17])],
)
def test_failover_on_a_card_with_a_function_for_each_port(node, name, expected):
    assert node.shown(node.view(f"rdma: {name}, failover: true")) == mlx5(*expected)


def test_failover_adds_a_spare_that_is_down_and_excluded(node):
    keys = "gpus: [0, 1], rdma: {link_layer: Ethernet, exclude: mlx5_9, nearest: 1}"
    assert node.shown(node.view(keys)) == [0, 1, "mlx5_8"]
    assert node.shown(with_down(node, "mlx5_9").view(f"{keys}, failover: true")) == [0, 1, *mlx5(8, 9)]


def test_failover_passes_neither_limit_nor_grant(node):
    keys = "rdma: mlx5_8, failover: true"
    assert node.shown(node.view(keys, "limit: {rdma: {exclude: mlx5_9}}")) == ["mlx5_8"]
    assert node.shown(node.container(one_view(keys), node.nodes("mlx5_8"))) == ["mlx5_8"]
    assert node.shown(node.container(one_view(keys), node.all_adapters())) == mlx5(8, 9)


def test_failover_on_a_card_with_four_functions(machine):
    host = machine(d.Root(0, (d.Nic("Ethernet", functions=4),)))
    assert host.shown(host.view("rdma: mlx5_3, failover: true")) == mlx5(2, 3)


def test_failover_on_a_card_with_two_ports_on_one_function(machine):
    host = machine(d.Root(0, (d.Nic("Ethernet", driver="mlx4_core", ports=2, vfs=4),)))

    def pair(name):
        return host.shown(host.view(f"rdma: '{name}', failover: true"))

    assert pair("mlx4_0:2") == ["mlx4_0:1", "mlx4_0:2"]
    assert pair("mlx4_3:1") == ["mlx4_3:1", "mlx4_3:2"]

    # As with mlx4_core's num_vfs=2,2,0: each VF is on one port.
    physical, *vfs = host.inventory.adapters
    vfs = [dataclasses.replace(vf, ports=vf.ports[:1]) for vf in vfs]
    host.inventory = with_devices(host.inventory, adapters=(physical, *vfs))
    assert pair("mlx4_1") == ["mlx4_1", "mlx4_3"]
    assert pair("mlx4_4") == ["mlx4_2", "mlx4_4"]

    # With num_vfs=3,1,0, only the netdevs tell which port a VF is on.
    for vf, port_id in zip(vfs, ("a1", "a1", "a1", "b2"), strict=True):
        Path(host.host.folder, "sys", vf.ports[0].netdevs[0].path, "phys_port_id").write_text(port_id + "\n")
    assert pair("mlx4_4") == ["mlx4_1", "mlx4_4"]
    assert pair("mlx4_2") == ["mlx4_2"]


@pytest.mark.parametrize(
    ("env", "nodes"),
    [
        ({"FI_PROVIDER": "psm3"}, [0, 1, 2, 3]),
        ({"I_MPI_OFI_PROVIDER": "PSM3"}, [0, 1, 2, 3]),
        ({"FI_PROVIDER": "^psm3"}, [3]),
        ({"FI_PROVIDER": "verbs"}, [3]),
    ],
)
def test_psm3_can_count_up_to_the_nearest(machine, env, nodes):
    host = machine(d.Root(0, (d.Switch((d.Gpu(), d.Nic())),) * 5))
    found = host.container(one_view("rdma: nearest"), host.nodes(1) | host.all_adapters(), env=env)
    paths = sorted(node.path for node in found.rdma_nodes(host.inventory) if "uverbs" in node.path)
    assert paths == [f"infiniband/uverbs{number}" for number in nodes]
