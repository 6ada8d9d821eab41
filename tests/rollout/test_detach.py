"""After `vsysfs detach`, a running container is like one that never had a view."""

import json
import signal
import subprocess

import pytest

from tests.containers.rig import CRUN, PODMAN, ROOTLESS_PODMAN, ROOTLESS_RUNC, RUNC, has_view, on
from tests.daemon.node import finish_reader
from tests.rollout.looks import (
    NARROWING,
    PYTHON,
    await_log,
    live_policy,
    look,
    mounts_of_vsysfs,
    on_request,
    start_reading,
    status_of,
)
from tests.support.containerd import Containerd
from tests.support.cri_views import nodes_for, nri_daemon, seen_by, view_of, wait_for_nri
from tests.support.daemon import Daemon
from tests.support.mounted import processes
from tests.support.nvidia import toolkit_hook
from tests.support.sandbox import VSYSFS
from tests.support.wait import wait_for

VOLUME = "/sys/class/mem"


def detach(daemon, *args, **options):
    """Run today's command, whichever release the daemon is of."""
    argv = [VSYSFS, "detach", *args, "--runtime-dir", daemon.runtime_dir]
    return daemon.sandbox.run(argv, user=daemon.user, **options)


def kill(daemon):
    status = daemon.status()
    daemon.sandbox.kill_together(status["keeper_pid"], status["pid"])
    daemon.process.wait(30)
    wait_for(lambda: status["pid"] not in processes(daemon.sandbox), "the worker to end")


@pytest.fixture
def twins(sandbox, engine, make_engine, devices):
    """Starts a container with the hook, which loses a GPU and an adapter, and its like without."""
    sandbox.sh("mkdir -m 755 /run/volume; echo kept >/run/volume/file")

    def start(*args, wired=1, **more):
        spec = {"devices": devices.nodes([2, 3], ["mlx5_2", "mlx5_7"]), "binds": [f"/run/volume:{VOLUME}"]}
        first, *others = (engine.start(*args, **spec | more) for _ in range(wired))
        seen = devices.seen_by(first)
        assert (seen.ibdevs, seen.gpu_nodes) == ({"mlx5_2"}, devices.only([2]).gpu_nodes)
        return first, make_engine({}).start(*args, **spec | more), *others

    return start


def assert_alike(wired, plain):
    assert look(wired) == look(plain)
    assert wired.sh(f"cat {VOLUME}/file") == "kept\n"
    assert mounts_of_vsysfs(wired) == []


@on(RUNC, PODMAN, on_request(ROOTLESS_PODMAN), on_request(CRUN), on_request(ROOTLESS_RUNC))
def test_it_gets_all_that_it_would_have_had_and_keeps_masks_and_volumes(engine, serve, twins):
    daemon = serve(NARROWING)
    wired, plain, later = twins(wired=2)

    assert wired.id[:11] in detach(daemon, wired.id[:8]).stdout
    assert_alike(wired, plain)
    assert has_view(later)

    kill(daemon)
    assert later.id[:11] in detach(daemon, "--all").stdout
    assert_alike(later, plain)


@pytest.mark.parametrize("state", ["dead", on_request("upgraded")])
def test_a_container_that_the_release_attached(sandbox, engine, twins, release, h100, state):
    daemon = Daemon(sandbox, host=h100, policy=NARROWING, program=release.vsysfs)
    wired, plain = twins()
    if state == "dead":
        kill(daemon)
    elif state == "upgraded":
        old, daemon = daemon, Daemon(sandbox, "--take-over", host=h100, policy=NARROWING)
        await_log(old, "has taken over")

    detach(daemon, "--all")

    assert_alike(wired, plain)
    daemon.stop()
    assert Daemon(sandbox, host=h100, policy=NARROWING).views() == {}
    assert_alike(wired, plain)


