"""NVLink bridges and Data Direct: what the VPD tells, and what is left without it."""

import contextlib
import dataclasses
import json
import os

import pytest
import trio

from tests.support.sandbox import VSYSFS
from tests.support.wait import wait_for
from vsysfs.base.errors import BadInput
from vsysfs.daemon.machine import Machine
from vsysfs.host.files import open_host
from vsysfs.host.inventory import Role
from vsysfs.host.scan import scan
from vsysfs.host.sim import description as d
from vsysfs.host.vpd import VpdReader

B200, H100 = d.Gpu("NVIDIA B200"), d.Gpu()
NARROW = d.Nic(link=(16.0, 2))
FIRST = "sys/bus/pci/devices/0000:01:00.0"


def bridges(inventory):
    return [adapter.name for adapter in inventory.adapters if adapter.nvlink_bridge]


def pairs(inventory):
    return {adapter.name: adapter.dma.address for adapter in inventory.adapters if adapter.dma}


def without_vpd(folder):
    for path in folder.glob("sys/bus/pci/devices/*/vpd"):
        path.unlink()
    return folder


def connectx_8(serial, **more):
    return d.Nic(device=0x1023, serial=serial, **more)


def test_a_mark_on_some_functions_makes_the_whole_card_a_bridge(small_host, inventory_of):
    found = inventory_of(small_host(d.Nic(functions=3, nvlink_bridge=True), NARROW, NARROW, B200))
    assert (bridges(found), found.vpd_doubt) == (["mlx5_0", "mlx5_1", "mlx5_2"], "")


@pytest.mark.parametrize(
    ("cards", "guessed", "doubt"),
    [
        ((NARROW, NARROW, d.Nic(), H100, H100), ["mlx5_0", "mlx5_1"], "are taken for NVLink bridges"),
        ((d.Nic(functions=4), B200), [f"mlx5_{n}" for n in range(4)], "are taken for NVLink bridges"),
        ((d.Nic(), d.Nic(), B200), [], "cannot be told from adapters"),
        ((NARROW, NARROW, H100, H100), [], ""),
        ((NARROW, NARROW, d.Nic(), H100, H100, d.NvSwitch()), [], ""),
    ],
    ids=["narrow", "four-functions", "no-sign", "the-only-adapters", "switches-on-the-bus"],
)
def test_bridges_without_the_vpd(small_host, inventory_of, cards, guessed, doubt):
    found = inventory_of(without_vpd(small_host(*cards)))
    assert bridges(found) == guessed
    assert doubt in found.vpd_doubt and bool(found.vpd_doubt) == bool(doubt)


def test_data_direct_pairs_by_serial_and_not_by_order(small_host, inventory_of):
    cards = connectx_8("a", functions=2), connectx_8("b", vfs=1, planes=2), d.Nic()
    folder = small_host(d.DataDirect("b"), d.DataDirect("a"), d.DataDirect("of no card here"), *cards)
    found = inventory_of(folder)
    a, b = "0000:02:00.0", "0000:01:00.0"
    assert (pairs(found), found.vpd_doubt) == ({"mlx5_0": a, "mlx5_1": a, "mlx5_2": b, "mlx5_4": b}, "")
    assert [found.functions[f"0000:0{bus}:00.0"].role for bus in "123"] == [*[Role.RDMA_PART] * 2, Role.OTHER]

    blind = inventory_of(without_vpd(folder))
    assert (pairs(blind), blind.functions[a].role) == ({}, Role.OTHER)
    assert f"the Data Direct functions {b}, {a}" in blind.vpd_doubt


def test_a_lone_pair_needs_no_vpd(small_host, inventory_of):
    found = inventory_of(without_vpd(small_host(d.DataDirect("a"), connectx_8("a"), d.Nic())))
    assert (pairs(found), found.vpd_doubt) == ({"mlx5_0": "0000:01:00.0"}, "")


@pytest.mark.parametrize("data", [b"", b"\xff" * 64, b"\x82\xff\xff", b"\x82\0\0\x90\x09\0VA\xffSMDL"])
def test_a_damaged_vpd_counts_as_unread(small_host, inventory_of, data):
    folder = small_host(d.Nic(nvlink_bridge=True), B200)
    (folder / FIRST / "vpd").write_bytes(data)
    found = inventory_of(folder)
    assert not bridges(found) and found.vpd_doubt


def test_it_is_read_once(small_host):
    folder = small_host(d.Nic(nvlink_bridge=True))
    with contextlib.closing(open_host(str(folder))) as host:
        assert bridges(scan(host)) == ["mlx5_0"]
        (folder / FIRST / "vpd").write_bytes(b"")
        assert bridges(scan(host)) == ["mlx5_0"]


@pytest.fixture
def stuck_vpd(small_host):
    """A host, a VPD of it that blocks until it is written to, and the bytes that it had."""
    folder = small_host(d.Nic(nvlink_bridge=True), B200)
    vpd = folder / FIRST / "vpd"
    data = vpd.read_bytes()
    vpd.unlink()
    os.mkfifo(vpd)
    return folder, vpd, data


def test_a_stuck_read_is_left_behind_and_counts_when_it_ends(stuck_vpd):
    folder, vpd, data = stuck_vpd
    with contextlib.closing(open_host(str(folder))) as opened:
        host = dataclasses.replace(opened, vpd=VpdReader(seconds=0.05))
        assert scan(host).vpd_doubt and not host.vpd.has_late_facts
        vpd.write_bytes(data)
        wait_for(lambda: host.vpd.has_late_facts, "the read to end")
        assert bridges(scan(host)) == ["mlx5_0"] and not host.vpd.has_late_facts


def test_a_worker_with_readers_waiting_scans_first_and_learns_the_facts_later(stuck_vpd):
    folder, vpd, data = stuck_vpd
    with contextlib.closing(open_host(str(folder))) as opened:
        machine = Machine(dataclasses.replace(opened, vpd=VpdReader(seconds=60)), frozenset, hurried=True)
        assert machine.outdated and not bridges(machine.inventory)
        vpd.write_bytes(data)
        assert trio.run(machine.rescan)
        assert bridges(machine.inventory) == ["mlx5_0"] and not machine.outdated


def test_a_user_who_may_not_read_it_is_told(sandbox, small_host):
    folder = small_host(dataclasses.replace(NARROW, functions=2, nvlink_bridge=True), d.Nic(), B200)
    argv = [VSYSFS, "devices", "--host", folder]
    as_user = sandbox.run(argv, user=True)
    assert as_user.stderr.startswith("vsysfs: warning: a card's VPD was not read (that takes root")
    assert "0000:01:00.0, 0000:01:00.1 are taken for NVLink bridges" in as_user.stderr
    as_root = sandbox.run(argv)
    assert (as_root.stdout, as_root.stderr) == (as_user.stdout, "")
    assert "mlx5_1 (NVLink bridge)" in as_root.stdout
    env = sandbox.run([VSYSFS, "env", "--host", folder], user=True)
    assert "NCCL_IB_HCA='=mlx5_2:1'" in env.stdout and "are taken for NVLink bridges" in env.stderr


def test_damaged_facts_in_a_manifest(small_host, inventory_of):
    folder = small_host(d.Nic())
    (folder / "vsysfs-host.json").write_text(
        json.dumps({"version": 1, "vpd": {"0000:01:00.0": {"card": []}}})
    )
    with pytest.raises(BadInput, match="`vpd` must be facts by address"):
        inventory_of(folder)
