"""A new kind of device is one subclass of `Kind`: grants, views and plans need no word about it."""

import os
from contextlib import closing

import pytest

from tests.support.policies import Machine
from vsysfs.host import scan
from vsysfs.host.files import open_host
from vsysfs.host.inventory import Gpu, Node, Role
from vsysfs.host.kind import Kind
from vsysfs.host.sim import description as d
from vsysfs.host.sim.builder import build
from vsysfs.policy.selection.grants import granted_by, nodes_of
from vsysfs.view.plan import Planner
from vsysfs.view.view import View

MAJOR = 240
CARDS = ["0000:01:00.0", "0000:02:00.0"]


class Widgets(Kind):
    """Takes the simulator's NVMe drives for accelerators, each with a virtual folder and one in /proc."""

    role = Role.GPU

    def claims(self, function):
        return function.vendor == 0x144D

    def find(self, scan):
        for number, function in enumerate(scan.claimed):
            yield Gpu(
                key=function.address,
                function=function,
                nodes=(Node(f"widget{number}", os.makedev(MAJOR, number)),),
                shared_nodes=(Node("widgetctl", os.makedev(MAJOR, 255)),),
                folders=(f"devices/virtual/widget/widget{number}",),
                proc_folder=f"driver/widget/{number}",
            )


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "KINDS", (Widgets(), *scan.KINDS))
    build(d.Description((d.Root(0, (d.Nvme(), d.Nvme())),), sockets=1, cores=1), tmp_path)
    (tmp_path / "sys/class/widget").mkdir()
    for name in ("widget0", "widget1", "widget10"):  # the last is no device's
        (tmp_path / f"sys/devices/virtual/widget/{name}/power").mkdir(parents=True)
        (tmp_path / f"sys/class/widget/{name}").symlink_to(f"../../devices/virtual/widget/{name}")
    with closing(open_host(str(tmp_path))) as host:
        yield Machine(host, scan.scan(host))


def test_its_node_grants_it_and_a_grant_brings_its_nodes(machine):
    assert granted_by({os.makedev(MAJOR, 1)}, machine.host, machine.inventory).gpus == {CARDS[1]}
    nodes = nodes_of(machine.view("gpus: [1]"), machine.inventory)
    assert [node.path for node in nodes] == ["widget1", "widgetctl"]


def test_all_of_it_hides_together(machine):
    view = View(machine.host, machine.inventory, machine.view("gpus: [0]"))
    assert [card for card in CARDS if card in view.listing("sys/bus/pci/devices")] == CARDS[:1]
    for folder in ("sys/class/widget", "sys/devices/virtual/widget"):
        assert list(view.listing(folder)) == ["widget0", "widget10"]
    assert CARDS[1] in view.explain("sys/devices/virtual/widget/widget1/power").reason

    plan = Planner(machine.host, view.scope.layout).plan(view, "1", own_dev=True, container=True)
    assert {"class/widget", "devices/virtual/widget"} <= plan["served"].keys()
    assert plan["hidden_nodes"] == [os.makedev(MAJOR, 1)]
    assert plan["hidden_in_proc"]["driver/widget"] == ["1"]
