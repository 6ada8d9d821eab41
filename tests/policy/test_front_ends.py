"""`nearest` takes neither a front-end card nor a switchdev PF for a rail, unless it warns."""

import pytest

from tests.policy.test_rails import BLUEFIELD, GPU, on_root, ports
from tests.support.policies import one_view
from vsysfs.host.sim import description as d

BOND = d.Nic("Ethernet", gbps=200, functions=2, bond=True, ibdev="front")
FRONT_ENDS = {
    "bond": BOND,
    "fast bond": d.Nic("Ethernet", functions=2, bond=True, ibdev="front"),
    "two ports": d.Nic("Ethernet", functions=2, ibdev="front"),
    "slower": d.Nic("Ethernet", gbps=200, ibdev="front"),
    "another model": d.Nic("Ethernet", BLUEFIELD, ibdev="front"),
}
EVERY_FORM = pytest.mark.parametrize("rdma", ["nearest", "{nearest: 1}"])


def rail(number, down=()):
    return d.Nic("Ethernet", ibdev=f"rail{number}", down=down)


def with_gpu_2_on(machine, switch):
    """Four GPUs on two NUMA nodes. All but GPU 2 share a switch with just their rail."""
    switches = [switch if n == 2 else d.Switch((GPU, rail(n))) for n in range(4)]
    return machine(*(on_root(each, bus=0x20 * n, numa=n // 2) for n, each in enumerate(switches)))


@EVERY_FORM
@pytest.mark.parametrize("front", FRONT_ENDS)
def test_a_gpu_whose_rail_is_down_passes_over_the_front_end_beside_it(machine, front, rdma):
    host = with_gpu_2_on(machine, d.Switch((GPU, rail(2, down=(0,)), FRONT_ENDS[front])))
    found = host.view(f"gpus: 2, rdma: {rdma}")
    assert (host.shown(found), found.doubt) == ([2, "rail3"], "")


@EVERY_FORM
@pytest.mark.parametrize("front", FRONT_ENDS)
def test_a_nearer_front_end_does_not_beat_the_rail(machine, front, rdma):
    host = with_gpu_2_on(machine, d.Switch((d.Switch((GPU, FRONT_ENDS[front])), rail(2))))
    found = host.view(f"gpus: 2, rdma: {rdma}")
    assert (host.shown(found), found.doubt) == ([2, "rail2"], "")


@EVERY_FORM
@pytest.mark.parametrize(
    "switch",
    [
        d.Switch((GPU, rail(2, down=(0,)), d.Nic("Ethernet", ibdev="front"))),
        d.Switch((d.Switch((GPU, d.Nic("Ethernet", ibdev="front"))), rail(2))),
        d.Switch((GPU, FRONT_ENDS["fast bond"])),
        d.Switch((GPU, rail(2), d.Nic("Ethernet", BLUEFIELD, 800, link=(64.0, 16), ibdev="front"))),
        d.Switch((GPU, rail(2), d.Nic("Ethernet", gbps=800, link=(64.0, 16), ibdev="front"))),
    ],
    ids=["a twin of the rail that is down", "a nearer twin", "the rail is gone", "faster", "a faster twin"],
)
def test_where_it_cannot_tell_it_warns(machine, switch, rdma):
    host = with_gpu_2_on(machine, switch)
    found = host.view(f"gpus: 2, rdma: {rdma}")
    assert "front" in found.doubt and "must guess" in found.doubt
    other = host.view(f"gpus: 3, rdma: {rdma}")
    assert bool(other.doubt) == ("front" in host.shown(other))


FRONT = d.Nic("Ethernet", BLUEFIELD, ibdev="front")


@EVERY_FORM
@pytest.mark.parametrize(
    "switches",
    [
        [(GPU, d.Nic(down=(0,)), FRONT), (GPU, d.Nic(), d.Nic("Ethernet", BLUEFIELD))],
        [(GPU, rail(0, down=(0,)), FRONT), (GPU, rail(1), d.Nic("Ethernet", BLUEFIELD))],
        [(GPU, d.Nic(gbps=200), FRONT), (GPU, d.Nic(gbps=200), d.Nic("Ethernet", BLUEFIELD))],
        [(GPU, GPU, rail(0, down=(0,))), (FRONT,)],
        [(GPU, GPU, d.Nic("Ethernet", ibdev="front"), rail(0)), (GPU, GPU, rail(1))],
    ],
    ids=["InfiniBand is down", "RoCE is down", "InfiniBand is slower", "the only rail is down", "pairs"],
)
def test_it_warns_where_a_card_that_it_takes_may_be_the_front_end(machine, switches, rdma):
    host = machine(*(on_root(d.Switch(cards), bus=0x20 * n) for n, cards in enumerate(switches)))
    found = host.view(f"gpus: 0, rdma: {rdma}")
    assert "front" in found.doubt and "must guess" in found.doubt


@pytest.mark.parametrize(
    "spare", [d.Nic("Ethernet", BLUEFIELD, down=(0,)), d.Nic("Ethernet", BLUEFIELD, 100)]
)
def test_an_uncabled_or_slow_card_beside_each_rail_is_no_cause_to_warn(machine, spare):
    host = machine(on_root(*(d.Switch((GPU, rail(n), spare)) for n in range(2))))
    found = host.view("gpus: 0, rdma: nearest")
    assert (host.shown(found), found.doubt) == ([0, "rail0"], "")


@pytest.mark.parametrize(("gbps", "cards"), [(400, 1), (400, 2), (800, 1)])
def test_a_faster_front_end_far_from_the_gpus_is_left_out(machine, gbps, cards):
    rails = (d.Switch((GPU, d.Nic("Ethernet", gbps=gbps // 2, ibdev=f"rail{n}"))) for n in range(2))
    host = machine(on_root(*rails, *[d.Nic("Ethernet", BLUEFIELD, gbps, link=(64.0, 16))] * cards))
    assert ports(host, "gpus: 0, rdma: nearest") == ["rail0"]


@EVERY_FORM
def test_gpus_of_one_job_on_different_fabrics_are_warned_of(machine, rdma):
    host = machine(on_root(d.Switch((GPU, d.Nic())), d.Switch((GPU, d.Nic("Ethernet")))))
    warning = host.view(f"gpus: all, rdma: {rdma}").doubt
    assert warning.startswith("mlx5_0 (InfiniBand), mlx5_1 (Ethernet) are on different fabrics")


SWITCHDEV = {
    "planes": d.Nic("Ethernet", functions=4, vfs=1, switchdev=True, vports=True, shared_ibdev=True),
    "vports": d.Nic("Ethernet", vfs=1, switchdev=True, vports=True),
    "representors": d.Nic("Ethernet", vfs=1, switchdev=True),
    "a sub-function": d.Nic("Ethernet", subfunctions=1, switchdev=True, vports=True),
}


@EVERY_FORM
@pytest.mark.parametrize("card", SWITCHDEV)
def test_a_switchdev_pf_gives_way_to_its_vf_or_is_warned_of(machine, card, rdma):
    host = machine(on_root(d.Switch((GPU, SWITCHDEV[card]))))
    found = host.view(f"gpus: 0, rdma: {rdma}")
    assert found.ports and host.adapter("mlx5_0").key not in dict(found.ports) and not found.doubt
    alone = host.container(one_view(f"rdma: {rdma}"), host.nodes(0, "mlx5_0"))
    assert set(dict(alone.ports)) == {host.adapter("mlx5_0").key}
    assert "takes mlx5_0, whose card is in switchdev mode" in alone.doubt


def test_a_switchdev_pf_that_alone_has_an_address_is_kept(machine):
    host = machine(on_root(GPU, d.Nic("Ethernet", vfs=2, switchdev=True, vports=True, addressed=True)))
    found = host.view("gpus: 0, rdma: nearest")
    assert host.shown(found) == [0, "mlx5_0:3"]
    assert "switchdev" in found.doubt
