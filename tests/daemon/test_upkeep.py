"""A view belongs to every mount namespace that has it, and lasts until their last process has gone."""

import signal
import subprocess

import pytest

from tests.daemon.node import Inner, as_root_in, frozen
from tests.support.containers import make_rootfs
from tests.support.mounted import processes, run_argv
from tests.support.sandbox import VSYSFS
from tests.support.wait import wait_for

ADAPTERS = "/sys/class/infiniband"


def problems(daemon):
    return daemon.status()["problems"]


def test_a_cover_that_was_unmounted_is_put_back_and_reported(node):
    daemon = node.serve()
    container = node.start(2)
    daemon.status()

    node.sandbox.run([*as_root_in(container), "umount", "-l", ADAPTERS])

    wait_for(lambda: container.ls(ADAPTERS) == {"mlx5_2"}, "the view to return, with nobody asking for it")
    [problem] = problems(daemon)
    assert container.id in problem and f"unmounted from {ADAPTERS}" in problem
    assert node.has_its_view(container, 2)
    container.remove()
    assert problems(daemon) == []


def test_a_cover_that_is_unmounted_again_at_once_is_put_back_each_time(node):
    node.serve()
    container = node.start(2)
    await_cover = f"until grep -q ' {ADAPTERS} ' /proc/1/mountinfo; do usleep 2000; done"
    script = f"for _ in 1 2 3 4; do umount -l {ADAPTERS}; {await_cover}; done"
    node.sandbox.run([*as_root_in(container), "sh", "-ec", script], timeout=30)
    assert node.has_its_view(container, 2)


def test_what_a_job_mounts_for_itself_is_no_problem(node):
    daemon = node.serve()
    container = node.start(2)
    for script in ("mount -t tmpfs own /tmp", f"mount -t tmpfs own {ADAPTERS}", f"umount {ADAPTERS}"):
        node.sandbox.run([*as_root_in(container), "sh", "-c", script])
        assert problems(daemon) == []
    assert node.has_its_view(container, 2)


def test_a_job_can_unmount_its_own_bind_of_sys_piece_by_piece(sandbox, h100):
    """Tools that build an image in a chroot do this."""
    script = f"""
        mkdir /run/chroot; mount --rbind /sys /run/chroot; ls /run/chroot/class/infiniband
        umount -R /run/chroot/class/infiniband
        vsysfs status --runtime-dir /run/own >/run/status
        umount -R /run/chroot; ls {ADAPTERS}
    """
    argv = run_argv(sandbox, "rdma: [mlx5_3]", host=h100, options=["--runtime-dir", "/run/own"])
    result = sandbox.run([*argv, "sh", "-ec", script])
    assert (result.stdout, result.stderr) == ("mlx5_3\nmlx5_3\n", "")


def test_a_job_can_unmount_its_sys_piece_by_piece(sandbox, h100):
    script = "vsysfs status --runtime-dir /run/own >/run/status; umount -R /sys; ls /sys"
    argv = run_argv(sandbox, "rdma: [mlx5_3]", host=h100, options=["--runtime-dir", "/run/own"])
    assert sandbox.run([*argv, "sh", "-ec", script]).stdout == ""


def test_the_hosts_dev_loses_nothing_when_a_container_mounts_it_over_its_own(node):
    daemon = node.serve()
    container = node.runtime.start(devices=node.devices.nodes([2], ["mlx5_2"]), binds=["/dev:/tmp"])
    names = node.sandbox.sh("ls /dev /dev/infiniband")
    node.sandbox.run([*as_root_in(container), "mount", "-o", "rbind", "/tmp", "/dev"])

    daemon.cli("restart")

    assert problems(daemon) == []
    assert node.sandbox.sh("ls /dev /dev/infiniband") == names
    assert container.ls(ADAPTERS) == {"mlx5_2"}


@pytest.mark.parametrize("outer", ["runs", "has exited"])
@pytest.mark.parametrize("kind", ["copy", "locked", "elsewhere"])
def test_a_container_inside_a_container_has_its_view_again_after_a_stop_and_start(node, kind, outer):
    daemon = node.serve()
    container = node.start(2)
    inner = Inner(container, kind)
    if outer == "has exited":
        container.remove()
        assert set(daemon.views()) == {container.id}
    assert inner.adapters() == "mlx5_2"

    daemon.stop()
    assert "not connected" in inner.adapters()
    daemon = node.serve()

    assert (inner.adapters(), inner.interfaces(), problems(daemon)) == ("mlx5_2", "ibp65s0 lo", [])
    assert set(daemon.views()) == {container.id}
    if outer == "runs":
        container.remove()
    assert inner.adapters() == "mlx5_2"
    inner.end()
    assert daemon.views() == {}


