"""Jobs with no change to their scripts, under real Slurm with the plugin and `ConstrainDevices`."""

import contextlib
import json
import os
import signal
from collections import Counter

import pytest

from tests.batch.mpi import ONLY_SHARED_MEMORY, build_ring, check_ring
from tests.batch.site import DEVICES, GROUP, NEAREST, PLUGSTACK, slurm_site
from tests.batch.slurm import ON_ONE_RELEASE, RELEASES
from tests.engines.machine import lab_program
from tests.support.cri_views import LOOK, Seen, view_of
from tests.support.needs import SYSTEM_PATH
from tests.support.nvidia import inventory_of, small_host
from tests.support.sandbox import USER
from tests.support.wait import wait_for
from vsysfs.host.sim import description as d

#: The adapter nearest to each GPU, by the GPU's minor.
NEAR = {0: 4, 1: 0, 2: 5, 3: 1, 4: 6, 5: 2, 6: 7, 7: 3}
BRIEF = "echo $(ls /sys/class/infiniband) /dev/nvidia[0-9] $CUDA_VISIBLE_DEVICES"


def with_nearest(*minors):
    return view_of(minors, [NEAR[minor] for minor in minors])


@pytest.fixture(scope="module", params=RELEASES)
def cluster(request, tmp_path_factory, h100, h100_inventory):
    tmp_path_factory.getbasetemp().chmod(0o755)
    with slurm_site(
        tmp_path_factory.mktemp("slurm"), h100, h100_inventory, constrain=True, release=request.param
    ) as site:
        yield site


@pytest.fixture
def site(cluster):
    yield cluster
    cluster.wait_until_idle()
    if cluster.daemon.policy_file.read_text() != NEAREST:
        cluster.daemon.reload(NEAREST)


@pytest.fixture(scope="module")
def image(cluster):
    return cluster.make_image()


def test_srun(site):
    assert site.seen("--gres=gpu:2") == with_nearest(0, 1)


def test_a_batch_script_and_its_steps(site):
    script = f"{BRIEF}; srun --gres=gpu:1 sh -c '{BRIEF}'; srun --gres=none sh -c 'echo /dev/nvidia[0-9]'"
    assert site.sbatch("--gres=gpu:2", script).splitlines() == [
        "mlx5_0 mlx5_4 /dev/nvidia0 /dev/nvidia1 0,1",
        "mlx5_4 /dev/nvidia0 0",
        "/dev/nvidia[0-9]",
    ]


def test_the_shell_of_salloc(site):
    shell = ["srun", "--interactive", "--preserve-env", "sh", "-c", LOOK]  # as salloc starts it, less --pty
    assert Seen.parse(site.run("salloc", "--gres=gpu:3", *shell).stdout) == with_nearest(0, 1, 2)


def test_each_job_of_an_array(site):
    both_run = "touch array.$SLURM_ARRAY_TASK_ID; until [ -e array.0 -a -e array.1 ]; do sleep 0.1; done"
    assert sorted(site.sbatch("--array=0-1 --gres=gpu:1", f"{both_run}; {BRIEF}").splitlines()) == [
        "mlx5_0 /dev/nvidia1 0",
        "mlx5_4 /dev/nvidia0 0",
    ]


def test_two_jobs_at_once_and_their_status(site):
    with site.shell("--gres=gpu:1") as first, site.shell("--gres=gpu:2") as second:
        assert [Seen.parse(ask(LOOK)) for ask in (first, second)] == [with_nearest(0), with_nearest(1, 2)]
        job = second("echo $SLURM_JOB_ID").strip()
        assert site.daemon.views()[f"{job}.0"]["name"] == f"Slurm job {job}, step 0"
        assert f"Slurm job {job}, step 0" in " ".join(site.daemon.cli("status").stdout.split())
        assert (
            "hidden"
            in site.daemon.cli("explain", "--container", f"{job}.0", "/sys/class/infiniband/mlx5_4").stdout
        )
    wait_for(lambda: not site.daemon.views(), "the views to go")


