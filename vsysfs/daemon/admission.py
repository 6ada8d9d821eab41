"""A container's way through the daemon: it is described, decided on, served, mounted and released."""

import dataclasses
import logging
import os
from functools import cached_property

from vsysfs.base.control import namespace
from vsysfs.base.errors import Failure, describe
from vsysfs.base.processes import mount_namespace, start_time
from vsysfs.base.progress import lack_of_descriptors
from vsysfs.daemon.decider import Decider, Refused, in_thread
from vsysfs.daemon.follower import Follower
from vsysfs.daemon.problems import KEEPERS_DESCRIPTORS
from vsysfs.daemon.records import Phase
from vsysfs.daemon.status import WorkerStatus
from vsysfs.daemon.unattached import Unattached
from vsysfs.daemon.views import ContainerView, FrontEnd, ViewRequest, Views
from vsysfs.oci.container import Container
from vsysfs.oci.node_files import nodes_in_dev
from vsysfs.oci.spec import netdevs_in
from vsysfs.policy.assignment import Assignment

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Lifecycle:
    """What the front ends that bring containers call."""

    decider: Decider
    views: Views
    status: WorkerStatus
    _follower: Follower
    #: What NRI told of containers as they were created. A hook learns no labels, and few annotations.
    announced: dict[str, Container] = dataclasses.field(default_factory=dict)
    #: The daemon is detaching every container, and will then stop.
    stopping: bool = False

    @cached_property
    def unattached(self) -> Unattached:
        return Unattached(self.decider, self.views, self.status.outcomes)

    async def attach(self, request: ViewRequest) -> bool:
        """Give a container its view, or return False if the policy leaves it alone. Raises Failure."""
        with self.status.noting_failure(request.container.title):
            from vsysfs.policy.selection.decide import Skipped

            container, started = self._describe(request), start_time(request.pid)
            if self.views.roster.has(request.pid, started, "detached"):
                return False
            if self.unattached.auditing:
                if request.pid not in self.views.by_pid:  # or it came before the audit, and keeps its view
                    await self.unattached.audit(request, container)
                return False
            decision = await self.decider.decide(container)
            if isinstance(decision, Assignment):
                request = await self._with_dev_nodes(request)
            if self.stopping:
                decision = Skipped("the daemon is stopping")
            attached = self.views.by_pid.get(request.pid)
            if attached and attached.exited:  # an earlier process with this pid
                self.views.remove(attached)
                attached = None
            if isinstance(decision, Assignment):
                await self._mount(request, await self._serve(request, attached, decision), decision)
                return True
            if attached:
                log.warning("container %s: keeps the view that its hook gave it", container.title)
            else:
                self.unattached.note_skipped(request, decision.reason)
            return attached is not None

    def _describe(self, request: ViewRequest) -> Container:
        """Return the container with what other front ends have told of it."""
        container = request.container
        if told := self.announced.get(container.id):
            annotations = {**told.annotations, **container.annotations}
            views = tuple(dict.fromkeys(container.views + told.views))
            container = dataclasses.replace(
                container, labels=told.labels, annotations=annotations, views=views
            )
        if (known := self.views.by_pid.get(request.pid)) and known.netns_sysfs:  # its /sys is covered by now
            container = dataclasses.replace(container, netdevs=netdevs_in(known.netns_sysfs.fd))
        return container

    async def _with_dev_nodes(self, request: ViewRequest) -> ViewRequest:
        """Note the nodes that a view may remove, while they are all still there."""
        removable = self.decider.managed(request.container.nodes)
        if not (removable and request.container.own_dev) or request.pid in self.views.by_pid:
            return request
        nodes = await in_thread(lambda: nodes_in_dev(request.pid, request.rootfs, removable))
        return dataclasses.replace(request, dev_nodes=nodes)

    async def _serve(
        self, request: ViewRequest, known: ContainerView | None, decision: Assignment
    ) -> ContainerView:
        shared = (mount_namespace("self"), mount_namespace(1))
        if request.has_final_root and namespace(request.pid, "mnt") in shared:
            raise Failure("it has no mount namespace of its own")
        if known is None:
            if lack := lack_of_descriptors(os.getpid(), "worker") or self.status.faults.current.get(
                KEEPERS_DESCRIPTORS
            ):
                raise Failure(lack)
            return self.views.create(request, decision)
        # NRI knows the pod's labels, which a hook did not. A hook that fires twice changes nothing.
        if request.front_end is FrontEnd.NRI and known.record.assignment != decision:
            self.views.update(known, assignment=decision, name=request.container.name)
            await self._follower.renew(known.served)
        return known

    async def _mount(self, request: ViewRequest, attached: ContainerView, decision: Assignment) -> None:
        fresh = attached.record.phase is not Phase.SERVING
        try:
            await self.views.apply(attached, request.rootfs)
        except (Failure, OSError) as error:
            raise Refused(f"its view could not be mounted: {describe(error)}") from None
        if fresh:
            self.status.note_attached(request.container, attached.record)
            for doubt in filter(None, (request.container.doubt, decision.doubt)):
                log.warning("container %s: %s", request.container.title, doubt)

    async def note_detached(self, pid: int) -> None:
        """Log what `vsysfs detach` has done. It returns once the mounter has left that container."""
        if (attached := self.views.by_pid.get(pid)) and self.views.is_detached(attached):
            async with attached.lock:
                self.status.forget_missed(attached.record.id)
                self.status.outcomes["detached"] += 1
                log.info("container %s: detached", attached.title)

    def release(self, id: str, bundle: str | None = None) -> None:
        """Forget a container. Ids are unique only within one runtime's folder, so a hook names the bundle."""
        self.status.forget_missed(id)
        self.announced.pop(id, None)
        self.views.roster.forget_exited()
        for attached in list(self.views.by_pid.values()):
            if attached.record.id == id and (attached.exited or bundle in (None, attached.record.bundle)):
                self.views.remove(attached)
