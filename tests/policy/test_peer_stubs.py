"""When hidden GPUs stay as stubs. tests/nccl shows what NCCL makes of them."""

import dataclasses

import pytest

from tests.support.hosts import with_devices
from tests.support.policies import Machine, parse
from vsysfs.base.errors import BadInput
from vsysfs.host.pci import AMD
from vsysfs.host.sim import description as d
from vsysfs.policy.file.model import Policy
from vsysfs.policy.selection.decide import assign_limit
from vsysfs.view.view import View


@pytest.fixture(scope="module")
def switchless(machine):
    return machine(d.Root(0x10, (d.Gpu(),) * 4))


@pytest.mark.parametrize(
    ("keys", "stubs"),
    [
        ("gpus: [0, 2]", True),
        ("gpus: [0, 2], peer_stubs: Auto", True),
        ("gpus: [0, 2], peer_stubs: false", False),
        ("gpus: [0]", True),
        ("gpus: none", False),
        ("gpus: none, peer_stubs: yes", True),
    ],
)
def test_a_gpu_without_a_switch_get_stubs(switchless, keys, stubs):
    assert switchless.view(keys).peer_stubs is stubs


def test_a_host_with_switches_needs_none_even_if_they_are_hidden(node):
    assert not node.view("gpus: [0, 2]").peer_stubs
    assert not node.view("gpus: [0, 2], nvswitches: none").peer_stubs


def test_only_nvidia_gpus_count(switchless):
    first, *others = switchless.inventory.gpus
    first = dataclasses.replace(first, function=dataclasses.replace(first.function, vendor=AMD))
    mixed = Machine(switchless.host, with_devices(switchless.inventory, gpus=[first, *others]))
    assert not mixed.view("gpus: [0]").peer_stubs
    assert mixed.view("gpus: [0, 2]").peer_stubs


def test_no_view_means_auto(switchless):
    assert switchless.container(Policy(), switchless.nodes(0, 2)).peer_stubs
    assert switchless.container(Policy(), switchless.nodes(0)).peer_stubs
    assert not switchless.container(Policy()).peer_stubs
    assert assign_limit(parse("limit: {gpus: [0, 2]}"), switchless.host, switchless.inventory, {}).peer_stubs


@pytest.mark.parametrize(
    ("first", "second", "stubs"), [("auto", "auto", True), ("false", "auto", True), ("false", "false", False)]
)
def test_a_union_of_views_gets_stubs_if_either_would(switchless, first, second, stubs):
    policy = parse(
        f"views: [{{name: a, gpus: 0, peer_stubs: {first}}}, {{name: b, gpus: 2, peer_stubs: {second}}}]"
    )
    assert switchless.container(policy, switchless.nodes(0, 2), views=("a", "b")).peer_stubs is stubs


def test_a_stub_is_explained_by_its_rule(switchless):
    inventory = switchless.inventory
    view = View(switchless.host, inventory, switchless.view("gpus: [0, 2]"))
    peer = inventory.functions[inventory.gpus[1].address]
    assert view.explain(f"sys/{peer.path}/class").reason.endswith("(policy.yaml:1: peer_stubs: auto)")


def test_a_skipping_view_may_say_false():
    assert parse("views: [{name: v, match: {}, skip: true, peer_stubs: false}]").views[0].skip
    with pytest.raises(BadInput, match="peer_stubs: has no effect"):
        parse("views: [{name: v, match: {}, skip: true, peer_stubs: true}]")


def test_a_wrong_value_names_the_right_ones():
    with pytest.raises(BadInput, match="allowed: auto, true, false; did you mean 'auto'"):
        parse("views: [{name: v, peer_stubs: atuo}]")