@ON_ONE_RELEASE
def test_a_user_is_told_of_their_own_step_alone_and_root_of_a_job(site):
    with site.shell("--gres=gpu:1") as other, site.shell("--gres=gpu:1") as own:
        others_job, job = (step("echo $SLURM_JOB_ID").strip() for step in (other, own))
        own(f"export SLURM_JOB_ID={others_job}")
        [view] = json.loads(own("vsysfs status --json"))["views"]
        assert (view["id"], view["adapters"]) == (f"{job}.0", ["mlx5_0"])
        explained = json.loads(own("unshare --map-root-user --mount vsysfs explain mlx5_4 --json"))
        assert "not among the nearest" in explained["reason"]

        outside = site.run("vsysfs", "status", env={"SLURM_JOB_ID": job}, check=False)
        assert (outside.returncode, outside.stdout) == (1, "")
        assert "in no Slurm step" in outside.stderr

        [view] = json.loads(site.daemon.cli("status", "--job", job, "--json").stdout)["views"]
        assert view["id"] == f"{job}.0"
        assert "mlx5_4: hidden" in site.daemon.cli("explain", "mlx5_4", "--container", job).stdout
    wait_for(lambda: not site.daemon.views(), "the views to go")
    assert "the daemon's log" in site.daemon.cli("status", "--job", job, check=False).stderr
    logged = next(line for line in site.daemon.log.splitlines() if f"Slurm job {job}," in line)
    assert "mlx5_4" in logged and "not among the nearest" in logged


@ON_ONE_RELEASE
def test_a_user_asks_about_a_very_deep_path(site):
    path = "/sys/class/infiniband/mlx5_7" + "/a" * 1500
    assert json.loads(site.srun("--gres=gpu:1", f"vsysfs explain {path} --json"))["state"] == "hidden"


@ON_ONE_RELEASE
def test_the_socket_for_jobs_takes_no_other_request(site):
    ask = (
        "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect('\\0vsysfs-jobs');"
        "s.sendall(sys.argv[1].encode()); s.shutdown(socket.SHUT_WR); print(s.recv(999).decode())"
    )
    paths = [json.dumps({"op": "explain", "path": p}) for p in (1, "/sys", "sys/../etc", "sys" + "/a" * 1500)]
    for request in ('{"op": "detach", "names": []}', *paths, "[" * 5000, ""):
        assert "error" in json.loads(site.run("srun", "python3", "-Sc", ask, request).stdout)
    assert "Traceback" not in site.daemon.log


@ON_ONE_RELEASE
def test_a_step_that_starts_in_a_covered_folder_has_the_view_there(site):
    assert site.srun("--gres=gpu:1", "echo nvidia[0-9]", cwd="/dev") == "nvidia0\n"
    assert site.srun("--gres=gpu:1", "echo infiniband/*", cwd="/sys/class") == "infiniband/mlx5_4\n"


def test_tasks_with_a_gpu_each_share_one_view(site):
    may_open = "for n in /dev/nvidia[0-9]; do [ -r $n ] && echo $n; done"
    script = f"echo $SLURM_PROCID $({BRIEF}) $({may_open}) $(readlink /proc/self/ns/mnt)"
    first, second = (
        line.rsplit(" ", 1) for line in sorted(site.srun("-n2 --gpus-per-task=1", script).splitlines())
    )
    assert first[0] == "0 mlx5_0 mlx5_4 /dev/nvidia0 /dev/nvidia1 0 /dev/nvidia0"
    assert second[0] == "1 mlx5_0 mlx5_4 /dev/nvidia0 /dev/nvidia1 0 /dev/nvidia1"
    assert first[1] == second[1]


def test_a_user_who_names_a_job_is_told_how_to_ask(site):
    for command in ("status --job 1", "explain mlx5_1 --container 1"):
        result = site.run("vsysfs", *command.split(), check=False)
        assert result.returncode == 1 and "srun --jobid ID --overlap" in result.stderr


