"""Accelerators whose nodes have no parent in sysfs: AWS's Neuron chips, and others that `classify` names."""

import os

import pytest

from tests.kinds.checks import check_views, rdevs, view_of
from tests.support.mounted import run_argv
from tests.support.policies import parse
from vsysfs.host.sim import description as d
from vsysfs.policy.selection.grants import nodes_of

TRAINIUM = frozenset({(0x1D0F, 0x7364)})
CLASSIFY = "classify: {gpu: ['1d0f:7364']}"
NO_POLICY = parse("version: 1")
ROOTS = (d.Root(0x10, (d.Neuron(), d.Efa())), d.Root(0x50, (d.Neuron(), d.Efa())))


@pytest.fixture(scope="module")
def pair(machine):
    return machine(*ROOTS, extra_gpus=TRAINIUM)


def chips_in(host, assignment):
    listing = view_of(host, assignment).listing("sys/bus/pci/devices")
    return [gpu.index for gpu in host.inventory.gpus if gpu.address in listing]


def test_any_node_keeps_every_chip_and_none_hides_them(pair, tmp_path):
    def decide(host):
        by_node = host.container(NO_POLICY, rdevs(host, "neuron1"))
        return [by_node, host.container(NO_POLICY, host.all_adapters()), host.view("gpus: [0]")]

    assert [chips_in(pair, found) for found in decide(pair)] == [[0, 1], [], [0, 1]]
    assert view_of(pair, decide(pair)[1]).listing("sys/class/neuron_device") == {}
    check_views(pair, decide, tmp_path, TRAINIUM)


def test_a_grant_gives_no_node_that_may_be_another_chips(pair):
    one, both = pair.view("gpus: [0]"), pair.view("gpus: all")
    assert nodes_of(one, pair.inventory) == []
    assert "does not tell which node is which chip's" in one.doubt
    assert ([node.path for node in nodes_of(both, pair.inventory)], both.doubt) == (
        ["neuron0", "neuron1"],
        "",
    )


def test_a_lone_chip_has_its_node(machine):
    host = machine(ROOTS[0], extra_gpus=TRAINIUM)
    assert host.inventory.gpus[0].node.path == "neuron0"


def test_without_classify_they_are_passed_through(machine):
    host = machine(*ROOTS)
    assert host.inventory.gpus == ()
    assert len(view_of(host, host.view("rdma: none")).listing("sys/class/neuron_device")) == 2


@pytest.mark.parametrize(("gpus", "left"), [("[1]", ["neuron0", "neuron1"]), ("none", [])])
def test_a_job_keeps_all_the_nodes_or_none(sandbox, pair, gpus, left):
    sandbox.make_nodes(pair.inventory)
    argv = run_argv(sandbox, f"gpus: {gpus}", host=pair.host.folder, top=CLASSIFY)
    names = sandbox.run([*argv, "ls", "/dev"], user=True).stdout.split()
    assert [name for name in names if name.startswith("neuron")] == left


def test_a_card_of_an_unknown_driver_stays_for_a_node_that_may_be_its_own(machine):
    """The disk stands for a card whose node does lie below it."""
    cards = d.Neuron(0x1234), d.Neuron(0x1234), d.Nvme()
    host = machine(d.Root(0, cards), extra_gpus=frozenset({(0x1D0F, 0x1234), (0x144D, 0xA80A)}))
    usual = {os.makedev(1, 3), os.makedev(5, 2), os.makedev(10, 229), os.makedev(136, 0)}
    assert chips_in(host, host.container(NO_POLICY, usual)) == []
    assert chips_in(host, host.container(NO_POLICY, usual | {os.makedev(241, 0)})) == [2]
    assert chips_in(host, host.container(NO_POLICY, usual | {os.makedev(504, 1)})) == [0, 1]
