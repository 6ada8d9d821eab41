"""A daemon touches only what it made, and only the views of its own runtime folder."""

import pytest

from tests.containers.rig import has_view
from tests.support.containers import vsysfs_hooks
from tests.support.daemon import Daemon
from tests.support.mounted import Mounted, run_argv
from tests.support.sandbox import VSYSFS

#: With the names that any release has used for its own.
USERS_FILES = (
    *("hosts/cluster.txt", "views/report.json", "views/1-2-3-4.json", "roster/staff", "skipped/empty"),
    *("policy.json", "problems.json", "values", "openers", "rank", "mount/kept", "vsysfs-run-old/notes"),
)


@pytest.mark.parametrize("command", ["run", "mount", "serve"])
def test_a_users_own_files_in_the_runtime_folder_stay(sandbox, h100, command):
    for path in USERS_FILES:
        content = "" if path.endswith("empty") else '{"mine": 1}'
        sandbox.sh(f"mkdir -p $(dirname /run/mine/{path}); cat >/run/mine/{path}", input=content)
    sandbox.sh("touch -d yesterday /run/mine/vsysfs-run-old")
    look = "cd /run/mine; find . -type f ! -name lock -exec cksum {} + | sort"
    before, options = sandbox.sh(look), ["--runtime-dir", "/run/mine"]

    if command == "run":
        argv = run_argv(sandbox, "gpus: [0]", host=h100, options=options)
        sandbox.run([*argv, "true"], env={"SLURM_STEP_ID": "0"})
    elif command == "mount":
        with Mounted(sandbox, "gpus: [0]", host=h100, options=options):
            pass
    else:
        assert Daemon(sandbox, host=h100, runtime_dir="/run/mine").stop() == 0

    assert sandbox.sh(look) == before


def test_a_users_file_with_a_sockets_name_is_named_and_stays(sandbox):
    sandbox.sh("mkdir /run/mine; echo mine >/run/mine/control.sock")
    result = sandbox.run([VSYSFS, "serve", "--runtime-dir", "/run/mine"], check=False)
    [line] = result.stderr.splitlines()
    assert "/run/mine/control.sock" in line
    assert sandbox.sh("cat /run/mine/control.sock") == "mine\n"


def test_run_in_a_stopped_daemons_folder_leaves_its_containers_to_the_next(node):
    daemon = node.serve()
    container = node.start(2)
    daemon.stop()

    argv = run_argv(node.sandbox, "gpus: [0]", host=node.host, options=["--runtime-dir", daemon.runtime_dir])
    node.sandbox.run([*argv, "true"])

    assert set(node.serve().views()) == {container.id}
    assert node.has_its_view(container, 2)


def test_the_dead_views_of_another_runtime_folder_are_left_alone(node):
    other = node.serve(runtime_dir="/run/other")
    node.runtime.hooks = vsysfs_hooks(runtime_dir="/run/other")
    container = node.start(2)
    other.stop()

    daemon = node.serve()
    assert daemon.status()["problems"] == []
    for _ in ("with a daemon", "and without"):
        assert daemon.cli("detach", "--all").stdout == "no container has a view from /run/vsysfs\n"
        daemon.stop()

    node.serve(runtime_dir="/run/other")
    assert node.has_its_view(container, 2)


@pytest.mark.parametrize("state", ["running", "stopped"])
def test_detach_says_what_it_did_and_lasts_in_a_folder_with_no_free_inode(node, state):
    node.sandbox.sh("mkdir /run/vsysfs; mount -t tmpfs -o nr_inodes=64,mode=700 small /run/vsysfs")
    daemon = node.serve()
    container = node.start(2)
    if state == "stopped":
        daemon.stop()
    node.sandbox.sh("cd /run/vsysfs; for n in $(seq 64); do touch filler$n || break; done")

    assert daemon.cli("detach", "--all").stdout == f"container {container.id}: detached\n"

    assert not has_view(container)
    daemon.stop()
    node.sandbox.sh("rm /run/vsysfs/filler*")
    assert [one["id"] for one in node.serve().status()["detached"]] == [container.id]
    assert not has_view(container)
