"""Runs a loop for each record, which keeps the job's mounts in line with that record.

A container's loop runs whenever its process exits, its mount table changes, the host changes, or its record
does. A pass first finds who still uses the view, and ends the record if nobody does. It then has the mounter
reconcile their namespaces with the view's plan or, for a container that is detached, with the real /sys.
"""

import logging
from dataclasses import dataclass, field, replace

import trio

from vsysfs.base.errors import Failure, describe
from vsysfs.base.mountinfo import read_mounts
from vsysfs.base.processes import mount_namespace, root_of
from vsysfs.daemon.detach import has_started, take_view_out
from vsysfs.daemon.mounter_link import Mounter
from vsysfs.daemon.places import is_inner, reconcile_each
from vsysfs.daemon.problems import RETRY_SECONDS, Problem, Problems, fault
from vsysfs.daemon.record import BY_COMMAND, LATE, Record, as_detached
from vsysfs.daemon.records import Records
from vsysfs.daemon.users import User, UserSearch, end_pause_processes
from vsysfs.daemon.views import Views
from vsysfs.daemon.watcher import WatchedProcess, Watcher
from vsysfs.mounts.plan import Outcome, Place, Plan

log = logging.getLogger(__name__)

#: How many loops may use the mounter at once. A limit keeps many running containers from starving new ones.
#: Being above one, it keeps a container whose mounts are stuck from holding up the others.
_MOUNTED_AT_ONCE = 4
#: The pause after each pass, so that a job that mounts all the time cannot keep the daemon busy.
_REST_SECONDS = 0.05
_LONGEST_RETRY_SECONDS = 16
#: A job that has unmounted nothing more for this long has finished.
_UNMOUNT_SECONDS = 0.25


@dataclass
class _LoopState:
    """The state of one record's loop. None of it is saved, because a new worker finds it out again."""

    watched: WatchedProcess | None = None
    is_looping: bool = False
    lock: trio.Lock = field(default_factory=trio.Lock)
    woken: trio.Event = field(default_factory=trio.Event)
    caught_up: trio.Event = field(default_factory=trio.Event)
    #: The plan that was last reconciled, and whether the host or the record may have changed since.
    plan: Plan | None = None
    is_outdated: bool = True
    #: The covers and bypasses that all of the job's binds of /sys were last given.
    covers: object = None
    #: The mounts that matter to a view, as they were when they last needed no change.
    mounts: frozenset[int] | None = None

    def wake(self, *, outdated: bool = False) -> None:
        self.is_outdated |= outdated
        self.woken.set()
        if self.caught_up.is_set():
            self.caught_up = trio.Event()


