"""The views that the daemon serves, each with the process that it lives for."""

import dataclasses
import logging
import os
import time
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any

import trio

from vsysfs.base.channel import close_all, readable
from vsysfs.base.control import Store
from vsysfs.base.errors import Failure, describe
from vsysfs.base.nodes import NodeFile
from vsysfs.base.processes import find_process, pid_of, root_of, start_time
from vsysfs.base.protocol import Drop, Keep, MountJob, Plan
from vsysfs.daemon.keeper_link import KeeperLink, MounterGone, MounterLink, mounters_answer
from vsysfs.daemon.machine import Machine
from vsysfs.daemon.naming import find_named
from vsysfs.daemon.new_kinds import with_new_kinds
from vsysfs.daemon.podman_pause import end_pause_processes
from vsysfs.daemon.records import Phase, Record, Records, checksum
from vsysfs.daemon.roster import Roster
from vsysfs.fs.ahead import judge_mount_points, judge_pci_bus
from vsysfs.fs.netns import ReaderNetworks
from vsysfs.fs.operations import SLOTS, Filesystem
from vsysfs.fs.served import ServedView
from vsysfs.host.kinds import KIND_NAMED
from vsysfs.host.tree import Tree
from vsysfs.mounts.plan import Place, Plan
from vsysfs.oci.container import Container
from vsysfs.policy.assignment import Assignment
from vsysfs.view.peermem import MEMORY_PEERS
from vsysfs.view.view import View

log = logging.getLogger(__name__)

_STORED = "view "
#: The last slot given out, as a name in the keeper's store: it must last as long as the kernel's caches.
_SLOT = "slot "
_TRIES = 30
#: So that a container whose mounts are stuck does not hold up the others.
_MOUNTED_AT_ONCE = 4
_LATE = "it got its view late, and may have seen the whole host; restart it"


class FrontEnd(Enum):
    HOOK = auto()
    NRI = auto()
    SLURM = auto()
    RUN = auto()
    MOUNT = auto()
    NODE = auto()  # `serve --node`


@dataclasses.dataclass(frozen=True)
class ViewRequest:
    """What every front end says to get a view. It keeps `pidfd`, and has none for `vsysfs mount`."""

    front_end: FrontEnd
    container: Container
    pidfd: int | None
    rootfs: str = "/"  # where the process finds the root that it will have
    bundle: str = ""
    dev_nodes: tuple[NodeFile, ...] = ()  # as in `Record`

    @cached_property
    def pid(self) -> int:
        return 0 if self.pidfd is None else pid_of(self.pidfd)

    @property
    def has_final_root(self) -> bool:
        return self.rootfs == "/"


class ContainerView:
    """One view and its process. The keeper has copies of the descriptors `pidfd` and `netns_sysfs`."""

    def __init__(self, record: Record, machine: Machine, records: Records, fds: list[int]) -> None:
        self.record = record
        self.pidfd = fds[0] if fds else None
        self.netns_sysfs = Tree(fds[1]) if len(fds) > 1 else None
        self.problem = _LATE if record.late else None
        self.mount_problem: str | None = None  # until a later try succeeds
        self.tries = 0  # that are left to bring its mounts up to date
        self.lock = trio.Lock()
        self.served = ServedView(
            record.slot,
            record.folder,
            record.born,
            records.journal(record),
            lambda: View(
                machine.host, machine.layout, self.record.assignment, self.netns_sysfs, record.masked
            ),
            ReaderNetworks(self.title, record.pid or None),
            records.files,
        )
        self.keep_mountpoints()

    @property
    def mount_points(self) -> list[str]:
        """The masks and mounts in its /sys, relative to that."""
        points = [*self.record.masked, *(f"/sys{path}" for path in self.record.mount_points)]
        return [path[5:] for path in map(os.path.normpath, points) if path.startswith("/sys/")]

    def keep_mountpoints(self) -> None:
        self.served.keep_mountpoints(f"sys/{path}" for path in self.mount_points)
        if self.pidfd is not None:  # the one cover that stays when its folder leaves the view
            self.served.keep_mountpoints([f"sys/{MEMORY_PEERS}"])

    @property
    def title(self) -> str:
        return Container(self.record.id, self.record.name).title

    @property
    def exited(self) -> bool:
        return self.pidfd is not None and readable(self.pidfd)


