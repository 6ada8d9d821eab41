"""The views that the worker serves, one for each record that has one, and what each needs mounted."""

import os
import stat
from dataclasses import dataclass, field

from vsysfs.base.memory_files import MemoryFiles
from vsysfs.daemon.machine import Machine
from vsysfs.daemon.record import Record, SavedView
from vsysfs.daemon.records import Records
from vsysfs.fs.netns import ReaderNetworks
from vsysfs.fs.operations import Filesystem
from vsysfs.fs.served import ServedView
from vsysfs.host.tree import Tree
from vsysfs.mounts.plan import Plan
from vsysfs.view.peermem import MEMORY_PEERS
from vsysfs.view.view import View


def journal_name(key: str) -> str:
    return f"inodes {key}"


def sysfs_name(key: str) -> str:
    """Return the name of the file that holds a container's own sysfs, or the null device if it needs none."""
    return f"sysfs {key}"


@dataclass
class Views:
    _machine: Machine
    _filesystem: Filesystem
    _records: Records
    _files: MemoryFiles
    served: dict[str, ServedView] = field(default_factory=dict)
    #: The keys of views that are gone, whose folders the kernel may still hold.
    closed: list[str] = field(default_factory=list)
    _own_sysfs: dict[str, Tree] = field(default_factory=dict)

    def open(self, record: Record) -> None:
        """Serve a record's view, if it has one that is not served yet."""
        key, machine = record.key, self._machine
        if record.view is None or key in self.served:
            return

        def make_view() -> View:
            saved = self._saved(key)
            return View(machine.host, machine.layout, saved.assignment, self.own_sysfs(key), saved.masked)

        networks = ReaderNetworks(record.title, record.process.pid if record.process else None)
        served = ServedView(
            record.slot, key, record.view.born, journal_name(key), make_view, networks, self._files
        )
        self.served[key] = self._filesystem.views[record.slot] = served
        self._keep_mountpoints(key)

    def close(self, key: str) -> None:
        if served := self.served.pop(key, None):
            del self._filesystem.views[served.slot]
            self.closed.append(key)
            served.close()
            self._files.remove(sysfs_name(key))
        if sysfs := self._own_sysfs.pop(key, None):
            sysfs.close()

    def _saved(self, key: str) -> SavedView:
        record = self._records.get(key)
        assert record and record.view, "a view is closed before its record ends"
        return record.view

    def is_on_this_connection(self, key: str) -> bool:
        """Return whether this daemon, or one that it took over from, has mounted the view."""
        return sysfs_name(key) in self._files

    def own_sysfs(self, key: str) -> Tree | None:
        """Return the sysfs of a container that has a network namespace of its own."""
        fd = self._files.fds.get(sysfs_name(key))
        if key not in self._own_sysfs and fd is not None and stat.S_ISDIR(os.fstat(fd).st_mode):
            self._own_sysfs[key] = Tree(os.dup(fd))
        return self._own_sysfs.get(key)

    def take_sysfs(self, key: str, mount_points: list[str], sysfs: int | None) -> None:
        """Save what the mounter has found in a container's /sys. This takes over the descriptor `sysfs`."""
        host = self._machine.host
        # Each network namespace has its own sysfs. We keep only a container's, and only if it is not the
        # host's. A command or a step uses the host's interfaces, even if that host is replayed.
        is_hosts = host.live and sysfs is not None and os.fstat(sysfs).st_dev == os.fstat(host.sys.fd).st_dev
        is_wanted = key in self.served and not self.is_on_this_connection(key)
        if sysfs is not None and (is_hosts or not is_wanted or self._saved(key).origin != "container"):
            os.close(sysfs)
            sysfs = None
        if is_wanted:
            self._files.adopt(sysfs_name(key), os.open(os.devnull, os.O_RDONLY) if sysfs is None else sysfs)
            self._records.update_view(key, mount_points=tuple(mount_points))
            self.served[key].renew()
            self._keep_mountpoints(key)

    def _keep_mountpoints(self, key: str) -> None:
        saved = self._saved(key)
        # Peer memory's is the one cover that stays when its folder leaves the view.
        paths = [*_mount_points(saved), *([] if saved.origin == "folder" else [MEMORY_PEERS])]
        self.served[key].keep_mountpoints(f"sys/{path}" for path in paths)

    def plan(self, key: str) -> Plan:
        """Return what a view's mount namespace should have, with the host as it is now."""
        saved = self._saved(key)
        is_container = saved.origin == "container"
        plan = self._machine.planner.plan(
            self.served[key].view,
            key,
            own_dev=saved.own_dev,
            container=is_container,
            mount_points=_mount_points(saved),
            read_only=saved.read_only,
        )
        self.served[key].expect_bypasses(plan["bypasses"])
        self.served[key].expect_covers(plan["served"])
        if is_container and not any(path.startswith("/proc/") for path in saved.masked):
            # A container with an unmasked /proc probably runs nested containers. Those can mount their own
            # proc only while nothing is mounted inside this one.
            plan["hidden_in_proc"] = {}
        plan["unbind_nodes"] = saved.origin in ("command", "step")
        if saved.is_unknown:  # the job keeps the nodes that it has
            plan.update({"rdma_nodes": None, "hidden_nodes": [], "hidden_in_proc": {}})
        return plan


def _mount_points(saved: SavedView) -> list[str]:
    """Return the masks and mounts in a container's /sys, relative to that."""
    points = [*saved.masked, *(f"/sys{path}" for path in saved.mount_points)]
    return [path.removeprefix("/sys/") for path in map(os.path.normpath, points) if path.startswith("/sys/")]
