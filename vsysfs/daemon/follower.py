"""Keeps views up to date while the host's devices change."""

import logging
import posixpath
from collections.abc import Callable

import trio

from vsysfs.base.errors import Failure, describe
from vsysfs.base.nodes import nvidia_names
from vsysfs.base.runtime_dir import in_user_namespace
from vsysfs.daemon.machine import Machine
from vsysfs.daemon.problems import DAEMON, Problems, fault
from vsysfs.daemon.ticks import next_tick
from vsysfs.daemon.upkeep import Upkeep
from vsysfs.fs.inodes import ROOT, Inode
from vsysfs.fs.invalidate import Invalidator
from vsysfs.fs.served import ServedView
from vsysfs.host.events import LOST, Event, Monitor
from vsysfs.host.kinds import KINDS
from vsysfs.host.pci import ADDRESS
from vsysfs.mounts import host_dev
from vsysfs.view.paths import VIRTUAL_NET

log = logging.getLogger(__name__)

_SCANNED = (
    "pci",
    "infiniband",
    "drm",
    "misc",
    "module",
    "net",
    "auxiliary",
    "nvidia",
    "class",
    *(name for kind in KINDS for name in (*kind.classes, *kind.subsystems)),
)
#: How long to wait for more events after the first, because a device arrives as a burst of them.
_SETTLE_SECONDS = 0.02
_CHORE_SECONDS = 2
#: After this long, callers go on with what the last scan found.
SCAN_SECONDS = 30
#: With more events than this, it is quicker to check every cached path than those that they name.
_MAX_EVENTS = 200


def _cached(inode: Inode) -> bool:
    return inode.stable


def _touched_by(events: list[Event], rebuilt: list[ServedView]) -> Callable[[Inode], bool]:
    """Return a test for the cached inodes that these events may have changed.

    Those are a device's folder, the folders above and below it, and links to it. In the views `rebuilt`,
    which use `rebuild_pci`, the device's folder may be at another path.
    """
    paths = {path for event in events for path in event.paths}
    trees = [served.view.scope.rebuilt for served in rebuilt]
    paths |= {tree.new_path(path) for tree in trees if tree for path in paths}
    folders = {f"sys/{path}" for path in paths}
    below = tuple(f"{folder}/" for folder in folders)
    names = {name for folder in folders for name in folder.split("/")[2:]}
    names.update(event.number for event in events if event.number)
    # A link may add a prefix to the name, as in `supplier:platform:NAME`.
    endings = tuple(posixpath.basename(folder) for folder in folders)
    return lambda i: (
        i.stable
        and (i.path.rpartition("/")[2] in names or i.path.endswith(endings) or i.path.startswith(below))
    )


