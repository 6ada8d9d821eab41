"""`install` on a machine with real systemd and containerd, as an operator runs it."""

import json
from contextlib import contextmanager

import pytest

from tests.daemon.node import need_resend
from tests.engines.node import Node, NodesContainerd
from tests.support.cri_views import LOOK, has_view, nodes_for, seen_at_start, seen_by, view_of
from tests.support.podman import Podman
from tests.support.sandbox import VSYSFS
from tests.support.wait import wait_for
from tests.upgrade.installation import Installation, checkout_source, release_source

UNIT = "/etc/systemd/system/vsysfs.service"


def test_from_install_to_uninstall(sandbox, machine, h100, h100_inventory):
    sandbox.make_nodes(h100_inventory)
    with Podman(sandbox, user=True, hooks={}) as podman:
        node = Node.with_vsysfs(podman, h100)
        containerd = NodesContainerd(node, "1.7")
        node.boot()
        containerd.start()

        def vsysfs(*args, **options):
            return node.run([VSYSFS, *args], env=containerd.env, **options)

        def pod():
            return containerd.run(host_network=True, first=LOOK, devices=nodes_for([5], [2, 6]))

        def unit(key):
            return node.sh(f"systemctl show --value --property={key} vsysfs").strip()

        # A daemon that cannot start leaves no trace.
        node.sh("echo 'version: 1' >/tmp/policy.yaml")
        node.write_unit("vsysfs.service.d/host.conf", "[Service]\nExecStartPre=/bin/false\n")
        files = node.sh("find /etc -type f -exec cksum {} +")
        refused = vsysfs("install", "containerd", check=False)
        assert refused.returncode == 1 and "journalctl -u vsysfs.service" in refused.stderr
        assert (node.sh("find /etc -type f -exec cksum {} +"), unit("LoadState")) == (files, "not-found")

        machine.write({"/tmp/policy.yaml": "version: 1"})
        machine.install("crio", policy="/tmp/policy.yaml")
        node.replay(h100, (machine / UNIT).read_text())
        report = json.loads(vsysfs("install", "containerd", "--policy=/tmp/policy.yaml", "--json").stdout)
        assert (unit("ActiveState"), unit("UnitFileState")) == ("active", "enabled")
        assert report["steps"] == ["systemctl restart containerd"]
        node.sh(*report["steps"])
        containerd.start()
        first = pod()
        assert seen_at_start(first) == view_of([5], [2, 6])

        node.sh("echo 'views: [{name: near, match: {}, rdma: nearest}]' >/tmp/policy.yaml")
        node.sh("systemctl reload vsysfs")
        wait_for(lambda: "reloaded the policy" in node.log, lambda: node.log)
        assert seen_at_start(pod()) == view_of([5], [2])

        node.sh(f"kill -KILL {(killed := unit('MainPID'))}")
        wait_for(lambda: unit("MainPID") != killed and unit("SubState") == "running", lambda: node.log, 90)
        assert seen_by(first) == view_of([5], [2, 6])
        fed = unit("WatchdogTimestampMonotonic")
        wait_for(lambda: unit("WatchdogTimestampMonotonic") != fed, "the daemon to feed the watchdog")

        report = json.loads(vsysfs("uninstall", "containerd", "--json").stdout)
        node.sh(report["steps"][0])
        containerd.start()
        assert not has_view(pod())
        assert seen_by(first) == view_of([5], [2, 6])
        assert "vsysfs.service" not in node.sh("find /etc ! -path '*.d*'")
        node.sh(report["steps"][1].rpartition(": ")[2])
        assert unit("ActiveState") == "inactive"


@pytest.fixture
def job(sandbox, machine, h100, h100_inventory):
    """A machine whose systemd runs the daemon from the installed unit, and a pod that has its view."""
    sandbox.make_nodes(h100_inventory)
    with Podman(sandbox, user=True, hooks={}) as podman:
        node = Node.with_vsysfs(podman, h100)
        containerd = NodesContainerd(node, "1.7")
        node.boot()
        machine.install("crio")
        node.replay(h100, (machine / UNIT).read_text())
        node.run([VSYSFS, "install", "containerd"], env=containerd.env)
        node.sh("systemctl restart containerd")
        yield node, containerd.start().run(host_network=True, devices=nodes_for([5], [2]))


