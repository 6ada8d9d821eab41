"""`nearest` on hosts whose ports are not all alike, and the filters for a mixed fleet."""

import os
from collections import Counter

import pytest

from tests.policy.test_nearest import with_down
from tests.support.policies import mlx5, one_view, parse
from vsysfs.base.errors import BadInput
from vsysfs.engines.cdi import make_spec
from vsysfs.host.sim import description as d
from vsysfs.policy.selection.decide import assign_view
from vsysfs.policy.selection.matching import shadowed_by
from vsysfs.policy.selection.rails import Rails

BLUEFIELD, CONNECTX_6 = 0xA2DC, 0x101F
GPU = d.Gpu()


def on_root(*cards, bus=0x10, numa=0):
    return d.Root(bus, cards, numa=numa)


def ports(host, keys):
    return [name for name in host.shown(host.view(keys)) if isinstance(name, str)]


@pytest.fixture(scope="module")
def bridged(machine):
    """As on an AWS p6: two GPUs, two adapters and two NVLink bridges on a switch. These bridges are fast."""
    bridge = d.Nic(nvlink_bridge=True)
    return machine(on_root(d.Switch((d.Nic(planes=4), d.Nic(), bridge, bridge, GPU, GPU))))


@pytest.mark.parametrize("rdma", ["nearest", "{nearest: 1}", "{nearest: 9}"])
def test_ports_that_carry_no_data_are_never_picked(bridged, rdma):
    keys = f"gpus: all, rdma: {rdma}"
    every_node = {node.rdev for node in bridged.inventory.nodes}
    assert ports(bridged, keys) == mlx5(0, 1)
    assert bridged.shown(bridged.container(one_view(keys), every_node)) == [0, 1, *mlx5(0, 1)]
    assert ports(with_down(bridged, *mlx5(0, 1)), keys) == mlx5(0, 1)


def test_not_even_if_there_is_nothing_else(bridged):
    assert ports(bridged, "gpus: all, rdma: {nearest: 1, exclude: 'mlx5_[01]'}") == []


def test_a_job_with_no_gpu_keeps_only_the_fabric(bridged):
    job = assign_view(one_view("rdma: nearest"), None, bridged.host, bridged.inventory, {}, running=True)
    assert bridged.shown(job) == mlx5(0, 1)


def test_a_container_keeps_what_it_was_granted_unless_a_policy_narrows_it(bridged):
    nodes = {*bridged.nodes(0, "mlx5_1", "mlx5_2"), bridged.adapter("smi0").ports[1].umad.rdev}
    assert bridged.shown(bridged.container(parse("version: 1"), nodes)) == [0, "smi0:2", *mlx5(1, 2)]
    # The management port came without its card's uverbs node, so it is no rival to the rails.
    assert bridged.shown(bridged.container(one_view("rdma: nearest"), nodes)) == [0, "smi0:2", "mlx5_1"]


def test_two_jobs_on_one_switch_get_different_ports(bridged):
    assert [ports(bridged, f"gpus: {gpu}, rdma: {{nearest: 1}}") for gpu in (0, 1)] == [mlx5(0), mlx5(1)]
    policy, adapters = one_view("rdma: {nearest: 1}"), bridged.nodes(*mlx5(0, 1))
    shown = [bridged.shown(bridged.container(policy, adapters | bridged.nodes(gpu))) for gpu in (1, 0)]
    assert shown == [[1, "mlx5_1"], [0, "mlx5_0"]]


@pytest.mark.parametrize(
    ("gpus", "count", "expected"),
    [(2, 2, [[0, 1], [2, 3]]), (2, 1, [[0], [2]]), (6, 1, [[0], [1], [2], [3], [0], [1]])],
)
def test_jobs_spread_evenly(machine, gpus, count, expected):
    host = machine(on_root(d.Switch((d.Nic(functions=2), d.Nic(functions=2), *[GPU] * gpus))))
    found = [ports(host, f"gpus: {gpu}, rdma: {{nearest: {count}}}") for gpu in range(gpus)]
    assert found == [mlx5(*numbers) for numbers in expected]


