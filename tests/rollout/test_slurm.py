"""Audit and detach for the steps of a real Slurm, on a node without `ConstrainDevices`."""

import json

import pytest

from tests.batch.site import NEAREST, slurm_site
from tests.rollout import looks
from tests.rollout.looks import live_policy, status_of
from tests.rollout.test_audit import SCRAPE
from tests.support.daemon import Daemon
from tests.support.nvidia import load_driver

LOOK = f"({looks.LOOK}) | cat"  # a step writes to a terminal, where `ls` would make columns
BRIEF = "echo /dev/nvidia[0-9] $CUDA_VISIBLE_DEVICES"
MOUNTS = "grep -c fuse.vsysfs /proc/self/mountinfo || true"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, h100, h100_inventory):
    tmp_path_factory.getbasetemp().chmod(0o755)
    with slurm_site(tmp_path_factory.mktemp("slurm"), h100, h100_inventory, constrain=False) as site:
        load_driver(site.sandbox, h100)  # or only a step would have the simulated host's /proc/driver
        yield site


@pytest.fixture
def site(cluster):
    yield cluster
    cluster.wait_until_idle()


def plain(site, script=LOOK):
    return site.run("sh", "-c", script).stdout


def test_audit(site):
    site.daemon.reload(f"{NEAREST}\naudit: true")
    with site.shell("--gres=gpu:1") as step:
        assert step(LOOK) == plain(site)
        assert step(f"{MOUNTS}; echo $APPTAINER_MOUNT") == "0\n\n"
        assert step("vsysfs explain mlx5_7 | cat").startswith("mlx5_7: would be hidden\n")
        assert json.loads(step("vsysfs explain mlx5_7 --json"))["state"] == "hidden"
        [found] = status_of(site.daemon)["audited"]
    assert found["name"].startswith("Slurm job ")
    assert (found["gpu_names"], found["adapters"]) == (["GPU0"], ["mlx5_0"])
    assert "mlx5_7" in [loss["device"] for loss in found["lost"]]

    site.daemon.reload("views: [{name: typo, match: {}, rdma: [mlx5_99]}]\naudit: true")
    assert site.srun("", "echo started") == "started\n"


def test_audit_tells_a_job_that_would_break_from_one_that_would_be_narrowed(site):
    site.daemon.stop()
    policy = "views: [{name: job, match: {}, rdma: {nearest: 1, exclude: [mlx5_7]}}]\naudit: true"
    site.daemon = Daemon(site.sandbox, "--metrics", "9479", host=site.host, policy=policy)
    with site.shell("--gres=gpu:1"), site.shell("--gres=gpu:1", env={"NCCL_IB_HCA": "mlx5_7"}):
        narrowed, broken = status_of(site.daemon)["audited"]
        assert narrowed["lost"] and not narrowed["harm"] and "falls back to TCP" in broken["harm"]
        assert site.daemon.cli("status").stdout.count("would break") == 1
    [warning] = [line for line in site.daemon.log.splitlines() if "would break" in line]
    assert broken["name"] in warning
    metrics = site.sandbox.run(["python3", "-c", SCRAPE]).stdout.splitlines()
    assert {f'vsysfs_audited_total{{would="{would}"}} 1.0' for would in ("lose", "break")} <= set(metrics)


def test_detach_gives_no_gpu_that_would_change_the_meaning_of_a_variable(site):
    site.daemon.reload(NEAREST)
    with site.shell("--gres=gpu:1") as first, site.shell("--gres=gpu:1") as renumbered:
        assert (first(BRIEF), renumbered(BRIEF)) == ("/dev/nvidia1 0\n", "/dev/nvidia3 0\n")

        site.daemon.cli("detach", *site.daemon.views())

        assert first(LOOK) == plain(site)
        assert renumbered(BRIEF) == "/dev/nvidia3 0\n"
        rest = "ls /sys/class /sys/bus/pci/devices /dev/infiniband | cat"
        assert renumbered(rest) == plain(site, rest)
        assert first(MOUNTS) == renumbered(MOUNTS) == "0\n"


def test_a_container_in_a_step_outlives_the_daemon(site):
    """It has copies of the covers, which it cannot unmount, as under enroot and Apptainer."""
    site.daemon.stop()
    site.daemon = Daemon(site.sandbox, "--on-stop", "detach", policy=live_policy())
    read, masked = "cat /sys/bus/pci/devices/*/device", "/sys/bus/pci/drivers_autoprobe"
    with site.shell("") as step:
        step("exec unshare --map-root-user --mount sh -c 'echo end; exec sh' \\")
        assert step(f"mount --bind /dev/null {masked}; {read}") != plain(site, read)

        assert site.daemon.stop() == 0

        assert step(f"{read}; cat {masked}") == plain(site, read)
    site.start_daemon(NEAREST)
