"""What the worker tells `vsysfs status` and the metrics, from its records and its problems."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from vsysfs.base.version import VERSION
from vsysfs.daemon.machine import Machine
from vsysfs.daemon.policies import Policies
from vsysfs.daemon.problems import Effect, Problems
from vsysfs.daemon.record import Record
from vsysfs.daemon.records import Records
from vsysfs.host.inventory import Inventory
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.summary import summarize


def _who(record: Record) -> dict[str, Any]:
    return {"id": record.id, "name": record.name, "pid": record.process.pid if record.process else None}


def describe_view(record: Record, inventory: Inventory) -> dict[str, Any]:
    """Return an item of "views" in `status --json`."""
    assert record.view
    was_granted = record.view.origin in ("container", "step")
    return _who(record) | summarize(record.view.assignment, inventory, of_container=was_granted)


@dataclass
class WorkerStatus:
    _machine: Machine
    _policies: Policies
    records: Records
    problems: Problems

    def report(self) -> dict[str, object]:
        problems = self.problems.current()
        effects = {problem.effect for problem in problems}
        return {
            "problems": [problem.text for problem in problems],
            "ready": Effect.NOT_READY not in effects,
            "degraded": Effect.DEGRADED in effects,
            **self.containers(self.records),
            **self.about(),
        }

    def about(self) -> dict[str, Any]:
        """Return the daemon's version and policy."""
        policy = self._policies.loaded
        return {
            "daemon_version": VERSION,
            "policy": str(policy.path) if policy and policy.path else None,
            "audit": bool(policy and policy.audit),
        }

    def containers(self, records: Iterable[Record]) -> dict[str, list[dict[str, Any]]]:
        """Return the views among these containers, and the running ones that have none by their outcome."""
        views = [describe_view(record, self._machine.inventory) for record in records if record.has_view]
        found: dict[str, list[dict[str, Any]]] = {"skipped": [], "audited": [], "detached": []}
        for record in (record for record in records if record.process and record.outcome in found):
            facts: dict[str, Any] = {"reason": record.reason}
            if record.outcome == "audited":
                summary = summarize(record.would_get or Assignment(), self._machine.inventory)
                facts = summary | {"refusal": record.reason or None}
            found[record.outcome].append(_who(record) | facts)
        return {"views": views, **found}
