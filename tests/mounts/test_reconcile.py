"""A real mounter in real namespaces, with plans that no daemon would make in this order."""

import json
import select
import subprocess
import sys
from pathlib import Path

import pytest

from tests.mounts.plans import FOLDER, HIDDEN, MEM, NULL, VIRTUAL, detach, nested, plan
from vsysfs.base.mountinfo import read_mounts
from vsysfs.mounts.our_mounts import shows_view, view_folders
from vsysfs.mounts.plan import Outcome

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
PATHS = (VIRTUAL, MEM, NULL, f"{NULL}/dev")
NESTED, REAL = ["fuse", "sysfs", "fuse", "sysfs"], ["sysfs"] * 4
UNCHANGED = Outcome(changed=False, put_back=[], in_use=False)
_WATCHER = """
import os, select, sys
faults = set()
print(flush=True)
while not select.select([0], [], [], 0)[0]:
    for folder, name in (os.path.split(f"/sys/{path}") for path in sys.argv[1:]):
        try:
            faults.update({name} & {*os.listdir(folder)})
        except OSError as error:
            faults.add(str(error))
print(sorted(faults))
"""


class Job:
    """A shell in a mount namespace of its own."""

    def __init__(self, rig, *argv):
        self._rig, self._shell = rig, rig.sandbox.popen([*argv, "sh"], **PIPES)
        self.pid, self.inner = int(self.sh("echo $$")), False

    def sh(self, script):
        self._shell.stdin.write(f"{{ {script}\n}} 2>&1; echo end\n")
        self._shell.stdin.flush()
        return "".join(iter(self._shell.stdout.readline, "end\n"))

    def enter(self):
        return ["nsenter", f"--target={self.pid}", "--mount"]

    def start_inner(self, *options):
        job = Job(self._rig, *self.enter(), "unshare", "--mount", *options)
        job.inner = True
        return job

    def end(self):
        self._shell.kill()
        self._shell.wait()

    def reconcile(self, goal):
        visitor = self._rig.visitor
        print(json.dumps([self.pid, self.inner, goal]), file=visitor.stdin, flush=True)
        answer = json.loads(visitor.stdout.readline())
        assert isinstance(answer, list), answer
        return Outcome(*answer)

    def kinds(self, sys="/sys", paths=PATHS):
        """Who answers at each path."""
        words = self.sh(f"stat -f -c %t {' '.join(f'{sys}/{path}' for path in paths)}").splitlines()
        return [{"62656572": "sysfs", "65735546": "fuse"}.get(word, word) for word in words]

    @property
    def mountinfo(self):
        return self._rig.sandbox.path(f"/proc/{self.pid}/mountinfo")

    def assert_settled(self, goal):
        """Reconciling again must not even signal a change of the mount table: the daemon would come back."""
        with self.mountinfo.open() as table:
            assert self.reconcile(goal) == UNCHANGED
            assert select.select([], [], [table], 0) == ([], [], [])


class Rig:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        sandbox.sh("mkdir /run/views")
        self.visitor = self._start("visitor.py", "/run/views")
        self.job = Job(self, "unshare", "--mount")
        self.serve()

    def _start(self, script, *args):
        return self.sandbox.popen([sys.executable, Path(__file__).with_name(script), *args], **PIPES)

    def serve(self):
        self._view = self._start("stand_in_view.py", "/run/views", FOLDER, *HIDDEN)
        assert self._view.stdout.readline()

    def kill_view(self):
        self._view.kill()
        self._view.wait()
        self.sandbox.sh("umount -l /run/views")


@pytest.fixture
def rig(sandbox):
    return Rig(sandbox)