@pytest.mark.parametrize(
    ("at_pix", "at_pxb", "expected"),
    [
        (d.Nic("Ethernet", gbps=100), d.Nic(), "mlx5_1"),
        (d.Nic(), d.Nic(), "mlx5_0"),
        (d.Nic(link=(16.0, 8)), d.Nic(gbps=200), "mlx5_1"),
        (d.Nic(gbps=200, link=(16.0, 16)), d.Nic(gbps=200), "mlx5_0"),
    ],
    ids=["slower-port", "as-fast", "narrow-link", "link-wide-enough"],
)
def test_the_faster_wins_before_the_nearer(machine, at_pix, at_pxb, expected):
    host = machine(on_root(d.Switch((d.Switch((GPU, at_pix)), at_pxb))))
    assert ports(host, "gpus: 0, rdma: nearest") == ports(host, "gpus: 0, rdma: {nearest: 1}") == [expected]


@pytest.mark.parametrize(
    ("near", "far", "numa", "both", "warning"),
    [
        (d.Nic(gbps=100), d.Nic(), 0, True, ""),
        (d.Nic(gbps=200), d.Nic(), 0, True, ""),
        (d.Nic(), d.Nic(), 0, False, ""),
        (d.Nic(gbps=100), d.Nic(), 1, True, ""),
        (d.Nic(gbps=200), d.Nic(), 1, False, ""),
        (d.Nic("Ethernet", gbps=25), d.Nic(), 0, True, "are on different fabrics"),
        (d.Nic("Ethernet", gbps=200), d.Nic(), 0, False, ""),
        (d.Nic(gbps=100), d.Nic("Ethernet"), 0, False, "takes mlx5_0, though the farther mlx5_1"),
    ],
)
def test_a_faster_port_stays_beside_the_near_one_for_nccl_to_choose(machine, near, far, numa, both, warning):
    host = machine(on_root(d.Switch((GPU, near))), on_root(far, bus=0x80, numa=numa))
    found = host.view("gpus: 0, rdma: nearest")
    assert host.shown(found) == [0, *mlx5(*range(1 + both))]
    assert warning in found.doubt if warning else not found.doubt


def test_a_count_takes_the_near_port_and_warns_of_a_far_faster_one(machine):
    host = machine(on_root(d.Switch((GPU, d.Nic(gbps=100))), d.Nic()))
    found = host.view("gpus: 0, rdma: {nearest: 1}")
    assert host.shown(found) == [0, "mlx5_0"]
    assert found.doubt.startswith("`nearest` takes mlx5_0, though the farther mlx5_1")


def test_a_vf_has_the_link_of_its_card(machine):
    host = machine(on_root(d.Switch((GPU, d.Nic(vfs=1, link=(8.0, 4)), d.Nic(vfs=1, gbps=100)))))
    assert ports(host, "gpus: 0, rdma: {nearest: true, vf: true}") == ["mlx5_3"]


def test_with_no_port_near_the_fastest_wins(machine):
    host = machine(on_root(GPU, d.Nic(gbps=100)), on_root(d.Nic(), bus=0x80, numa=1))
    found = host.view("gpus: 0, rdma: nearest")
    assert host.shown(found) == [0, "mlx5_1"]
    assert found.reasons["0000:81:00.0:1"].endswith("SYS (mlx5_0 is nearer but slower)")


@pytest.mark.parametrize("rdma", ["nearest", "{nearest: 1}", "{nearest: 2}"])
@pytest.mark.parametrize(
    ("link_layer", "beside", "apart"),
    [
        ("InfiniBand", None, d.Nic("Ethernet", CONNECTX_6, 25)),
        ("InfiniBand", d.Nic("Ethernet", CONNECTX_6, 25), None),
        ("InfiniBand", None, d.Nic("Ethernet")),
        ("Ethernet", d.Nic("Ethernet", CONNECTX_6, 25), d.Nic("Ethernet", BLUEFIELD)),
        ("InfiniBand", None, d.Nic()),
    ],
    ids=["25g-apart", "25g-beside", "400g-ethernet", "roce-rails", "storage-fabric"],
)
def test_a_gpu_whose_rail_is_down_borrows_a_neighbours(machine, link_layer, beside, apart, rdma):
    def rail(number, *more, down=()):
        nic = d.Nic(link_layer, ibdev=f"rail{number}", down=down)
        return on_root(d.Switch((GPU, nic, *more)), bus=0x20 * number)

    host = machine(rail(0, beside, down=(0,)), rail(1), rail(2), on_root(apart, bus=0x70))
    borrowed = ports(host, f"gpus: 0, rdma: {rdma}")
    assert borrowed and set(borrowed) <= {"rail1", "rail2"}
    assert ports(host, "gpus: all, rdma: {nearest: 1}") == ["rail1", "rail2"]


