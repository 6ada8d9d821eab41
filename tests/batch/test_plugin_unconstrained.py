"""The plugin on a node without `ConstrainDevices`: Slurm's numbers, containers in steps, and failures."""

import pytest

from tests.batch.site import HOME, NEAREST, slurm_site
from tests.batch.slurm import ON_ONE_RELEASE, RELEASES
from tests.engines.machine import lab_program
from tests.support.cri_views import LOOK, Seen, view_of
from tests.support.needs import SYSTEM_PATH, need_tool
from tests.support.nvidia import load_driver
from tests.support.sandbox import VSYSFS
from tests.support.wait import wait_for
from vsysfs.engines.slurm import OWN_STACK, PLUGIN

BRIEF = "echo $(ls /sys/class/infiniband) /dev/nvidia[0-9] $CUDA_VISIBLE_DEVICES"
GPU_2 = view_of([5], [2])


@pytest.fixture(scope="module", params=RELEASES)
def cluster(request, tmp_path_factory, h100, h100_inventory):
    """Another job holds GPUs 0 and 1."""
    tmp_path_factory.getbasetemp().chmod(0o755)
    with slurm_site(
        tmp_path_factory.mktemp("slurm"), h100, h100_inventory, constrain=False, release=request.param
    ) as site:
        site.sandbox.run(["salloc", "--no-shell", "--gres=gpu:2"])
        yield site


@pytest.fixture
def site(cluster):
    yield cluster
    cluster.wait_until_idle()


@pytest.fixture(scope="module")
def image(cluster):
    return cluster.make_image()


def test_each_task_gets_its_own_numbers(site):
    assert sorted(site.srun("-n2 --gpus-per-task=1", BRIEF).splitlines()) == [
        f"mlx5_2 mlx5_3 /dev/nvidia5 /dev/nvidia7 {number}" for number in (0, 1)
    ]


def test_a_step_has_its_own_gpus_and_not_those_that_it_inherits(site):
    nodes = "echo /dev/nvidia[0-9] $CUDA_VISIBLE_DEVICES"
    script = f"{nodes}; for gres in gpu:1 none; do srun --gres=$gres sh -c '{nodes}'; done"
    output = site.sbatch("--gres=gpu:2", script, env={"SLURM_STEP_GPUS": "7"})
    assert output.splitlines() == ["/dev/nvidia5 /dev/nvidia7 0,1", "/dev/nvidia5 0", "/dev/nvidia[0-9]"]
    inherited = {"SLURM_STEP_GPUS": "7", "SLURM_JOB_GPUS": "6", "SLURM_GPUS_ON_NODE": "8"}
    assert site.srun("", nodes, env=inherited) == "/dev/nvidia[0-9]\n"


@ON_ONE_RELEASE
def test_the_manuals_task_prolog(site):
    options, show = f"--gres=gpu:1 --task-prolog={site.task_prolog()}", "echo $NCCL_IB_HCA $UCX_NET_DEVICES"
    assert site.srun(options, show) == "=mlx5_2:1 mlx5_2:1\n"
    assert site.srun(options, show, env={"NCCL_IB_HCA": "mlx5"}) == "mlx5 mlx5_2:1\n"
    assert site.srun(options, show, env={"PATH": SYSTEM_PATH}) == "\n"  # as with the package removed


def test_adapters_that_a_variable_names(site):
    named = {"NCCL_IB_HCA": "=mlx5_7"}
    assert site.seen("--gres=gpu:1", env=named) == view_of([5], [2, 7])
    site.daemon.reload("views: [{name: job, match: {}, rdma: {nearest: 1, exclude: [mlx5_7]}}]")
    try:
        [warning] = site.run("srun", "-Q", "-n2", "--gres=gpu:1", "true", env=named).stderr.splitlines()
        assert "vsysfs: warning: NCCL_IB_HCA='=mlx5_7' selects only adapters that the view lacks" in warning
    finally:
        site.daemon.reload(NEAREST)


def test_a_step_with_no_allocation_has_its_view_and_its_working_folder(site):
    """The controller knows no such job, so it has nothing that a `match` or a named container asks for."""
    node = site.run("sinfo", "--noheader", "--format=%N").stdout.strip()
    srun = ["srun", "--no-allocate", f"--nodelist={node}", "sh", "-c", "pwd -P; ls /sys/class/infiniband"]
    site.daemon.reload("views: [{name: off, match: {comment: a, partition: b}, skip: true}]")
    try:
        for env in ({}, {"PYXIS_CONTAINER_NAME": "a"}):
            assert site.run(*srun, user=False, env=env).stdout.startswith(f"{HOME}\nmlx5_0\n")
    finally:
        site.daemon.reload(NEAREST)


