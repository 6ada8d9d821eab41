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
from vsysfs.daemon.admission import Lifecycle
from vsysfs.daemon.decider import in_thread
from vsysfs.daemon.views import FrontEnd, ViewRequest
from vsysfs.frontends.nri import translate
from vsysfs.frontends.nri.messages import STATE_RUNNING, STATE_STOPPED, Message
from vsysfs.frontends.nri.skipped import SkippedContainers
from vsysfs.host.inventory import Node
from vsysfs.oci.container import Container
from vsysfs.policy.assignment import Assignment

log = logging.getLogger(__name__)

_LATE_AT_ONCE = 4  # a node's worth of late containers must not hold up one that is starting


@dataclasses.dataclass
class _Work:
    """Goes on after the runtime has had its answer, if it takes too long."""

    awaited: bool = True
    done: trio.Event = dataclasses.field(default_factory=trio.Event)
    error: Exception | None = None


class ContainerEvents:
    """Handles the events. The runtime may be kept waiting for `patience` s. A Failure stops the container."""

    def __init__(self, lifecycle: Lifecycle, background: trio.Nursery, skipped: SkippedContainers) -> None:
        self._skipped = skipped
        self._lifecycle = lifecycle
        self._background = background
        self._late_room = trio.Semaphore(_LATE_AT_ONCE)
        #: The containers that the runtime has told of, and whether their start has been seen to.
        self._started = dict.fromkeys(lifecycle.status.missed, False) | dict.fromkeys(skipped.ids(), True)

    async def create(self, pod: Message, container: Message, patience: float) -> dict[str, object]:
        """Returns the adjustment. It refuses here what it can, because kubelet tries a creation again."""
        adjustment = None
        self._started[container.id] = False
        if self._lifecycle.unattached.auditing:
            with self._lifecycle.unattached.harmless_in_audit():
                self._lifecycle.announced[container.id] = translate.describe_container(pod, container)
            return {}

        async def prepare(_: _Work) -> None:
            nonlocal adjustment
            described, nodes = await self._with_grant(translate.describe_container(pod, container))
            adjustment = translate.adjustment(container, nodes)
            if container.id in self._started:
                self._lifecycle.announced[container.id] = described
            to_be = dataclasses.replace(described, nodes=described.nodes | {node.rdev for node in nodes})
            if not await self._may_get_view(to_be) and not nodes:
                adjustment = {}

        try:
            await self._within(patience, prepare)
        except Failure:
            self._lifecycle.status.outcomes["refused"] += 1
            self.remove(container.id)
            raise
        if adjustment is None:
            raise Failure("the devices to grant could not be chosen in time")
        return adjustment

    async def start(self, pod: Message, container: Message, patience: float) -> None:
        self._started[container.id] = True
        if container.id in self._lifecycle.views and container.id in self._lifecycle.announced:
            return  # a hook has attached it, with all that we know
        with self._lifecycle.unattached.harmless_in_audit():
            await self._within(patience, lambda work: self._attach(pod, container, work))

    def after_start(self, pod: Message, container: Message) -> None:
        """Catches a container whose start came while we were not connected."""
        if not self._started.get(container.id):
            self._catch_up(pod, container)

    def synchronize(self, containers: Iterable[tuple[Message, Message]]) -> None:
        """Takes all that the runtime has, as (pod, container)."""
        gone = set(self._started)
        for pod, container in containers:
            gone.discard(container.id)
            running = container.state == STATE_RUNNING or (container.pid and container.state != STATE_STOPPED)
            if running:
                self.after_start(pod, container)
        for id in gone:
            self.remove(id)

    def remove(self, id: str) -> None:
        self._started.pop(id, None)
        self._skipped.discard(id)
        self._lifecycle.release(id)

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

        self._started[container.id] = True
        if container.id not in self._lifecycle.views:
            self._background.start_soon(_perform, in_turn, _Work(awaited=False))

    async def _with_grant(self, container: Container) -> tuple[Container, list[Node]]:
        """The container as one that has asked for the view that grants to it, and that view's nodes."""
        view, nodes = await self._lifecycle.decider.grant(container)
        return dataclasses.replace(container, views=(*container.views, view)) if view else container, nodes

    async def _attach(self, pod: Message, container: Message, work: _Work) -> None:
        if self._lifecycle.unattached.auditing:  # even if its audit fails, no later policy may reach it
            self._skipped.add(container.id)
        named = translate.describe_container(pod, container)
        if not container.pid:
            if container.id not in self._lifecycle.views and await self._wants_view(named):
                self._report(named, "the runtime's NRI names no process; add the hook with `vsysfs install`")
            return
        try:
            pidfd = pidfd_open(container.pid)
        except ProcessLookupError:
            return
        try:
            if _is_own_process(container):
                await self._attach_process(pod, container, pidfd, work)
            else:
                log.warning("container %s is left alone: it does not run on this kernel", named.title)
        except (Failure, OSError) as error:
            if readable(pidfd):  # it has exited
                return
            if self._lifecycle.unattached.auditing:
                log.error("container %s could not be audited: %s", named.title, describe(error))
                return
            if not work.awaited:
                self._report(named, f"it runs with no view: {describe(error)}")
                return
            # CRI-O only logs our error, and would start it. Nothing of the workload has run yet.
            with suppress(ProcessLookupError):
                pidfd_send_signal(pidfd, signal.SIGKILL)
            raise
        finally:
            os.close(pidfd)

    async def _attach_process(self, pod: Message, container: Message, pidfd: int, work: _Work) -> None:
        had_view = container.id in self._lifecycle.views
        started = await in_thread(lambda: translate.describe_started(pod, container))
        auditing = self._lifecycle.unattached.auditing  # an audit works the grant out itself
        described, nodes = (started, []) if auditing else await self._with_grant(started)
        if not await self._lifecycle.attach(ViewRequest(FrontEnd.NRI, described, pidfd)):
            self._skipped.add(container.id)
            return
        if lacking := [f"/dev/{node.path}" for node in nodes if node.rdev not in described.nodes]:
            self._report(described, f"it was created without its grant of {' '.join(lacking)}; restart it")
        elif not work.awaited and not had_view:
            self._report(described, "it got its view late, and may have seen the whole host; restart it")

    async def _may_get_view(self, container: Container) -> bool:
        """For one that is being made, which hooks and CDI may yet give devices. Raises Failure if refused."""
        decider = self._lifecycle.decider
        if not any(v.match and v.match.has_devices is not None for v in decider.policies.current.views):
            return isinstance(await decider.decide(container), Assignment)
        return True  # its start will tell

    async def _wants_view(self, container: Container) -> bool:
        try:
            return isinstance(await self._lifecycle.decider.decide(container), Assignment)
        except Failure:
            return True

    def _report(self, container: Container, reason: str) -> None:
        if container.id in self._started:  # or it has been removed meanwhile
            self._lifecycle.status.note_missed(container, reason)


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
