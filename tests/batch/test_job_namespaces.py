"""Slurm 25.11 and later can start slurmstepd in a pid or user namespace of the job's."""

import pytest

from tests.batch.site import slurm_site
from tests.batch.slurm import NEWEST
from tests.support.cri_views import view_of
from tests.support.nvidia import load_driver
from tests.support.sandbox import VSYSFS


@pytest.mark.parametrize("flag", ["CLONE_NEWPID", "CLONE_NEWUSER"])
def test_steps_get_their_views(tmp_path, tmp_path_factory, h100, h100_inventory, flag):
    tmp_path_factory.getbasetemp().chmod(0o755)
    more = {
        "slurm.conf": "NamespaceType=namespace/linux\nPrologFlags=Contain\n",
        "cgroup.conf": "CgroupPlugin=disabled\n",
        "namespace.yaml": "defaults:\n  auto_base_path: true\n  base_path: /run/slurm/jobs\n"
        f"  dirs: /dev/shm\n  clone_ns_flags: [{flag}]\n",
    }

    def prepare(sandbox):
        load_driver(sandbox, h100)
        sandbox.sh("mount -t tmpfs none /proc/sys/fs/binfmt_misc")  # a user namespace locks it in place

    options = {"constrain": False, "release": NEWEST, "more": more, "prepare": prepare}
    with slurm_site(tmp_path, h100, h100_inventory, **options) as site:
        namespace = f"readlink /proc/self/ns/{flag.removeprefix('CLONE_NEW').lower()}"
        assert site.srun("", namespace) != site.sandbox.sh(namespace)
        assert site.seen("--gres=gpu:1") == view_of([1], [0])
        assert "mlx5_1: hidden" in site.srun("--gres=gpu:1", "vsysfs explain mlx5_1")
        assert site.daemon.status()["problems"] == []

        # Any other caller in such a namespace is refused, and `status` says so.
        other = site.sandbox.run(["unshare", "--pid", "--fork", VSYSFS, "status"], check=False)
        assert "not in the daemon's pid namespace" in other.stdout + other.stderr
        assert "a request was refused" in " ".join(site.daemon.status()["problems"])