def test_the_view_outlives_the_first_task(site):
    script = """
        [ $SLURM_PROCID = 0 ] && echo $$ >first && exit
        until [ -s first ] && ! [ -e /proc/$(cat first) ]; do sleep 0.05; done
        cat /sys/class/infiniband/*/ports/1/state
    """
    assert site.srun("-n2 --gres=gpu:1", script) == "4: ACTIVE\n"


def test_with_no_rule_or_no_gpu_a_step_keeps_every_adapter(site, h100_inventory):
    every = {adapter.name for adapter in h100_inventory.adapters}
    assert site.seen("")[:2] == (set(), every)
    site.daemon.reload("version: 1")
    assert site.seen("--gres=gpu:1")[:2] == (view_of([0]).gpus, every)


@ON_ONE_RELEASE  # the lab's newest has no PMIx
def test_open_mpi_between_ranks(site):
    ring = build_ring(site.sandbox.folder)
    check_ring(site.run("srun", "-Q", "--mpi=pmix", "-n2", "--gpus-per-task=1", ring, env=ONLY_SHARED_MEMORY))


def test_there_is_no_user_namespace(site):
    script = f"touch file; chgrp {GROUP} file; stat -c %G file; stat -c %U /etc"
    assert site.srun("--gres=gpu:1", script) == f"{GROUP}\nroot\n"


def test_match_asks_slurm_and_not_the_environment(site):
    site.daemon.reload(
        f"""views:
        - {{name: other, match: {{user: root}}, rdma: none}}
        - {{name: debug, match: {{partition: deb*, user: {USER}}}, rdma: [mlx5_1]}}
        - {{name: paid, match: {{account: paid}}, rdma: [mlx5_2]}}
        - {{name: rest, match: {{}}, rdma: [mlx5_3]}}
        """
    )
    assert site.seen("--partition=debug").adapters == {"mlx5_1"}
    assert site.seen("--account=paid").adapters == {"mlx5_2"}
    lies = "SLURM_JOB_PARTITION=debug SLURM_JOB_ACCOUNT=paid SLURM_JOB_USER=root USER=root"
    assert (
        site.run("salloc", "env", *lies.split(), "srun", "ls", "/sys/class/infiniband").stdout == "mlx5_3\n"
    )


def test_a_user_opts_out_by_a_comment_and_forges_nothing_with_it(site):
    site.daemon.reload(
        """views:
        - {name: debug, match: {partition: debug}, rdma: [mlx5_1]}
        - {name: high, match: {qos: high}, rdma: [mlx5_2]}
        - {name: free, match: {comment: novsysfs}, skip: true}
        - {name: rest, match: {}, rdma: [mlx5_3]}
        """
    )
    assert "vsysfs" not in site.srun("--comment=novsysfs", "grep ' /sys' /proc/self/mountinfo")
    assert site.seen("--comment=a|debug|b|high").adapters == site.seen("").adapters == {"mlx5_3"}


def test_a_policy_that_narrows_renumbers_each_task(site):
    site.daemon.reload("views: [{name: job, match: {}, gpus: {exclude: [nvidia1]}, rdma: nearest}]")
    result = site.run("srun", "-Q", "--gres=gpu:3", "sh", "-c", BRIEF)
    assert result.stdout == "mlx5_4 mlx5_5 /dev/nvidia0 /dev/nvidia2 0,1\n"
    assert "vsysfs: warning: CUDA_VISIBLE_DEVICES=" in result.stderr
    assert "the view lacks GPU 0" in result.stderr


def test_a_step_may_be_skipped_or_refused(site):
    site.daemon.reload("{unmatched: refuse, views: [{name: free, match: {partition: debug}, skip: true}]}")
    assert "vsysfs" not in site.srun("--partition=debug", "grep ' /sys' /proc/self/mountinfo")
    refused = site.run("srun", "-n2", "echo", "started", check=False)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert refused.stderr.count("vsysfs: this step cannot start:") == 1
    assert "`unmatched` is refuse" in refused.stderr


