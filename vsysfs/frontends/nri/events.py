"""What happens to a container at each of NRI's events.

Devices can be added only at creation. The view goes on at the start event: the container's process exists by
then, with its mounts and what hooks added, and waits for our answer before it runs the workload.
"""

import dataclasses
import logging
import os
import signal
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from pathlib import Path

import trio

from vsysfs.base.channel import readable
from vsysfs.base.errors import Failure, describe
from vsysfs.base.pidfd import pidfd_open, pidfd_send_signal
from vsysfs.base.processes import ProcessId
from vsysfs.daemon.admission import Admission, Request
from vsysfs.daemon.decider import Refused, in_thread
from vsysfs.daemon.record import Announcement, Record
from vsysfs.frontends.nri import translate
from vsysfs.frontends.nri.messages import STATE_RUNNING, STATE_STOPPED, Message
from vsysfs.host.inventory import Node
from vsysfs.oci.container import Container
from vsysfs.policy.assignment import Assignment

log = logging.getLogger(__name__)

_LATE_AT_ONCE = 4  # a node's worth of late containers must not hold up one that is starting


@dataclasses.dataclass
class _Work:
    """The handling of one event. If it takes too long, it goes on after the runtime has had its answer."""

    awaited: bool = True
    done: trio.Event = dataclasses.field(default_factory=trio.Event)
    error: Exception | None = None


