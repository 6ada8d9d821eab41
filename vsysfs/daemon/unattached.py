"""The containers that get no view: those that are left alone and, with `audit: true`, all."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from vsysfs.base.errors import BadInput, Failure, describe
from vsysfs.base.processes import start_time
from vsysfs.daemon.decider import Decider, Refused
from vsysfs.daemon.naming import find_named
from vsysfs.daemon.records import Record
from vsysfs.daemon.roster import Entry
from vsysfs.daemon.views import FrontEnd, ViewRequest, Views
from vsysfs.oci.container import Container
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.summary import as_text, summarize
from vsysfs.view.view import View

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Unattached:
    """Logs and counts each, and enters it in the roster."""

    _decider: Decider
    _views: Views
    _outcomes: Counter[str]

    @property
    def auditing(self) -> bool:
        return self._decider.policies.auditing

    @contextmanager
    def harmless_in_audit(self) -> Iterator[None]:
        """Drop any error while auditing, when no container may be stopped. The caller logs a Failure."""
        try:
            yield
        except Exception as error:
            if not self.auditing:
                raise
            if not isinstance(error, Failure):
                is_bug = not isinstance(error, OSError)
                log.error("a container could not be audited: %s", describe(error), exc_info=is_bug)

    def note_skipped(self, request: ViewRequest, reason: str) -> None:
        self._outcomes["skipped"] += 1
        log.info("container %s: left alone: %s", request.container.title, reason)
        if not request.container.pause:  # each pod has one, and nobody asks about it
            self._enter(dataclasses.replace(_entry(request), reason=reason))

    async def audit(self, request: ViewRequest, container: Container) -> None:
        """Decide as usual, and only say what would have come of it."""
        entry = dataclasses.replace(_entry(request), outcome="audited")
        try:
            decision = await self._decider.decide(await self._with_grant(request.front_end, container))
        except Refused as error:
            entry = dataclasses.replace(entry, reason=describe(error))
            would, text = "refuse", f"would be refused: {entry.reason}"
        else:
            if not isinstance(decision, Assignment):
                return self.note_skipped(request, decision.reason)
            entry = dataclasses.replace(entry, assignment=decision)
            summary = summarize(decision, self._decider.machine.inventory)
            would, text = "lose" if decision.lost else "keep", f"would get {as_text(summary, 'would lose')}"
        if not self._views.roster.has(entry.pid, entry.started, "audited"):  # both a hook and NRI may ask
            self._outcomes.update(["audited", f"would {would}"])
        log.log(
            logging.INFO if would == "keep" else logging.WARNING, "container %s: audit: %s", entry.title, text
        )
        return self._enter(entry)

    async def _with_grant(self, front_end: FrontEnd, container: Container) -> Container:
        """Return the container with the nodes that NRI or Podman's `precreate` would have added."""
        if front_end is not FrontEnd.NRI and not container.views:
            return container
        view, nodes = await self._decider.grant(container)
        if view is None or (front_end is not FrontEnd.NRI and view not in container.views):
            return container
        rdevs = container.nodes.union(node.rdev for node in nodes)
        return dataclasses.replace(container, views=(*container.views, view), nodes=rdevs)

    def _enter(self, entry: Entry) -> None:
        self._views.roster.forget_exited()
        try:
            self._views.roster.add(entry)
        except OSError as error:  # no reason to stop a container
            log.warning("container %s: `status` will not list it: %s", entry.title, describe(error))

    def audited_view(self, name: str) -> View | None:
        """Return the view that an audited container would have, or None if this one has a view.

        Raises Failure, with the reason, for any other container.
        """
        records = [attached.record for attached in self._views.in_force()]
        entries = [e for e in self._views.roster.entries() if all(e.pid != r.pid for r in records)]
        everyone: list[Record | Entry] = [*records, *entries]
        found = find_named(name, everyone)
        if not isinstance(found, Entry):
            return None
        if found.assignment is None:
            what = "would be refused" if found.outcome == "audited" else f"was {found.outcome}"
            raise BadInput(f"container {found.title} has the real /sys; it {what}: {found.reason}")
        return View(self._decider.machine.host, self._decider.machine.layout, found.assignment)


def _entry(request: ViewRequest) -> Entry:
    container = request.container
    return Entry("skipped", request.pid, start_time(request.pid), container.id, container.name)
