"""Omni-Path: the node of PSM2 and OPX, and the units and ports that these count."""

import ctypes.util
import sys

import pytest

from tests.kinds.checks import check_views, rdevs, view_of
from tests.support.mounted import run_argv
from tests.support.needs import need
from tests.support.policies import one_view, parse
from vsysfs.host.sim import description as d
from vsysfs.policy.selection.grants import nodes_of

#: Prints the units that the real libpsm2 counts and finds active.
PSM2 = """
import ctypes
psm2, count, state = ctypes.CDLL("libpsm2.so.2"), ctypes.c_int(), ctypes.c_int()
psm2.psm2_ep_num_devunits(ctypes.byref(count)) and psm2.psm2_info_query(0, ctypes.byref(count), 0, None)
def is_active(unit):
    failed = psm2.psm2_info_query(2, ctypes.byref(state), 1, ctypes.byref(ctypes.c_uint64(unit)))
    return not failed and state.value > 0
print(*filter(is_active, range(count.value)))
"""


def active_units(sandbox, host, keys):
    need(ctypes.util.find_library("psm2"), "libpsm2-2 is not installed")
    sandbox.make_nodes(host.inventory)
    argv = run_argv(sandbox, keys, host=host.host.folder)
    return sandbox.run([*argv, sys.executable, "-c", PSM2], user=True).stdout.split()


@pytest.fixture(scope="module")
def three(machine):
    return machine(*(d.Root(0x20 * n, (d.Switch((d.Gpu(), d.OmniPath())),)) for n in range(3)))


def paths(nodes):
    return {node.path.rstrip("0123456789") if "verbs" in node.path else node.path for node in nodes}


def test_the_node_grants_its_adapter_and_comes_with_it(three, tmp_path):
    def decide(host):
        by_node = host.container(parse("version: 1"), rdevs(host, "hfi1_1"))
        nodes = host.nodes(2) | rdevs(host, "hfi1_0", "hfi1_2")
        return [by_node, host.container(one_view("rdma: nearest"), nodes), host.view("rdma: hfi1_0")]

    by_node, nearest, named = decide(three)
    assert [three.shown(by_node), three.shown(nearest)] == [["hfi1_1"], [2, "hfi1_2"]]
    assert list(view_of(three, by_node).listing("sys/class/hfi1_user")) == ["hfi1_1"]
    assert paths(nodes_of(named, three.inventory)) == {"hfi1_0", "infiniband/uverbs", "infiniband/rdma_cm"}
    check_views(three, decide, tmp_path)


def test_a_node_that_cannot_be_placed_keeps_each_adapter_that_it_may_belong_to(machine):
    host = machine(d.Root(0, (d.OmniPath(ibdev="opa_a"), d.OmniPath(ibdev="opa_b"), d.OmniPath(), d.Nic())))
    assert host.shown(host.container(parse("version: 1"), rdevs(host, "hfi1_1"))) == ["opa_a", "opa_b"]
    assert not {"hfi1_0", "hfi1_1"} & paths(nodes_of(host.view("rdma: opa_a"), host.inventory))


@pytest.mark.parametrize("gpus", [[0], [1], [2], [0, 2]], ids=str)
def test_psm2_finds_just_the_views_units(sandbox, three, gpus):
    assert active_units(sandbox, three, f"gpus: {gpus}, rdma: nearest") == list(map(str, gpus))


def test_a_container_has_unit_0_by_name_alone(serve, three):
    runtime = serve(three, "views: [{name: v, match: {}, rdma: hfi1_1}]")
    container = runtime.start(devices=[f"/dev/hfi1_{unit}" for unit in range(3)])
    assert container.sh("cd /sys/class/infiniband; ls; ls hfi1_0; ls /dev/hfi1_*").split() == [
        *("hfi1_1", "/dev/hfi1_0", "/dev/hfi1_1")
    ]
    assert container.sh("cat /sys/class/infiniband/hfi1_0/ports/1/state 2>/dev/null || echo none") == "none\n"


def test_a_container_that_was_granted_one_unit_can_count_up_to_it(serve, three):
    container = serve(three).start(devices=["/dev/hfi1_2"])
    kinds = container.sh("stat -c %F /dev/hfi1_*").splitlines()
    assert kinds == ["regular empty file", "regular empty file", "character special file"]


def test_ibstat_is_not_disturbed(sandbox, three):
    found = sandbox.run([*run_argv(sandbox, "rdma: hfi1_2", host=three.host.folder), "ibstat", "-s"])
    assert [line for line in found.stdout.splitlines() if line.startswith("CA ")] == ["CA 'hfi1_2'"]


@pytest.mark.parametrize(("rdma", "ports"), [("nearest", ["1", "2"]), ("'hfi1_0:1'", ["1"])])
def test_opx_can_count_up_to_the_views_port(machine, rdma, ports):
    host = machine(d.Root(0, (d.Gpu(), d.OmniPath(ports=2, down=(0,)))))
    view = view_of(host, host.view(f"gpus: all, rdma: {rdma}"))
    folder = f"sys/{host.adapter('hfi1_0').path}/ports"
    assert list(view.listing(folder)) == ports
    assert all(view.read(f"{folder}/{port}/phys_state") for port in ports)
