"""`include`: ports beside those that a filter's other keys choose."""

import pytest

from tests.support.policies import mlx5, one_view
from vsysfs.base.errors import BadInput
from vsysfs.host.sim import description as d

WITH_STORAGE = "rdma: {nearest: true, include: [mlx5_8]}"


@pytest.mark.parametrize(
    ("rdma", "expected"),
    [
        ("{nearest: true, include: [mlx5_8]}", [2, 8]),
        ("{nearest: 1, include: 'mlx5_[89]'}", [2, 8, 9]),
        ("{nearest: true, include: 'mlx5_8, mlx5_9'}", [2, 8, 9]),
        ("{nearest: true, include: {link_layer: Ethernet, vf: false}}", [2, 8, 9]),
        ("{nearest: true, include: {link_layer: Ethernet, nearest: 1}}", [2, 8]),
        ("{nearest: true, link_layer: InfiniBand, include: mlx5_8}", [2, 8]),
        ("{nearest: true, exclude: mlx5_8, include: mlx5_8}", [2, 8]),
        ("{numa: 0, include: mlx5_9}", [0, 1, 2, 3, 9]),
        ("{nearest: true, include: mlx5_2}", [2]),
        ("{nearest: 1, include: mlx5_0}", [0, 2]),
        ("{nearest: true, include: []}", [2]),
        ("{nearest: true, include: }", [2]),
    ],
)
def test_it_adds_to_what_the_other_keys_choose(node, rdma, expected):
    found = node.view(f"gpus: 2, rdma: {rdma}")
    assert (node.shown(found), found.doubt) == ([2, *mlx5(*expected)], "")


def test_it_passes_neither_the_grant_nor_the_limit(node):
    policy = one_view(WITH_STORAGE)
    assert node.shown(node.container(policy, node.nodes(2) | node.all_adapters())) == [2, *mlx5(2, 8)]
    assert node.shown(node.container(policy, node.nodes(2, "mlx5_2", "mlx5_9"))) == [2, "mlx5_2"]
    limited = node.view(f"gpus: 2, {WITH_STORAGE}", "limit: {rdma: {link_layer: InfiniBand}}")
    assert node.shown(limited) == [2, "mlx5_2"]


def test_a_limit_takes_it_too(node):
    found = node.view("gpus: all, rdma: all", f"limit: {{gpus: 2, {WITH_STORAGE}}}")
    assert node.shown(found) == [2, *mlx5(2, 8)]


@pytest.mark.parametrize("storage", [d.Nic(), d.Nic(gbps=800, link=(64.0, 16), device=0x1023)])
def test_an_included_card_never_takes_the_place_of_a_rail(machine, storage):
    host = machine(d.Root(0, (d.Switch((d.Gpu(), storage, d.Nic())), d.Switch((d.Gpu(), d.Nic())))))
    found = host.view("gpus: 0, rdma: {nearest: 1, include: mlx5_0}")
    assert (host.shown(found), found.doubt) == ([0, *mlx5(0, 1)], "")


def test_the_reasons_name_it(node):
    found = node.view(f"gpus: 2, {WITH_STORAGE}")
    assert found.reasons[f"{node.adapter('mlx5_8').key}:1"].endswith("named, in `include`")
    assert "{nearest: true, include: [mlx5_8]}" in found.reasons["rdma"]
    assert found.left_out["rdma"].endswith("not among the nearest to its GPUs")


@pytest.mark.parametrize(
    ("rdma", "message"),
    [
        ("{include: mlx5_8}", "include: adds to what the other keys choose"),
        ("{nearest: true, include: mlx5_80}", "this host has no RDMA port 'mlx5_80'"),
        ("{nearest: true, include: true}", "allowed: a filter, or a list of: mlx5_0"),
        ("{nearest: true, include: [{vf: true}]}", "a filter cannot be an item of a list"),
        ("{nearest: true, include: {include: mlx5_8}}", "include.include: unknown key"),
        ("{nearest: true, includes: mlx5_8}", "did you mean 'include'"),
    ],
)
def test_mistakes(node, rdma, message):
    with pytest.raises(BadInput, match=message):
        node.view(f"rdma: {rdma}")
