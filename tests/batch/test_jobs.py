"""Jobs under `vsysfs run`, as an ordinary user. The batch system is stood in for by the variables it sets."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cri_views import LOOK, Seen, view_of
from tests.support.needs import SYSTEM_PATH, need_tool
from tests.support.sandbox import VSYSFS

HERE = Path(__file__).parent
CHECKOUT = HERE.parents[1]


@pytest.fixture(autouse=True)
def nodes(sandbox, h100_inventory):
    sandbox.make_nodes(h100_inventory)


@pytest.fixture
def under(h100):
    return lambda system: [VSYSFS, "run", CHECKOUT / f"policies/{system}.yaml", "--host", h100, "--"]


@pytest.mark.parametrize(
    ("system", "env", "expected"),
    [
        # Slurm renumbers CUDA_VISIBLE_DEVICES, and a step may have less than its job.
        (
            "slurm",
            {"SLURM_STEP_GPUS": "2,3", "SLURM_JOB_GPUS": "0,1,2,3", "CUDA_VISIBLE_DEVICES": "0,1"},
            view_of([5, 7], [2, 3]),
        ),
        ("slurm", {"SLURM_JOB_GPUS": "4"}, view_of([0], [4])),
        ("slurm", {}, view_of()),
        ("flux", {"CUDA_VISIBLE_DEVICES": "2,3"}, view_of([5, 7], [2, 3])),
        ("flux", {"CUDA_VISIBLE_DEVICES": "-1"}, view_of()),
    ],
)
def test_a_job_sees_its_gpus_and_their_nearest_ports(sandbox, under, system, env, expected):
    result = sandbox.run([*under(system), "sh", "-c", LOOK], user=True, env=env)
    assert Seen.parse(result.stdout) == expected


def test_cuda_is_told_the_gpus_by_numbers_that_hold_inside_the_view(sandbox, under, h100_inventory):
    """CUDA counts only the GPUs whose nodes it finds, so Flux's "2,3" would name none of the two."""
    env = {"CUDA_VISIBLE_DEVICES": "3,2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    told = sandbox.run(
        [*under("flux"), "printenv", "CUDA_VISIBLE_DEVICES"], user=True, env=env
    ).stdout.strip()
    assert told in ("1,0", ",".join(h100_inventory.gpus[index].uuid for index in (3, 2)))


@pytest.mark.parametrize("private", [None, "/run/user/none"], ids=["a session", "no session"])
def test_ranks_read_each_others_memory(sandbox, under, private):
    ranks = []
    for gpu in (2, 3):
        env = {"SLURM_JOB_ID": "7", "SLURM_STEP_GPUS": str(gpu)} | (
            {"XDG_RUNTIME_DIR": private} if private else {}
        )
        argv = [*under("slurm"), sys.executable, HERE / "rank.py", f"from-{gpu}"]
        ranks.append(sandbox.popen(argv, user=True, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    offers = [rank.stdout.readline() for rank in ranks]
    for rank, offer in zip(ranks, reversed(offers), strict=True):
        print(offer, end="", file=rank.stdin, flush=True)
    assert [rank.stdout.readline() for rank in ranks] == ["from-3 from-3 mlx5_2\n", "from-2 from-2 mlx5_3\n"]


def test_open_mpi_uses_shared_memory_between_ranks(sandbox, under):
    ring = sandbox.folder / "ring"
    subprocess.run([need_tool("mpicc"), "-o", ring, HERE / "ring.c"], check=True, umask=0o022)
    settings = {"pml": "ob1", "btl": "self,vader", "btl_vader_single_copy_mechanism": "cma"}
    env = {"SLURM_STEP_GPUS": "2,3"} | {f"OMPI_MCA_{name}": value for name, value in settings.items()}
    argv = [need_tool("mpirun"), "--oversubscribe", "-n", "2", *under("slurm"), ring]
    result = sandbox.run(argv, user=True, env=env, cwd="/run")
    assert sorted(result.stdout.splitlines()) == ["rank 0 got 1048576", "rank 1 got 1048576"]
    assert result.stderr == ""  # where it would say that it fell back to copying twice


@pytest.mark.parametrize(
    ("system", "launcher", "expected"),
    [
        ("slurm", 'srun:SLURM_STEP_GPUS=2,3 exec "$@"', "mlx5_2 mlx5_3 =mlx5_2:1,mlx5_3:1\n"),
        ("flux", 'flux:shift 3; CUDA_VISIBLE_DEVICES=2,3 exec "$@"', "mlx5_2 mlx5_3\n"),
    ],
    ids=["slurm", "flux"],
)
def test_the_example_job_scripts(sandbox, h100, system, launcher, expected):
    on_h100 = f'vsysfs:[ "$1" = run ] && shift && set -- run --host {h100} "$@"; exec {VSYSFS} "$@"'
    for name, _, script in (text.partition(":") for text in (launcher, on_h100)):
        (sandbox.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (sandbox.folder / name).chmod(0o755)
    argv = [f"examples/{system}/job.sh", "sh", "-c", "echo $(ls /sys/class/infiniband) $NCCL_IB_HCA"]
    result = sandbox.run(argv, user=True, cwd=CHECKOUT, env={"PATH": f"{sandbox.folder}:{SYSTEM_PATH}"})
    assert result.stdout == expected
