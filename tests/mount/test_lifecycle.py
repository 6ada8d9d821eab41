"""However a daemon ends, or fails to begin, it leaves nothing behind."""

import signal
import subprocess

import pytest

from tests.support.mounted import Mounted, processes, run_argv, write_policy
from tests.support.sandbox import UID, VSYSFS
from tests.support.wait import wait_for

both = pytest.mark.parametrize("user", [False, True], ids=["root", "user"])


def leftovers(sandbox):
    files = sandbox.sh(f"find /run/vsysfs /run/user/{UID}/vsysfs -mindepth 1 2>/dev/null || true").split()
    return [
        *(line for line in sandbox.mounts() if "fuse.vsysfs" in line),
        *processes(sandbox).values(),
        *(path for path in files if not path.rpartition("/")[2].startswith(("userns-", "lock"))),
    ]


@both
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_unmounts_even_a_view_in_use(sandbox, h100, user, number):
    view = Mounted(sandbox, "gpus: [0]", host=h100, user=user)
    busy = sandbox.popen(["sh", "-c", "echo; read x"], user=user, cwd=f"{view.inside}/sys", **PIPES)
    busy.stdout.readline()
    view.process.send_signal(number)
    assert (view.process.wait(30), view.process.stderr.read()) == (0, "")
    busy.communicate("\n")
    assert leftovers(sandbox) == []


PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


@pytest.mark.parametrize("command", ["mount", "run", "serve"])
def test_a_signal_at_any_stage_of_the_start_leaves_nothing(sandbox, h100, command):
    policy = write_policy(sandbox, "gpus: [0]")
    words = {"mount": [policy, "/run/view"], "run": [policy, "--", "sleep", "60"], "serve": []}[command]
    stages = {
        "the runtime folder": lambda: any(sandbox.path("/run/vsysfs").rglob("*.sock")),
        "the keeper": lambda: "vsysfs.keeper" in str(processes(sandbox)),
        "the worker": lambda: "launch.worker" in str(processes(sandbox)),
    }
    for stage, reached in stages.items():
        process = sandbox.popen([VSYSFS, command, "--host", h100, *words], **PIPES)
        wait_for(reached, stage)
        process.terminate()
        assert "Traceback" not in process.communicate(timeout=30)[1]
        assert leftovers(sandbox) == [], stage


def test_a_job_that_looks_for_its_own_command_line_finds_only_itself(sandbox):
    script = "pgrep -f one-of-a-kin[d]; echo $$ # one-of-a-kind"
    found, own = sandbox.run([*run_argv(sandbox, "gpus: all"), "sh", "-c", script]).stdout.split()
    assert found == own


@both
def test_run_becomes_its_command(sandbox, user):
    script = "trap 'cat /sys/class/net/lo/type; exit 9' USR1; echo; while :; do sleep 0.05; done"
    for number, output, code in ((signal.SIGUSR1, "772\n", 9), (signal.SIGTERM, "", -signal.SIGTERM)):
        process = sandbox.popen([*run_argv(sandbox, "gpus: all"), "sh", "-c", script], user=user, **PIPES)
        process.stdout.readline()
        process.send_signal(number)
        assert (*process.communicate(timeout=30), process.returncode) == (output, "", code)
        wait_for(lambda: not leftovers(sandbox), lambda: leftovers(sandbox))


@pytest.mark.parametrize("whom", ["0", "$(pgrep -U $USER)"], ids=["process-group", "every-process"])
def test_a_signal_to_the_whole_job_reaches_the_command_once_and_spares_the_view(sandbox, h100, whom):
    script = f"""
        trap 'echo usr1' USR1; trap '' TERM HUP INT
        for signal in TERM HUP INT USR1; do kill -s $signal {whom} 2>&-; done
        vsysfs status --runtime-dir $XDG_RUNTIME_DIR/vsysfs/vsysfs-run-* >/dev/null; ls /sys/class/infiniband
    """
    argv = [*run_argv(sandbox, "rdma: [mlx5_3]", host=h100), "sh", "-c", script]
    result = sandbox.run(argv, user=True, start_new_session=True)
    assert (result.stdout, result.stderr) == ("usr1\nmlx5_3\n", "")


@both
def test_run_works_under_a_parent_that_ignores_sigchld_and_passes_that_on(sandbox, h100, user):
    show = ["grep", "SigIgn", "/proc/self/status"]
    ignoring = ["env", "--ignore-signal=CHLD"]
    in_view = sandbox.run([*ignoring, *run_argv(sandbox, "gpus: [0]", host=h100), *show], user=user)
    assert (in_view.stdout, in_view.stderr) == (sandbox.run([*ignoring, *show]).stdout, "")
    assert leftovers(sandbox) == []


def test_the_daemon_is_no_child_of_the_command_and_holds_none_of_its_files(sandbox, h100):
    script = "read children </proc/$$/task/$$/children; echo children: $children; exec 7>&- >&-; read _"
    argv = [
        "sh",
        "-c",
        'exec "$@" 7>&1',
        "sh",
        *run_argv(sandbox, "gpus: [0]", host=h100),
        "sh",
        "-c",
        script,
    ]
    job = sandbox.popen(argv, **PIPES)
    assert job.stdout.read() == "children:\n"
    assert job.poll() is None


