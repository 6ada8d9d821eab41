"""NCCL decides in a view as it does on the whole host with NCCL_IB_HCA set to the view's ports."""

import pytest

from tests.support.needs import topologies_dir

DIRECT, THROUGH_CPU = True, False


def agreed(judge, keys, **variables):
    """The outcome, which must be a success, and the same in the view and on the whole host."""
    in_view, on_host = judge.in_view(keys, **variables), judge.on_whole_host(keys, **variables)
    assert in_view == on_host
    assert in_view.is_clean
    assert in_view.topology and in_view.paths and in_view.graphs, "NCCL's log or dump has a new form"
    return in_view


@pytest.mark.parametrize(
    ("host", "keys", "sends"),
    [
        ("h100", "gpus: [2, 3], rdma: nearest", {(2, "mlx5_2", DIRECT), (3, "mlx5_3", DIRECT)}),
        ("h100", "gpus: [5], rdma: nearest", {(5, "mlx5_5", DIRECT)}),  # the NVSwitches are hidden
        ("dgx2", "gpus: [1, 8], rdma: nearest", {(1, "mlx5_0", DIRECT), (8, "mlx5_4", DIRECT)}),
        (
            "hyperv",
            "gpus: [0, 4], rdma: [mlx5_ib0, mlx5_ib4]",
            {(0, "mlx5_ib0", THROUGH_CPU), (4, "mlx5_ib4", THROUGH_CPU)},
        ),
    ],
    ids=["h100", "h100-one-gpu", "dgx2", "hyperv"],
)
def test_named_hosts(judge_on, host, keys, sends):
    assert agreed(judge_on(host), keys).sends == sends


@pytest.mark.on_request
def test_eight_gpus_with_their_rails(judge_on):
    outcome = agreed(judge_on("h100"), "gpus: all, rdma: nearest")
    assert outcome.sends == {(gpu, f"mlx5_{gpu}", DIRECT) for gpu in range(8)}


def test_a_guest_with_its_providers_topology_file(judge_on):
    """The file describes the whole machine, so it names devices that the view lacks."""
    file = str(topologies_dir() / "azure-ndv5-topo.xml")
    outcome = agreed(judge_on("hyperv"), "gpus: [0, 4], rdma: [mlx5_ib0, mlx5_ib4]", NCCL_TOPO_FILE=file)
    assert outcome.sends == {(0, "mlx5_ib0", DIRECT), (4, "mlx5_ib4", DIRECT)}


@pytest.mark.parametrize(
    ("gpu", "address", "adapter"),
    [(0, "14:00.1", "mlx5_1"), (0, "14:01.1", "mlx5_9"), (1, "84:00.0", "mlx5_bond_0")],
    ids=["second-port", "vf", "bond"],
)
def test_a_part_of_a_card(judge_on, gpu, address, adapter):
    """NCCL places a port or a VF by the card's first function, which the view does not hold."""
    assert agreed(judge_on("cards"), f"gpus: [{gpu}], rdma: '{address}'").sends == {(gpu, adapter, DIRECT)}


def test_peermem_never_turns_gpudirect_off(judge_on):
    """The control: the judge does tell a view from the host."""
    judge, keys = judge_on("pairs"), "gpus: [0], rdma: nearest, peermem: never"
    assert judge.on_whole_host(keys).sends == {(0, "mlx5_0", DIRECT)}
    assert judge.in_view(keys).sends == {(0, "mlx5_0", THROUGH_CPU)}


@pytest.mark.on_request
@pytest.mark.parametrize("release", ["2.21"])
def test_an_old_nccl_finds_the_newer_peermem_module_only_in_a_view(judge_on):
    judge, keys = judge_on("pairs", peermem="nvidia_peermem"), "gpus: [0], rdma: nearest"
    assert judge.on_whole_host(keys).sends == {(0, "mlx5_0", THROUGH_CPU)}
    assert judge.in_view(keys).sends == {(0, "mlx5_0", DIRECT)}


@pytest.mark.parametrize(("gpus", "path"), [([0, 1], "NVL"), ([0, 2], "PHB")], ids=["linked", "unlinked"])
def test_nvlink_pairs(judge_on, gpus, path):
    outcome = agreed(judge_on("pairs"), f"gpus: {gpus}, rdma: nearest")
    assert (outcome.gpu_path_types, outcome.has_nvswitch) == ({path}, False)


def test_without_stubs_a_hidden_peer_becomes_an_nvswitch(judge_on, release):
    outcome = judge_on("pairs").in_view("gpus: [0, 2], rdma: nearest, peer_stubs: false")
    # After 2.30, NCCL asks NVML what is at a link's end.
    expected = ({"PHB"}, False) if release == "newest" else ({"NVL"}, True)
    assert (outcome.gpu_path_types, outcome.has_nvswitch) == expected


def test_one_gpu_of_a_pair(judge_on):
    outcome = agreed(judge_on("pairs"), "gpus: [0], rdma: nearest")
    assert (outcome.sends, outcome.has_nvswitch) == ({(0, "mlx5_0", DIRECT)}, False)


def test_stubs_do_no_harm_where_the_switches_are_off_the_bus(judge_on):
    judge, keys = judge_on("hyperv"), "gpus: [0, 1], rdma: mlx5_ib0"
    assert judge.node.machine.view(keys).peer_stubs
    outcome = agreed(judge, keys)
    assert (outcome.gpu_path_types, outcome.has_nvswitch) == ({"NVL"}, True)
