"""Steps that enter another step's mount namespace, as under pyxis's --container-name and rootless Podman.

pyxis is imitated here, by its variable and `nsenter`. test_pyxis.py runs the real one.
"""

import contextlib
import signal

import pytest

from tests.batch.site import DEVICES, slurm_site
from tests.batch.slurm import NEWEST, OLDEST
from tests.support.cri_views import GPU_BY_MINOR
from tests.support.podman import Podman
from tests.support.wait import wait_for

NAMED = {"PYXIS_CONTAINER_NAME": "shared"}
STATE = "cat /sys/class/infiniband/mlx5_0/ports/1/state"
CONSTRAINED = pytest.mark.parametrize("cluster", [(OLDEST, True)], indirect=True, ids=["constrained"])
UNCONSTRAINED = pytest.mark.parametrize("cluster", [(NEWEST, False)], indirect=True, ids=["unconstrained"])


@pytest.fixture(scope="module")
def cluster(request, tmp_path_factory, h100, h100_inventory):
    tmp_path_factory.getbasetemp().chmod(0o755)
    release, constrain = request.param
    folder = tmp_path_factory.mktemp("slurm")
    with slurm_site(folder, h100, h100_inventory, constrain=constrain, release=release) as site:
        yield site


@pytest.fixture
def site(cluster):
    yield cluster
    cluster.wait_until_idle()
    wait_for(lambda: not cluster.daemon.views(), "the views to go")


def start_container(step):
    """Return the command with which another step joins it."""
    pid = step("exec unshare --map-root-user --mount sh -c 'echo $$; echo end; exec sh' \\").strip()
    return f"nsenter --target={pid} --user --mount --preserve-credentials"


def join(step, enter):
    step(f"exec {enter} sh -c 'echo end; exec sh' \\")


@CONSTRAINED
def test_a_step_that_joins_has_its_gpu_and_outlives_the_first(site):
    with site.job("--gres=gpu:2 -n2") as job, contextlib.ExitStack() as first_step:
        options = f"{job} --exact -n1 --gres=gpu:1"
        first = first_step.enter_context(site.shell(options, env=NAMED))
        with site.shell(options, env=NAMED) as second:
            join(second, start_container(first))
            assert first(DEVICES) == "mlx5_0 mlx5_4 /dev/nvidia0\n"
            first_step.close()
            assert second(f"{DEVICES}; {STATE}") == "mlx5_0 mlx5_4 /dev/nvidia1\n4: ACTIVE\n"


@CONSTRAINED
def test_a_later_step_is_told_that_the_container_lacks_its_adapter(site):
    with site.job("--gres=gpu:1") as job, site.shell(job, env=NAMED):
        later = site.run("srun", "-Q", job, "--overlap", "true", env=NAMED | {"NCCL_IB_HCA": "mlx5_7"})
    [warning] = later.stderr.splitlines()
    assert "NCCL_IB_HCA='mlx5_7' selects only adapters that the view lacks" in warning


@CONSTRAINED
def test_another_job_that_joins_has_its_gpu_also_after_a_crash(site):
    with site.shell("--gres=gpu:1", env=NAMED) as first:
        enter = start_container(first)
        site.sandbox.kill(site.daemon.status()["pid"], signal.SIGKILL)
        with site.shell("--gres=gpu:1", env=NAMED) as second:
            join(second, enter)
            assert [first(DEVICES), second(DEVICES)] == [f"mlx5_0 mlx5_4 /dev/nvidia{n}\n" for n in (0, 1)]
            assert second(f"{STATE}; ls /dev/infiniband | grep -c uverbs") == "4: ACTIVE\n2\n"
    assert site.srun("--gres=gpu:1", DEVICES, env=NAMED) == "mlx5_4 /dev/nvidia0\n"


@pytest.fixture
def podman(site):
    """Return a command that lists the devices of a container that has the GPU with a given minor."""
    engine, image = Podman(site.sandbox, "crun", user=True), site.make_image()
    run = " ".join(map(str, [*engine.argv, "run", "--rm", "--network=none", *engine.run_flags]))
    script = "echo $(ls /sys/class/infiniband 2>/dev/null) /dev/nvidia[0-9]"
    return lambda minor: f"{run} --device=/dev/nvidia{minor} --rootfs {image} sh -c '{script}' 2>&1"