@ON_ONE_RELEASE
def test_run_inside_a_step(site):
    site.daemon.reload("version: 1")
    policy = site.sandbox.folder / "inner.yaml"
    policy.write_text("views: [{name: job, gpus: {from: slurm}, rdma: nearest}]")
    seen = site.srun("--gres=gpu:2", f"vsysfs run {policy} -- sh -c '{BRIEF}'")
    assert seen == "mlx5_0 mlx5_4 /dev/nvidia0 /dev/nvidia1 0,1\n"


@pytest.mark.parametrize(
    ("user", "option"), [(False, "--contain"), (True, "--contain"), (True, "--fakeroot")]
)
@ON_ONE_RELEASE
def test_apptainer(site, image, user, option):
    apptainer = lab_program("apptainer", "bin/apptainer")
    options = [option, *([] if user else ["--no-privs"]), "--bind", "/dev/infiniband"]
    argv = ["srun", "-Q", "--gres=gpu:1", apptainer, "exec", *options, image, "sh", "-c", LOOK]
    result = site.run(*argv, user=user, env={"PATH": f"{apptainer.parent}:{SYSTEM_PATH}"})
    nodes = with_nearest(0).rdma_nodes | (set() if user else {"umad9", "issm9"})
    assert Seen.parse(result.stdout) == with_nearest(0)._replace(rdma_nodes=nodes)
    assert "/sys" not in result.stderr


@ON_ONE_RELEASE
def test_singularityce_as_root(site, image):
    singularity = lab_program("singularityce", "bin/singularity")
    argv = ["srun", "-Q", "--gres=gpu:1", singularity, "exec", "--no-privs", image, "sh", "-c", LOOK]
    result = site.run(*argv, user=False, env={"PATH": f"{singularity.parent}:{SYSTEM_PATH}"})
    assert Seen.parse(result.stdout)[:2] == with_nearest(0)[:2]


@ON_ONE_RELEASE
def test_charliecloud(site, image):
    ch_run = lab_program("charliecloud", "bin/ch-run")
    libraries = {"LD_LIBRARY_PATH": str(next(ch_run.parents[1].glob("lib/*-linux-*")))}
    result = site.run(
        "srun", "--gres=gpu:1", ch_run, "--no-passwd", image, "--", "/bin/sh", "-c", LOOK, env=libraries
    )
    assert Seen.parse(result.stdout) == with_nearest(0)


@ON_ONE_RELEASE
def test_an_imitation_of_enroot(site, image):
    """enroot, and so pyxis, bind /sys and /dev recursively in a user namespace."""
    binds = (
        f"for f in sys dev proc; do mount --rbind /$f {image}/$f; done; chroot {image} /bin/sh -c '{LOOK}'"
    )
    result = site.run("srun", "--gres=gpu:1", "unshare", "--map-root-user", "--mount", "sh", "-ec", binds)
    assert Seen.parse(result.stdout) == with_nearest(0)


def test_a_huge_environment_neither_costs_the_view_nor_is_cut(site):
    """Whole, the variables of these 64 tasks would be more than the daemon reads."""
    env = {f"NAME{n}_VISIBLE_DEVICES": "0" * 100_000 for n in range(11)} | {"APPTAINER_MOUNT": "m" * 5000}
    script = "cd /sys/class/infiniband; echo * ${#APPTAINER_MOUNT}"
    result = site.run("srun", "-Q", "-n64", "--overcommit", "--gres=gpu:1", "sh", "-c", script, env=env)
    assert result.stdout == "mlx5_4 5000\n" * 64
    assert result.stderr.count("APPTAINER_MOUNT is too long") == 1


def test_a_signal_to_the_step_leaves_its_view(site):
    with site.shell("--gres=gpu:1") as ask:
        step = ask("trap 'got=1' USR1 TERM; echo $SLURM_JOB_ID.0").strip()
        for name in ("USR1", "TERM"):
            site.run("scancel", f"--signal={name}", step)
            wait_for(lambda: ask("echo $got; got=") == "1\n", "the signal")
        assert Seen.parse(ask(LOOK)) == with_nearest(0)


