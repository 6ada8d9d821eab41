"""EFA: aws-ofi-nccl finds as many rails in a view as on the host."""

import itertools
import json
import posixpath
from collections import Counter

import pytest

from tests.kinds.checks import check_views, view_of
from tests.nvidia.answers import running
from tests.support.mounted import run_argv
from tests.support.policies import one_view, parse
from tests.support.sandbox import VSYSFS
from vsysfs.host.sim import description as d
from vsysfs.verify.program import Job, Question, output_of
from vsysfs.verify.programs import lstopo

#: The GPUs and EFAs on each switch, and the rails of each of the plugin's devices on the whole host.
SHAPES = {"p5": (1, 4, 4), "p6-b200": (2, 2, 1), "2 and 4": (2, 4, 2)}
NO_POLICY = parse("version: 1")


def rails(gpus, efas):
    """Group as aws-ofi-nccl does, and return each device's number of rails.

    A GPU or EFA is given as the places above it, from the machine down.
    """
    with_efa = {efa[:depth] for efa in efas for depth in range(len(efa) + 1)}

    def nearest(device, places):
        return next((device[:n] for n in range(len(device), -1, -1) if device[:n] in places), None)

    claims = Counter(nearest(gpu, with_efa) for gpu in gpus)
    found = []
    for place, count in Counter(nearest(efa, claims) for efa in efas).items():
        shares = count if place is None else min(claims[place], count)
        found += [len(range(start, count, shares)) for start in range(shares)]
    return sorted(found)


def listed(view):
    """Return the places of the GPUs and of the EFAs that a view lists."""
    found = {b"0x10de\n": [], b"0x1d0f\n": []}
    for entry in view.listing("sys/bus/pci/devices").values():
        folder = posixpath.normpath(f"sys/bus/pci/devices/{entry.data.decode()}")
        if view.read(f"{folder}/class") in (b"0x030200\n", b"0x020000\n"):
            assert all(
                view.read(f"{folder}/{name}") for name in ("config", "max_link_speed", "max_link_width")
            )
            place = view.read(f"{folder}/numa_node"), *folder.split("/")[2:-1]
            found[view.read(f"{folder}/vendor")].append(place)
    return found.values()