def test_a_machine_that_shares_plugstack_and_lacks_the_plugin_says_nothing(site):
    hidden = "mount -t tmpfs none /usr/local/lib; exec srun -Q true"
    assert site.run("unshare", "--mount", "sh", "-ec", hidden, user=False).stderr == ""


def test_a_mount_in_one_step_reaches_the_next_and_no_cover_reaches_the_node(site):
    before = site.sandbox.mounts()
    site.srun("--gres=gpu:1", "mkdir /run/data; mount -t tmpfs data /run/data; touch /run/data/x", user=False)
    assert site.srun("", "ls /run/data") == "x\n"
    assert [line.split()[4] for line in site.sandbox.mounts() if line not in before] == ["/run/data"]


@ON_ONE_RELEASE
def test_rootless_podman_in_a_later_job(site):
    need_tool("podman")
    podman = "podman --storage-driver=vfs --cgroup-manager=cgroupfs --events-backend=none unshare"
    for gpus, expected in ((1, GPU_2), (2, view_of([5, 7], [2, 3]))):
        result = site.run("srun", f"--gres=gpu:{gpus}", *podman.split(), "sh", "-c", LOOK)
        assert Seen.parse(result.stdout) == expected
        wait_for(lambda: not site.daemon.views(), "the view to go")


def test_a_container_may_mount_proc_although_gpus_are_hidden_there(site):
    load_driver(site.sandbox, site.host)
    try:
        script = (
            "ls /proc/driver/nvidia/gpus; unshare --map-root-user --pid --fork --mount-proc sh -c 'echo $$'"
        )
        assert site.srun("--gres=gpu:1", script) == "0000:44:00.0\n1\n"
    finally:
        site.sandbox.sh("umount /proc/driver /proc/devices")


def outcomes(site):
    """What a step says under each --on-error. The node must stay in service."""
    site.sandbox.sh(f"sed -i s/on-error=skip/on-error=fail/ {OWN_STACK}")
    site.run("sbatch", "--output=failed.out", "--wrap=echo started")
    site.wait_until_idle()
    site.sandbox.sh(f"sed -i s/on-error=fail/on-error=skip/ {OWN_STACK}")
    skipped = site.run(
        "srun", "-Q", "--gres=gpu:1", "sh", "-c", "echo /dev/nvidia[0-9] $CUDA_VISIBLE_DEVICES"
    )
    assert skipped.stdout.split() == [*(f"/dev/nvidia{minor}" for minor in range(8)), "2"]
    site.wait_until_idle()  # or the node may still be "completing"
    assert site.run("sinfo", "--noheader", "--partition=all", "--format=%T").stdout == "mixed\n"
    return site.sandbox.path(f"{HOME}/failed.out").read_text(), skipped.stderr


def check_outcomes(site, cause, doctor_says):
    failed, skipped = outcomes(site)
    assert f"vsysfs: this step cannot start: {cause}" in failed
    assert "started" not in failed
    assert f"vsysfs: this step starts with an unfiltered /sys: {cause}" in skipped
    assert f"unfiltered /sys: {cause}" in (site.sandbox.folder / "slurmd.log").read_text()
    assert doctor_says in site.sandbox.run([VSYSFS, "doctor", "--json"], check=False).stdout


def test_a_plugin_for_another_release_of_slurm(site):
    plugin = site.sandbox.path(PLUGIN)
    built = plugin.read_bytes()
    release = built.partition(b"stamped for Slurm 2")[2][:4].decode()
    plugin.with_name("other").write_bytes(built.replace(f"Slurm 2{release}".encode(), b"Slurm 21.08"))
    plugin.with_name("other").replace(plugin)
    check_outcomes(site, f"the plugin is stamped for Slurm 21.08, and this is 2{release}", "is for 21.08")
    site.install()
    assert site.seen("--gres=gpu:1") == GPU_2


@ON_ONE_RELEASE
def test_a_daemon_that_is_down(site):
    site.daemon.stop()
    try:
        check_outcomes(site, "no daemon answers in /run/vsysfs", "no daemon answers in /run/vsysfs")
    finally:
        site.start_daemon(NEAREST)


@ON_ONE_RELEASE
def test_apptainer_still_builds(site, image):
    apptainer = lab_program("apptainer", "bin/apptainer")
    recipe = site.sandbox.folder / "image.def"
    recipe.write_text(
        f"Bootstrap: localimage\nFrom: {image}\n%post\necho built in $(ls /sys/class/infiniband)\n"
    )
    argv = ["srun", "--gres=gpu:1", apptainer, "build", "--sandbox", "built", recipe]
    result = site.run(*argv, env={"PATH": f"{apptainer.parent}:{SYSTEM_PATH}"})
    assert "built in mlx5_2\n" in result.stdout