@ON_ONE_RELEASE
def test_a_job_reads_on_through_a_crash_and_an_upgrade(site):
    read = "cat /sys/class/infiniband/*/ports/1/state"
    with site.shell("--gres=gpu:1") as ask:
        site.sandbox.kill(site.daemon.status()["pid"], signal.SIGKILL)
        assert ask(read) == "4: ACTIVE\n"
        site.install()
        site.daemon.cli("restart")
        assert (ask(read), Seen.parse(ask(LOOK))) == ("4: ACTIVE\n", with_nearest(0))
        assert site.daemon.status()["problems"] == []


@ON_ONE_RELEASE
def test_a_daemon_that_was_killed_gives_a_step_its_view_back(site):
    with site.shell("--gres=gpu:1") as ask:
        site.sandbox.kill(site.daemon.status()["keeper_pid"], signal.SIGKILL)
        site.daemon.process.wait(30)
        site.start_daemon(NEAREST)
        assert Seen.parse(ask(LOOK)) == with_nearest(0)


def leftovers(site):
    """Counts what a step could leave: views, processes, descriptors, saved state, mounts and cgroups."""
    status = site.daemon.status()
    script = f"""
        cat /proc/[0-9]*/comm 2>/dev/null | grep -o -e vsysfs-step -e slurmstepd || true
        for pid in {status["pid"]} {status["keeper_pid"]}; do
            ls -l /proc/$pid/fd | grep -o -e pidfd -e memfd | sed "s/$/ of $pid/"
        done
        find /run/vsysfs /run/cgroup/devices -path '*/views/*' -o -name 'job_*'
        cut -d' ' -f5 /proc/self/mountinfo
    """
    views = [view["id"] for view in status["views"]]
    return Counter([*views, *status["problems"], *site.sandbox.sh(script).splitlines()])


@pytest.mark.parametrize("steps", [10, pytest.param(200, marks=pytest.mark.on_request)])
def test_steps_leave_nothing_behind(site, steps):
    wait_for(lambda: not leftovers(site).keys() & {"vsysfs-step", "slurmstepd"}, "earlier steps to end")
    before = leftovers(site)
    step = "srun -Q -n2 --gres=gpu:1 ls /sys/class/infiniband"
    script = f"for n in $(seq {steps}); do {step}; done; srun -Q absent; srun -Q sh -c 'kill -9 $$'"
    script += "; srun -Q --output=/absent/file true; true"  # whose tasks are never forked
    result = site.run("salloc", "-n2", "--gres=gpu:1", "sh", "-c", script, timeout=280)
    assert result.stdout == "mlx5_4\n" * 2 * steps
    # The first count may have caught a notifier's descriptors, which are soon gone.
    wait_for(lambda: leftovers(site) <= before, lambda: f"the end of {leftovers(site) - before}")


def test_jobs_with_mig_slices_get_the_gpu_of_those(tmp_path, tmp_path_factory):
    """Slurm's 0 to 2 are slices of the first GPU, whose minor is 1, and its 3 is the second GPU."""
    tmp_path_factory.getbasetemp().chmod(0o755)
    host = small_host(tmp_path, d.Gpu(slices=3), d.Gpu(), d.Gpu(), cores=1)
    caps = [f"/dev/nvidia-caps/nvidia-cap{minor}" for minor in (147, 156, 165)]

    def make_caps(sandbox):
        for cap in caps:
            sandbox.make_node(cap, os.makedev(236, int(cap[-3:])))

    gres = [*(f"/dev/nvidia1,{cap}" for cap in caps), "/dev/nvidia0", "/dev/nvidia2"]
    report = (
        "echo $SLURM_STEP_GPUS /dev/nvidia[0-9] $(for c in /dev/nvidia-caps/*; do [ -r $c ] && echo $c; done)"
    )
    with (
        slurm_site(
            tmp_path, host, inventory_of(host), constrain=True, gpu_nodes=gres, prepare=make_caps
        ) as site,
        site.shell("--gres=gpu:1") as first,
        site.shell("--gres=gpu:2") as second,
    ):
        assert first(report).split() == ["0", "/dev/nvidia1", caps[0]]
        assert second(report).split() == ["1,2", "/dev/nvidia1", *caps[1:]]
        assert site.srun("--gres=gpu:1", report) == "3 /dev/nvidia0\n"