def test_where_run_is_the_first_process_its_command_adopts_the_daemon(sandbox, h100):
    script = "ls /sys/class/infiniband; echo $$; pgrep --count --parent 1 --full 'vsysfs[.]keeper'; exit 5"
    argv = [*run_argv(sandbox, "rdma: [mlx5_3]", host=h100), "sh", "-c", script]
    result = sandbox.run(["unshare", "--pid", "--fork", "--mount-proc", *argv], check=False)
    assert (result.stdout, result.stderr, result.returncode) == ("mlx5_3\n1\n1\n", "", 5)


@both
def test_what_the_command_leaves_running_keeps_its_view(sandbox, h100, user):
    folder = f"/run/user/{UID}"
    child = f"until [ -e {folder}/go ]; do sleep 0.05; done; ls /sys/class/infiniband >{folder}/seen 2>&1"
    argv = [*run_argv(sandbox, "rdma: [mlx5_3]", host=h100), "sh", "-c", f"({child}) >&- 2>&- & exit 7"]
    result = sandbox.run(argv, user=user, check=False)
    assert (result.returncode, result.stderr) == (7, "")
    sandbox.sh(f": >{folder}/go")
    wait_for(lambda: not leftovers(sandbox), lambda: leftovers(sandbox))
    assert sandbox.path(f"{folder}/seen").read_text() == "mlx5_3\n"


def test_a_job_at_its_limit_of_processes_keeps_its_view(sandbox, h100):
    script = "echo; read x; cat /sys/class/infiniband/mlx5_3/ports/1/state"
    argv = [*run_argv(sandbox, "rdma: [mlx5_3]", host=h100), "sh", "-c", script]
    job = sandbox.popen(argv, user=True, **PIPES)
    job.stdout.readline()
    for pid in [pid for pid, words in processes(sandbox).items() if "from vsysfs." in words]:
        sandbox.sh(f"prlimit --pid {pid} --nproc=1:", user=True, check=False)  # a probe may have ended
    [folder] = sandbox.path(f"/run/user/{UID}/vsysfs").glob("vsysfs-run-*")
    options = ["--runtime-dir", f"/run/user/{UID}/vsysfs/{folder.name}"]
    for command in ("status", "restart"):  # each makes the keeper fork
        assert sandbox.run([VSYSFS, command, *options], user=True, check=False).returncode == 1
    assert (job.communicate("\n", timeout=30)[0], job.returncode) == ("4: ACTIVE\n", 0)


def test_serve_lives_as_long_as_its_command(sandbox):
    result = sandbox.run([VSYSFS, "serve", "--", "sh", "-c", f"{VSYSFS} status; exit 3"], check=False)
    assert (result.returncode, result.stdout.split(":")[0]) == (3, "healthy")
    assert leftovers(sandbox) == []


def test_a_view_that_was_killed_does_not_block_the_next(sandbox, h100):
    first = Mounted(sandbox, "gpus: [0]", host=h100)
    first.process.kill()
    wait_for(lambda: not processes(sandbox), "the worker to follow its keeper")
    with Mounted(sandbox, "rdma: [mlx5_4]", host=h100, inside=first.inside) as second:
        assert sandbox.sh(f"ls {second.inside}/sys/class/infiniband") == "mlx5_4\n"
    assert not [line for line in sandbox.mounts() if "fuse.vsysfs" in line]


def test_an_unmount_from_outside_ends_the_daemon(sandbox, h100):
    view = Mounted(sandbox, "gpus: [0]", host=h100)
    sandbox.sh(f"umount -l {view.inside}")
    assert view.process.wait(30) == 0
    assert leftovers(sandbox) == []


@pytest.mark.parametrize(
    ("set_up", "words", "user", "code", "message"),
    [
        ("rm /dev/fuse", ["mount", "/run/view"], False, 1, "modprobe fuse"),
        ("rm /dev/fuse", ["run", "--", "true"], False, 1, "--device /dev/fuse"),
        ("chmod 600 /dev/fuse", ["run", "--", "true"], True, 1, "chmod 666 /dev/fuse"),
        ("mkdir /run/view", ["mount", "/run/view"], True, 1, "use a folder of your own"),
        ("mkdir -p /run/view/kept", ["mount", "/run/view"], False, 2, "is not empty"),
        ("touch /run/view", ["mount", "/run/view"], False, 2, "not a folder"),
        ("", ["mount", "/run/view", "--view", "w"], False, 2, "'w'"),
        ("", ["run", "--", "no-such-command"], False, 127, "command not found"),
        ("", ["run", "--", "/etc/passwd"], False, 126, "cannot be run"),
        ("", ["run", "--runtime-dir", "/dev/shm", "--", "true"], False, 1, "shared by all users"),
    ],
)
def test_a_failed_start_says_why_in_one_line(sandbox, h100, set_up, words, user, code, message):
    sandbox.sh(set_up)
    argv = [VSYSFS, words[0], write_policy(sandbox, "gpus: [0]"), "--host", h100, *words[1:]]
    result = sandbox.run(argv, user=user, check=False)
    [line] = result.stderr.splitlines()
    assert message in line
    assert result.returncode == code
    assert leftovers(sandbox) == []
