"""Containers come and go, and leave nothing in the daemon."""

import json
import re
import signal
from collections import Counter

import pytest

from tests.containers.rig import CRUN, on
from tests.support.containers import Spec, StartFailed, make_rootfs, vsysfs_hooks
from tests.support.wait import wait_for


def test_a_container_that_dies_is_collected(sandbox, engine, serve):
    daemon = serve()
    dying, living = engine.start(), engine.start()

    sandbox.kill(dying.pid, signal.SIGKILL)

    wait_for(lambda: set(daemon.views()) == {living.id}, "the view to be collected")


def test_a_poststop_hook_succeeds_and_takes_no_view_from_a_container_that_runs(sandbox, engine, serve):
    daemon, container = serve(), engine.start()
    [hook] = vsysfs_hooks(stages=["poststop"])["poststop"]
    sandbox.run(hook["args"], input=json.dumps({"id": container.id, "bundle": "/bundle"}))
    assert set(daemon.views()) == {container.id}


def test_a_start_that_fails_after_the_hook_leaves_no_view(engine, serve):
    daemon = serve()

    def fail_later(config):
        config["hooks"]["createRuntime"].append({"path": "/bin/false"})

    with pytest.raises(StartFailed):
        engine.start(fail_later)
    wait_for(lambda: not daemon.views(), "the view to be released")


def held_by(sandbox, status):
    """How many descriptors, mounts and children the keeper and the worker have, and the daemon's files."""
    held = Counter(files=int(sandbox.sh("find /run/vsysfs | wc -l")), mounts=len(sandbox.mounts()))
    for role, pid in (("keeper", status["keeper_pid"]), ("worker", status["pid"])):
        process = sandbox.path(f"/proc/{pid}")
        held[f"{role}'s descriptors"] = len(list((process / "fd").iterdir()))
        held[f"{role}'s mounts"] = len((process / "mountinfo").read_text().splitlines())
        held[f"{role}'s children"] = int(sandbox.sh(f"ps -o pid= --ppid {pid} | wc -l"))
    return held


def memory_of(sandbox, status):
    """The worker's own pages, in KiB."""
    return int(re.search(r"RssAnon:\s*(\d+)", sandbox.path(f"/proc/{status['pid']}/status").read_text())[1])


@on(CRUN)
def test_200_containers_leave_nothing(sandbox, engine, serve, devices):
    daemon = serve()
    status = daemon.status()
    rootfs = make_rootfs(sandbox.folder)

    def read_the_view(config):
        script = (
            "cat /sys/class/infiniband/*/ports/1/state; ls /sys/bus/pci/devices /sys/class/net >/dev/null"
        )
        config["process"]["args"] = ["sh", "-ec", script]

    def churn(numbers):
        for number in numbers:
            spec = Spec(rootfs=rootfs, devices=devices.nodes([number % 8], [f"mlx5_{number % 8}"]))
            bundle = engine.bundle(f"job-{number}", spec, read_the_view)
            assert engine.command("run", "--bundle", bundle, f"job-{number}").stdout == "4: ACTIVE\n"
        wait_for(lambda: not daemon.views(), "the views to be released")

    churn(range(40))
    held, memory = held_by(sandbox, status), memory_of(sandbox, status)
    churn(range(40, 200))

    # The first count may have caught a fork of the mounter or a health probe, which are soon gone.
    wait_for(
        lambda: held_by(sandbox, status) <= held, lambda: f"the end of {held_by(sandbox, status) - held}"
    )
    growth = memory_of(sandbox, status) - memory
    print(f"{memory} KiB after 40 containers, and {growth} more after 200")
    assert growth < 2048  # the allocator settles within half of that
    assert daemon.status()["pid"] == status["pid"]
