"""A container whose view has `rebuild_pci`."""

import signal

import pytest

from tests.containers.rig import ROOTLESS_PODMAN, RUNC, Devices, on
from tests.support.containers import StartFailed
from tests.support.wait import wait_for

VIEWS = "views: [{name: all, match: {}, rebuild_pci: true}]"
PLACES = "realpath /sys/class/infiniband/*/device /sys/class/net/ib*/device /sys/bus/pci/devices/*"


@pytest.fixture
def guest(cloud, sandbox):
    guest = cloud("one bus")
    sandbox.make_nodes(guest.inventory)
    return guest


@on(RUNC, ROOTLESS_PODMAN)
def test_the_tree_outlives_its_worker_and_its_file(engine, serve, guest, sandbox):
    file, nodes = sandbox.folder / "t.xml", Devices(guest.inventory).nodes([2], ["mlx5_2"])
    file.write_text(guest.file.read_text())
    daemon = serve(f"topology: {file}\n{VIEWS}", host=guest.host.folder)
    container = engine.start(devices=nodes)
    before = container.sh(PLACES)
    switch = "/sys/devices/pcifffe:0b/fffe:0b:00.0/fffe:0c:00.0"
    assert before.split()[:2] == [f"{switch}/0000:00:02.7/0000:fd:00.0"] * 2

    file.unlink()
    worker = daemon.status()["pid"]
    sandbox.kill(worker, signal.SIGKILL)
    wait_for(lambda: daemon.status()["pid"] != worker, "a new worker")
    assert container.sh(f"cat {switch}/numa_node /sys/class/infiniband/*/ports/1/state") == "1\n4: ACTIVE\n"
    assert container.sh(PLACES) == before
    assert engine.start(devices=nodes).sh(PLACES) == before
    assert f"{file}:13" in daemon.cli("explain", switch, "--container", container.id).stdout
    assert daemon.status()["problems"] == []


def test_a_file_that_does_not_fit_stops_only_containers_with_devices(engine, serve, guest, sandbox):
    (sandbox.folder / "t.xml").write_text(guest.file.read_text().replace("00:09.0", "00:19.0"))
    serve(f"topology: t.xml\n{VIEWS}", host=guest.host.folder)
    with pytest.raises(StartFailed, match=r"t\.xml:\d+: this host has no 0000:00:19\.0"):
        engine.start(devices=Devices(guest.inventory).nodes([0]))
    assert engine.start().ls("/sys/class/infiniband") == set()


def test_a_new_daemon_revives_the_tree_and_detaching_brings_the_hosts_back(engine, serve, guest):
    policy, adapter = f"{guest.top}\n{VIEWS}", guest.adapter("mlx5_1")
    daemon = serve(policy, host=guest.host.folder)
    container = engine.start(devices=Devices(guest.inventory).nodes([1], ["mlx5_1"]))
    before = container.sh(PLACES)
    assert container.exec(["test", "-e", f"/sys/{adapter.function.path}"], check=False).returncode
    status = daemon.status()
    daemon.sandbox.kill_together(status["keeper_pid"], status["pid"])
    daemon.process.wait(30)

    daemon = serve(policy, host=guest.host.folder)
    wait_for(lambda: container.exec(["sh", "-c", PLACES], check=False).stdout == before, "the tree")
    daemon.cli("detach", container.id)
    assert not [name for name in container.ls("/sys/devices") if name.startswith("pcifffe")]
    assert "fuse.vsysfs" not in container.sh("cat /proc/self/mountinfo")
