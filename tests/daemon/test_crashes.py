"""The worker is killed or replaced under running containers, and they notice nothing."""

import concurrent.futures
import os
import random
import shutil
import signal
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

import vsysfs
from tests.daemon.node import finish_reader, kill_workers, need_resend, start_reader, workers
from tests.support.containers import vsysfs_hooks
from tests.support.mounted import Mounted, processes, run_argv
from tests.support.sandbox import VSYSFS
from tests.support.wait import wait_for


@contextmanager
def busy_node(node):
    """Eight containers read, and others start and end. Each must see its own devices throughout."""
    node.runtime.hooks = vsysfs_hooks("--wait", "50")  # several workers in a row may die before they answer
    containers = [node.start(rail) for rail in range(8)]
    readers = [node.read_in(container, rail) for rail, container in enumerate(containers)]
    done = threading.Event()

    def start_more():
        count = 0
        while not done.wait(0.5):
            container = node.start(count % 8)
            assert node.has_its_view(container, count % 8)
            container.remove()
            count += 1
        return count

    with concurrent.futures.ThreadPoolExecutor() as pool:
        starter = pool.submit(start_more)
        try:
            yield
        finally:
            done.set()
    started, rounds = starter.result(), [finish_reader(reader) for reader in readers]
    print(f"{started} containers started; rounds of each reader: {rounds}")
    assert started > 0
    assert min(rounds) > 1
    assert all(node.has_its_view(container, rail) for rail, container in enumerate(containers))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("times", [25, pytest.param(100, marks=pytest.mark.on_request)])
def test_kills_fail_no_read(node, times):
    need_resend()
    daemon = node.serve()
    with busy_node(node):
        kill_workers(node.sandbox, times, random.Random(1), daemon)
    status = daemon.status()
    assert (status["replacements"], len(status["views"]), status["problems"]) == (times, 8, [])


@pytest.mark.timeout(900)
@pytest.mark.parametrize("times", [10, pytest.param(100, marks=pytest.mark.on_request)])
def test_restarts_fail_no_read(node, times):
    daemon = node.serve()
    with busy_node(node):
        pids = {daemon.cli("restart").stdout for _ in range(times)}
    assert len(pids) == times
    assert daemon.status()["replacements"] == 0


@pytest.mark.parametrize("how", ["restart", "take-over"])
def test_a_new_container_inherits_nothing_that_the_kernel_cached_for_an_old_one(node, how):
    daemon = node.serve()
    old = node.start(0)
    assert node.has_its_view(old, 0)
    held = os.open(node.sandbox.path(f"/proc/{old.pid}/root/sys/class/infiniband"), os.O_RDONLY)
    try:
        old.remove()
        daemon.cli("restart") if how == "restart" else node.serve("--take-over")
        wait_for(lambda: how == "restart" or "has taken over" in daemon.log, lambda: daemon.log)
        assert node.has_its_view(node.start(1), 1)
        assert not os.access("mlx5_1", os.F_OK, dir_fd=held, follow_symlinks=False)
    finally:
        os.close(held)


@pytest.mark.parametrize("command", ["mount", "run"])
def test_mount_and_run_survive_too(sandbox, h100, command):
    need_resend()
    keys = "gpus: [1], rdma: nearest"
    if command == "mount":
        reader = start_reader(sandbox, [], h100, "mlx5_1", Mounted(sandbox, keys, host=h100).inside)
    else:
        reader = start_reader(sandbox, run_argv(sandbox, keys, host=h100), h100, "mlx5_1")
    kill_workers(sandbox, 5, random.Random(2))
    assert finish_reader(reader) > 1


@pytest.fixture
def package(node):
    """A copy of vsysfs that the test may change, and that a daemon with its `env` runs."""
    site = node.sandbox.folder / "site"
    shutil.copytree(Path(vsysfs.__file__).parent, site / "vsysfs")

    def upgrade(*modules):
        for module in modules:
            with (site / "vsysfs" / module).open("a") as file:
                print(
                    f"open('/run/loaded', 'a').write('{module} %d\\n' % __import__('os').getpid())", file=file
                )

    return SimpleNamespace(site=site, env={"PYTHONPATH": str(site)}, upgrade=upgrade)