@pytest.mark.parametrize("how", [on_request("command"), "on-stop"])
def test_no_read_fails(sandbox, engine, how):
    flags = ["--on-stop", "detach"] * (how == "on-stop")
    daemon = Daemon(sandbox, *flags, policy=live_policy())
    containers = [engine.start(binds=PYTHON) for _ in range(2)]
    assert all(map(has_view, containers))
    readers = list(map(start_reading, containers))

    if how != "on-stop":
        detach(daemon, "--all")
    assert daemon.stop() == 0

    assert [mounts_of_vsysfs(container) for container in containers] == [[], []]
    assert min(map(finish_reader, readers)) > 1
    assert all(f"{container.id}: detached" in daemon.log for container in containers)


def test_it_is_logged_and_listed_and_no_daemon_attaches_it_again(sandbox, engine, serve, twins, devices):
    daemon = serve(NARROWING)
    (wired, plain), other = twins(), engine.start(devices=devices.nodes([2]))

    result = json.loads(detach(daemon, wired.id, "--json").stdout)

    assert result["containers"] == [{"id": wired.id, "name": "", "error": None, "in_use": False}]
    assert f"container {wired.id}: detached" in daemon.log
    mounts = wired.sh("cat /proc/self/mountinfo")
    assert "detached" in detach(daemon, wired.id).stdout
    daemon.reload(f"{NARROWING}\n{live_policy().splitlines()[1]}")
    daemon.cli("restart")
    for again in (False, True):
        if again:
            daemon.stop()
            daemon = serve(NARROWING)
        status = status_of(daemon)
        assert [[c["id"] for c in status[key]] for key in ("views", "detached")] == [[other.id], [wired.id]]
        assert status["problems"] == []
        assert wired.sh("cat /proc/self/mountinfo") == mounts
        assert devices.seen_by(other) == devices.only([2])
    assert_alike(wired, plain)
    wired.remove()
    assert status_of(daemon)["detached"] == []
    assert not list(sandbox.path("/run/vsysfs").rglob("*.detached"))


def test_what_is_open_in_the_view_works_on(sandbox, engine, serve, devices):
    daemon = serve()
    container = engine.start(devices=devices.nodes([2], ["mlx5_2"]))
    script = "cd /sys/class/infiniband; exec 3<mlx5_2/node_type; echo open; read _; cat <&3; ls"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holder = sandbox.popen([*engine.argv, "exec", container.id, "sh", "-ec", script], **pipes)
    assert holder.stdout.readline() == "open\n"

    assert "works until the daemon stops" in detach(daemon, container.id).stdout

    assert container.ls("/sys/class/infiniband") == set()
    assert holder.communicate("\n")[0] == "1: CA\nmlx5_2\n"


@pytest.mark.on_request
def test_with_a_frozen_daemon(sandbox, serve, twins):
    daemon = serve(NARROWING)
    wired, plain = twins()
    pids = "{keeper_pid} {pid}".format(**daemon.status())
    sandbox.kill(pids, signal.SIGSTOP)

    detach(daemon, "--all")

    assert look(wired) == look(plain)
    sandbox.kill(pids, signal.SIGCONT)
    assert daemon.views() == {}


@pytest.mark.on_request
@on(RUNC, ROOTLESS_RUNC)
def test_a_container_with_the_hosts_dev(engine, serve, twins):
    daemon = serve(NARROWING)

    def use_the_hosts_dev(config):
        config["mounts"] = [mount for mount in config["mounts"] if mount["type"] not in ("tmpfs", "devpts")]

    wired, plain = twins(
        use_the_hosts_dev, devices=[], allow_bound=True, binds=["/dev", f"/run/volume:{VOLUME}"]
    )
    detach(daemon, "--all")

    assert_alike(wired, plain)
    assert wired.sh("stat -c %d:%i /dev") == plain.sh("stat -c %d:%i /dev")


def test_gpus_from_nvidias_hook_come_back(serve, twins, devices, h100):
    daemon = serve(NARROWING)

    def add_the_toolkit(config):
        config["hooks"]["prestart"] = [toolkit_hook(h100 / "proc/driver")]

    wired, plain = twins(
        add_the_toolkit, env={"NVIDIA_VISIBLE_DEVICES": "2,3"}, devices=devices.nodes(rdma=["mlx5_2"])
    )
    detach(daemon, "--all")

    assert_alike(wired, plain)


