"""Real enroot and pyxis in the steps of a node with the plugin. Neither has a package.

These tests run if `enroot` is in PATH, with `mksquashfs` and `unsquashfs` beside it, and pyxis is installed
under the same prefix, built for the lab's oldest Slurm. test_joined_steps.py imitates them.
"""

import contextlib
import shutil
from pathlib import Path

import pytest

from tests.batch.site import DEVICES, NEAREST, PLUGSTACK, slurm_site
from tests.support.sandbox import VSYSFS

pytestmark = pytest.mark.on_request

#: What must not depend on the plugin.
SAME = "id; pwd; echo $CUDA_VISIBLE_DEVICES; ls /sys/fs /dev/shm | cat"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, h100, h100_inventory):
    if not (enroot := shutil.which("enroot")):
        pytest.skip("enroot is not in PATH")
    prefix = Path(enroot).parents[1]
    tmp_path_factory.getbasetemp().chmod(0o755)
    with slurm_site(tmp_path_factory.mktemp("slurm"), h100, h100_inventory, constrain=True) as site:
        image = site.make_image()
        # With cgroup v1, enroot's hook for cgroups fails in a new network namespace, also without vsysfs.
        site.sandbox.sh(
            f"""
            ln -s {prefix}/bin/enroot* {prefix}/bin/*squashfs /usr/local/bin/
            mkdir {image}/root; mksquashfs {image} /run/image.sqsh -quiet -no-progress -all-root
            mount --bind /dev/null {prefix}/etc/enroot/hooks.d/10-cgroups.sh
            mkdir /run/pyxis; echo required {prefix}/lib/slurm/spank_pyxis.so >>{PLUGSTACK}
            """
        )
        yield site


@pytest.fixture
def site(cluster):
    yield cluster
    cluster.wait_until_idle()


IMAGE = "--container-image=/run/image.sqsh"


@contextlib.contextmanager
def without_the_plugin(site):
    plugstack = site.sandbox.path(PLUGSTACK)
    ours, _, others = plugstack.read_text().partition("\n")
    plugstack.write_text(others)
    try:
        yield
    finally:
        plugstack.write_text(f"{ours}\n{others}")


@pytest.fixture(scope="module")
def as_without(cluster):
    """What a container prints for `SAME` on a node with no plugin."""
    with without_the_plugin(cluster), cluster.shell(f"--gres=gpu:1 {IMAGE}") as step:
        return step(SAME)


@pytest.mark.parametrize(
    "option", ["--container-remap-root", "--no-container-remap-root", "--container-unshare=net"]
)
def test_only_the_devices_differ(site, option):
    def outcome():
        result = site.run(
            "srun", "-Q", "--gres=gpu:1", IMAGE, option, "sh", "-c", f"{SAME}; exit 3", check=False
        )
        return result.returncode, result.stdout, result.stderr

    with without_the_plugin(site):
        expected = outcome()
    assert expected[0] == 3, expected[2]
    assert outcome() == expected
    adapters = "" if "unshare" in option else "mlx5_4 "  # a new sysfs is this machine's, and has none
    assert site.srun(f"--gres=gpu:1 {IMAGE} {option}", DEVICES) == f"{adapters}/dev/nvidia0\n"


def test_the_mellanox_hook(site, as_without):
    script = "echo $(ls /sys/class/infiniband /dev/infiniband/uverbs*)"
    found = site.srun(f"--gres=gpu:2 {IMAGE}", script, env={"MELLANOX_VISIBLE_DEVICES": "all"})
    assert found.split()[-2:] == ["mlx5_0", "mlx5_4"]
    assert site.srun(f"--gres=gpu:1 {IMAGE}", SAME, env={"MELLANOX_VISIBLE_DEVICES": "all"}) == as_without
    numbered = site.run("srun", "--gres=gpu:2", IMAGE, "true", env={"MELLANOX_VISIBLE_DEVICES": "1"})
    assert "MELLANOX_VISIBLE_DEVICES='1' counts the host's adapters" in numbered.stderr


def test_the_manuals_task_prolog(site):
    prolog = site.task_prolog()
    assert site.srun(f"{IMAGE} --container-mounts={prolog} --task-prolog={prolog}", "echo ran") == "ran\n"


@pytest.mark.parametrize("export", ["ALL", "PATH,HOME,XDG_RUNTIME_DIR"])
def test_a_step_that_joins_a_running_container(site, as_without, export):
    with site.job("--gres=gpu:2 -n2") as job, contextlib.ExitStack() as first_step:
        options = f"{job} --exact -n1 --gres=gpu:1 --container-name=shared --export={export}"
        first = first_step.enter_context(site.shell(f"{options} {IMAGE}"))
        with site.shell(options) as second:
            assert first("readlink /proc/self/ns/mnt") == second("readlink /proc/self/ns/mnt")
            assert first(DEVICES).split()[-1] == "/dev/nvidia0"
            assert second(DEVICES) == "mlx5_0 mlx5_4 /dev/nvidia1\n"
            first_step.close()
            assert second(DEVICES) == "mlx5_0 mlx5_4 /dev/nvidia1\n"
            assert second("cat /sys/class/infiniband/mlx5_0/ports/1/state") == "4: ACTIVE\n"
            assert second(SAME) == as_without


def test_another_job_that_joins_a_running_container(site):
    with site.shell(f"--gres=gpu:1 --container-name=both {IMAGE}") as first:
        assert site.srun("--gres=gpu:1 --container-name=both", DEVICES) == "mlx5_0 mlx5_4 /dev/nvidia1\n"
        assert first(DEVICES) == "mlx5_0 mlx5_4 /dev/nvidia0\n"


def test_the_daemon_stops_and_starts(site, as_without):
    with site.shell(f"--gres=gpu:1 {IMAGE}") as step:
        site.daemon.stop()
        site.start_daemon(NEAREST)
        assert step(DEVICES) == "mlx5_4 /dev/nvidia0\n"
        assert step(SAME) == as_without


def test_the_package_is_removed_under_a_running_job(site, as_without):
    with site.shell(f"--gres=gpu:1 {IMAGE}") as step:
        site.sandbox.run([Path(VSYSFS).with_name("python"), "-m", "vsysfs.engines.package", "removing"])
        site.daemon.process.wait(30)
        read = "cat /sys/bus/pci/devices/*/device"
        assert step(read) == site.sandbox.sh(read)
        assert step(SAME) == as_without
        assert site.srun(IMAGE, "echo ran") == "ran\n"
