"""Real Podman reads what `install podman` and `cdi` write."""

import json
import re

import pytest

from tests.support.containers import StartFailed, make_rootfs, vsysfs_hooks
from tests.support.cri_views import LOOK, Seen, has_view, nodes_for, seen_by, view_of
from tests.support.daemon import Daemon
from tests.support.needs import need_tool
from tests.support.podman import Podman
from tests.support.sandbox import UID, USER, VSYSFS
from tests.support.wait import wait_for

HOME = f"/run/home/{USER}"
GRANTING = "views: [{name: 2nd-rail, grant: true, gpus: [1], rdma: nearest%s}]"


@pytest.fixture(autouse=True)
def nodes(sandbox, h100_inventory):
    sandbox.make_nodes(h100_inventory)


def add_site_hook(machine):
    """A hook that the site already had, which must go on running."""
    hook = {"path": "/bin/sh", "args": ["sh", "-c", "echo ran >>/dev/shm/site-hook"]}
    content = {"version": "1.0.0", "hook": hook, "when": {"always": True}, "stages": ["createRuntime"]}
    machine.write(
        {
            "/etc/containers/containers.conf": '[engine]\nhooks_dir = ["/etc/containers/site.d"]\n',
            "/etc/containers/site.d/site.json": json.dumps(content),
        }
    )


def test_roots_containers_get_views_and_grants(machine, sandbox, h100):
    add_site_hook(machine)
    machine.install("podman")
    machine.lay_over(sandbox, "/etc")
    with Daemon(sandbox, host=h100, policy="version: 1") as daemon, Podman(sandbox) as podman:
        assert seen_by(podman.start(devices=nodes_for([5], [2]))) == view_of([5], [2])
        assert sandbox.path("/dev/shm/site-hook").read_text() == "ran\n"
        daemon.reload(GRANTING % ", match: {}")
        assert seen_by(podman.start()) == view_of([3], [1])


def test_roots_hooks_leave_a_rootless_user_alone(machine, sandbox):
    machine.install("podman")
    sandbox.sh(f"chmod -R go+rX {machine.root}/etc")
    machine.lay_over(sandbox, "/etc")
    with Podman(sandbox, user=True) as podman:
        assert not has_view(podman.start(devices=nodes_for([5], [2])))
    with Podman(sandbox) as podman, pytest.raises(StartFailed):  # for root, the same hooks want a daemon
        podman.start(devices=nodes_for([5], [2]))


def start_users_systemd(sandbox):
    group = f"/sys/fs/cgroup{sandbox.cgroup}/user"
    sandbox.sh(f"mkdir -p /run/systemd/system {group}; chown -R {UID}:{UID} {group}")
    as_user = f"setpriv --reuid={UID} --regid={UID} --clear-groups {need_tool('systemd')} --user"
    env = {"HOME": HOME, "XDG_RUNTIME_DIR": f"/run/user/{UID}"}
    sandbox.popen(["sh", "-ec", f"echo $$ >{group}/cgroup.procs; exec {as_user}"], env=env)
    started = ["systemctl", "--user", "is-active", "default.target"]
    wait_for(lambda: not sandbox.run(started, user=True, check=False).returncode, "systemd")


def test_a_user_installs_it_for_themselves(machine, sandbox, h100):
    add_site_hook(machine)
    machine.install("podman")
    sandbox.sh(f"chmod -R go+rX {machine.root}/etc")
    machine.lay_over(sandbox, "/etc")
    start_users_systemd(sandbox)
    with Podman(sandbox, user=True) as podman:
        unit = f"{HOME}/.config/systemd/user/vsysfs.service"
        planned = sandbox.sh("vsysfs install podman --dry-run", user=True)
        start = re.search("ExecStart=.*", planned)[0]
        drop_in = f"[Service]\nExecStart=\n{start} --host {h100}\n"
        sandbox.sh(f"mkdir -p {unit}.d; cat >{unit}.d/host.conf", input=drop_in, user=True)
        assert "Left to do" not in sandbox.sh("vsysfs install podman", user=True)

        container = podman.start(devices=nodes_for([5], [2]))
        assert seen_by(container) == view_of([5], [2])
        assert sandbox.path("/dev/shm/site-hook").read_text() == "ran\n"
        # Otherwise systemd would send its signals to podman.
        main = sandbox.sh("systemctl --user show --value --property=MainPID vsysfs", user=True).strip()
        assert "python" in sandbox.path(f"/proc/{main}/cmdline").read_text().partition("\0")[0]

        sandbox.sh("systemctl --user restart vsysfs", user=True)
        assert seen_by(container) == view_of([5], [2])
        assert seen_by(podman.start(devices=nodes_for([3], [1]))) == view_of([3], [1])


def test_a_job_with_no_systemd_has_a_daemon_while_its_command_runs(sandbox, h100):
    with Podman(sandbox, user=True, new=True) as podman:
        assert "with no systemd" in sandbox.sh("vsysfs install podman", user=True)
        devices = [f"--device={node}" for node in nodes_for([5], [2])]
        run = [*podman.argv, "run", "--rm", "--network=none", *devices]
        run += ["--rootfs", make_rootfs(sandbox.folder, user=True), "sh", "-c", f"{LOOK}exit 3"]
        argv = [*podman.daemon_prefix, VSYSFS, "serve", "--host", h100, "--", *run]
        result = sandbox.run(argv, user=True, check=False)
        assert result.returncode == 3, result.stderr
        assert Seen.parse(result.stdout) == view_of([5], [2])
        assert sandbox.run([VSYSFS, "status"], user=True, check=False).returncode == 1


@pytest.mark.parametrize(
    ("new", "installed"), [(False, False), (False, True), (True, True)], ids=["alone", "old", "new"]
)
def test_a_view_is_a_cdi_device(sandbox, h100, new, installed):
    """After `install` the hook runs twice, and only the spec's entry names the view."""
    hooks = vsysfs_hooks(stages=("precreate", "createRuntime", "poststop")) if installed else {}
    with (
        Daemon(sandbox, host=h100, policy=GRANTING % "") as daemon,
        Podman(sandbox, new=new, hooks=hooks) as podman,
    ):
        daemon.cli("cdi", daemon.policy_file, "--host", h100, "--output", "/etc/cdi/vsysfs.yaml")
        container = podman.start(devices=["vsysfs.io/view=2nd-rail"])
        assert seen_by(container) == view_of([3], [1])
        assert {"nvidia3", "nvidiactl"} <= container.ls("/dev")
        assert "SYSTEMD_DEVICE_VERIFY_SYSFS=0" in container.sh("cat /proc/1/environ")
        assert daemon.views()[container.id]["view"] == "2nd-rail"
