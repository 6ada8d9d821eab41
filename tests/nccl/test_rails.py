"""NCCL on hosts where not every port is a rail: it agrees with a view, and `nearest` agrees with it."""

import pytest

from tests.nccl.test_decisions import DIRECT, THROUGH_CPU, agreed
from vsysfs.host.sim import description as d
from vsysfs.host.sim.layout import Layout
from vsysfs.host.sim.named import NAMED

# 2.21 is older than these GPUs.
pytestmark = pytest.mark.parametrize(
    "release", ["2.27", pytest.param("newest", marks=pytest.mark.on_request)]
)


def adapters_of(outcome):
    return {way.adapter for way in outcome.connections}


def test_b200(judge_on):
    assert agreed(judge_on("b200"), "gpus: [5], rdma: nearest").sends == {(5, "mlx5_13", DIRECT)}


def test_gb200(judge_on):
    assert adapters_of(agreed(judge_on("gb200"), "gpus: [2], rdma: {nearest: 1}")) == {"mlx5_4"}


@pytest.mark.on_request
@pytest.mark.parametrize(
    ("host", "gpus", "rails"),
    [("b200", [0, 5], {"mlx5_4", "mlx5_13"}), ("gb200", [2, 3], {"mlx5_4", "mlx5_5"})],
    ids=["b200", "gb200"],
)
def test_two_gpus(judge_on, host, gpus, rails):
    assert adapters_of(agreed(judge_on(host), f"gpus: {gpus}, rdma: nearest")) == rails


def test_data_direct(judge_on):
    """NCCL places an adapter at its DMA function, so GPUDirect RDMA needs that function in the view."""
    layout = Layout(NAMED["gb300"])
    dma = {function.card.serial: function.path for function in layout.of(d.DataDirect)}
    paths = "".join(f" mlx5_{n}=/{dma[nic.card.serial]}" for n, nic in enumerate(layout.of(d.Nic)))
    outcome = agreed(judge_on("gb300"), "gpus: [0], rdma: nearest", DATA_DIRECT=paths)
    assert {(adapter.removesuffix("_dma"), direct) for _, adapter, direct in outcome.sends} == {
        ("mlx5_1", DIRECT)
    }
    assert any("pci:0008:03:00.0/nic" in line for line in outcome.topology)


def with_cards(at_pix, at_pxb):
    return (d.Root(0x10, (d.Switch((d.Switch((d.Gpu(), at_pix)), at_pxb)),)),)


@pytest.mark.parametrize(
    ("roots", "expected"),
    [
        (with_cards(d.Nic(gbps=100), d.Nic()), "mlx5_1"),
        (with_cards(d.Nic(), d.Nic()), "mlx5_0"),
        (with_cards(d.Nic(gbps=200), d.Nic(link=(32.0, 4))), "mlx5_0"),
        ((d.Root(0x10, (d.Gpu(), d.Nic(gbps=100))), d.Root(0x40, (d.Nic(),))), "mlx5_1"),
    ],
    ids=["faster-at-pxb", "as-fast-at-pxb", "narrow-link-at-pxb", "none-near"],
)
def test_nearest_takes_the_port_that_nccl_takes_of_its_own_accord(judge_on, roots, expected):
    judge = judge_on("cards", roots=roots)
    machine = judge.node.machine
    assert machine.shown(machine.view("gpus: [0], rdma: nearest")) == [0, expected]
    assert {adapter for _, adapter, _ in judge.left_alone([0]).sends} == {expected}


@pytest.mark.parametrize("gbps", [100, pytest.param(200, marks=pytest.mark.on_request)])
def test_nccl_gives_up_gpudirect_for_a_faster_port_and_nearest_lets_it(judge_on, gbps):
    judge = judge_on("cards", roots=(d.Root(0x10, (d.Switch((d.Gpu(), d.Nic(gbps=gbps))), d.Nic())),))
    assert judge.left_alone([0]).sends == {(0, "mlx5_1", THROUGH_CPU)}
    assert judge.in_view("gpus: [0], rdma: nearest").sends == {(0, "mlx5_1", THROUGH_CPU)}