class Upkeep:
    """Every record with a process or a view begins and ends here."""

    def __init__(
        self, records: Records, views: Views, problems: Problems, mounter: Mounter, nursery: trio.Nursery
    ) -> None:
        self.records, self.views, self._problems = records, views, problems
        self._mounter, self._nursery = mounter, nursery
        self._watcher, self._search = Watcher(), UserSearch()
        self._turns = trio.Semaphore(_MOUNTED_AT_ONCE)
        self._states: dict[str, _LoopState] = {}
        #: Set whenever the last record has ended.
        self.has_none_left = trio.Event()

    async def watch(self) -> None:
        """Wake a record's loop whenever its process exits or its mount table changes."""
        await self._watcher.run()

    def track(self, record: Record) -> None:
        """Save a new or changed record, serve its view, and start its loop. Raises OSError."""
        self.records.put(record)
        self.views.open(record)
        if record.process:
            state = self._state(record.key)
            state.wake(outdated=True)
            if not state.is_looping:
                state.is_looping = True
                self._nursery.start_soon(self._loop, record.key, state)

    def note_missed(self, record: Record, reason: str) -> None:
        """Save a container as one that ran without its view. That is a problem until it ends."""
        self.records.counts["missed"] += record.outcome != "missed"
        self.track(replace(record, outcome="missed", reason=reason))

    def note_late(self, record: Record) -> None:
        """Report a container that ran before it had its view. One with no device has come to no harm."""
        if record.view and record.view.assignment.concerns_devices:
            self.note_missed(record, LATE)

    def _state(self, key: str) -> _LoopState:
        """Return a loop's state. None is stored for an ended record, or `catch_up` would wait for it."""
        return self._states.setdefault(key, _LoopState()) if self.records.get(key) else _LoopState()

    def end(self, key: str) -> None:
        """Drop a record, with its view and its problems."""
        if (record := self.records.get(key)) is None:
            return
        if state := self._states.pop(key, None):
            state.woken.set()
            state.caught_up.set()
            if state.watched:
                state.watched.close()
        self.views.close(key)
        self.records.remove(key)
        if record.view:
            log.info("container %s: released", record.title)
        if not self.records:
            self.has_none_left.set()

    def plan_again(self) -> None:
        """Have every view's mounts follow a change of the host."""
        for key, state in self._states.items():
            if key in self.views.served:
                state.wake(outdated=True)

    def reconcile_again(self, key: str) -> None:
        """Have all of a view's namespaces looked at, although its plan is the same."""
        if state := self._states.get(key):
            state.plan = None
            state.wake(outdated=True)

    async def catch_up(self, seconds: float, key: str | None = None) -> None:
        """Wait at most `seconds` until every loop, or that of `key`, has handled all changes so far."""
        self._watcher.call_back()
        with trio.move_on_after(seconds):
            for event in [state.caught_up for other, state in self._states.items() if key in (None, other)]:
                await event.wait()

    # What front ends and commands wait for

    async def mount(self, key: str, rootfs: str = "/") -> None:
        """Mount a view before its job starts. The process finds its root at `rootfs`. Raises Failure."""
        state = self._state(key)
        async with state.lock:
            if (record := self.records.get(key)) is None or self._watch(state, record).has_exited:
                raise Failure("it has exited")
            if record.has_view and record.view and not record.view.mounted:
                await self._mount_for_this_daemon(state, record, rootfs)
                state.covers = state.plan and _covers_of(state.plan)
                self.records.update_view(key, mounted=True, **({"first_root": None} if rootfs == "/" else {}))

    async def detach(self, reason: str, record: Record, patience: float) -> Outcome:
        """Take a view out of its container, waiting `patience` s for it to fall idle. Raises Failure."""
        state = self._state(record.key)
        async with state.lock:
            self._note_detached(record.key, reason)
            try:
                return await self._take_view_out(record.key, patience)
            except (Failure, OSError):
                state.wake(outdated=True)  # the loop tries again, and reports it until that succeeds
                raise

    # The loop

    async def _loop(self, key: str, state: _LoopState) -> None:
        pause: float = RETRY_SECONDS
        while key in self._states:
            state.woken = trio.Event()
            is_done = await self._try_pass(key, state)
            if not state.woken.is_set():
                state.caught_up.set()
            pause = RETRY_SECONDS if is_done else min(pause * 2, _LONGEST_RETRY_SECONDS)
            await trio.sleep(_REST_SECONDS)
            with trio.move_on_after(float("inf") if is_done else pause / 2):
                await state.woken.wait()

    async def _try_pass(self, key: str, state: _LoopState) -> bool:
        """Run one pass, and return False if it must be repeated soon. A failure affects only this record."""
        try:
            async with state.lock:
                is_done = await self._pass(key, state)
        except Exception as error:
            state.is_outdated = True
            if record := self.records.get(key):
                work = "taken out" if record.outcome == "detached" else "brought up to date"
                text = f"container {record.title}: its mounts could not be {work}: {describe(error)}"
                is_dead = record.has_view and not self.views.is_on_this_connection(key)
                problem = fault(text) if is_dead else Problem(text)
                if problem != self._problems.get(key, "mounts"):
                    log.error("%s", text, exc_info=not isinstance(error, Failure | OSError))
                self._problems.set(key, "mounts", problem, quietly=True)
            return False
        self._problems.set(key, "mounts", None)
        return is_done

    async def _pass(self, key: str, state: _LoopState) -> bool:
        while (record := self.records.get(key)) and self._watch(state, record).has_exited:
            await self._find_next_process(record)
            state.is_outdated, state.plan = True, None
        if record is None or record.view is None or record.process is None:
            return True
        if not has_started(record):  # its front end may yet ask again, and its /sys is not at /sys
            return False
        if not record.is_detached_for_good and self.records.is_marked_as_detached(key):
            self._note_detached(key, BY_COMMAND)
            state.is_outdated = True

        is_outdated, state.is_outdated = state.is_outdated, False
        mounts = await _settled_mounts(record.process.pid, None if is_outdated else state.mounts)
        if (record := self.records.get(key)) and (is_outdated or mounts != state.mounts):
            changed = False
            if record.outcome == "detached":
                changed = (await self._take_view_out(key, 0)).changed
            elif record.has_view:
                changed = await self._bring_view_up_to_date(
                    state, record, has_new_mounts=mounts != state.mounts
                )
            state.mounts = None if changed else mounts
        return True

    def _watch(self, state: _LoopState, record: Record) -> WatchedProcess:
        assert record.process
        wanted = record.process, record.view is not None
        if state.watched is None or (state.watched.process, state.watched.with_mounts) != wanted:
            new = WatchedProcess(self._watcher, record.process, state.wake, with_mounts=wanted[1])
            if state.watched:
                state.watched.close()
            state.watched = new
        return state.watched

    async def _find_next_process(self, record: Record) -> None:
        """Go on with another process that has the view, or end the record if there is none."""
        everyone = await self._search.users_of(record.key) if record.view else []
        users = [user for user in everyone if not user.is_pause]
        if not (users and (view := record.view)):
            end_pause_processes(everyone)
            self.end(record.key)
            return
        heir = min(users, key=lambda user: is_inner(user, view))
        # The kernel gives the number of a namespace that has ended to a new one.
        namespace = None if is_inner(heir, view) else view.namespace
        self.records.update_view(record.key, namespace=namespace, first_root=None)
        self.records.update(record.key, process=heir.process)

    async def _bring_view_up_to_date(
        self, state: _LoopState, record: Record, *, has_new_mounts: bool
    ) -> bool:
        """Return whether the mounter had to change anything."""
        assert record.view and record.process
        key, view, last_plan = record.key, record.view, state.plan
        users, is_new_here = [User.of(record.process)], not self.views.is_on_this_connection(key)
        if not view.mounted or is_new_here:
            async with self._turns:
                await self._mount_for_this_daemon(state, record, "/")
            last_plan = None
        if (now := self.records.get(key)) is None or now.view is None:
            return False

        plan = self.views.plan(key)
        if plan != last_plan:
            users = list(
                {user.namespace: user for user in [*await self._search.users_of(key), *users]}.values()
            )
        elif not has_new_mounts:
            return False
        goal = plan.copy()
        goal["only_at_sys"] = _covers_of(plan) == state.covers
        async with self._turns:
            outcome = await reconcile_each(self._mounter, now.view, users, lambda _: goal)
        state.plan, state.covers = plan, _covers_of(plan)

        self.records.update_view(key, mounted=True)
        if (now := self.records.get(key)) is None:
            return False
        if not view.mounted:
            self.note_late(now)
        elif is_new_here:
            log.info("container %s: has its view again", record.title)
        elif outcome.put_back and plan == last_plan:
            folders = " ".join(sorted(outcome.put_back)[:5])
            text = f"container {record.title}: its view was unmounted from {folders}, and was put back"
            if self._problems.note_mended(key, text):
                log.warning("%s", text)
        return outcome.changed

    async def _mount_for_this_daemon(self, state: _LoopState, record: Record, rootfs: str) -> None:
        """Mount a view that is new, or whose covers are a dead daemon's, where the record's process is.

        That is the view's own namespace, unless only namespaces within the job are left.
        """
        assert record.view and record.process and state.watched and state.watched.pidfd is not None
        key, view, pid = record.key, record.view, record.process.pid
        inner = view.mounted and is_inner(User.of(record.process), view)

        def plan_for(mount_points: list[str], sysfs: int | None) -> Plan:
            self.views.take_sysfs(key, list(view.mount_points) if inner else mount_points, sysfs)
            if key not in self.views.served:
                raise Failure("it has exited")
            state.plan = self.views.plan(key)
            return state.plan

        if not inner:
            self.records.update_view(key, namespace=mount_namespace(pid))
        try:
            await self._mounter.attach(Place(pid, state.watched.pidfd, rootfs, inner), key, plan_for)
        except (Failure, OSError):
            state.plan = None
            if rootfs != "/" or root_of(pid) is not None:  # or the loop is about to see it exit
                raise

    def _note_detached(self, key: str, reason: str) -> None:
        if (record := self.records.get(key)) and not record.is_detached_for_good:
            self.records.put(as_detached(record, reason))
            if record.outcome != "detached":
                self.records.counts["detached"] += 1
                log.info("container %s: detached", record.title)

    async def _take_view_out(self, key: str, patience: float) -> Outcome:
        users = await self._search.users_of(key)
        if (record := self.records.get(key)) is None:
            return Outcome(False, [], False)
        self._state(key).plan = None
        is_served = self.views.is_on_this_connection(key)
        return await take_view_out(self._mounter, record, users, "answers" if is_served else "dead", patience)


def _covers_of(plan: Plan) -> object:
    return plan["served"], plan["bypasses"], plan["grafts"]


async def _settled_mounts(pid: int, before: frozenset[int] | None) -> frozenset[int] | None:
    """Return the mounts that matter. If some have gone since `before`, first wait until no more go.

    `umount -R /sys` removes them one by one, and would fail on a cover that we had put back meanwhile.
    """
    while True:
        mounts = await trio.to_thread.run_sync(_mounts_that_matter, pid)
        if before is None or mounts is None or before <= mounts:
            return mounts
        before = mounts if len(mounts) < len(before) else None
        await trio.sleep(_UNMOUNT_SECONDS)


def _mounts_that_matter(pid: int) -> frozenset[int] | None:
    """Return the ids of a process's sysfs mounts, our mounts, and mounts on either. None if it has exited."""
    try:
        mounts = read_mounts(f"/proc/{pid}/mountinfo")
    except OSError:
        return None
    ours = {mount.id for mount in mounts if mount.ours or mount.kind == "sysfs"}
    return frozenset(mount.id for mount in mounts if mount.id in ours or mount.parent in ours)