class ContainerEvents:
    """Handles NRI's events.

    The runtime may be kept waiting for `patience` seconds. A Failure that is raised here stops the container.
    """

    def __init__(self, admission: Admission, background: trio.Nursery) -> None:
        self._admission, self._records, self._decider = admission, admission.records, admission.decider
        self._background = background
        self._late_room = trio.Semaphore(_LATE_AT_ONCE)
        #: The ids of the containers that are being attached just now.
        self._in_hand: set[str] = set()

    async def create(self, pod: Message, container: Message, patience: float) -> dict[str, object]:
        """Return the devices and variables to add to a container that is being created.

        A container is refused here rather than at its start if possible, because kubelet retries a creation.
        """
        if self._admission.auditing:
            with self._admission.harmless_in_audit():
                self._announce(translate.describe_container(pod, container))
            return {}
        adjustment = None

        async def prepare(work: _Work) -> None:
            nonlocal adjustment
            described = translate.describe_container(pod, container)
            try:
                described, nodes = await self._with_grant(described)
            except Failure as error:
                if isinstance(error, Refused) or not self._decider.may_start_anyway(described, error):
                    raise
                nodes = []
            adjustment = translate.adjustment(container, nodes)
            if work.awaited:
                self._announce(described)
            to_be = dataclasses.replace(described, nodes=described.nodes | {node.rdev for node in nodes})
            if not await self._may_get_view(to_be) and not nodes:
                adjustment = {}

        try:
            await self._within(patience, prepare)
        except Failure:
            self._records.counts["refused"] += 1
            self.remove(container.id)
            raise
        if adjustment is None:
            raise Failure("the devices to grant could not be chosen in time")
        return adjustment

    def _announce(self, container: Container) -> None:
        """Save the labels and annotations that a hook will not see.

        If that fails, the start event has them.
        """
        told = Announcement(container.labels, container.annotations, container.views)
        with suppress(OSError):
            self._records.put(dataclasses.replace(self._record_of(container), announced=told))

    def _record_of(self, container: Container) -> Record:
        known = self._records.with_id(container.id)
        return known or Record(self._records.new_key(), container.id, "announced", name=container.name)

    def _has_view(self, id: str) -> bool:
        record = self._records.with_id(id)
        return bool(record and record.has_view and record.view and record.view.mounted)

    async def start(self, pod: Message, container: Message, patience: float) -> None:
        record = self._records.with_id(container.id)
        if record and record.announced and self._has_view(container.id):
            return  # a hook has attached it, with all that we know
        self._in_hand.add(container.id)
        with self._admission.harmless_in_audit():
            await self._within(patience, lambda work: self._attach(pod, container, work))

    def after_start(self, pod: Message, container: Message) -> None:
        """Catch a container whose start came while we were not connected."""
        record = self._records.with_id(container.id)
        # One that was judged with all that NRI knows stays as it is, whatever the policy says by now.
        is_judged = record and (record.view or (record.announced and record.outcome != "announced"))
        if not is_judged:
            self._catch_up(pod, container)

    def synchronize(self, containers: Iterable[tuple[Message, Message]]) -> None:
        """Bring the records into line with the runtime's full list, given as (pod, container) pairs."""
        gone = {record.id for record in self._records}
        for pod, container in containers:
            gone.discard(container.id)
            record = self._records.with_id(container.id)
            if container.state == STATE_RUNNING or (container.pid and container.state != STATE_STOPPED):
                is_worth_a_try = record and record.outcome == "missed" and not record.view
                (self._catch_up if is_worth_a_try else self.after_start)(pod, container)
        for id in gone:
            self.remove(id)

    def remove(self, id: str) -> None:
        """Forget a container whose process we never knew. Any other record ends with its last process."""
        if (record := self._records.with_id(id)) and record.process is None:
            self._admission.upkeep.end(record.key)

    async def _within(self, patience: float, action: Callable[[_Work], Awaitable[None]]) -> None:
        work = _Work()
        self._background.start_soon(_perform, action, work)
        with trio.move_on_after(patience):
            await work.done.wait()
        work.awaited = False
        if work.error:
            raise work.error

    def _catch_up(self, pod: Message, container: Message) -> None:
        async def in_turn(work: _Work) -> None:
            async with self._late_room:
                await self._attach(pod, container, work)

        if container.id not in self._in_hand:
            self._in_hand.add(container.id)
            self._background.start_soon(_perform, in_turn, _Work(awaited=False))

    async def _with_grant(self, container: Container) -> tuple[Container, list[Node]]:
        """Return the container as one that has asked for the view that grants to it, and its nodes."""
        view, nodes = await self._decider.grant(container)
        return dataclasses.replace(container, views=(*container.views, view)) if view else container, nodes

    async def _attach(self, pod: Message, container: Message, work: _Work) -> None:
        try:
            named = translate.describe_container(pod, container)
            if container.pid:
                await self._attach_process(pod, container, named, work)
            elif self._admission.auditing or not await self._needs_view(named):
                self._leave_alone(named, "the runtime's NRI names no process")
            elif not self._has_view(container.id):
                self._report(named, "the runtime's NRI names no process; add the hook with `vsysfs install`")
        except Exception:
            if self._admission.auditing:  # no later policy may reach it
                self._leave_alone(Container(container.id), "it could not be audited")
            raise
        finally:
            self._in_hand.discard(container.id)

    async def _attach_process(self, pod: Message, container: Message, named: Container, work: _Work) -> None:
        pidfd = None
        try:
            pidfd = pidfd_open(container.pid)
            if _is_own_process(container):
                await self._admit(pod, container, pidfd, work)
            else:
                self._leave_alone(named, "it does not run on this kernel")
        except (Failure, OSError) as error:
            if isinstance(error, ProcessLookupError) or (pidfd is not None and readable(pidfd)):
                return  # it has exited
            if self._admission.auditing:
                log.error("container %s could not be audited: %s", named.title, describe(error))
                self._leave_alone(named, "it could not be audited")
            elif not isinstance(error, Refused) and self._decider.may_start_anyway(named, error):
                self._leave_alone(named, self._admission.starts_unfiltered(named, error))
            elif not work.awaited:
                self._report(named, f"it runs with no view: {describe(error)}", container.pid)
            else:
                # CRI-O only logs our error, and would start it. Nothing of the workload has run yet.
                with suppress(ProcessLookupError):
                    if pidfd is not None:
                        pidfd_send_signal(pidfd, signal.SIGKILL)
                raise
        finally:
            if pidfd is not None:
                os.close(pidfd)

    async def _admit(self, pod: Message, container: Message, pidfd: int, work: _Work) -> None:
        had_view = self._has_view(container.id)
        started = await in_thread(lambda: translate.describe_started(pod, container))
        # An audit works the grant out itself.
        described, nodes = (started, []) if self._admission.auditing else await self._with_grant(started)
        record = await self._admission.admit(Request(described, pidfd, knows_pod=True, asks_again=False))
        if record is None:
            return
        if lacking := [f"/dev/{node.path}" for node in nodes if node.rdev not in described.nodes]:
            reason = f"it was created without its grant of {' '.join(lacking)}; restart it"
            self._report(described, reason, container.pid)
        elif not work.awaited and not had_view:
            self._admission.upkeep.note_late(record)

    async def _may_get_view(self, container: Container) -> bool:
        """Return whether a container that is being created may get a view. Raises Failure if it is refused.

        Hooks and CDI may still give it devices, so the final answer comes only at its start.
        """
        if self._decider.hangs_on_devices(container):
            return True  # its start will tell
        try:
            decision = await self._decider.decide(container)
        except Failure as error:
            if not self._decider.may_start_anyway(container, error):
                raise
            return True
        # What looks like a node agent is a workload once it has a device.
        return isinstance(decision, Assignment) or bool(container.agent_volume and not container.privileged)

    async def _needs_view(self, container: Container) -> bool:
        """Return whether it is a problem if the container runs with no view."""
        try:
            decision = await self._decider.decide(container)
        except Failure as error:
            return not self._decider.may_start_anyway(container, error)
        return isinstance(decision, Assignment) and decision.concerns_devices

    def _leave_alone(self, container: Container, reason: str) -> None:
        """Save that a container which has no outcome yet has been judged."""
        if (record := self._record_of(container)).outcome == "announced":
            log.info("container %s: left alone: %s", container.title, reason)
            judged = dataclasses.replace(record, outcome="skipped", reason=reason, announced=Announcement())
            with suppress(OSError):
                self._records.put(judged)

    def _report(self, container: Container, reason: str, pid: int = 0) -> None:
        """Save a container as missed. With its `pid`, the problem ends when it does, even without NRI."""
        record = self._record_of(container)
        with suppress(FileNotFoundError, ProcessLookupError):  # it has exited
            process = record.process or (ProcessId.of(pid) if pid else None)
            announced = record.announced or Announcement()
            self._admission.upkeep.note_missed(
                dataclasses.replace(record, process=process, announced=announced), reason
            )


async def _perform(action: Callable[[_Work], Awaitable[None]], work: _Work) -> None:
    """Do the work and note its error: one container's fault must not end the worker."""
    try:
        await action(work)
    except Exception as error:
        work.error = error
        if not work.awaited:
            log.error("NRI: %s", describe(error), exc_info=not isinstance(error, Failure))
    work.done.set()


def _is_own_process(container: Message) -> bool:
    """Whether the pid is in the container's cgroup. Kata and gVisor name one that serves the whole pod."""
    if container.id not in container.linux.cgroups_path:
        return True
    return os.fsencode(container.id) in Path(f"/proc/{container.pid}/cgroup").read_bytes()
