"""Asks the policy what a container gets. It changes no view and no container."""

import dataclasses
import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import trio

from vsysfs.base.errors import Exhausted, Failure, Forbidden, describe
from vsysfs.base.nodes import managed_majors
from vsysfs.base.runtime_dir import in_user_namespace
from vsysfs.daemon.machine import Machine
from vsysfs.daemon.policies import Policies
from vsysfs.host.inventory import Node
from vsysfs.oci.container import Container
from vsysfs.policy.assignment import Assignment

if TYPE_CHECKING:
    from vsysfs.policy.selection.decide import Skipped

_T = TypeVar("_T")
_PLAIN_MAJORS = (1, 5, 136)  # null, zero, tty and their like
STALL_SECONDS = 30


class Refused(Failure):
    """The container must not start, whatever the hook's --on-error says."""


async def in_thread(work: Callable[[], _T], waits_for: str = "one of the container's volumes") -> _T:
    """Return the result of work that may block. Raises Failure if it stalls, and leaves the thread behind."""
    with trio.move_on_after(STALL_SECONDS):
        return await trio.to_thread.run_sync(work, abandon_on_cancel=True)
    raise Failure(f"{waits_for} does not answer")


def is_rootless() -> bool:
    return os.geteuid() != 0 or in_user_namespace()


@dataclasses.dataclass
class Decider:
    machine: Machine
    policies: Policies
    _rescan: Callable[[], Awaitable[None]]
    #: Device numbers that belong to drivers we do not manage. Seeing one again causes no new scan.
    _foreign: set[int] = dataclasses.field(default_factory=set)

    async def decide(self, container: Container) -> "Assignment | Skipped":
        """Return the container's devices, or why it is left alone. Raises Failure, or Refused."""
        from vsysfs.policy.selection.decide import Skipped, assign_container

        if container.privileged and container.labels.get("app.kubernetes.io/name") == "vsysfs":
            return Skipped("a vsysfs daemon, which needs the whole host")
        if not container.privileged:
            await self._learn(container.nodes)
        if container.pause and container.nodes & self.machine.planner.managed_nodes:
            # A real pause container has no device, so the annotation is false.
            container = dataclasses.replace(container, pause=False)
        return await self._choose(assign_container, container, container.nodes)

    def hangs_on_devices(self, container: Container) -> bool:
        """Return whether `has_devices` decides which view matches the container."""
        from vsysfs.policy.selection.matching import first_match

        without, with_some = (
            first_match(self.policies.current, dataclasses.replace(container, has_devices=has_devices))
            for has_devices in (False, True)
        )
        return without is not with_some

    async def catch_up(self) -> None:
        """Scan the host again if it has changed in a way that sends no event."""
        if self.machine.outdated:
            await self._rescan()

    def managed(self, nodes: frozenset[int]) -> frozenset[int]:
        """Return those of these device numbers that a view can hide."""
        known, imex = self.machine.planner.managed_nodes, self.machine.inventory.imex_major
        return frozenset(rdev for rdev in nodes if rdev in known or os.major(rdev) == imex)

    def may_start_anyway(self, container: Container, error: Exception) -> bool:
        """Return whether a container that cannot get its view starts without one.

        It does if it has no GPU or adapter and has asked for none, unless the policy forbids it outright.
        """
        has_devices = self.managed(container.nodes) or container.netdevs or container.views
        return not (has_devices or isinstance(error.__cause__, Forbidden))

    async def grant(self, container: Container) -> tuple[str | None, list[Node]]:
        """Return the name of the `grant: true` view that matches, if any, and the nodes that it grants."""
        from vsysfs.policy.selection.decide import grant_for
        from vsysfs.policy.selection.grants import nodes_of

        granting = any(view.grant for view in self.policies.current.views)
        assignment = await self._choose(grant_for, container, None) if granting else None
        if assignment is None:
            return None, []
        # A rootless runtime binds the host's nodes, and would fail on a control node that it lacks.
        optional = self.machine.inventory.control_nodes if is_rootless() else ()
        nodes = nodes_of(assignment, self.machine.inventory)
        return assignment.view, [n for n in nodes if n not in optional or os.path.exists(f"/dev/{n.path}")]

    async def _choose(
        self, choose: Callable[..., _T], container: Container, nodes: frozenset[int] | None
    ) -> _T:
        """Call a function of the policy, in a thread because filters read ports' attributes."""
        machine, policy = self.machine, self.policies.current

        def work() -> _T:
            try:
                # `limit` selects among all of the host's ports.
                inventory = machine.with_port_states(nodes, others=policy.limit is not None)
                return choose(policy, container, machine.host, inventory, os.environ)
            except Exhausted:  # this is our own failure, and not a refusal by the policy
                raise
            except Failure as error:
                raise Refused(describe(error)) from error

        return await in_thread(work, "an adapter")

    async def _learn(self, nodes: frozenset[int]) -> None:
        """Scan again if the inventory lacks one of these nodes: its device may be newer than the scan."""
        known = {node.rdev for node in self.machine.inventory.nodes}
        no_devices = (*_PLAIN_MAJORS, self.machine.inventory.imex_major)  # a job may have its own channel
        unknown = {rdev for rdev in nodes - known - self._foreign if os.major(rdev) not in no_devices}
        if unknown or self.machine.outdated:
            await self._rescan()
            majors = managed_majors()
            self._foreign.update(
                rdev for rdev in unknown if os.major(rdev) not in majors and len(self._foreign) < 4096
            )
