"""A job that had the host's /dev follows it, but for the hidden devices."""

import subprocess

import pytest

from tests.support.mounted import run_argv
from tests.support.needs import need
from tests.support.wait import wait_for

LOOK = "stat -c '%N %F %t:%T %a' /dev/sdx* /dev/cdx /dev/mapx/*"


class Job:
    """A shell whose /dev had to be copied, because GPUs are hidden there."""

    def __init__(self, sandbox, h100, inventory, user=False, inner=()):
        sandbox.make_nodes(inventory)
        argv = [*run_argv(sandbox, "gpus: [0]", host=h100), *inner, "sh"]
        self._shell = sandbox.popen(argv, user=user, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.gpus = self.sh("ls /dev/nvidia[0-9]*")
        assert len(self.gpus.split()) == 1

    def sh(self, script):
        print(f"({script}) 2>/dev/null; echo end", file=self._shell.stdin, flush=True)
        return "".join(iter(self._shell.stdout.readline, "end\n"))


@pytest.mark.parametrize("user", [False, True], ids=["root", "user"])
def test_disks_come_change_and_go(sandbox, h100, h100_inventory, user):
    sandbox.sh("mknod -m 660 /dev/sdx b 8 240; mknod /dev/sdx1 b 8 241; ln -s sdx /dev/cdx")
    job = Job(sandbox, h100, h100_inventory, user)
    job.sh("touch /dev/own")
    changes = [
        "rm /dev/sdx1; mknod -m 640 /dev/sdx2 b 8 242; mkdir /dev/mapx; ln -s ../sdx /dev/mapx/volume",
        "rm -r /dev/sdx /dev/sdx2 /dev/cdx /dev/mapx; mknod /dev/sdx b 259 9; ln -s sdx1 /dev/cdx",
    ]
    for change in changes:
        wanted = sandbox.sh(f"{change}; {LOOK} || true")
        wait_for(lambda: job.sh(LOOK) == wanted, lambda: f"{job.sh(LOOK)} to be\n{wanted}")  # noqa: B023
    assert job.sh("ls /dev/nvidia[0-9]*") == job.gpus
    assert job.sh("ls /dev/own") == "/dev/own\n"


def test_a_new_disk_shows_in_a_namespace_that_the_job_has_made(sandbox, h100, h100_inventory):
    job = Job(sandbox, h100, h100_inventory, inner=["unshare", "--mount"])
    sandbox.sh("mknod /dev/sdx b 8 240")
    wait_for(lambda: job.sh("stat -c '%F %t:%T' /dev/sdx") == "block special file 8:f0\n")


def test_a_loop_device_has_its_node_before_it_is_added(sandbox, h100, h100_inventory):
    """Programs open it at once. This test adds none, because loop devices are the whole machine's."""
    need(sandbox.path("/dev/loop-control").exists(), "this kernel has no loop devices")
    minors = 1 + int(sandbox.sh("cat /sys/module/loop/parameters/max_part"))
    sandbox.sh("rm -f /dev/loop200; chmod 660 /dev/loop-control; chown 0:6 /dev/loop-control")
    job = Job(sandbox, h100, h100_inventory)
    assert job.sh("stat -c '%F %t:%T %a %g' /dev/loop200") == f"block special file 7:{200 * minors:x} 660 6\n"
