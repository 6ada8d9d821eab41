"""Keeps rootless Podman working in a user's Slurm steps.

A user's first `podman` command leaves a pause process, and each later one joins that process's mount
namespace, whichever step it is started in. So that namespace may show a step's view only while the view has
the devices of all of the user's steps on the node. Otherwise it gets the node's own /sys and /dev.
"""

import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import trio

from vsysfs.base import linux
from vsysfs.base.errors import describe
from vsysfs.base.mountinfo import read_mounts
from vsysfs.base.processes import ProcessId, mount_namespace, namespace, numbers_in
from vsysfs.daemon.problems import Problems
from vsysfs.daemon.record import Record
from vsysfs.daemon.records import Records
from vsysfs.daemon.users import User, end_pause_processes, is_pause
from vsysfs.mounts.our_mounts import shows_view

log = logging.getLogger(__name__)

#: The pause between checks, so that a job that fills /tmp cannot keep the daemon busy. Podman takes longer
#: than this to reach a container's devices.
_REST_SECONDS = 0.03
#: A user's folders may be on a filesystem that never answers, and that must not hold up a step.
_LOOK_SECONDS = 2
_UNFILTERED = "rootless Podman shows the whole node, because all of a user's Podman commands share one /sys"
#: The folders in which a view changes something, and what is mounted in them that must stay.
_FOLDERS, _KEPT = ("/sys", "/dev", "/proc/driver"), "/dev/shm"


class PodmanPauses:
    def __init__(self, records: Records, problems: Problems) -> None:
        self._records, self._problems = records, problems
        self._has_new_step = trio.Event()
        self._threads = trio.CapacityLimiter(4)
        #: The keys of the steps of which it has been said that Podman has no view in them.
        self._told: set[str] = set()

    async def prepare_for(self, step: Record) -> str:
        """Make sure that Podman will see the devices of a step that is about to start. Return any warning."""
        is_unfiltered = False
        with trio.move_on_after(_LOOK_SECONDS):
            is_unfiltered = await trio.to_thread.run_sync(
                self._settle, step, True, abandon_on_cancel=True, limiter=self._threads
            )
        self._has_new_step.set()
        return self._tell(step) if is_unfiltered else ""

    async def watch(self) -> None:
        """Look out for pause processes that start while steps run. Podman tells nobody of those."""
        while not shutil.which("podman"):
            self._has_new_step = trio.Event()
            await self._has_new_step.wait()
        with linux.closing_fd(linux.inotify()) as events:
            while True:
                self._has_new_step = trio.Event()
                self._told &= {record.key for record in self._records}
                with trio.move_on_after(_LOOK_SECONDS):
                    for step in await trio.to_thread.run_sync(
                        self._look, events, abandon_on_cancel=True, limiter=self._threads
                    ):
                        self._tell(step)
                await trio.sleep(_REST_SECONDS)
                await _either(events, self._has_new_step)

    def _look(self, events: int) -> list[Record]:
        """Settle every step, and watch its folders. Return the steps in which Podman has no view."""
        steps = [record for record in self._records if record.step]
        for file in (file for step in steps for file in _pid_files(step)):
            for folder in file.parents:  # the deepest that exists
                with suppress(OSError):
                    linux.await_new_entry(events, str(folder))
                    break
        if not any(self._settle(step, False) for step in steps):
            return []
        for step in steps:  # one step can take the view from the others
            self._settle(step, False)
        return [step for step in steps if self._settle(step, False)]

    def _tell(self, step: Record) -> str:
        """Have the log and `status` say that Podman does not have a step's view, and return that."""
        if step.has_view and step.key not in self._told and self._records.get(step.key):
            log.warning("container %s: %s", step.title, _UNFILTERED)
            self._problems.note_mended(step.key, f"container {step.title}: {_UNFILTERED}")
        self._told.add(step.key)
        return _UNFILTERED if step.has_view else ""

    def _settle(self, step: Record, may_end: bool) -> bool:
        """Make sure that Podman lacks none of a step's devices. Return whether it shows the whole node."""
        for pause in _pause_processes(step):
            try:
                mounts = read_mounts(f"/proc/{pause.pid}/mountinfo")
                steps = [r for r in self._records if r.step and step.step and r.step.uid == step.step.uid]
                shown = next((other for other in steps if shows_view(mounts, other.key)), None)
                if shown and _has_devices_of(shown, step):
                    return False
                if may_end and all(_has_devices_of(step, other) for other in steps) and _is_idle(pause):
                    end_pause_processes([User(pause, None, is_pause=True)])  # Podman starts another
                    return False
                if shown and shown.view and shown.view.namespace != mount_namespace(pause.pid):
                    with ThreadPoolExecutor(max_workers=1) as thread:  # which never leaves that namespace
                        thread.submit(_mount_nodes_folders, pause.pid).result()
                return True
            except OSError as error:
                log.warning("container %s: Podman may lack its devices: %s", step.title, describe(error))
        return False


