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
        self._sandbox = sandbox
        sandbox.make_nodes(inventory)
        argv = [*run_argv(sandbox, "gpus: [0]", host=h100), *inner, "sh"]
        self._shell = sandbox.popen(argv, user=user, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.gpus = self.sh("ls /dev/nvidia[0-9]*")
        assert len(self.gpus.split()) == 1

    def sh(self, script):
        print(f"({script}) 2>/dev/null; echo end", file=self._shell.stdin, flush=True)
        return "".join(iter(self._shell.stdout.readline, "end\n"))

    def follows(self, change):
        """Change the host's disks, and wait until the job has the same."""
        wanted = self._sandbox.sh(f"{change}; {LOOK} || true")
        wait_for(lambda: self.sh(LOOK) == wanted, lambda: f"{self.sh(LOOK)} to be\n{wanted}")


@pytest.mark.parametrize("user", [False, True], ids=["root", "user"])
def test_disks_come_change_and_go(sandbox, h100, h100_inventory, user):
    sandbox.sh("mknod -m 660 /dev/sdx b 8 240; mknod /dev/sdx1 b 8 241; ln -s sdx /dev/cdx")
    job = Job(sandbox, h100, h100_inventory, user)
    job.sh("touch /dev/own")
    job.follows(
        "rm /dev/sdx1; mknod -m 640 /dev/sdx2 b 8 242; mkdir /dev/mapx; ln -s ../sdx /dev/mapx/volume"
    )
    job.follows("rm -r /dev/sdx /dev/sdx2 /dev/cdx /dev/mapx; mknod /dev/sdx b 259 9; ln -s sdx1 /dev/cdx")
    assert job.sh("ls /dev/nvidia[0-9]*") == job.gpus
    assert job.sh("ls /dev/own") == "/dev/own\n"


@pytest.mark.parametrize("user", [False, True], ids=["root", "user"])
@pytest.mark.parametrize("outer", [[], ["sh", "-c", '"$@"; :', "sh"]], ids=["alone", "beside the first"])
def test_a_namespace_that_the_job_has_made_follows_too(sandbox, h100, h100_inventory, user, outer):
    inner = [*outer, "unshare", "--mount", *["--map-root-user"] * user]
    job = Job(sandbox, h100, h100_inventory, user, inner)
    job.follows("mknod /dev/sdx b 8 240; mkdir /dev/mapx; ln -s ../sdx /dev/mapx/volume")
    job.follows("rm -r /dev/sdx /dev/mapx; mknod /dev/sdx b 259 9")


def test_a_new_disk_that_the_job_has_used_is_still_followed(sandbox, h100, h100_inventory):
    """A write to a disk sets its node's time, as `touch` does. The next disk may have another number."""
    job = Job(sandbox, h100, h100_inventory)
    job.follows("mknod /dev/sdx b 259 8; mknod /dev/sdx1 b 259 9")
    job.sh("touch /dev/sdx /dev/sdx1")
    job.follows("rm /dev/sdx /dev/sdx1; mknod /dev/sdx b 259 10")


def test_a_new_disk_keeps_the_owner_that_the_job_gives_it(sandbox, h100, h100_inventory):
    job = Job(sandbox, h100, h100_inventory)
    job.follows("mknod /dev/sdx b 8 240")
    job.sh("chown 7 /dev/sdx")
    job.follows("mknod /dev/sdx1 b 8 241")
    assert job.sh("stat -c %u /dev/sdx") == "7\n"


def test_a_disk_is_replaced_while_a_chroot_has_the_jobs_dev(sandbox, h100, h100_inventory):
    sandbox.sh("mknod /dev/sdx b 259 8; mknod /dev/sdx1 b 259 9; mkdir /run/chroot")
    job = Job(sandbox, h100, h100_inventory)
    job.sh("mount --rbind /dev /run/chroot")
    job.follows("rm /dev/sdx /dev/sdx1; mknod /dev/sdx b 259 10")
    assert job.sh("stat -c %t:%T /run/chroot/sdx*") == "103:a\n"


def test_nodes_are_listed_as_what_they_are_and_work_in_a_plain_bind_of_dev(sandbox, h100, h100_inventory):
    sandbox.sh("mknod -m 660 /dev/sdx b 8 240; chown 0:6 /dev/sdx; mkdir /run/chroot")
    job = Job(sandbox, h100, h100_inventory)
    script = """
        find /dev -type b -name sdx; mount --bind /dev /run/chroot; cd /run/chroot
        echo >null && head -c3 zero | wc -c; stat -c '%F %t:%T %a %u:%g' sdx null
    """
    assert job.sh(script) == sandbox.sh(script)


def test_what_the_job_unmounts_from_dev_stays_unmounted(sandbox, h100, h100_inventory):
    sandbox.sh("touch /dev/shm/hosts")
    job = Job(sandbox, h100, h100_inventory)
    job.sh("umount /dev/shm")
    job.follows("mknod /dev/sdx b 8 240")
    assert job.sh("ls /dev/shm") == ""


def test_a_loop_device_has_its_node_before_it_is_added(sandbox, h100, h100_inventory):
    """Programs open it at once. This test adds none, because loop devices are the whole machine's."""
    need(sandbox.path("/dev/loop-control").exists(), "this kernel has no loop devices")
    minors = 1 + int(sandbox.sh("cat /sys/module/loop/parameters/max_part"))
    sandbox.sh("rm -f /dev/loop200; chmod 660 /dev/loop-control; chown 0:6 /dev/loop-control")
    job = Job(sandbox, h100, h100_inventory)
    assert job.sh("stat -c '%F %t:%T %a %g' /dev/loop200") == f"block special file 7:{200 * minors:x} 660 6\n"
