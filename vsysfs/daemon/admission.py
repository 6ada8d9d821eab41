"""A new container's way into the daemon. Every front end makes a `Request`, and gives it to `admit`."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from vsysfs.base.errors import Failure, describe
from vsysfs.base.processes import ProcessId, mount_namespace, namespace, pid_of, root_of
from vsysfs.base.progress import lack_of_descriptors
from vsysfs.daemon.decider import Decider, Refused, in_thread
from vsysfs.daemon.follower import Follower
from vsysfs.daemon.problems import DAEMON, Problems
from vsysfs.daemon.record import Announcement, Origin, Record, SavedView, SlurmStep
from vsysfs.daemon.records import Records
from vsysfs.daemon.status import describe_view
from vsysfs.daemon.upkeep import Upkeep
from vsysfs.daemon.watch import KEEPERS_DESCRIPTORS
from vsysfs.oci.container import Container
from vsysfs.oci.node_files import nodes_in_dev
from vsysfs.oci.spec import netdevs_in
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.summary import as_text, summarize

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """A front end's request for a view. The front end still owns `pidfd`, and must close it."""

    container: Container
    pidfd: int
    origin: Origin = "container"
    rootfs: str = "/"  # where the process finds the root that it will have
    #: It comes from NRI, which knows the pod's labels, and so may overrule what was decided for a hook.
    knows_pod: bool = False
    #: If the worker dies, the front end asks again, and the job waits meanwhile.
    asks_again: bool = True
    step: SlurmStep | None = None

    @cached_property
    def process(self) -> ProcessId:
        return ProcessId.of(pid_of(self.pidfd))