async def _either(events: int, other: trio.Event) -> None:
    """Wait for `other`, or for an inotify descriptor, which is then emptied."""

    async def read_events() -> None:
        await trio.lowlevel.wait_readable(events)
        os.read(events, 1 << 16)
        other.set()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(read_events)
        await other.wait()
        nursery.cancel_scope.cancel()


def _has_devices_of(step: Record, other: Record) -> bool:
    """Return whether both have a view, and the first one's has all that the other's has."""
    if not (step.has_view and step.view and other.has_view and other.view):
        return False
    ours, theirs = step.view.assignment, other.view.assignment
    return (
        ours.gpus >= theirs.gpus and ours.ports >= theirs.ports and ours.imex_channels >= theirs.imex_channels
    )


def _pid_files(record: Record) -> list[Path]:
    """Return where Podman may note its pause process, as the step sees it. A job may have its own /tmp."""
    if not (record.step and record.process):
        return []
    uid = record.step.uid
    usual = (f"/run/user/{uid}", f"/tmp/podman-run-{uid}", f"/tmp/storage-run-{uid}")
    folders = [record.step.runtime_dir] if record.step.runtime_dir.startswith("/") else usual
    return [Path(f"/proc/{record.process.pid}/root{folder}/libpod/tmp/pause.pid") for folder in folders]


def _pause_processes(record: Record) -> list[ProcessId]:
    """Return those that Podman's files name. The user writes the files, so each process is checked."""
    found = []
    for path in _pid_files(record):
        with suppress(OSError, ValueError):
            with linux.closing_fd(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)) as file:
                process = ProcessId.of(int(os.read(file, 16)))
            is_rootless = namespace(process.pid, "user") != namespace("self", "user")
            is_users = record.step and numbers_in(process.pid, "status", "Uid")[0] == record.step.uid
            if is_rootless and is_users and is_pause(str(process.pid)):
                found.append(process)
    return found


def _is_idle(pause: ProcessId) -> bool:
    """Return whether no container and no command of Podman's is running in its namespace."""
    theirs, others = mount_namespace(pause.pid), set(os.listdir("/proc")) - {str(pause.pid)}
    return not any(pid.isdecimal() and mount_namespace(pid) == theirs for pid in others)


def _mount_nodes_folders(pid: int) -> None:
    """Mount the node's real folders over those of a process's namespace, whose own mounts are locked.

    Call this in a thread of its own, which cannot leave that namespace again.
    """
    with ExitStack() as stack:

        def opened(path: str) -> int:
            fd = linux.openat2(linux.AT_FDCWD, path, os.O_PATH, linux.RESOLVE_NO_SYMLINKS)
            return stack.enter_context(linux.closing_fd(fd))

        def clone(path: str) -> int:
            return stack.enter_context(linux.closing_fd(linux.clone_tree(opened(path), recursive=True)))

        trees = {folder: clone(folder) for folder in _FOLDERS}
        with open(f"/proc/{pid}/ns/mnt") as theirs:
            linux.unshare(linux.CLONE_FS)
            linux.setns(theirs.fileno(), linux.CLONE_NEWNS)
        for folder, tree in {**trees, _KEPT: clone(_KEPT)}.items():
            linux.move_mount(tree, opened(folder))