@pytest.mark.parametrize("state", ["running", "stopped"])
def test_detach_mends_a_container_inside_one_that_has_exited(node, state):
    daemon = node.serve()
    container = node.start(2)
    inner = Inner(container, "locked")
    container.remove()
    if state == "stopped":
        daemon.stop()

    assert f"{container.id}: detached" in daemon.cli("detach", "--all").stdout

    daemon.stop()
    assert inner.sh("ls /sys/bus/pci/devices >/dev/null 2>&1; echo $?") == "0"
    assert "no container has a view" in daemon.cli("detach", "--all").stdout


def test_a_detach_that_failed_is_a_problem_until_the_daemon_has_finished_it(node):
    daemon = node.serve()
    container = node.start(2)
    daemon.status()
    [mounter] = (pid for pid, words in processes(node.sandbox).items() if "mounts.mounter" in words)
    node.sandbox.sh(f"prlimit --pid {mounter} --nofile=12:")

    assert "not detached" in daemon.cli("detach", container.id, check=False).stdout

    [problem] = wait_for(lambda: problems(daemon), "the failure to be listed")
    assert f"{container.id}: its mounts could not be taken out" in problem
    node.sandbox.sh(f"prlimit --pid {mounter} --nofile=1024:")
    wait_for(lambda: not problems(daemon), "the daemon to try again")
    assert "mlx5_2" not in container.ls(ADAPTERS)


def test_nothing_waits_for_a_container_that_ended_while_others_were_detached(node):
    daemon = node.serve()
    first, second = node.start(2), node.start(3)
    [mounter] = (pid for pid, words in processes(node.sandbox).items() if "mounts.mounter" in words)
    second_pid = second.pid
    daemon.status()
    with frozen(node.sandbox, mounter):
        detach = node.sandbox.popen([VSYSFS, "detach", "--all"], stdout=subprocess.DEVNULL)
        wait_for(lambda: f"{first.id}: detached" in daemon.log, "the first container's turn")
        node.sandbox.kill(second_pid, signal.SIGKILL)
        wait_for(lambda: f"{second.id}: released" in daemon.log, "the second container to end")
    assert detach.wait(30) == 0

    # The daemon gives its containers 3 s to catch up before it answers.
    ask = "import vsysfs.base.control as c; print(c.request('/run/vsysfs', {'op': 'status'}, timeout=2.5))"
    wait_for(lambda: node.python(ask, check=False), "an answer that has waited for nobody")


def test_podmans_pause_process_does_not_keep_a_view_and_is_ended(sandbox, h100):
    pause = (
        "echo -n 'podman pause' >/proc/self/comm; echo; exec >&- 2>&-; while :; do read _ </run/never; done"
    )
    sandbox.sh("mkfifo /run/never")
    script = 'sh -c "$0" & read _'
    argv = [*run_argv(sandbox, "gpus: [0]", host=h100), "sh", "-c", script, pause]
    job = sandbox.popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    job.stdout.readline()
    job.communicate("\n")
    wait_for(lambda: not processes(sandbox), lambda: processes(sandbox))


def test_a_command_that_moves_to_a_namespace_of_its_own_keeps_its_view(sandbox, h100):
    script = f"echo; read _; ls {ADAPTERS}"
    argv = run_argv(sandbox, "rdma: [mlx5_3]", host=h100, options=["--runtime-dir", "/run/own"])
    job = sandbox.popen(
        [*argv, "unshare", "-m", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    job.stdout.readline()
    sandbox.sh("vsysfs restart --runtime-dir /run/own")
    assert "problem" not in sandbox.sh("vsysfs status --runtime-dir /run/own")
    assert job.communicate("\n")[0] == "mlx5_3\n"


@pytest.mark.parametrize("how", ["restart", "stop and start"])
def test_a_container_whose_process_is_in_a_chroot_keeps_its_view_and_the_chroot_gets_none(node, how):
    """A node's agent often runs `chroot /host`."""

    def enter_the_host(config):
        config["process"]["args"] = ["chroot", "/tmp", "sleep", "3600"]
        config["process"]["capabilities"] = {
            kind: ["CAP_SYS_CHROOT"] for kind in ("bounding", "effective", "permitted")
        }

    daemon, root = node.serve(), make_rootfs(node.sandbox.folder)
    binds = [f"{root}:/tmp", "/sys:/tmp/sys"]
    container = node.runtime.start(enter_the_host, devices=node.devices.nodes([2], ["mlx5_2"]), binds=binds)
    wait_for(lambda: node.sandbox.path(f"/proc/{container.pid}/comm").read_text() == "sleep\n", "the chroot")

    if how == "restart":
        daemon.cli("restart")
    else:
        daemon.stop()
        daemon = node.serve()

    assert problems(daemon) == []
    assert container.sh(f"ls {ADAPTERS}") == "mlx5_2\n"
    assert "fuse.vsysfs" not in node.sandbox.sh(f"cat /proc/{container.pid}/mountinfo")
    assert container.ls("/tmp/dev") == set()
