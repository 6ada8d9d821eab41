"""The whole daemon is gone, and a new one finds containers running."""

import concurrent.futures
import signal

import pytest

from tests.containers.rig import has_view
from tests.daemon.node import frozen
from tests.support.containers import StartFailed
from tests.support.mounted import processes
from tests.support.sandbox import VSYSFS
from tests.support.wait import wait_for

STATE = "/run/vsysfs/vsysfs.state"


def record_of(node, container):
    [path] = (
        path for path in node.sandbox.path(STATE).glob("[0-9]*.json") if container.id in path.read_text()
    )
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
    assert len(list(node.sandbox.path(STATE).glob("[0-9]*.json"))) == 2


def test_a_damaged_state_file_is_named_and_widens_no_view(node):
    damages = [
        lambda text: text[: len(text) // 2],
        lambda text: text.replace('"gpus": [', '"gpus": ["0000:d8:00.0", '),
        lambda text: text.replace('"version": 2', '"version": 99'),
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
    for path, cause in zip(paths, ["is damaged", "is damaged", "version 99"], strict=False):
        [problem] = (problem for problem in problems if path.name in problem)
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
    assert node.serve().status()["problems"] == []  # it has no device, so it has come to no harm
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


@pytest.mark.parametrize("how", ["killed", "stopped"])
def test_after_a_typo_in_the_policy_a_new_daemon_goes_on_with_the_last_good_one(node, how):
    first = node.serve(policy="views: [{name: no-gpus, match: {}, gpus: none}]")
    container, only_the_adapter = node.start(2), node.devices.only([], ["mlx5_2"])
    first.policy_file.write_text("views: [{name: no-gpus, macth: {}}]")
    node.kill_everything(first) if how == "killed" else first.stop()

    daemon = node.serve("--policy", first.policy_file)

    assert node.devices.seen_by(container) == node.devices.seen_by(node.start(2)) == only_the_adapter
    [problem] = daemon.status()["problems"]
    assert problem.startswith("the old policy stays in force") and "macth" in problem


def test_after_a_typo_in_the_limit_a_node_and_its_containers_have_their_views_again(node):
    first = node.serve("--node", policy="limit: {gpus: [2], rdma: [mlx5_2]}")
    container = node.start(2)
    first.stop()
    first.policy_file.write_text("limit: {gpus: [2], rdma: [mlx5_222]}")

    daemon = node.serve("--node", "--policy", first.policy_file)

    assert node.sandbox.sh("ls /sys/class/infiniband") == "mlx5_2\n"
    assert node.has_its_view(container, 2)
    [problem] = daemon.status()["problems"]
    assert "mlx5_222" in problem


def test_with_no_good_policy_at_all_only_new_containers_with_devices_fail_and_only_until_there_is_one(node):
    first = node.serve()
    container = node.start(2)
    first.stop()

    daemon = node.serve(policy="views: [")

    assert node.has_its_view(container, 2)
    assert daemon.status()["degraded"]
    with pytest.raises(StartFailed, match="no policy is in force"):
        node.start(3)
    assert not has_view(node.runtime.start())
    daemon.policy_file.write_text("version: 1")
    wait_for(lambda: not daemon.status()["problems"], "the policy to be read again")
    assert node.has_its_view(node.start(3), 3)


@pytest.mark.parametrize("beside", ["no daemon", "a daemon"])
def test_a_bad_policy_stops_a_daemon_that_no_container_needs(node, beside):
    old = node.serve() if beside == "a daemon" else None
    container = old and node.start(2)
    node.sandbox.sh("echo 'veiws: []' >/run/bad.yaml")
    result = node.sandbox.run([VSYSFS, "serve", "--take-over", "--policy", "/run/bad.yaml"], check=False)
    [line] = result.stderr.splitlines()
    assert (result.returncode, "veiws" in line) == (2, True)
    assert not old or (node.has_its_view(container, 2) and old.status()["problems"] == [])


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


def test_a_view_whose_state_was_lost_is_no_problem_once_it_was_detached_between_two_daemons(node):
    daemon = node.serve()
    container = node.start(0)
    node.kill_everything(daemon)
    node.sandbox.sh("rm -r /run/vsysfs")
    daemon = node.serve()
    assert daemon.status()["degraded"]
    daemon.stop()

    assert f"pid-{container.pid}: detached" in daemon.cli("detach", "--all").stdout

    assert node.serve().status()["problems"] == []
