"""A host and a policy, read once for a command that reports on them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from vsysfs.base.errors import BadInput
from vsysfs.host.inventory import Inventory
from vsysfs.host.load import loaded_host
from vsysfs.host.scan import scan
from vsysfs.host.tree import Host
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.file.load import load_policy
from vsysfs.policy.file.model import Policy
from vsysfs.policy.selection.decide import assign_limit, assign_view
from vsysfs.policy.selection.selectors import NoneOnHost
from vsysfs.policy.topology.distance import Distance, distance
from vsysfs.report.devices import Listed, held_devices, place_of


@dataclass(frozen=True)
class Survey:
    """A host, the devices that were found on it, and the policy to apply to them."""

    host: Host
    inventory: Inventory
    policy: Policy

    def assign(self, view: str | None) -> Assignment:
        return assign_view(self.policy, view, self.host, self.inventory, os.environ)

    def allowed(self) -> Assignment:
        """Return all the devices that the policy's `limit` allows."""
        return assign_limit(self.policy, self.host, self.inventory, os.environ)

    def held(self, assignment: Assignment) -> list[Listed]:
        return held_devices(assignment, self.inventory)

    def distance(self, gpu: Listed, port: Listed) -> Distance | None:
        """Return how far apart two devices are, or None if one has no place in the PCI tree."""
        a, b = place_of(gpu), place_of(port)
        return distance(self.inventory, self.policy.topology, a.address, b.address) if a and b else None

    def with_policy(self, **keys: object) -> "Survey":
        """Return the survey as it would be if the policy had these top-level keys."""
        return replace(self, policy=self.policy.model_copy(update=keys))


@contextmanager
def simulator_hint(host_spec: str | None) -> Iterator[None]:
    """Suggest `--host h100` if this machine lacks a kind of device that the policy names."""
    try:
        yield
    except NoneOnHost as error:
        if host_spec is None:
            raise BadInput(f"{error}; to try a simulated GPU server, add --host h100") from None
        raise


@contextmanager
def surveyed(host_spec: str | None, policy_path: Path | None) -> Iterator[Survey]:
    """Load a policy, and open and scan a host. None stands for this machine, or for an empty policy."""
    with surveyed_with(host_spec, load_policy(policy_path) if policy_path else Policy()) as survey:
        yield survey


@contextmanager
def surveyed_with(host_spec: str | None, policy: Policy) -> Iterator[Survey]:
    with simulator_hint(host_spec), loaded_host(host_spec) as host:
        yield Survey(host, scan(host, policy.extra_gpus), policy)


@contextmanager
def chosen_view(
    host_spec: str | None, policy_path: Path | None, view: str | None
) -> Iterator[tuple[Survey, Assignment]]:
    """Yield the survey, and the devices of a policy's view.

    With no policy, those are all the devices that /sys shows. Inside a view, that is the view's own.
    """
    if view is not None and policy_path is None:
        raise BadInput("--view names a view of a policy: give the policy file too")
    with surveyed(host_spec, policy_path) as survey:
        yield survey, survey.assign(view) if policy_path else survey.allowed()
