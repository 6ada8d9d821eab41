"""With no daemon to ask, a job with devices does not start unfiltered, and the node can still be repaired."""

import concurrent.futures
import os
import signal

import pytest

from tests.containers.rig import PODMAN, ROOTLESS_RUNC, RUNC, has_view, on
from tests.support.containers import StartFailed, vsysfs_hooks
from tests.support.oci import Runtime
from tests.support.wait import wait_for

BRIEFLY = ("--wait", "0.1")
STAGES = ("precreate", "createRuntime", "poststop")


def hooks_for(kind, *extra):
    return vsysfs_hooks(*BRIEFLY, *extra, stages=STAGES if kind.podman else STAGES[1:])


@on(RUNC, PODMAN)
def test_only_containers_with_managed_devices_fail(kind, make_engine, devices):
    engine = make_engine(hooks_for(kind))

    for spec in ({"devices": devices.nodes([0])}, {"binds": ["/dev/infiniband"], "allow_bound": True}):
        with pytest.raises(StartFailed, match=r"vsysfs.*/run/vsysfs") as failure:
            engine.start(**spec)
        assert "Traceback" not in str(failure.value)

    for spec in ({}, {"devices": ["/dev/fuse"]}, {"privileged": True, "devices": devices.nodes([0])}):
        container = engine.start(**spec)
        assert not has_view(container)
        container.remove()


@pytest.mark.parametrize(("node", "major"), [("/dev/dri/renderD128", 226), ("/dev/accel/accel0", 261)])
def test_a_gpu_that_has_only_a_drm_or_accel_node_counts(sandbox, make_engine, node, major):
    engine = make_engine(hooks_for(RUNC))
    sandbox.make_node(node, os.makedev(major, 128))
    with pytest.raises(StartFailed, match="no daemon answers"):
        engine.start(devices=[node])


@on(RUNC, PODMAN)
def test_on_error_skip_starts_it_unfiltered(kind, make_engine, devices):
    container = make_engine(hooks_for(kind, "--on-error", "skip")).start(
        devices=devices.nodes(rdma=["mlx5_0"])
    )
    assert not has_view(container)
    assert container.ls("/dev/infiniband") == devices.only(rdma=["mlx5_0"]).rdma_nodes


@on(ROOTLESS_RUNC)
def test_a_container_that_its_user_may_not_enter_is_as_with_no_daemon(sandbox, serve, devices):
    daemon = serve()
    with Runtime(sandbox, "crun", user=True, hooks=vsysfs_hooks(user=True), bare=True) as crun:
        assert not has_view(crun.start())
        with pytest.raises(StartFailed):
            crun.start(devices=devices.nodes([0]))
    assert daemon.log.count("under `podman unshare`") == 2


@pytest.mark.parametrize(("on_error", "code"), [("skip", 0), ("fail", 1)])
def test_a_config_that_cannot_be_opened_follows_on_error(sandbox, on_error, code):
    [entry] = vsysfs_hooks("--on-error", on_error)["createRuntime"]
    result = sandbox.run(entry["args"], input='{"id": "c1", "pid": 1, "bundle": "/run/gone"}', check=False)
    [line] = result.stderr.splitlines()
    assert result.returncode == code
    assert "/run/gone/config.json" in line


@pytest.mark.parametrize(("gpus", "code"), [([], 0), ([0], 1)])
def test_the_hook_says_why_in_one_line(sandbox, make_engine, devices, gpus, code):
    hooks = vsysfs_hooks(*BRIEFLY, stages=["createRuntime"])
    (entry,) = hooks["createRuntime"]
    entry |= {
        "path": "/bin/sh",
        "args": ["sh", "-c", '"$@" 2>/run/said; echo $? >/run/code', "sh", *entry["args"]],
    }

    make_engine(hooks).start(devices=devices.nodes(gpus))

    (line,) = sandbox.path("/run/said").read_text().splitlines()
    assert "/run/vsysfs" in line
    assert int(sandbox.path("/run/code").read_text()) == code


def test_a_dead_or_stopped_daemon_is_as_none(sandbox, make_engine, serve, devices):
    daemon = serve()
    engine = make_engine(hooks_for(RUNC))
    status = daemon.status()

    for pid in (status["keeper_pid"], status["pid"]):  # the keeper would replace a stopped worker
        sandbox.kill(pid, signal.SIGSTOP)
    assert not has_view(engine.start())

    sandbox.kill_together(status["keeper_pid"], status["pid"])
    daemon.process.wait(30)
    assert not has_view(engine.start())
    with pytest.raises(StartFailed, match="vsysfs"):
        engine.start(devices=devices.nodes([0]))


def test_the_hook_waits_for_a_daemon_that_is_starting(sandbox, make_engine, serve, devices):
    engine = make_engine(vsysfs_hooks("--wait", "50"))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        starting = pool.submit(engine.start, devices=devices.nodes([0]))
        wait_for(lambda: "hook.py createRuntime" in sandbox.sh("ps -ewwo args"), "the hook to run")
        serve()
        assert devices.seen_by(starting.result()) == devices.only([0])