def await_new_daemon(node, old_pid):
    def is_new():
        unit = node.sh("systemctl show --value -p MainPID -p SubState vsysfs").split()
        return "running" in unit and old_pid not in unit

    wait_for(is_new, lambda: node.log, 90)


@contextmanager
def reading(pod):
    """Has the pod read all the while, by way of a working folder in its view. No read may fail."""
    read = "while [ ! -e /tmp/stop ]; do ls . && cat mlx5_2/ports/1/state || echo failed; usleep 9999; done"
    pod.sh(f"cd /sys/class/infiniband; ({read}; touch /tmp/stopped) >/tmp/read 2>&1 </dev/null &")
    yield
    pod.sh("touch /tmp/stop; until [ -e /tmp/stopped ]; do sleep 0.1; done")
    assert set(pod.sh("cat /tmp/read").splitlines()) == {"mlx5_2", "4: ACTIVE"}


def test_no_restart_fails_a_read_and_a_stop_leaves_no_reader_waiting(job):
    need_resend()
    node, pod = job
    with reading(pod):
        for command in ("systemctl restart vsysfs", f"{VSYSFS} restart", "systemctl restart vsysfs"):
            node.sh(command)
        killed = node.sh("systemctl show --value -p MainPID vsysfs").strip()
        node.sh(f"kill -KILL {killed}")
        await_new_daemon(node, killed)
        assert node.sh(f"{VSYSFS} status").startswith("healthy")

    node.sh("systemctl stop vsysfs")
    assert "not connected" in pod.sh("ls /sys/class/infiniband 2>&1 || true")
    node.sh("systemctl start vsysfs")
    assert seen_by(pod) == view_of([5], [2])


def test_readers_get_an_error_once_no_daemon_has_started_for_a_minute(job):
    node, pod = job
    node.write_unit("vsysfs.service.d/zz.conf", "[Service]\nExecStart=\nExecStart=/nonexistent\n")
    node.sh("systemctl daemon-reload; ! systemctl restart vsysfs")
    pod.sh("ls /sys/class/infiniband >/tmp/read 2>&1 </dev/null &")
    restarts = "systemctl show --value -p NRestarts vsysfs"
    wait_for(lambda: int(node.sh(restarts)) > 1, "systemd to try again")
    assert pod.sh("cat /tmp/read") == ""

    node.sh("touch -d '61 seconds ago' /run/vsysfs.down")
    wait_for(lambda: pod.sh("cat /tmp/read"), "the reader to get an error")

    node.sh(
        "rm /etc/systemd/system/vsysfs.service.d/zz.conf; systemctl daemon-reload; systemctl restart vsysfs"
    )
    assert seen_by(pod) == view_of([5], [2])


def test_the_packages_upgrade_from_the_last_release(sandbox, h100, h100_inventory, tmp_path_factory):
    """It restarts the unit, whose keeper cannot renew itself. From then on, no restart fails a read."""
    sandbox.make_nodes(h100_inventory)
    installed = Installation(sandbox.folder / "venv", release_source(tmp_path_factory.mktemp("release")))
    with Podman(sandbox, user=True, hooks={}) as podman:
        node = Node.with_vsysfs(podman, h100)
        containerd = NodesContainerd(node, "1.7")
        node.boot()
        node.replay(h100, f"ExecStart={installed.python} -P -m vsysfs serve")
        node.run([installed.vsysfs, "install", "containerd"], env=containerd.env)
        node.sh("systemctl restart containerd")
        pod = containerd.start().run(host_network=True, devices=nodes_for([5], [2]))

        installed.install(checkout_source(tmp_path_factory.mktemp("today")))
        after_install = [installed.python, "-m", "vsysfs.engines.package", "installed"]
        assert node.run(after_install).stderr == ""

        assert seen_by(pod) == view_of([5], [2])
        with reading(pod):
            node.sh("systemctl restart vsysfs")
            assert "restarted" in node.run(after_install).stdout
