"""The plugin on nodes whose `gpu` resource does not simply number their GPUs."""

import os
import shutil

import pytest

from tests.batch.site import slurm_site
from tests.batch.slurm import RELEASES
from tests.support.nvidia import inventory_of, small_host
from vsysfs.host.sim import description as d

NODES = "echo /dev/nvidia[0-9]"


@pytest.fixture(autouse=True)
def open_folders(tmp_path_factory):
    tmp_path_factory.getbasetemp().chmod(0o755)


@pytest.mark.parametrize("release", RELEASES)
def test_where_slurm_only_counts_gpus_a_step_keeps_them_all(tmp_path, release):
    host = small_host(tmp_path, cores=1)
    gres = {"gpu_nodes": ["/dev/nvidia0", "/dev/nvidia1"], "flags": "CountOnly"}
    with slurm_site(tmp_path, host, inventory_of(host), constrain=False, release=release, **gres) as site:
        assert site.srun("--gres=gpu:1", NODES) == "/dev/nvidia0 /dev/nvidia1\n"


@pytest.mark.parametrize("release", RELEASES)
def test_a_named_container_has_the_gpu_of_which_its_job_has_a_shard(tmp_path, release):
    """Only scontrol tells a step without that shard. It prints the job's comment first, as it is."""
    host, named = small_host(tmp_path, cores=1), {"PYXIS_CONTAINER_NAME": "a"}
    gres = {"gpu_nodes": ["/dev/nvidia1", "/dev/nvidia0"], "shards": 4}
    with slurm_site(tmp_path, host, inventory_of(host), constrain=False, release=release, **gres) as site:
        site.run("salloc", "--no-shell", "--gres=gpu:1")
        for options in (["--gres=shard:1"], ["--gres=gpu:1", "--comment=a\n\nb"]):
            script = f"for none in '' --gres=none; do srun -Q $none sh -c '{NODES}'; done"
            assert site.run("salloc", *options, "sh", "-c", script, env=named).stdout == "/dev/nvidia0\n" * 2


def test_mig_slices_that_are_newer_than_the_daemon(tmp_path):
    """Slurm's 1 is the second slice of the first GPU, whose minor is 1, and not the second GPU."""
    host = small_host(tmp_path, d.Gpu(slices=2), d.Gpu(), cores=1)
    slices, later = host / "proc/driver/nvidia/capabilities/gpu1/mig", tmp_path / "mig"
    shutil.move(slices, later)
    caps = [f"/dev/nvidia-caps/nvidia-cap{minor}" for minor in (147, 156)]

    def make_caps(sandbox):
        for cap in caps:
            sandbox.make_node(cap, os.makedev(236, int(cap[-3:])))

    gres = {"gpu_nodes": [*(f"/dev/nvidia1,{cap}" for cap in caps), "/dev/nvidia0"], "prepare": make_caps}
    with slurm_site(tmp_path, host, inventory_of(host), constrain=False, **gres) as site:
        site.run("salloc", "--no-shell", "--gres=gpu:1")
        shutil.move(later, slices)
        assert (
            site.srun("--gres=gpu:1", f"echo $SLURM_STEP_GPUS; {NODES}") == "1\n/dev/nvidia0 /dev/nvidia1\n"
        )