def runs_new_code(node, daemon):
    status, loaded = daemon.status(), node.sandbox.sh("cat /run/loaded").splitlines()
    return {f"keeper/keeper.py {status['keeper_pid']}", f"launch/worker.py {status['pid']}"} <= set(loaded)


def test_restart_renews_the_keeper_and_the_worker_and_a_broken_upgrade_costs_nothing(node, package):
    daemon = node.serve(env=package.env)
    reader = node.read_in(node.start(0), 0)
    first = daemon.status()

    for name in (
        "pydantic.py",
        "vsysfs/frontends/slurm.py",
        "vsysfs/mounts/mounter.py",
        "vsysfs/keeper/health.py",
    ):
        broken = package.site / name
        code = broken.read_text() if broken.exists() else None
        broken.write_text("raise SystemExit(3)\n")
        failed = daemon.cli("restart", check=False)
        assert (failed.returncode, daemon.status()["pid"]) == (1, first["pid"])
        assert "exit code 3" in failed.stderr
        broken.write_text(code) if code else broken.unlink()

    package.upgrade("keeper/keeper.py", "launch/worker.py")
    daemon.cli("restart")
    assert runs_new_code(node, daemon)
    assert daemon.status()["keeper_pid"] == first["keeper_pid"]
    finish_reader(reader)


@pytest.mark.parametrize("dies", ["worker", "mounter"])
def test_after_an_upgrade_no_process_is_replaced_by_one_of_another_release(node, package, dies):
    need_resend()
    daemon = node.serve(env=package.env)
    reader = node.read_in(node.start(0), 0)
    package.upgrade("keeper/keeper.py", "launch/worker.py")
    [pid, *_] = sorted(pid for pid, words in processes(node.sandbox).items() if f".{dies} import" in words)

    node.sandbox.kill(pid, signal.SIGKILL)

    assert node.has_its_view(node.start(1), 1)
    assert runs_new_code(node, daemon)
    finish_reader(reader)


def test_a_new_daemon_takes_over_without_a_failed_read(node):
    old = node.serve()
    container = node.start(3)
    reader = node.read_in(container, 3)
    new = node.serve("--take-over")
    wait_for(lambda: "a new daemon has taken over" in old.log, lambda: old.log + new.log)
    assert old.stop() == 0
    assert list(new.views()) == [container.id]
    assert node.has_its_view(node.start(4), 4)
    finish_reader(reader)


def test_the_old_daemon_may_be_stopped_in_the_middle_of_a_take_over(node):
    old = node.serve()
    container, [worker] = node.start(3), workers(node.sandbox)
    new = node.sandbox.popen([VSYSFS, "serve", "--take-over", "--host", node.host])
    wait_for(lambda: worker not in workers(node.sandbox), "the hand-over")
    old.stop()
    assert list(old.views()) == [container.id]
    assert node.has_its_view(node.start(4), 4)
    assert new.poll() is None


def test_files_that_a_full_runtime_folder_could_not_record_stay_themselves(node):
    node.sandbox.sh("mkdir /run/vsysfs; mount -t tmpfs -o size=2m,mode=700 small /run/vsysfs")
    daemon = node.serve()
    container, port = node.start(0), "/sys/class/infiniband/mlx5_0/ports/1"
    node.sandbox.sh("cat /dev/zero >/run/vsysfs/filler || true")
    container.sh(f"ls {port}/counters {port}/../../device/")
    show = f"cd {port}; cat rate link_layer lid ../../fw_ver ../../node_guid"
    values = container.sh(show)
    node.sandbox.sh("rm /run/vsysfs/filler")
    daemon.cli("restart")
    container.sh(f"ls -R {port} /sys/devices/virtual/dmi")
    assert container.sh(show) == values


def test_a_new_worker_keeps_the_policy_whatever_became_of_its_file(node):
    daemon = node.serve(policy="views: [{name: no-gpus, match: {}, gpus: none}]")
    daemon.policy_file.write_text("views: [")
    [old] = workers(node.sandbox)
    node.sandbox.kill(old, signal.SIGKILL)
    assert node.devices.seen_by(node.start(2)) == node.devices.only([], ["mlx5_2"])
