"""What is judged ahead spares a request its work, and changes no answer."""

import errno

import pytest

from tests.fs.test_handlers import GPU, PORT, Worker, error_of
from tests.support.small_node import SmallNode
from vsysfs.fs import ahead
from vsysfs.fs.ahead import judge_mount_points, judge_pci_bus

pytestmark = pytest.mark.usefixtures("autojump_clock")

BUS = "sys/bus/pci/devices"
ROOT_BUS = "devices/pci0000:00"
PLAN = {"served": ["bus/pci", ROOT_BUS], "bypasses": {}}


@pytest.fixture
def worker(tmp_path):
    with SmallNode(tmp_path, live=True) as node:
        yield Worker(node)


def paths_judged(worker):
    """Return a list that gains each path on which the view gives a verdict from now on."""
    view, paths = worker.served.view, []
    verdict = view.verdict
    view.verdict = lambda path: paths.append(path) or verdict(path)
    return paths


async def test_only_the_first_lookup_on_the_way_to_a_mount_point_is_spared(worker):
    judge_mount_points(worker.served, {"served": [ROOT_BUS], "bypasses": {PORT.removeprefix("sys/"): None}})
    judged = paths_judged(worker)
    first = await worker.lookup(PORT)
    assert judged == []
    assert (await worker.lookup(PORT)).st_ino == first.st_ino
    assert judged[-1] == PORT


async def test_what_is_hidden_or_has_no_event_is_left_to_its_lookup(worker):
    hidden = f"{ROOT_BUS}/0000:00:01.0"
    judge_mount_points(worker.served, {"served": [hidden, "class/net", "kernel/irq/0"], "bypasses": {}})
    assert {f"sys/{hidden}", "sys/class/net", "sys/kernel/irq/0"}.isdisjoint(worker.served.inodes.by_path)
    assert "sys/kernel/irq" in worker.served
    assert await error_of(worker.lookup(f"sys/{hidden}")) == errno.ENOENT


async def test_the_pci_bus_is_judged_with_the_files_that_the_daemon_will_serve(worker):
    await judge_pci_bus(worker.served, {**PLAN, "bypasses": {GPU.removeprefix("sys/"): None}})
    bridge = GPU.rpartition("/")[0]
    assert all(f"{BUS}/{name}" in worker.served for name in worker.served.view.listing(BUS))
    assert (f"{bridge}/vendor" in worker.served, f"{GPU}/vendor" in worker.served) == (True, False)

    judged = paths_judged(worker)
    handle = (await worker.open(f"{bridge}/vendor")).fh
    assert await worker.fs.read(handle, 0, 4096) == (worker.node.folder / bridge / "vendor").read_bytes()
    assert f"{bridge}/vendor" not in judged


async def test_only_so_many_functions_are_judged(worker, monkeypatch):
    monkeypatch.setattr(ahead, "MAX_FUNCTIONS", 2)
    await judge_pci_bus(worker.served, PLAN)
    assert sum(path.endswith("/vendor") for path in worker.served.inodes.by_path) == 2


async def test_what_was_judged_ahead_goes_stale_like_the_rest(worker):
    worker.served.keep_mountpoints([GPU])  # so that a lookup still gets as far as its files
    judge_mount_points(worker.served, {"served": [GPU.removeprefix("sys/")], "bypasses": {}})
    await judge_pci_bus(worker.served, PLAN)
    assert f"{GPU}/vendor" in worker.served

    worker.keys = "rdma: [mlx5_2]"
    worker.served.renew()
    await worker.served.drop_stale(lambda inode: True)
    assert f"{BUS}/0000:03:00.0" not in [inode.path for inode in await worker.served.children(BUS)]
    assert await error_of(worker.lookup(f"{GPU}/vendor")) == errno.ENOENT


async def test_a_stale_file_that_is_first_looked_up_during_the_check_is_invalidated(worker, monkeypatch):
    await judge_pci_bus(worker.served, PLAN)
    worker.keys = "gpus: [1], peer_stubs: true"  # so the GPU's folder stays, with no `config`
    worker.served.renew()
    verdict, config = worker.served.verdict, f"{GPU}/config"

    async def with_a_reader(path):
        if path == config:
            monkeypatch.setattr(worker.served, "verdict", later)
        return await verdict(path)

    async def later(path):
        monkeypatch.undo()
        await worker.lookup(config)
        return await verdict(path)

    monkeypatch.setattr(worker.served, "verdict", with_a_reader)
    parents = {inode.path: parent for parent, inode in await worker.served.drop_stale(lambda inode: True)}
    assert parents[config] == (await worker.lookup(GPU)).st_ino


async def test_a_view_that_has_closed_is_not_judged_ahead(worker):
    await worker.lookup("sys")
    worker.served.close()
    judge_mount_points(worker.served, PLAN)
    await judge_pci_bus(worker.served, PLAN)
    assert list(worker.served.inodes.by_path) == ["", "sys"]
