"""gVisor and Kata call hooks too. Their containers have another kernel's /sys, and must start as they are."""

import json

import pytest

from tests.containers.rig import has_view
from tests.support.containers import Spec, vsysfs_hooks
from tests.support.needs import need_tool

LEFT_ALONE = "left alone: it does not run on this kernel"


@pytest.mark.parametrize("with_daemon", [True, False])
def test_a_gvisor_container_starts(sandbox, engine, serve, devices, with_daemon):
    daemon = with_daemon and serve()

    def say_which_kernel(config):
        config["process"]["args"] = ["dmesg"]
        config["hooks"] = vsysfs_hooks() if with_daemon else vsysfs_hooks("--wait", "0.1")

    bundle = engine.bundle("sandboxed", Spec(devices=devices.nodes([0])), say_which_kernel)
    runsc = [need_tool("runsc"), "--platform=ptrace", "--network=none", "--ignore-cgroups"]
    assert "gVisor" in sandbox.run([*runsc, "run", "--bundle", bundle, "sandboxed"]).stdout
    assert not daemon or LEFT_ALONE in daemon.log


def test_katas_hypervisor_gets_no_view(sandbox, engine, serve, devices):
    """Kata's shim runs each container's hooks in the hypervisor's mount namespace, and names that process."""
    daemon = serve()
    [hook] = vsysfs_hooks()["createRuntime"]
    bundles = [engine.bundle(id, Spec(devices=devices.nodes(rdma=["mlx5_0"]))) for id in ("first", "second")]
    states = [json.dumps({"id": bundle.name, "bundle": str(bundle), "pid": "PID"}) for bundle in bundles]
    shim = f"""
        sleep 600 >/dev/null 2>&1 &
        for state in '{states[0]}' '{states[1]}'; do echo "$state" | sed "s/.PID./$!/" | "$@"; done
        cat /proc/$!/mountinfo
    """
    mounts = sandbox.run(["unshare", "--mount", "sh", "-ec", shim, "shim", *hook["args"]]).stdout
    assert "fuse.vsysfs" not in mounts
    assert daemon.log.count(LEFT_ALONE) == 2
    assert has_view(engine.start())
