"""The whole daemon is gone, and a new one finds containers running."""

import concurrent.futures
import json
import shutil
import signal
from pathlib import Path

import pytest

from tests.containers.rig import has_view
from tests.daemon.node import frozen
from tests.support.mounted import processes
from tests.support.sandbox import VSYSFS
from tests.support.wait import wait_for
from vsysfs.daemon.policies import Policies
from vsysfs.daemon.records import Records
from vsysfs.fs.inodes import InodeTable


def record_of(node, container):
    [path] = node.sandbox.path("/run/vsysfs/views").glob(f"*-{container.pid}-*.json")
    return path


@pytest.mark.parametrize("how", ["killed", "stopped"])
def test_running_containers_get_their_views_and_masks_again(node, how):
    daemon = node.serve()
    containers = [node.start(rail) for rail in range(3)]
    mounts = containers[0].sh("cut -d' ' -f5 /proc/self/mountinfo | sort -u")
    for _ in range(2):
        node.kill_everything(daemon) if how == "killed" else daemon.stop()
        assert containers[0].exec(["ls", "/sys/class/infiniband"], check=False).returncode, (
            "never the real one"
        )
        assert containers[0].sh("cat /sys/devices/system/cpu/online")
        containers.pop().remove()

        daemon = node.serve()
        assert set(daemon.views()) == {container.id for container in containers}
        assert all(node.has_its_view(container, rail) for rail, container in enumerate(containers))
        assert containers[0].sh("cut -d' ' -f5 /proc/self/mountinfo | sort -u") == mounts
    assert node.has_its_view(node.start(5), 5)
    assert len(list(node.sandbox.path("/run/vsysfs/views").glob("*.json"))) == 2


def test_a_damaged_state_file_is_named_and_widens_no_view(node):
    damages = [
        lambda text: text[: len(text) // 2],
        lambda text: text.replace('"gpus": [', '"gpus": ["0000:d8:00.0", '),
        lambda text: text.replace('"version": 1', '"version": 99'),
    ]
    daemon = node.serve()
    containers = [node.start(rail) for rail in range(4)]
    node.kill_everything(daemon)
    paths = [record_of(node, container) for container in containers]
    for path, damage in zip(paths, damages, strict=False):
        assert damage(path.read_text()) != path.read_text()
        path.write_text(damage(path.read_text()))

    daemon = node.serve()
    problems = daemon.status()["problems"]
    assert len(problems) == 3
    for path, problem, cause in zip(
        paths, problems, ["is damaged", "is damaged", "version 99"], strict=False
    ):
        assert path.name in problem
        assert cause in problem
        assert problem in daemon.log
    for container in containers[:3]:
        seen = node.devices.seen_by(container)
        assert (seen.functions, seen.ibdevs, container.ls("/sys/dev/block")) == (set(), set(), set())
    assert node.has_its_view(containers[3], 3)


def test_a_container_whose_hook_gave_up_half_way_gets_its_view_late(node):
    daemon = node.serve()
    [mounter] = [pid for pid, words in processes(node.sandbox).items() if "mounts.mounter" in words]
    with concurrent.futures.ThreadPoolExecutor() as pool, frozen(node.sandbox, mounter):
        starting = pool.submit(node.runtime.start)
        wait_for(daemon.views, "the hook to ask")
        # Or it might see the mounter die first, and refuse the container.
        node.sandbox.kill(daemon.status()["pid"], signal.SIGSTOP)
        node.kill_everything(daemon)
        container = starting.result()
    [problem] = node.serve().status()["problems"]
    assert "late" in problem
    assert has_view(container)
    assert node.devices.seen_by(container) == node.devices.only()


def test_a_second_daemon_is_refused_and_harms_nothing(node):
    node.serve()
    container = node.start(0)
    second = node.sandbox.run([VSYSFS, "serve"], check=False)
    assert second.returncode == 1
    assert "already runs in /run/vsysfs" in second.stderr
    assert node.has_its_view(container, 0)
    assert node.has_its_view(node.start(1), 1)


def test_state_of_format_1_opens_whole(tmp_path):
    """Never write these files again: they stand for what the first release left on users' nodes."""
    folder = shutil.copytree(Path(__file__).with_name("state-1"), tmp_path / "state")
    records = Records(str(folder))
    [(record, problem)] = records.load()
    assert problem is None
    saved = json.loads((folder / "views" / record.file_name).read_text())["content"]
    assert (record.id, list(record.masked)) == (saved["id"], saved["masked"])
    assert record.assignment.gpus == {"0000:44:00.0"}
    assert record.assignment.ports == {("0000:41:00.0", 1)}

    table = InodeTable(records.journal(record))
    table.close()
    assert table.by_path["sys/class/infiniband/mlx5_2"].entry.data.endswith(b"0000:41:00.0/infiniband/mlx5_2")

    policies = Policies("/etc/vsysfs/policy.yaml", str(folder))
    policies.resume()
    assert [view.name for view in policies.current.views] == ["all"]


def test_a_new_daemon_names_the_containers_whose_state_was_lost_with_the_old_one(node):
    daemon = node.serve()
    container = node.start(0)
    # Any cover may have a bypass or a volume on top, which still answers.
    last_cover = container.sh("grep fuse.vsysfs /proc/self/mountinfo | tail -n 1").split()[4]
    node.sandbox.sh(f"nsenter --target {container.pid} --mount /bin/mount -t tmpfs volume {last_cover}")
    node.kill_everything(daemon)
    node.sandbox.sh("rm -r /run/vsysfs")
    daemon = node.serve()
    node.sandbox.kill(daemon.status()["pid"], signal.SIGKILL)
    # A liveness probe must not end a daemon that serves.
    first, _version, problem = daemon.cli("status").stdout.splitlines()
    assert first.startswith("degraded: ")
    assert problem.startswith(f"problem: process {container.pid} ")
    container.remove()
    assert daemon.status()["problems"] == []