class Follower:
    """Listens for device events, scans the host again, and updates the kernel's caches and the mounts."""

    def __init__(
        self, machine: Machine, upkeep: Upkeep, invalidator: Invalidator, problems: Problems
    ) -> None:
        self._machine, self._upkeep, self._views = machine, upkeep, upkeep.views
        self._invalidator, self._problems = invalidator, problems
        self._events: list[Event] = []
        #: Removals whose folder was still there. The kernel announces one before it has finished it.
        self._unfinished: list[Event] = []
        self._changed = False
        self._rescanned = False
        self._has_run = False
        self._nvidia_names = nvidia_names()
        self._dev_version = host_dev.version()
        self._overgrown: set[ServedView] = set()
        self._wake = trio.Event()

    def _set_fault(self, topic: str, text: str | None) -> None:
        self._problems.set(DAEMON, topic, fault(text))

    async def rescan(self) -> None:
        """Scan the host. New views see the result at once; the kernel's caches and the mounts follow."""
        try:
            with trio.fail_after(SCAN_SECONDS):
                changed = await self._machine.rescan()
        except (Failure, OSError, trio.TooSlowError) as error:
            cause = "a driver does not answer" if isinstance(error, trio.TooSlowError) else describe(error)
            self._set_fault("scan", f"the host cannot be scanned, so views may be out of date: {cause}")
            return
        self._set_fault("scan", None)
        for served in self._views.served.values():
            served.renew()
        # The mounts can be out of date with the same inventory: a device may have left and returned.
        self._rescanned = True
        self._changed |= changed
        self._wake.set()

    def suspect_everything(self) -> None:
        """Have every path that the kernel has cached checked soon."""
        self._changed = True
        self._wake.set()

    def sweep_soon(self, served: ServedView) -> None:
        self._overgrown.add(served)
        self._wake.set()

    async def renew(self, key: str) -> None:
        """Make one view anew and bring its mounts into line, after a change of its assignment."""
        served = self._views.served[key]
        served.renew()
        await self._invalidator.refresh([served], _cached)
        await self._upkeep.catch_up(SCAN_SECONDS, key)

    async def _suspect_after(self, seconds: float) -> None:
        await trio.sleep(seconds)
        self.suspect_everything()

    async def run(self, *, inherited: bool) -> None:
        """Follow the host, starting with a check of all that the kernel has cached.

        If that cache is `inherited` from an earlier worker, which may have died with invalidations unsent,
        the check is made at once. Otherwise only the last moments' events were missed, and it can wait until
        a new job has got under way.
        """
        urgent, self._has_run = inherited or self._has_run, True  # a run that failed has lost its events
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._suspect_after, 0 if urgent else _CHORE_SECONDS)
            if self._machine.host.live:
                nursery.start_soon(self._listen)
            nursery.start_soon(self._do_chores)
            nursery.start_soon(self._send_leftovers)
            while True:
                await self._wake.wait()
                self._wake = trio.Event()
                try:
                    await self._catch_up()
                    self._set_fault("views", None)
                except (Failure, OSError) as error:
                    self._set_fault("views", f"views may be out of date: {describe(error)}")
                    await trio.sleep(_CHORE_SECONDS)
                    self.suspect_everything()

    async def _catch_up(self) -> None:
        changed, self._changed = self._changed, False
        rescanned, self._rescanned = self._rescanned, False
        events, self._events = self._events, []
        overgrown, self._overgrown = self._overgrown, set()
        everyone = list(self._views.served.values())
        told = LOST not in events and len(events) <= _MAX_EVENTS
        # What the events name comes first: checking all that many views hold takes seconds.
        if events and told:
            keys = [r.key for r in self._upkeep.records if r.view and r.view.assignment.pci_tree]
            rebuilt = [served for served in everyone if served.name in keys]
            await self._invalidator.refresh(everyone, _touched_by(events, rebuilt))
        if changed or rescanned:
            self._upkeep.plan_again()
            await self._upkeep.catch_up(SCAN_SECONDS)
        if changed or not told:
            await self._invalidator.refresh(everyone, _cached)
        await self._invalidator.refresh(overgrown, lambda inode: not inode.stable)

    async def _listen(self) -> None:
        try:
            monitor = await trio.to_thread.run_sync(Monitor)  # a short job must not wait for libudev to load
        except (OSError, ImportError) as error:
            log.warning("no device events (%s): views follow the host by polling", describe(error))
            await self._poll()
            return
        await self.rescan()  # for what came between the first scan and now
        async with trio.open_nursery() as nursery:
            if in_user_namespace():
                nursery.start_soon(self._poll)
            while True:
                await trio.lowlevel.wait_readable(monitor.fileno())
                await trio.sleep(_SETTLE_SECONDS)
                events = [event for event in monitor.drain() if self._matters(event)]
                self._unfinished += filter(self._is_unfinished, events)
                await self._handle(events)
                if LOST in events:  # checking everything is costly, and more events may be lost soon
                    await trio.sleep(_CHORE_SECONDS)

    async def _poll(self) -> None:
        """Watch the kernel's count of events, because a user namespace's own network gets none of them."""
        seen = self._machine.host.sys.text("kernel/uevent_seqnum")
        while True:
            await next_tick(_CHORE_SECONDS)
            previous, seen = seen, self._machine.host.sys.text("kernel/uevent_seqnum")
            if seen != previous:
                await self._handle([LOST])

    def _is_unfinished(self, event: Event) -> bool:
        return event.action == "remove" and self._machine.host.sys.exists(event.paths[0])

    def _matters(self, event: Event) -> bool:
        """Whether an event can make a view out of date. No view caches a container's virtual interface."""
        if event.subsystem == "net" and event.paths[0].startswith(VIRTUAL_NET):
            ports = (port for adapter in self._machine.inventory.adapters for port in adapter.ports)
            return any(netdev.path in event.paths for port in ports for netdev in port.netdevs)
        return event.subsystem != "queues"

    def _needs_scan(self, event: Event) -> bool:
        """Whether an event calls for a new scan of the host.

        Any new part of a managed device does, because its link may be the first in a class to need a cover.
        """
        if event is LOST or event.subsystem.startswith(_SCANNED):
            return True
        addresses = ADDRESS.findall(" ".join(event.paths))
        return event.action == "add" and not self._machine.layout.common.issuperset(addresses)

    async def _handle(self, events: list[Event]) -> None:
        if any(map(self._needs_scan, events)):
            await self.rescan()
        await self._follow_dev()
        if events:
            self._events = [LOST] if len(self._events) > _MAX_EVENTS else self._events + events
            self._wake.set()

    async def _follow_dev(self) -> None:
        """Pass changes of the host's /dev on to the jobs that have a copy. Not all come with an event."""
        if (version := host_dev.version()) != self._dev_version:
            self._dev_version = version
            if (names := nvidia_names()) != self._nvidia_names:
                self._nvidia_names = names
                await self.rescan()
            self._upkeep.plan_again()

    async def _do_chores(self) -> None:
        while True:
            await next_tick(_CHORE_SECONDS)
            if self._machine.on_probation or self._machine.outdated or self._problems.get(DAEMON, "scan"):
                await self.rescan()
            unfinished, self._unfinished = self._unfinished, []
            await self._handle(unfinished)

    async def _send_leftovers(self) -> None:
        """Invalidate the folders of views that are gone, and whatever could not be invalidated earlier."""
        while True:
            await next_tick(_CHORE_SECONDS)
            closed, self._views.closed = self._views.closed, []
            await self._invalidator.notify([(ROOT, name) for name in closed])
            error = self._invalidator.error
            self._set_fault(
                "invalidation", f"views may show removed devices: {describe(error)}" if error else None
            )
