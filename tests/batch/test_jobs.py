"""Jobs under `vsysfs run`, as an ordinary user. The batch system is stood in for by the variables it sets."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.batch.mpi import ONLY_SHARED_MEMORY, build_ring, check_ring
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
    argv = [need_tool("mpirun"), "--oversubscribe", "-n", "2", *under("slurm"), build_ring(sandbox.folder)]
    check_ring(sandbox.run(argv, user=True, env={"SLURM_STEP_GPUS": "2,3"} | ONLY_SHARED_MEMORY, cwd="/run"))


def test_the_flux_example(sandbox, h100):
    scripts = {
        "flux": 'shift 3; CUDA_VISIBLE_DEVICES=2,3 exec "$@"',
        "vsysfs": f'shift; exec {VSYSFS} run --host {h100} "$@"',
    }
    for name, script in scripts.items():
        (sandbox.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (sandbox.folder / name).chmod(0o755)
    argv = ["examples/flux/job.sh", "ls", "/sys/class/infiniband"]
    result = sandbox.run(argv, user=True, cwd=CHECKOUT, env={"PATH": f"{sandbox.folder}:{SYSTEM_PATH}"})
    assert result.stdout == "mlx5_2\nmlx5_3\n"