def test_a_gpus_ports_are_of_one_fabric(node):
    assert ports(node, "gpus: 7, rdma: {nearest: 99}") == mlx5(*range(8))


def tray(machine, rail, front_end, rails=2):
    """Two GPUs, with every card at NODE distance."""
    cards = (GPU, GPU, front_end, *[rail] * rails)
    return machine(*(d.Root(0, (card,), domain=domain) for domain, card in enumerate(cards)))


@pytest.mark.parametrize("link_layer", ["InfiniBand", "Ethernet"])
def test_rails_win_a_tie_with_a_front_end_card(machine, link_layer):
    host = tray(machine, d.Nic(link_layer), d.Nic("Ethernet", BLUEFIELD, functions=2))
    found = host.view("gpus: 0, rdma: nearest")
    assert (host.shown(found), found.doubt) == ([0, *mlx5(2, 3)], "")
    assert [ports(host, f"gpus: {gpu}, rdma: {{nearest: 1}}") for gpu in (0, 1)] == [mlx5(2), mlx5(3)]
    assert ports(with_down(host, "mlx5_2"), "gpus: all, rdma: {nearest: 1}") == ["mlx5_3"]


@pytest.mark.parametrize(("link_layer", "expected"), [("InfiniBand", [1]), ("Ethernet", [0, 1])])
def test_a_tie_that_the_wiring_leaves_open_is_warned_of(machine, link_layer, expected):
    host = tray(machine, d.Nic(link_layer), d.Nic("Ethernet", BLUEFIELD), rails=1)
    found = host.view("gpus: 0, rdma: nearest")
    assert host.shown(found) == [0, *mlx5(*expected)]
    assert found.doubt.startswith("mlx5_0, mlx5_1 are equally fast and near but may not all be rails")
    assert not host.view("gpus: 0, rdma: {nearest: true, pci_id: '15b3:1021'}").doubt


@pytest.mark.parametrize(
    ("gpus", "cards"),
    [
        (1, (d.Nic(), *[d.Nic("Ethernet", BLUEFIELD)] * 2)),
        (2, (d.Nic(), *[d.Nic("Ethernet", BLUEFIELD)] * 2)),
        (2, (*[d.Nic("Ethernet")] * 2, *[d.Nic("Ethernet", BLUEFIELD)] * 3)),
        (2, (d.Nic("Ethernet"), d.Nic("Ethernet", functions=2))),
        (2, (d.Nic("Ethernet"),) * 3),
    ],
    ids=["one-gpu", "ethernet-outnumbers", "enough-of-both", "same-model-two-ports", "same-model-left-over"],
)
def test_a_front_end_card_that_may_have_won_is_warned_of(machine, gpus, cards):
    host = machine(*(d.Root(0, (card,), domain=n) for n, card in enumerate((*[GPU] * gpus, *cards))))
    for rdma in ("nearest", "{nearest: 1}"):
        assert "may not all be rails" in host.view(f"gpus: 0, rdma: {rdma}").doubt


def test_a_storage_card_of_the_rails_model_on_one_gpus_switch_is_warned_of(machine):
    host = machine(on_root(d.Switch((GPU, d.Nic(), d.Nic()))), on_root(d.Switch((GPU, d.Nic())), bus=0x40))
    assert host.view("gpus: 0, rdma: nearest").doubt.startswith("mlx5_0, mlx5_1 are equally fast")
    assert not host.view("gpus: 1, rdma: nearest").doubt
    assert not host.view("gpus: 0, rdma: {nearest: true, exclude: mlx5_1}").doubt


