"""What the worker tells `vsysfs status` and the metrics: its views, its problems and its counts."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vsysfs.base.errors import Failure, describe
from vsysfs.base.version import installed_version
from vsysfs.daemon.decider import Refused
from vsysfs.daemon.machine import Machine
from vsysfs.daemon.policies import Policies
from vsysfs.daemon.problems import Faults
from vsysfs.daemon.records import Phase, Record
from vsysfs.daemon.views import Views
from vsysfs.oci.container import Container
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.summary import as_text, summarize

log = logging.getLogger(__name__)


class WorkerStatus:
    def __init__(self, machine: Machine, policies: Policies, views: Views, faults: Faults) -> None:
        self._machine, self._policies, self._views = machine, policies, views
        self.outcomes: Counter[str] = Counter()
        #: What keeps a part of the daemon, such as "nri", from taking containers.
        self.troubles: dict[str, str] = {}
        self.faults = faults
        self.missed = faults.saved.missed

    def report(self) -> dict[str, object]:
        views = [self._describe(attached.record) for attached in self._views.in_force()]
        return {
            "views": views,
            "problems": self.problems(),
            "ready": not self.troubles,
            "degraded": bool(self._faults()),
            **self.unattached(),
            **self.about(),
        }

    def about(self) -> dict[str, Any]:
        """Return the daemon's version and policy."""
        policy = self._policies.loaded
        return {
            "daemon_version": installed_version(),
            "policy": str(policy.path) if policy and policy.path else None,
            "audit": bool(policy and policy.audit),
        }

    def unattached(self) -> dict[str, list[dict[str, Any]]]:
        """Return the running containers that have no view, by their outcome."""
        found: dict[str, list[dict[str, Any]]] = {"skipped": [], "audited": [], "detached": []}
        for entry in self._views.roster.entries():
            facts: dict[str, Any] = {"id": entry.id, "name": entry.name, "pid": entry.pid}
            if entry.outcome == "audited":
                summary = summarize(entry.assignment or Assignment(), self._machine.inventory)
                found["audited"].append(facts | summary | {"refusal": entry.reason or None})
            elif entry.outcome == "detached" or entry.pid not in self._views.by_pid:
                found[entry.outcome].append(facts | {"reason": entry.reason})
        return found

    def _faults(self) -> list[str]:
        """Return the problems for which the daemon is not healthy."""
        found = [*self.faults.current.values(), *self.faults.saved.stranded.values()]
        if self._policies.fault:
            found.append(self._policies.fault)
        if orphans := sum(attached.record.phase is Phase.ORPHANED for attached in self._views.in_force()):
            found.append(f"containers of the last daemon that still wait for their views: {orphans}")
        return found

    def problems(self) -> list[str]:
        of_views = [
            f"container {attached.title}: {problem}"
            for attached in self._views.in_force()
            for problem in filter(None, (attached.problem, attached.mount_problem))
        ]
        of_daemon = filter(None, (self._policies.problem, *self.troubles.values()))
        mended = (f"lately: {incident}" for incident in self.faults.incidents)
        return [*self._faults(), *of_daemon, *of_views, *self.missed.values(), *mended]

    def forget_missed(self, id: str) -> None:
        if self.missed.pop(id, None):
            self.faults.save()

    def note_missed(self, container: Container, reason: str) -> None:
        """Note a container that ran without its view. It is a problem until the container is released."""
        self.outcomes["missed"] += container.id not in self.missed
        self.missed[container.id] = f"container {container.title} was missed: {reason}"
        self.faults.save()
        log.error("%s", self.missed[container.id])

    def note_attached(self, container: Container, record: Record) -> None:
        self.outcomes["attached"] += 1
        log.info("container %s: attached: %s", container.title, as_text(self._describe(record)))

    @contextmanager
    def noting_failure(self, title: str) -> Iterator[None]:
        """Count and log an error, and raise it as a Failure."""
        try:
            yield
        except (Failure, OSError) as error:
            self.outcomes["refused" if isinstance(error, Refused) else "failed"] += 1
            log.error("container %s: %s", title, describe(error))
            raise error if isinstance(error, Failure) else Failure(describe(error)) from None

    def _describe(self, record: Record) -> dict[str, object]:
        of_container = record.is_container or record.for_step
        summary = summarize(record.assignment, self._machine.inventory, of_container=of_container)
        return {"id": record.id, "name": record.name, "pid": record.pid or None, **summary}