@pytest.fixture(scope="module")
def hosts(machine):
    def build(gpus, efas):
        switch = d.Switch((*[d.Efa()] * efas, *[d.Gpu()] * gpus, d.Nvme()))
        return machine(*(d.Root(0x10 + 0x20 * n, (switch,), numa=n // 2) for n in range(4 // gpus + 1)))

    return {name: build(gpus, efas) for name, (gpus, efas, _) in SHAPES.items()}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("policy", [NO_POLICY, one_view("rdma: nearest")], ids=["no policy", "nearest"])
def test_every_job_has_the_rails_of_the_host(hosts, shape, policy):
    host, expected = hosts[shape], SHAPES[shape][2]
    assert set(rails(*listed(view_of(host, host.view("gpus: all, rdma: all"))))) == {expected}
    indexes = range(len(host.inventory.gpus))
    for gpus in (chosen for count in (1, 2, 3) for chosen in itertools.combinations(indexes, count)):
        found = host.container(policy, host.nodes(*gpus) | host.all_adapters())
        assert (set(rails(*listed(view_of(host, found)))), found.doubt) == ({expected}, ""), gpus


@pytest.mark.parametrize(
    ("shape", "efas", "gpus_listed", "expected"),
    [
        ("p5", range(4), 1, [4]),
        ("p5", range(4, 12), 3, [4, 4]),
        ("p6-b200", [0], 1, [1]),
        ("p6-b200", [0, 1], 2, [1, 1]),
        ("2 and 4", [0, 1], 1, [2]),
        ("2 and 4", [0, 1, 2, 3, 6, 7], 3, [2, 2, 2]),
    ],
)
def test_no_more_gpus_are_listed_than_the_efas_need(hosts, shape, efas, gpus_listed, expected):
    host = hosts[shape]
    found = host.container(NO_POLICY, host.nodes(0, *(host.inventory.adapters[n].name for n in efas)))
    gpus, efas = listed(view_of(host, found))
    assert (len(gpus), rails(gpus, efas), found.doubt) == (gpus_listed, expected, "")


@pytest.mark.parametrize(
    ("shape", "gpus", "efas"),
    [("p5", [0], [0]), ("2 and 4", [0], [0, 1, 2]), ("2 and 4", [0, 1], [0, 1, 4, 5])],
)
def test_counts_that_cannot_agree_are_as_without_a_view_and_are_warned_of(hosts, shape, gpus, efas):
    host = hosts[shape]
    found = host.container(NO_POLICY, host.nodes(*gpus, *(host.inventory.adapters[n].name for n in efas)))
    in_view, its_efas = listed(view_of(host, found))
    on_host, _ = listed(view_of(host, host.view("gpus: all")))
    assert rails(in_view, its_efas) == rails(on_host, its_efas)
    assert found.doubt.startswith("aws-ofi-nccl will make devices of")


def test_a_guest_with_all_its_devices_on_one_bus(machine):
    host = machine(d.Root(0, (), (*[d.Gpu()] * 4, *[d.Efa()] * 2), numa=-1))
    assert rails(*listed(view_of(host, host.view("gpus: [3], rdma: all")))) == [1, 1]


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ((d.Switch((d.Gpu(), d.Gpu(), d.Efa())),), 1),
        ((d.Switch((*[d.Gpu()] * 3, *[d.Efa()] * 6)),), 2),
        ((d.Switch((d.Switch((d.Gpu(),) * 2), d.Switch((d.Efa(),) * 4))),), 2),
        ((*[d.Gpu()] * 2, *[d.Efa()] * 4), 2),
    ],
    ids=["p4d", "3 and 6", "two levels of switches", "no switch"],
)
def test_other_shapes(machine, cards, expected):
    host = machine(*(d.Root(0x10, cards, numa=n, domain=n + 1) for n in range(2)))
    for policy, gpus in itertools.product([NO_POLICY, one_view("rdma: nearest")], [[0], [1, 3]]):
        found = host.container(policy, host.nodes(*gpus) | host.all_adapters())
        assert (set(rails(*listed(view_of(host, found)))), found.doubt) == ({expected}, "")


def test_a_job_with_no_gpu_sees_none(hosts):
    host = hosts["p5"]
    assert next(iter(listed(view_of(host, host.view("rdma: all"))))) == []


def test_views_pass_the_audit_and_replay(hosts, tmp_path):
    check_views(hosts["p6-b200"], lambda host: [host.view("gpus: [1], rdma: nearest")], tmp_path)


def test_hwloc_and_lspci_find_a_listed_gpu_which_has_no_node(sandbox, hosts):
    host = hosts["p6-b200"]
    sandbox.make_nodes(host.inventory)
    argv = run_argv(sandbox, "gpus: [1], rdma: all", host=host.host.folder)

    with running(sandbox, argv, {}, user=True) as run:
        facts = lstopo.ask(run, Job(host.inventory))
        counts = output_of(run, "sh", "-ec", "lspci -nvv | grep -c ' 0302: '; ls /dev/nvidia[0-9] | wc -l")
        gpus = json.loads(output_of(run, str(VSYSFS), "devices", "--json"))["gpus"]

    def places(pci_class):
        found = (q.devices for q, kind in facts.items() if q.what == "its type" and kind[:4] == pci_class)
        return [tuple(facts[Question("the way to it", at, about_place=True)].split()) for at in found]

    assert rails(places("0302"), places("0200")) == [1] * 6
    assert counts.split() == ["6", "1"]
    assert [gpu["address"] for gpu in gpus] == [host.inventory.gpus[1].address]