def test_the_work_grows_with_the_number_of_vfs_and_not_with_its_square(machine, monkeypatch):
    calls = Counter()
    separation = Rails.separation
    for vfs in (10, 40):
        host = machine(on_root(d.Switch((GPU, d.Nic(vfs=vfs)))))

        def counted(*arguments, vfs=vfs):
            calls[vfs] += 1
            return separation(*arguments)

        monkeypatch.setattr(Rails, "separation", counted)
        assert len(ports(host, "gpus: 0, rdma: {nearest: true, vf: true}")) == vfs
    assert 0 < calls[40] <= 4 * calls[10]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("rdma: {min_rate: 400}", mlx5(*range(8))),
        ("rdma: {min_rate: 200 Gb/s, vf: false}", mlx5(*range(10))),
        ("rdma: {min_rate: 200.5G, numa: 1}", mlx5(4, 5, 6, 7)),
        ("rdma: {min_rate: 800}", []),
        ("rdma: {pci_id: 15b3:101e}", mlx5(*range(10, 18))),
        ("rdma: {pci_id: ['0x15B3:0x1021', '1d0f:efa1'], link_layer: Ethernet}", mlx5(8, 9)),
        ("gpus: {pci_id: 10de:2330, numa: 0}", [0, 1, 2, 3]),
        ("gpus: {pci_id: 10de:2901}", []),
    ],
)
def test_filters_by_rate_and_model(node, keys, expected):
    assert node.shown(node.view(keys)) == expected


def test_full_member(machine):
    host = machine(on_root(d.Nic(partition=0x8012), d.Nic(partition=0x0012), d.Nic()))
    assert ports(host, "rdma: {pkey: 0x12, full_member: true}") == ["mlx5_0"]
    assert ports(host, "rdma: {pkey: 0x8012, full_member: false}") == mlx5(0, 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("full_member: true", "rdma.full_member: needs `pkey`"),
        *(
            (f"min_rate: {rate}", "allowed: a rate in Gb/s")
            for rate in ("50GB/s", "0", "-1", "fast", "[1, 2]")
        ),
        ("pci_id: ConnectX-7", "allowed: vendor:device in hex"),
    ],
)
def test_mistakes(keys, message):
    with pytest.raises(BadInput, match=message):
        one_view(f"rdma: {{{keys}}}")


@pytest.fixture
def named_gpu_17(monkeypatch):
    real = os.uname()
    monkeypatch.setattr(os, "uname", lambda: os.uname_result((real[0], "GPU-17.example.org", *real[2:])))


@pytest.mark.parametrize(
    ("globs", "matches"),
    [
        ("gpu-17", True),
        ("'gpu-1?.example.org'", True),
        ("[cpu-*, GPU-*]", True),
        ("gpu-1", False),
        ("'gpu-[0-13-5][0-9]'", True),
    ],
)
def test_hostname(node, named_gpu_17, globs, matches):
    policy = parse(f"views: [{{name: v, match: {{hostname: {globs}}}, gpus: none}}]")
    assert node.shown(node.container(policy, node.nodes(0))) == ([] if matches else [0])


@pytest.mark.parametrize("hosts", ["gpu[01-16]", "gpu-[1-16].example.org", "gpu[1-4,7]"])
def test_a_slurm_host_list_is_not_misread_as_a_glob(hosts):
    with pytest.raises(BadInput, match=r"hostname.* looks like a host list"):
        parse(f"views: [{{name: v, match: {{hostname: '{hosts}'}}}}]")


def test_a_node_offers_no_cdi_device_that_is_for_other_nodes(node, named_gpu_17):
    policy = parse("""
        views:
          - {name: here, grant: true, match: {hostname: gpu-*}, gpus: [0]}
          - {name: there, grant: true, match: {hostname: big-*}, gpus: [15]}
    """)
    spec = make_spec(policy, node.host, node.inventory, {}, "/run/vsysfs")
    assert [device["name"] for device in spec["devices"]] == ["here"]


@pytest.mark.parametrize(
    ("first", "second", "shadowed"),
    [
        ("hostname: gpu-*", "hostname: GPU-1*", True),
        ("", "hostname: gpu-*", True),
        ("hostname: gpu-*", "", False),
        ("hostname: gpu-*", "hostname: [gpu-1, cpu-1]", False),
    ],
)
def test_a_view_for_other_nodes_shadows_nothing(first, second, shadowed):
    one, two = parse(f"views: [{{name: a, match: {{{first}}}}}, {{name: b, match: {{{second}}}}}]").views
    assert bool(shadowed_by(two, [one])[False]) == shadowed