@dataclass
class Admission:
    """Decides on each new container, saves its record, and has its view mounted."""

    decider: Decider
    upkeep: Upkeep
    problems: Problems
    _follower: Follower
    #: The daemon is detaching every container, and will then stop.
    stopping: bool = False

    @property
    def records(self) -> Records:
        return self.upkeep.records

    @property
    def auditing(self) -> bool:
        return self.decider.policies.auditing

    async def admit(self, request: Request) -> Record | None:
        """Return the container's record if it has its view now, or None if it is left alone.

        Raises Failure if it should have a view but did not get one, or Refused if it must not start at all.
        Neither is raised for a container with no GPU or adapter, unless the policy forbids it, because a node
        needs such containers in order to boot and be repaired.
        """
        with self.noting_failure(request.container.title):
            try:
                return await self._admit(request)
            except (Failure, OSError) as error:
                if self.auditing or not self.decider.may_start_anyway(request.container, error):
                    raise
                self._enter(
                    request, outcome="skipped", reason=self.starts_unfiltered(request.container, error)
                )
                return None

    def starts_unfiltered(self, container: Container, error: Exception) -> str:
        """Log that a container with no device starts although it could not get its view, and return why."""
        reason = f"it has no GPU or adapter, so it starts with an unfiltered /sys: {describe(error)}"
        log.warning("container %s: %s", container.title, reason)
        self.records.counts["failed"] += 1
        return reason

    async def _admit(self, request: Request) -> Record | None:
        from vsysfs.policy.selection.decide import Skipped

        known = self._record_of(request)
        container = self._describe(request.container, known)
        if known and known.outcome == "detached":
            return None
        if self.auditing:
            if not (known and known.has_view):  # one that got its view before the audit began keeps it
                await self._audit(request, container)
            return None
        decision = await self.decider.decide(container)
        if self.stopping:  # it gets no record, so the next daemon will report it as missed
            log.info("container %s: left alone: the daemon is stopping", container.title)
            return None
        if not isinstance(decision, Skipped):
            return await self._attach(request, decision)
        if (known := self._record_of(request)) and known.has_view:
            log.warning("container %s: keeps the view that its hook gave it", container.title)
            return known
        self._skip(request, decision.reason)
        return None

    def _record_of(self, request: Request) -> Record | None:
        """Return this process's record, or the one that NRI made for its container before it started."""
        record = self.records.of_process(request.process)
        same_id = (r for r in self.records if r.id == request.container.id and r.process is None)
        return record or next(same_id, None)

    def _describe(self, container: Container, known: Record | None) -> Container:
        """Return the container with what other front ends have told of it."""
        if known and (told := known.announced):
            container = replace(
                container,
                labels={**told.labels, **container.labels},
                annotations={**told.annotations, **container.annotations},
                views=tuple(dict.fromkeys(container.views + told.views)),
            )
        if known and (sysfs := self.upkeep.views.own_sysfs(known.key)):  # its /sys is covered by now
            container = replace(container, netdevs=netdevs_in(sysfs.fd))
        return container

    def _record_for(self, request: Request, **changes: Any) -> Record:
        container, known = request.container, self._record_of(request)
        record = known or Record(self.records.new_key(), container.id, "announced")
        announced = record.announced or (Announcement() if request.knows_pod else None)
        name = container.name if request.knows_pod else record.name or container.name
        return replace(
            record, process=request.process, name=name, announced=announced, step=request.step, **changes
        )

    async def _attach(self, request: Request, decision: Assignment) -> Record | None:
        container = request.container
        shared = (mount_namespace("self"), mount_namespace(1))
        if request.rootfs == "/" and namespace(request.process.pid, "mnt") in shared:
            raise Failure("it has no mount namespace of its own")
        if not ((known := self._record_of(request)) and known.view):
            view = await self._new_view(request, decision)
        if not ((known := self._record_of(request)) and known.view):
            record = self._record_for(request, outcome="attached", reason="", would_get=None, view=view)
        elif request.knows_pod:
            record = self._record_for(request, view=replace(known.view, assignment=decision))
        else:
            record = known  # a hook that fires twice changes nothing
        assert record.view
        self.upkeep.track(record)
        if known and known.view and known.view.assignment != record.view.assignment:
            await self._follower.renew(record.key)
        if not record.view.mounted:
            try:
                await self.upkeep.mount(record.key, request.rootfs)
            except (Failure, OSError) as error:
                raise Refused(f"its view could not be mounted: {describe(error)}") from None
            self.records.counts["attached"] += 1
            summary = describe_view(record, self.decider.machine.inventory)
            log.info("container %s: attached: %s", container.title, as_text(summary))
            for doubt in filter(None, (container.doubt, decision.doubt)):
                log.warning("container %s: %s", container.title, doubt)
        return self.records.get(record.key)

    async def reassign(self, record: Record, assignment: Assignment) -> None:
        """Give a running container's view other devices."""
        assert record.view
        self.upkeep.track(replace(record, view=replace(record.view, assignment=assignment)))
        await self._follower.renew(record.key)

    async def _new_view(self, request: Request, decision: Assignment) -> SavedView:
        keepers_lack = self.problems.get(DAEMON, KEEPERS_DESCRIPTORS)
        if lack := lack_of_descriptors(os.getpid(), "worker") or (keepers_lack and keepers_lack.text):
            raise Failure(lack)
        container, pid = request.container, request.process.pid
        # The nodes that a view may remove are noted while they are all still there.
        removable = self.decider.managed(container.nodes) if container.own_dev else ()
        nodes = await in_thread(lambda: nodes_in_dev(pid, request.rootfs, removable)) if removable else ()
        return SavedView(
            decision,
            request.origin,
            born=time.time_ns(),
            first_root=root_of(pid) if request.asks_again else None,
            masked=container.masked,
            read_only=container.read_only,
            own_dev=container.own_dev,
            dev_nodes=nodes,
        )

    def _skip(self, request: Request, reason: str) -> None:
        self.records.counts["skipped"] += 1
        log.info("container %s: left alone: %s", request.container.title, reason)
        if not request.container.pause:  # each pod has one, and nobody asks about it
            self._enter(request, outcome="skipped", reason=reason, would_get=None)

    def _enter(self, request: Request, **changes: Any) -> None:
        """Save the record of a container that gets no view.

        If it has half a view, its record stays as it is, so that upkeep.py finishes the mounting.
        """
        try:
            if not (record := self._record_for(request, **changes)).view:
                self.upkeep.track(record)
        except (Failure, OSError) as error:  # this is no reason to stop a container
            log.warning(
                "container %s: `status` will not list it: %s", request.container.title, describe(error)
            )

    # Audit

    async def _audit(self, request: Request, container: Container) -> None:
        """Decide as usual, but only log and record what the container would have got."""
        would_get, refusal = None, ""
        try:
            decision = await self.decider.decide(await self._with_grant(request, container))
        except Refused as error:
            refusal = describe(error)
            if self.decider.may_start_anyway(container, error):
                return self._skip(request, f"it has no GPU or adapter, and would get no view: {refusal}")
            would, text = "refuse", f"would be refused: {refusal}"
        else:
            if not isinstance(decision, Assignment):
                return self._skip(request, decision.reason)
            would_get, summary = decision, summarize(decision, self.decider.machine.inventory)
            would = "break" if decision.harm else "lose" if decision.lost else "keep"
            text = f"would break: {decision.harm}; " if decision.harm else ""
            text += f"would get {as_text(summary, 'would lose')}"
        if not (
            (known := self._record_of(request)) and known.outcome == "audited"
        ):  # a hook and NRI both ask
            self.records.counts.update(["audited", f"would {would}"])
        level = logging.INFO if would in ("keep", "lose") else logging.WARNING
        log.log(level, "container %s: audit: %s", request.container.title, text)
        return self._enter(request, outcome="audited", reason=refusal, would_get=would_get)

    async def _with_grant(self, request: Request, container: Container) -> Container:
        """Return the container with the nodes that NRI or Podman's `precreate` would have added."""
        if not request.knows_pod and not container.views:
            return container
        view, nodes = await self.decider.grant(container)
        if view is None or (not request.knows_pod and view not in container.views):
            return container
        rdevs = container.nodes.union(node.rdev for node in nodes)
        return replace(container, views=(*container.views, view), nodes=rdevs)

    # Errors

    @contextmanager
    def harmless_in_audit(self) -> Iterator[None]:
        """Suppress any error during an audit, which must stop no container. The caller logs a Failure."""
        try:
            yield
        except Exception as error:
            if not self.auditing:
                raise
            if not isinstance(error, Failure):
                is_bug = not isinstance(error, OSError)
                log.error("a container could not be audited: %s", describe(error), exc_info=is_bug)

    @contextmanager
    def noting_failure(self, title: str) -> Iterator[None]:
        """Count and log an error, and raise it as a Failure."""
        try:
            yield
        except (Failure, OSError) as error:
            self.records.counts["refused" if isinstance(error, Refused) else "failed"] += 1
            log.error("container %s: %s", title, describe(error))
            raise error if isinstance(error, Failure) else Failure(describe(error)) from None