@pytest.mark.on_request
def test_a_container_in_a_user_namespace_of_its_own(sandbox, serve, twins):
    daemon = serve(NARROWING)

    def map_users(config):
        config["linux"]["namespaces"].append({"type": "user"})
        config["linux"]["uidMappings"] = [{"containerID": 0, "hostID": 100000, "size": 65536}]
        config["linux"]["gidMappings"] = config["linux"]["uidMappings"]
        sandbox.sh(f"mkdir -p {config['root']['path']}/run; chown -R 100000:100000 {config['root']['path']}")

    wired, plain = twins(map_users)
    detach(daemon, "--all")

    assert_alike(wired, plain)


@pytest.mark.on_request
def test_a_dead_view_whose_runtime_folder_is_lost(sandbox, engine, make_engine, serve):
    daemon = serve(live_policy(), host=None)
    wired, plain = engine.start(), make_engine({}).start()
    kill(daemon)
    sandbox.sh("rm -r /run/vsysfs")
    daemon = serve(live_policy(), host=None)
    assert "vsysfs detach --all" in daemon.status()["problems"][0]

    assert detach(daemon, "--all").stdout == f"container pid-{wired.pid}: detached\n"

    assert (look(wired), mounts_of_vsysfs(wired)) == (look(plain), [])
    wait_for(lambda: not daemon.status()["problems"], "the problem to go")


def test_on_stop_leaves_the_views_to_a_successor_and_the_next_daemon_gives_them_back(
    sandbox, engine, devices, h100
):
    old = Daemon(sandbox, "--on-stop", "detach", host=h100)
    container = engine.start(devices=devices.nodes([2], ["mlx5_2"]))
    new = Daemon(sandbox, "--on-stop", "detach", "--take-over", host=h100)
    await_log(old, "has taken over")

    assert old.stop() == 0
    assert devices.seen_by(container) == devices.only([2], ["mlx5_2"])
    assert new.stop() == 0
    assert not has_view(container)

    daemon = Daemon(sandbox, "--on-stop", "detach", host=h100)
    assert devices.seen_by(container) == devices.only([2], ["mlx5_2"])
    assert (daemon.status()["problems"], set(daemon.views())) == ([], {container.id})

    assert daemon.stop() == 0
    detach(daemon, container.id)  # only this lasts
    assert Daemon(sandbox, host=h100).views() == {}
    assert not has_view(container)


def test_pods_under_nri_are_not_attached_again(node, h100):
    runtime = Containerd(node).start()
    spec = {"devices": nodes_for([5, 7], [2, 7])}
    plain = runtime.run(namespace="plain", **spec)
    policy = NARROWING.replace("[{", "[{name: plain, match: {namespace: plain}, skip: true}, {")
    daemon = nri_daemon(node, host=h100, policy=policy)
    pod, other = runtime.run(**spec), runtime.run(**spec)
    assert seen_by(pod) == view_of([5], [2])

    detach(daemon, pod.pod.name)

    assert look(pod) == look(plain)
    daemon.cli("restart")
    wait_for_nri(daemon, 2)
    daemon.stop()
    daemon = nri_daemon(node, "--on-stop", "detach", host=h100, policy=policy)
    assert set(daemon.views()) == {other.id}
    assert daemon.stop() == 0
    assert look(pod) == look(other) == look(plain)
    assert mounts_of_vsysfs(pod) == mounts_of_vsysfs(other) == []


def test_bad_input_changes_nothing(sandbox, engine, serve):
    assert sandbox.run([VSYSFS, "detach", "--all"]).stdout == "no container has a view from /run/vsysfs\n"
    daemon = serve()
    container = engine.start()
    for args in ([], ["--all", container.id], [container.id, "nobody"], [""]):
        result = detach(daemon, *args, check=False)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    assert set(daemon.views()) == {container.id}