@dataclasses.dataclass
class Views:
    """All views. Each is saved, kept by the keeper, served, and mounted in its container."""

    _machine: Machine
    _filesystem: Filesystem
    _records: Records
    _keeper: KeeperLink
    _mounter: Mounter
    _nursery: trio.Nursery
    by_pid: dict[int, ContainerView] = dataclasses.field(default_factory=dict)
    #: Folders of views that are gone, which the kernel may still hold.
    closed: list[str] = dataclasses.field(default_factory=list)
    _last_slot: int = 0

    def __contains__(self, id: object) -> bool:
        """Whether this container's view is in place."""
        return any(a.record.id == id and a.record.phase is Phase.SERVING for a in self.by_pid.values())

    @cached_property
    def roster(self) -> Roster:
        return Roster(self._records.runtime_dir, self._records.files)

    def is_detached(self, attached: ContainerView) -> bool:
        """Whether its container has the real /sys again. The view stays for the files that are open in it."""
        return self.roster.has(attached.record.pid, attached.record.started, "detached")

    def in_force(self) -> list[ContainerView]:
        """The views that have not been detached."""
        return [attached for attached in list(self.by_pid.values()) if not self.is_detached(attached)]

    def find(self, name: str) -> ContainerView:
        """Return the one view of the container that a user means. Raises BadInput."""
        return self.by_pid[find_named(name, (attached.record for attached in self.in_force())).pid]

    def restore(self, store: Store, *, same_connection: bool = False) -> None:
        """Take up the saved views. One that `store` lacks starts anew.

        It was a dead daemon's, unless the connection is the same: then it never reached a keeper that was
        stopped, and to end the connection behind its covers would be to end our own.
        """
        loaded = self._records.load()
        marks = [int(name.removeprefix(_SLOT)) for name in store if name.startswith(_SLOT)]
        self._last_slot = max(marks or [record.slot for record, _ in loaded], default=0)
        for saved, problem in loaded:
            record = with_new_kinds(saved, self._machine.host, self._machine.inventory)
            fds = store.pop(_STORED + record.folder, None)
            if fds or (fds is not None and not record.pid):
                attached = self._add(record, fds)
            else:
                pidfd = None if record.pid in self.by_pid else find_process(record.pid, record.started)
                if pidfd is not None:
                    dead = record.dead_folder or (None if same_connection else record.folder)
                    attached = self._open(dataclasses.replace(record, applied=None, dead_folder=dead), pidfd)
                else:
                    self._records.remove(record)
                if pidfd is None:
                    continue
            if problem or record.damaged:
                attached.problem = (
                    f"{problem or 'its state file was damaged'}: its view shows no device; restart it"
                )
                log.error("container %s: %s", attached.title, attached.problem)
        for name in [name for name in store if name.startswith(_STORED)]:
            close_all(store.pop(name))
            self._keeper.send(Drop(name))

    def create(self, request: ViewRequest, assignment: Assignment) -> ContainerView:
        """Serve a new view, which `apply` then mounts. One for no process is the root of the mount."""
        container, pid = request.container, request.pid
        record = Record(
            slot=0,
            token="",
            pid=pid,
            started=pid and start_time(pid),
            id=container.id,
            assignment=assignment,
            kinds=tuple(KIND_NAMED),
            name=container.name,
            bundle=request.bundle,
            born=time.time_ns(),
            masked=container.masked,
            own_dev=container.own_dev,
            read_only=container.read_only,
            dev_nodes=request.dev_nodes,
            is_container=request.front_end not in (FrontEnd.RUN, FrontEnd.NODE, FrontEnd.SLURM),
            for_step=request.front_end is FrontEnd.SLURM,
            for_command=request.front_end is FrontEnd.RUN,
            starting=not request.has_final_root or request.front_end is FrontEnd.SLURM,
            first_root=root_of(pid),
        )
        try:
            return self._open(record, None if request.pidfd is None else os.dup(request.pidfd))
        except OSError:  # it could not be saved, and its container may start without it
            if half_made := self.by_pid.get(pid):
                self.remove(half_made)
            raise

    def _open(self, record: Record, pidfd: int | None) -> ContainerView:
        if not record.token:
            slot = 0 if pidfd is None else self._next_slot()
            record = dataclasses.replace(record, slot=slot, token=os.urandom(8).hex())
        elif record.dead_folder:
            self._records.files.remove(Path(self._records.journal(record)))
        fds = [] if pidfd is None else [pidfd]
        self._keeper.send(Keep(_STORED + record.folder), fds)
        attached = self._add(record, fds)
        self.update(attached)
        return attached

    def _next_slot(self) -> int:
        """Return a new slot: the kernel may still hold the inodes of the last view in an old one."""
        last = slot = self._last_slot
        while slot in (0, last) or slot in self._filesystem.views:
            slot = (slot + 1) % SLOTS
        self._last_slot = slot
        self._keeper.send(Keep(f"{_SLOT}{slot}"))
        self._keeper.send(Drop(f"{_SLOT}{last}"))
        return slot

    def _add(self, record: Record, fds: list[int]) -> ContainerView:
        if twin := self.by_pid.get(record.pid):
            self.remove(twin)
        attached = ContainerView(record, self._machine, self._records, fds)
        self.by_pid[record.pid] = attached
        self._filesystem.views[record.slot] = attached.served
        if attached.pidfd is not None and not record.for_command:
            self._nursery.start_soon(self._collect, attached, attached.pidfd)
        return attached

    async def _collect(self, attached: ContainerView, pidfd: int) -> None:
        if self.by_pid.get(attached.record.pid) is attached:
            try:
                await trio.lowlevel.wait_readable(pidfd)
            except trio.ClosedResourceError:
                return
            self.remove(attached)

    def update(self, attached: ContainerView, **changes: Any) -> None:
        attached.record = dataclasses.replace(attached.record, **changes)
        if self.by_pid.get(attached.record.pid) is attached:
            self._records.save(attached.record)

    def remove(self, attached: ContainerView) -> None:
        record = attached.record
        if self.by_pid.get(record.pid) is not attached:
            return
        del self.by_pid[record.pid], self._filesystem.views[record.slot]
        self._records.remove(record)
        self._keeper.send(Drop(_STORED + record.folder))
        self.closed.append(record.folder)
        attached.served.close()
        if attached.netns_sysfs:
            attached.netns_sysfs.close()
        if attached.pidfd is not None:
            trio.lowlevel.notify_closing(attached.pidfd)
            os.close(attached.pidfd)
            attached.pidfd = None
        if record.for_step:
            self._nursery.start_soon(_end_pauses, attached)
        log.info("container %s: released", attached.title)

    def _plan(self, attached: ContainerView) -> Plan:
        record = attached.record
        plan = self._machine.planner.plan(
            attached.served.view,
            record.folder,
            own_dev=record.own_dev,
            container=record.is_container,
            mount_points=attached.mount_points,
        )
        plan["read_only"] = list(record.read_only)
        if record.is_container and not any(path.startswith("/proc/") for path in record.masked):
            # Unmasked, as for nested containers: they may mount proc only while no part of it is covered.
            plan["hidden_in_proc"] = {}
        plan["unbind_nodes"] = record.for_command or record.for_step
        plan["spare_proc"] = record.for_step
        if record.damaged:  # nothing says which nodes the running job has a right to
            plan.update({"rdma_nodes": None, "hidden_nodes": [], "hidden_in_proc": {}})
        return plan

    async def apply(self, attached: ContainerView, rootfs: str = "/") -> None:
        """Brings the container's mounts into line with its view, if they are not. Raises Failure."""
        async with attached.lock:
            record = attached.record
            if self.is_detached(attached) or attached.pidfd is None:
                return
            place = Place(record.pid, attached.pidfd, rootfs)
            plan = self._plan(attached) if record.phase is Phase.SERVING else None

            def plan_for(mount_points: list[str], sysfs: int | None) -> Plan:
                nonlocal plan
                self._take_sysfs(attached, mount_points, [] if sysfs is None else [sysfs])
                plan = self._plan(attached)
                return plan

            if plan is None:
                await self._mounter.attach(place, plan_for)
            elif record.applied != checksum(plan):
                await self._mounter.reconcile(place, plan)
            else:
                return
            self.update(attached, applied=checksum(plan), dead_folder=None, starting=False)

    def _take_sysfs(self, attached: ContainerView, mount_points: list[str], fds: list[int]) -> None:
        host = self._machine.host
        # Each network namespace has a sysfs of its own. The command of `run` belongs to a replayed host's.
        on_host = host.live and fds and os.fstat(fds[0]).st_dev == os.fstat(host.sys.fd).st_dev
        if attached.pidfd is None or attached.netns_sysfs or on_host or not attached.record.is_container:
            close_all(fds)
        elif fds:
            self._keeper.send(Keep(_STORED + attached.record.folder), [attached.pidfd, *fds])
            attached.netns_sysfs = Tree(fds[0])
            attached.served.renew()
        # This is saved once the view is mounted. Until then a new worker would ask again.
        attached.record = dataclasses.replace(attached.record, mount_points=tuple(mount_points))
        attached.keep_mountpoints()

    async def apply_all(self) -> None:
        """Bring every view's mounts up to date, after a change of the host or of the daemon."""
        for attached in list(self.by_pid.values()):
            attached.tries = _TRIES
        await self.apply_pending()

    async def apply_pending(self) -> None:
        """Goes on with those that `apply_all` could not finish."""
        waiting = [attached for attached in self.by_pid.values() if attached.tries]
        pending = iter(waiting)

        async def take_turns() -> None:
            for attached in pending:
                await self._catch_up(attached)

        async with trio.open_nursery() as nursery:
            for _ in waiting[:_MOUNTED_AT_ONCE]:
                nursery.start_soon(take_turns)

    async def _catch_up(self, attached: ContainerView) -> None:
        """Bring one view's mounts up to date. A failure is that container's alone."""
        record = attached.record
        if attached.exited or self.is_detached(attached):
            return
        # Its hook may yet ask again. If that gives up, the container starts with whatever had been mounted.
        if record.phase is Phase.STARTING and root_of(record.pid) in (None, record.first_root):
            return
        async with attached.lock:  # if its front end is mounting it just now, it is not late
            record = attached.record
        # With NRI, a runtime starts the container when the worker dies, however far that had got.
        late = record.phase in (Phase.STARTING, Phase.DECIDED) and attached.pidfd is not None
        try:
            await self.apply(attached)
        except Exception as error:
            attached.tries = max(attached.tries - 1, 0)
            if attached.pidfd is not None and not attached.exited:
                attached.mount_problem = f"its mounts could not be brought up to date: {describe(error)}"
                is_bug = not isinstance(error, Failure | OSError)
                log.error("container %s: %s", attached.title, attached.mount_problem, exc_info=is_bug)
            return
        attached.tries, attached.mount_problem = 0, None
        if late and not attached.problem:
            attached.problem = _LATE
            self.update(attached, late=True)
            log.error("container %s: %s", attached.title, attached.problem)
        elif record.phase is Phase.ORPHANED:
            log.info("container %s: has its view again", attached.title)


async def _end_pauses(step: ContainerView) -> None:
    try:
        await end_pause_processes(step.record.folder)
    except (OSError, RuntimeError) as error:  # no descriptor or thread is left, which must not end the worker
        log.warning("container %s: Podman's pause process may be left: %s", step.title, describe(error))