def test_no_hidden_name_shows_and_no_listing_fails_while_any_tree_becomes_another(rig):
    job = rig.job
    trees = [
        (nested(), NESTED),
        (plan([VIRTUAL]), ["fuse"] * 4),
        (plan([VIRTUAL], [f"{NULL}/dev"]), ["fuse", "fuse", "fuse", "sysfs"]),
        (plan([VIRTUAL, NULL], [MEM]), ["fuse", "sysfs", "fuse", "fuse"]),
    ]
    assert job.reconcile(nested()).put_back == [f"/sys/{VIRTUAL}"]
    watcher = rig.sandbox.popen([*job.enter(), sys.executable, "-c", _WATCHER, *HIDDEN], **PIPES)
    watcher.stdout.readline()

    for one in trees:
        for other in trees:
            for goal, kinds in (one, other):
                job.reconcile(goal)
                assert job.kinds() == kinds
        job.assert_settled(trees[-1][0])

    assert watcher.communicate("\n")[0] == "[]\n"


def test_a_cover_that_leaves_the_plan_gives_way_to_the_real_folder(rig):
    job = rig.job
    job.reconcile(plan([VIRTUAL, "class/mem"]))
    assert job.reconcile(plan([NULL])).changed
    assert job.kinds(paths=[*PATHS, "class/mem"]) == ["sysfs", "sysfs", "fuse", "fuse", "sysfs"]
    job.assert_settled(plan([NULL]))


def test_a_bypass_that_comes_and_goes_leaves_no_mount_behind(rig):
    job = rig.job
    job.reconcile(plan([VIRTUAL]))
    before = job.mountinfo.read_text()
    for goal in (plan([VIRTUAL], [MEM]), plan([VIRTUAL])):
        assert job.reconcile(goal) == Outcome(changed=True, put_back=[], in_use=False)
    assert job.mountinfo.read_text() == before


@pytest.mark.parametrize("path", [VIRTUAL, NULL])
def test_a_cover_that_was_unmounted_is_put_back_and_named(rig, path):
    rig.job.reconcile(nested())
    rig.job.sh(f"umount -l /sys/{path}")
    assert rig.job.reconcile(nested()) == Outcome(changed=True, put_back=[f"/sys/{path}"], in_use=False)
    assert rig.job.kinds() == NESTED


def test_masks_and_volumes_stay_on_top(rig):
    job = rig.job
    look = f"cat /sys/{MEM}/zero/dev /sys/{MEM}/full/file; ls /sys/class/mem"
    job.sh(f"mount --bind /dev/null /sys/{MEM}/zero/dev; mount -t tmpfs volume /sys/{MEM}/full")
    job.sh(f"echo kept >/sys/{MEM}/full/file")
    goals = [plan([VIRTUAL, "class/mem"]), plan([VIRTUAL, NULL, "class/mem"], [MEM]), plan([VIRTUAL])]
    job.reconcile(goals[0])
    job.sh("mount -t tmpfs -o ro mask /sys/class/mem")  # runc masks after its hooks have run
    job.assert_settled(goals[0])
    for goal in (*goals, detach()):
        job.reconcile(goal)
        assert job.sh(look) == "kept\n"


def test_dead_covers_are_replaced_in_every_namespace_after_the_outer_one_has_ended(rig):
    outer = rig.job
    outer.reconcile(nested())
    plain, locked = outer.start_inner(), outer.start_inner("--map-root-user")
    assert locked.sh("mkdir -p /run/host/sys && mount --rbind /sys /run/host/sys") == ""
    assert locked.sh(f"mkdir /run/host/one && mount --rbind /sys/{NULL} /run/host/one") == ""
    rig.kill_view()
    rig.serve()

    assert outer.reconcile(nested()) == Outcome(changed=True, put_back=[], in_use=False)
    assert outer.kinds() == NESTED
    outer.end()
    larger = plan([VIRTUAL, NULL, "class/mem"], [MEM, f"{NULL}/dev"])
    for job in (plain, locked):
        assert job.reconcile(nested()) == Outcome(changed=True, put_back=[], in_use=False)
        assert job.kinds() == NESTED
        job.reconcile(larger)
        job.assert_settled(larger)
    assert locked.kinds("/run/host/sys", [*PATHS, "class/mem"]) == [*NESTED, "fuse"]
    assert locked.kinds("/run/host/one", ["", "dev"]) == ["fuse", "sysfs"]


