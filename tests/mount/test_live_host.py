"""`vsysfs run` on this machine's own /sys."""

import subprocess
import sys

import pytest

from tests.support.mounted import run_argv
from tests.support.needs import need, need_tool

both = pytest.mark.parametrize("user", [False, True], ids=["root", "user"])

UNCHANGED = """
    id -u; lsblk -o NAME,MAJ:MIN,SIZE,TYPE; lscpu | grep -v MHz; nproc; ls /sys /sys/class/net
    cat /proc/self/cgroup /sys/fs/cgroup/cgroup.controllers
    stat -f -c %T /sys /sys/fs/cgroup /sys/devices/system
    cat /sys/kernel/mm/transparent_hugepage/enabled /sys/class/net/lo/mtu; umask; ulimit -n; pwd
    ls /proc/self/fd; grep -E 'Sig(Blk|Ign)' /proc/self/status
"""


@both
def test_what_names_no_device_is_as_outside(sandbox, user):
    outside = sandbox.run(["sh", "-ec", UNCHANGED], user=user).stdout
    assert sandbox.run([*run_argv(sandbox, "gpus: all"), "sh", "-ec", UNCHANGED], user=user).stdout == outside


@both
def test_a_classified_function_leaves_lspci(sandbox, user):
    lspci = [need_tool("lspci"), "-D", "-n"]
    lines = sandbox.run(lspci).stdout.splitlines()
    endpoints = [line for line in lines if not line.split()[1].startswith("06")]
    need(endpoints, "this machine has no PCI endpoint")
    ids = endpoints[-1].split()[2]
    top = f"classify: {{gpu: ['{ids}']}}"

    hidden = sandbox.run([*run_argv(sandbox, "gpus: none, rdma: all", top=top), *lspci], user=user).stdout
    assert ids not in hidden
    assert set(hidden.splitlines()) < set(lines)
    assert lines[0] in hidden
    shown = sandbox.run([*run_argv(sandbox, "gpus: all, rdma: all", top=top), *lspci], user=user).stdout
    assert endpoints[-1] in shown


@both
def test_a_hidden_gpus_node_is_absent_and_the_rest_of_dev_works(sandbox, h100, h100_inventory, user):
    sandbox.make_nodes(h100_inventory)
    before = sandbox.sh("ls -R /dev"), sandbox.mounts()
    script = f"""
        echo /dev/nvidia[0-9]* /dev/nvidiactl /dev/infiniband/*; head -c3 /dev/zero | wc -c
        {sys.executable} -c 'import os; os.openpty()'; echo shared >/dev/shm/note; echo out >/dev/null
    """
    argv = run_argv(sandbox, "gpus: [2], rdma: nearest", host=h100)
    assert sandbox.run([*argv, "sh", "-ec", script], user=user).stdout.split() == [
        *("/dev/nvidia5", "/dev/nvidiactl", "/dev/infiniband/rdma_cm", "/dev/infiniband/uverbs5", "3"),
    ]
    assert sandbox.sh("cat /dev/shm/note; rm /dev/shm/note") == "shared\n"
    assert (sandbox.sh("ls -R /dev"), sandbox.mounts()) == before


def test_root_gains_nothing_through_the_daemon(sandbox):
    script = """
        cd /sys/module/printk; stat -f -c %T .
        for attempt in ": >>uevent" "cat uevent" "touch new"; do
            if sh -c "$attempt" 2>/dev/null; then echo "$attempt"; fi
        done
    """
    output = sandbox.run([*run_argv(sandbox, "gpus: all, peermem: always"), "sh", "-ec", script]).stdout
    assert output.split() in (["fuse"], ["fuseblk"])


@both
def test_the_command_has_its_input_its_variables_and_the_last_word(sandbox, user):
    script = 'cat; echo "$WORD $SYSTEMD_DEVICE_VERIFY_SYSFS"; echo error >&2; exit 7'
    argv = [*run_argv(sandbox, "gpus: all"), "sh", "-c", script]
    result = sandbox.run(argv, user=user, input="in\n", env={"WORD": "é"}, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (7, "in\né 0\n", "error\n")


def test_a_reader_of_the_output_sees_its_end_with_the_commands(sandbox):
    argv = [*run_argv(sandbox, "gpus: all"), "sh", "-c", "echo done; exec >&-; read line"]
    process = sandbox.popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.read() == "done\n"
    assert process.poll() is None