@UNCONSTRAINED
def test_each_step_in_a_container_counts_the_gpus_of_the_whole_job(site):
    look = "echo /dev/nvidia[0-9] $CUDA_VISIBLE_DEVICES"
    with contextlib.ExitStack() as first_gpus:
        first_gpus.enter_context(site.job("--gres=gpu:2"))
        with site.job("--gres=gpu:2 -n2") as job:
            options = f"{job} --exact -n1 --gres=gpu:1"
            with site.shell(options, env=NAMED) as first, site.shell(options, env=NAMED) as second:
                enter = start_container(first)
                join(second, enter)
                assert [first(look), second(look)] == [f"/dev/nvidia5 /dev/nvidia7 {n}\n" for n in (0, 1)]

                # Another job's GPU is added if it leaves those numbers their meaning.
                stranger = ["srun", "-Q", "--gres=gpu:1", *enter.split(), "sh", "-c", look]
                assert site.run(*stranger, env=NAMED).stdout == "/dev/nvidia0 /dev/nvidia5 /dev/nvidia7 2\n"
                first_gpus.close()
                wait_for(lambda: len(site.run("squeue", "--noheader").stdout.splitlines()) == 1, "its end")
                assert "sees only that job's devices" in site.run(*stranger, env=NAMED).stderr
                assert second(look) == "/dev/nvidia0 /dev/nvidia5 /dev/nvidia7 1\n"


@UNCONSTRAINED
def test_a_step_that_names_a_container_and_joins_none_has_its_gpu(site):
    """pyxis starts another under `NAME:no_exec`, or if the first step's is not running yet."""
    look = "echo /dev/nvidia[0-9] $CUDA_VISIBLE_DEVICES"
    with contextlib.ExitStack() as first_gpu:
        first_gpu.enter_context(site.job("--gres=gpu:1"))
        with site.shell("--gres=gpu:1", env=NAMED), site.shell("--gres=gpu:1", env=NAMED) as second:
            assert second(look) == "/dev/nvidia3 /dev/nvidia5 1\n"
            joins_second = site.srun(f"--gres=gpu:1 {start_container(second)}", look, env=NAMED)
            assert joins_second == "/dev/nvidia3 /dev/nvidia5 /dev/nvidia7 2\n"

            # GPU 0 would shift those numbers, so the container cannot have it.
            first_gpu.close()
            wait_for(lambda: len(site.run("squeue", "--noheader").stdout.splitlines()) == 2, "its end")
            *nodes, number = site.run("srun", "--gres=gpu:1", "sh", "-c", look, env=NAMED).stdout.split()
            assert (len(nodes), number) == (8, "0")


@UNCONSTRAINED
def test_jobs_that_name_one_container_at_once_each_have_their_gpu(site):
    all_run = "touch named.$SLURM_ARRAY_TASK_ID; until [ $(ls named.* | wc -l) = 4 ]; do sleep 0.1; done"
    look = "echo $SLURM_STEP_GPUS $CUDA_VISIBLE_DEVICES /dev/nvidia[0-9]"
    with site.job("--gres=gpu:1"):
        options = "--array=0-3 --gres=gpu:1 --error=/dev/null"
        output = site.sbatch(options, f"srun sh -c '{all_run}; {look}'", env=NAMED)
    in_pci_order = [f"/dev/nvidia{minor}" for minor in GPU_BY_MINOR]
    assert len(output.splitlines()) == 4
    for given, number, *nodes in map(str.split, output.splitlines()):
        assert sorted(nodes, key=in_pci_order.index)[int(number)] == in_pci_order[int(given)], output


@UNCONSTRAINED
@pytest.mark.parametrize("podman_starts", ["before the second job", "after it"])
def test_two_jobs_of_one_user_under_podman(site, podman, podman_starts):
    """Where a step has no view, /sys is this machine's, which has no adapter."""
    with contextlib.ExitStack() as first_job:
        first = first_job.enter_context(site.shell("--gres=gpu:1"))
        if podman_starts == "before the second job":
            assert first(podman(1)).split()[-1] == "/dev/nvidia1"
        with site.shell("--gres=gpu:1") as second:
            assert first(podman(1)).split()[-1] == "/dev/nvidia1"
            assert second(podman(3)) == "/dev/nvidia3\n"
            assert second("echo /dev/nvidia[0-9]") == "/dev/nvidia3\n"
            assert "rootless Podman shows the whole node" in " ".join(site.daemon.status()["problems"])
            first_job.close()
            assert second(podman(3)) == "/dev/nvidia3\n"


@UNCONSTRAINED
def test_podman_has_the_view_of_a_step_after_a_command_outside_and_beside_its_batch_script(site, podman):
    site.run("sh", "-c", podman(0))
    unshare = podman(1).partition(" run ")[0] + " unshare ls /sys/class/infiniband"
    assert site.sbatch("--gres=gpu:1", f"srun {unshare}; srun {unshare}; {unshare}") == "mlx5_0\n" * 3