@pytest.mark.parametrize("daemon", ["answers", "dead"])
def test_a_detach_goes_by_what_it_sees_and_a_plan_undoes_it(rig, daemon):
    outer = rig.job
    outer.reconcile(nested())
    locked = outer.start_inner("--map-root-user")
    locked.sh(f"mount --bind /dev/null /sys/{MEM}/zero/dev")
    if daemon == "dead":
        rig.kill_view()

    for job in (outer, locked):
        assert job.reconcile(detach(daemon)) == Outcome(changed=True, put_back=[], in_use=False)
        assert job.kinds() == REAL
        assert not shows_view(read_mounts(job.mountinfo), FOLDER)
        job.assert_settled(detach(daemon))
    assert [view_folders(read_mounts(job.mountinfo)) for job in (outer, locked)] == [set(), {FOLDER}]
    assert locked.sh(f"cat /sys/{MEM}/zero/dev; stat -f -c %T /sys/fs/cgroup") == "cgroup2fs\n"

    if daemon == "dead":
        rig.serve()
    for job in (outer, locked):
        job.reconcile(nested())
        assert job.kinds() == NESTED


@pytest.mark.parametrize("inner", [True, False])
def test_a_dead_cover_with_no_real_folder_below_it_is_detached_once_and_for_all(rig, inner):
    rig.job.reconcile(plan([VIRTUAL, "kernel/mm/memory_peers"], grafts=["kernel/mm/memory_peers"]))
    assert "memory_peers" in rig.job.sh("ls /sys/kernel/mm")
    job = rig.job.start_inner("--map-root-user")
    job.inner = inner
    rig.kill_view()

    job.reconcile(detach("dead"))
    job.assert_settled(detach("dead"))

    assert job.kinds() == REAL
    assert job.sh("ls /sys/kernel/mm") == rig.sandbox.sh("ls /sys/kernel/mm")


def test_a_sysfs_that_the_job_mounts_is_covered_but_keeps_its_interfaces(rig):
    goal = plan([VIRTUAL, "class/net", NULL], [MEM])
    rig.sandbox.sh("ip link add outer type bridge")
    rig.job.reconcile(goal)
    job = rig.job.start_inner("--map-root-user", "--net")
    interfaces = "ls /sys/class/net/ /sys/devices/virtual/net"
    before = job.sh(f"mount -t sysfs sysfs /sys && ip link add inner type bridge && {interfaces}")
    assert before.split().count("inner") == 2

    job.reconcile(goal)

    assert job.kinds() == ["fuse", "sysfs", "fuse", "fuse"]
    assert job.sh(interfaces) == before
    job.assert_settled(goal)


def test_a_spare_procfs_is_kept_although_mounts_are_locked_to_proc(rig):
    """As in a step whose slurmd has a user namespace of its own."""
    rig.job.sh("mount -t tmpfs binfmt /proc/sys/fs/binfmt_misc")
    job = rig.job.start_inner("--map-root-user")
    job.inner = False
    goal = plan([VIRTUAL], spare_proc=True, hidden_in_proc={"sys": ["vm"]})

    job.reconcile(goal)

    assert job.sh("unshare -Urpf --mount-proc readlink /proc/self") == "1\n"
    assert "vm" not in job.sh("ls /proc/sys").split()
    job.assert_settled(goal)


def test_a_busy_cover_is_reported(rig):
    rig.job.reconcile(nested())
    rig.job.sh(f"cd /sys/{NULL}")
    assert rig.job.reconcile(detach()._replace(patience=0)).in_use
    assert rig.job.kinds() == REAL
    assert "uevent" not in rig.job.sh("ls")
