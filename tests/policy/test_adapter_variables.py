"""Jobs that name their adapters in NCCL's, UCX's or enroot's variable."""

import pytest

from tests.support.policies import mlx5, one_view
from vsysfs.policy.selection.decide import assign_view
from vsysfs.report.variables import task_prolog_lines


def container(node, env, keys="rdma: nearest", top="", adapters=range(8)):
    """It has GPU 2, whose nearest adapter is mlx5_2."""
    return node.container(one_view(keys, top), node.nodes(2, *mlx5(*adapters)), env=env)


@pytest.mark.parametrize(
    ("env", "kept"),
    [
        ({"NCCL_IB_HCA": "mlx5_7"}, [2, 7]),
        ({"NCCL_IB_HCA": "=mlx5_6:1,mlx5_7:1:0"}, [2, 6, 7]),
        ({"NCCL_IB_HCA": "^=mlx5_0,mlx5_1,mlx5_2,mlx5_3"}, [2, 4, 5, 6, 7]),
        ({"UCX_NET_DEVICES": "mlx5_7:1,lo"}, [2, 7]),
        ({"NCCL_IB_HCA": "mlx5_6", "UCX_NET_DEVICES": "mlx5_7:1"}, [2, 6, 7]),
        ({"NCCL_IB_HCA": "mlx5_2,mlx5_7"}, [2]),
        ({"NCCL_IB_HCA": "mlx5"}, [2]),
        ({"NCCL_IB_HCA": "^mlx5_7"}, [2]),
        ({"NCCL_IB_HCA": "mlx5_7:2"}, [2]),  # which has no such port without a view either
        ({"NCCL_IB_HCA": "mlx5_9"}, [2]),  # which was not granted
        ({"NCCL_IB_HCA": "", "UCX_NET_DEVICES": "all"}, [2]),
        ({"UCX_NET_DEVICES": "eth0"}, [2]),
        ({"NCCL_IB_HCA": "=mlx5_7:1", "VSYSFS_PROLOG": "NCCL_IB_HCA==mlx5_7:1"}, [2]),
    ],
)
def test_nearest_keeps_what_a_variable_needs(node, env, kept):
    found = container(node, env)
    assert (node.shown(found), found.doubt, found.harm) == ([2, *mlx5(*kept)], "", "")


@pytest.mark.parametrize(
    ("keys", "top"),
    [
        ("rdma: {nearest: 1, exclude: [mlx5_7]}", ""),
        ("rdma: nearest", "limit: {rdma: [mlx5_2, mlx5_3]}"),
        ("rdma: [mlx5_2]", ""),
    ],
)
def test_where_the_policy_forbids_that_there_is_a_warning(node, keys, top):
    found = container(node, {"NCCL_IB_HCA": "mlx5_7"}, keys, top)
    assert node.shown(found) == [2, "mlx5_2"]
    warning = (
        "NCCL_IB_HCA='mlx5_7' selects only adapters that the view lacks (mlx5_7), so NCCL falls back to TCP"
    )
    assert found.doubt == found.harm == warning


def test_only_a_command_that_runs_has_a_say(node):
    def view(keys, running):
        env = {"UCX_NET_DEVICES": "mlx5_7:1"}
        return assign_view(one_view(keys), None, node.host, node.inventory, env, running=running)

    assert node.shown(view("gpus: [2], rdma: nearest", True)) == [2, *mlx5(2, 7)]
    assert node.shown(view("gpus: [2], rdma: nearest", False)) == [2, "mlx5_2"]
    assert "UCX has no adapter" in view("gpus: [2], rdma: [mlx5_2]", True).doubt


@pytest.mark.parametrize(
    ("value", "rdma", "warns"),
    [
        ("all", "nearest", False),
        ("none", "nearest", False),
        ("0,1", "[mlx5_0, mlx5_1, mlx5_5]", False),
        ("0", "nearest", True),
        ("2", "nearest", True),
        ("all", "none", True),
    ],
)
def test_enroots_numbers(node, value, rdma, warns):
    found = container(node, {"MELLANOX_VISIBLE_DEVICES": value}, f"rdma: {rdma}")
    assert ("MELLANOX_VISIBLE_DEVICES" in found.doubt) == warns


@pytest.mark.parametrize(
    ("keys", "harm"),
    [("rdma: none", "it has none of its adapters"), ("gpus: none", "it has none of its GPUs")],
)
def test_to_lose_a_whole_kind_of_device_is_harm(node, keys, harm):
    assert container(node, {}, keys).harm == harm


def test_the_task_prolog_replaces_only_what_it_has_set():
    def after(variables, env):
        env = dict(env)
        for verb, _, setting in (line.partition(" ") for line in task_prolog_lines(variables, env)):
            env.pop(setting) if verb == "unset" else env.update([setting.split("=", 1)])
        return env

    first = {"NCCL_IB_HCA": "=a:1", "UCX_NET_DEVICES": "a:1", "NCCL_IB_GID_INDEX": "3"}
    script = after(first, {"UCX_NET_DEVICES": "mine"})
    assert script.items() >= (first | {"UCX_NET_DEVICES": "mine"}).items()
    assert after({"NCCL_IB_HCA": "=b:1", "UCX_NET_DEVICES": "b:1"}, script) == {
        "NCCL_IB_HCA": "=b:1",
        "UCX_NET_DEVICES": "mine",
        "VSYSFS_PROLOG": "NCCL_IB_HCA==b:1",
    }
