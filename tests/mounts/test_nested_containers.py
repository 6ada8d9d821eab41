"""A job starts containers of its own just where it could without a view."""

import json
import subprocess

import pytest

from tests.containers.rig import CRUN, ROOTLESS_RUNC, RUNC, LiveFunctions, has_view, on
from tests.support.containers import make_rootfs, program, vsysfs_hooks
from tests.support.daemon import Daemon
from tests.support.mounted import run_argv
from tests.support.needs import need_tool
from tests.support.nvidia import load_driver, small_host
from tests.support.podman import Podman
from tests.support.sandbox import UID
from tests.support.wait import wait_for

AS_USER = [
    *("setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"),
    *("env", "HOME=/run/home/vsysfs-test", f"XDG_RUNTIME_DIR=/run/user/{UID}"),
]
NEW_SYSFS = "unshare -Urnm sh -ec 'mount -t sysfs -o {} sysfs /sys; ls /sys/class/net'"


@pytest.fixture
def in_view(sandbox):
    """What goes before a command to run it in a view of this machine that hides a function."""
    top = LiveFunctions(sandbox).policy.partition("\n")[2]
    return run_argv(sandbox, "gpus: none", top=top)


@pytest.mark.parametrize("user", [False, True], ids=["root", "user"])
def test_a_new_network_namespace_gets_a_sysfs(sandbox, in_view, user):
    script = f"""
        {NEW_SYSFS.format("rw")}
        unshare -Urnm sh -ec 'mount -t tmpfs run /run; ip netns add a; ip netns exec a ls /sys/class/net'
    """
    checks = "grep -q fuse.vsysfs /proc/self/mountinfo; test ! -e /sys/fs/fuse/connections/class"
    seen = sandbox.run([*in_view, "sh", "-ec", f"{checks}\n{script}"], user=user).stdout
    assert seen == sandbox.sh(script, user=user)
    assert seen.split().count("lo") == 2


def test_rootless_podman_starts_with_its_default_network(sandbox, in_view):
    need_tool("slirp4netns")
    podman = Podman(sandbox, "crun", user=True, hooks={})
    image = make_rootfs(sandbox.folder, user=True)
    argv = [*podman.argv, "run", "--rm", *podman.run_flags, "--rootfs", image, "ls", "/sys/class/net"]
    assert "tap0" in sandbox.run([*in_view, *AS_USER, *argv]).stdout.split()


def test_runc_starts_in_a_job_whose_proc_lacks_a_gpu(sandbox):
    load_driver(sandbox, host := small_host(sandbox.folder))
    runc, bundle = program("runc", False), f"/run/user/{UID}"
    config = json.loads(sandbox.sh(f"cd {bundle}; {runc} spec --rootless; cat config.json", user=True))
    config["root"]["path"] = str(make_rootfs(sandbox.folder, user=True))
    config["process"] |= {"terminal": False, "args": ["readlink", "/proc/self"]}
    config["linux"]["namespaces"].append({"type": "network"})
    mounts = [mount for mount in config["mounts"] if not mount["destination"].startswith("/sys")]
    config["mounts"] = [*mounts, {"destination": "/sys", "type": "sysfs", "source": "sysfs"}]
    sandbox.sh(f"cat >{bundle}/config.json", input=json.dumps(config))

    script = f"ls /proc/driver/nvidia/gpus | wc -l; cd {bundle}; {runc} run nested"
    argv = [*run_argv(sandbox, "gpus: [0]", host=host), *AS_USER, "sh", "-ec", script]
    assert sandbox.run(argv).stdout == "1\n1\n"


@on(RUNC, CRUN, ROOTLESS_RUNC)
def test_a_container_may_mount_the_sysfs_that_it_could_without_a_view(sandbox, kind):
    hooks, policy = vsysfs_hooks(user=kind.user), LiveFunctions(sandbox).policy

    def start(engine, masks):
        def edit(config):
            config["linux"]["maskedPaths"] = masks
            config["process"]["capabilities"] = {
                k: ["CAP_SETFCAP"] for k in config["process"]["capabilities"]
            }

        return engine.start(edit)

    def tries(container):
        results = (container.exec(["sh", "-c", NEW_SYSFS.format(mode)], check=False) for mode in ("ro", "rw"))
        return [result.returncode == 0 for result in results]

    with kind.make(sandbox, hooks) as wired, kind.make(sandbox, {}) as plain:
        Daemon(sandbox, policy=policy, user=kind.user)
        for masks, allowed in (([], [True, False]), (["/sys/dev/block"], [False, False])):
            container = start(wired, masks)
            assert has_view(container)
            assert tries(container) == tries(start(plain, masks)) == allowed


def start_in(sandbox, in_view, script, user=False):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return sandbox.popen([*in_view, "sh", "-ec", script], user=user, **pipes)


@pytest.mark.parametrize("user", [False, True], ids=["root", "user"])
def test_a_sysfs_that_the_job_mounts_on_its_view_is_soon_filtered_too(sandbox, in_view, user):
    look = "ls /sys/bus/pci/devices | xargs"
    inner = f"mount -t sysfs sysfs /sys; while read line; do {look}; done"
    unshare = "unshare --net --mount" + " --map-root-user" * user
    job = start_in(sandbox, in_view, f"{look}; {unshare} sh -ec '{inner}'", user=user)
    filtered = job.stdout.readline()
    assert filtered != sandbox.sh(look)

    def shown():
        print(file=job.stdin, flush=True)
        return job.stdout.readline()

    wait_for(lambda: shown() == filtered)


def test_a_nested_container_that_has_left_the_view_is_named_in_the_log(sandbox, in_view):
    script = "mount -t tmpfs run /run; ip netns add a; ip netns exec a cat; true"
    job = start_in(sandbox, in_view, script)
    assert "(cat) has a /sys of its own, which is not filtered" in job.stderr.readline()


@pytest.mark.parametrize("user", [False, True], ids=["root", "user"])
def test_the_spare_sysfs_adds_no_cgroup_mount_that_a_program_could_take_for_its_own(sandbox, in_view, user):
    argv = ["findmnt", "--list", "--noheadings", "--types=cgroup,cgroup2", "--output=TARGET"]
    viewed, plain = (sandbox.run([*prefix, *argv], user=user).stdout.split() for prefix in (in_view, []))
    assert sorted(viewed) == sorted(plain)


@pytest.mark.parametrize(("user", "spares"), [(False, 2), (True, 1)], ids=["root", "user"])
def test_the_spares_give_df_no_error(sandbox, in_view, user, spares):
    """BusyBox's df fails on each path of the mount table that does not exist."""
    if spares == 2:  # /proc has a GPU to hide too
        load_driver(sandbox, host := small_host(sandbox.folder))
        in_view = run_argv(sandbox, "gpus: [0]", host=host)
    argv = ["sh", "-c", f"{need_tool('busybox')} df >/dev/null; cat /proc/self/mountinfo"]
    viewed, plain = (sandbox.run([*prefix, *argv], user=user) for prefix in (in_view, []))
    assert viewed.stdout.count(" vsysfs:spares ") == spares
    assert viewed.stderr == plain.stderr