@contextlib.contextmanager
def other_plugin(site, call, body, *, first, more=""):
    """Adds a plugin that runs some C in one of Slurm's calls, before or after ours."""
    major, minor, _ = site.run("sinfo", "--version").stdout.split()[1].split(".")
    source = f"""
        #define _GNU_SOURCE
        #include <sched.h>
        #include <unistd.h>
        const char plugin_name[] = "other", plugin_type[] = "spank";
        const unsigned plugin_version = {int(major)} << 16 | {int(minor)} << 8;
        int slurm_spank_{call}(void) {{ {body}; return 0; }}
        {more}
    """
    site.sandbox.run(["cc", "-shared", "-fPIC", "-o", "/run/other.so", "-x", "c", "-"], input=source)
    plugstack, other = site.sandbox.path(PLUGSTACK), "required /run/other.so\n"
    ours = plugstack.read_text()
    try:
        plugstack.write_text(other + ours if first else ours + other)
        yield
    finally:
        site.wait_until_idle()
        plugstack.write_text(ours)
        site.sandbox.sh("rm /run/other.so")


@pytest.mark.parametrize(
    ("call", "flags", "right_order"),
    [
        pytest.param("task_init", "CLONE_NEWUSER | CLONE_NEWNS", False, id="as pyxis"),
        pytest.param("task_init_privileged", "CLONE_NEWNS", True, id="as for a private tmp"),
    ],
)
def test_a_plugin_that_takes_the_tasks_elsewhere_is_named_and_stops_no_job(site, call, flags, right_order):
    with other_plugin(site, call, f"unshare({flags})", first=not right_order):
        assert "list vsysfs before pyxis" in site.run("srun", "--gres=gpu:1", "true").stderr
    with other_plugin(site, call, f"unshare({flags})", first=right_order):
        assert site.seen("--gres=gpu:1") == with_nearest(0)


def test_a_step_with_pyxiss_option_for_a_named_container_has_the_devices_of_its_job(site):
    option = """struct { char *name, *argument, *usage; int has_argument, value; void *callback; }
                spank_options[2] = {{"container-name", "NAME", "", 1}};"""
    with other_plugin(site, "init", "", first=False, more=option), site.job("--gres=gpu:2") as job:
        step = f"{job} --gres=gpu:1 --export=PATH"
        assert site.srun(step, DEVICES) == "mlx5_4 /dev/nvidia0\n"
        assert site.srun(f"{step} --container-name=a", DEVICES) == "mlx5_0 mlx5_4 /dev/nvidia0\n"


@ON_ONE_RELEASE
def test_a_step_whose_daemon_dies_as_it_starts_gets_its_view_back(site):
    """The view is mounted before the tasks report, so they cannot simply start without it."""

    def kill_the_daemon():
        [step] = wait_for(site.daemon.views, "the view")
        wait_for(lambda: f"Slurm job {step.partition('.')[0]}, step 0" in site.daemon.log, "its mounts")
        site.sandbox.kill(site.daemon.status()["keeper_pid"], signal.SIGKILL)
        site.daemon.process.wait(30)
        site.sandbox.sh("touch /run/go")

    wait_for(lambda: not site.daemon.views(), "earlier views to go")
    with (
        other_plugin(site, "task_init", 'while (access("/run/go", F_OK)) usleep(10000)', first=True),
        site.shell("--gres=gpu:1", kill_the_daemon) as ask,
    ):
        site.start_daemon(NEAREST)
        assert Seen.parse(ask(LOOK)) == with_nearest(0)
