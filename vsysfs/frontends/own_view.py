"""The view that a daemon starts with: that of `run` or `mount`, or the `limit` of `serve --node`."""

import logging
import os
import time
from dataclasses import replace

from vsysfs.base.errors import Failure, describe
from vsysfs.base.processes import ProcessId, mount_namespace, pid_of
from vsysfs.base.typed_json import from_json
from vsysfs.daemon.decider import Decider
from vsysfs.daemon.record import Record, SavedView, new_key
from vsysfs.daemon.records import Records
from vsysfs.keeper.settings import Settings
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.summary import as_text, summarize

log = logging.getLogger(__name__)


def only_record(settings: Settings, records: Records, owner: int | None) -> Record:
    """Return the record of `run`, whose command has the pidfd `owner`, or else that of `mount`."""
    view = SavedView(from_json(Assignment, settings.only_view), born=time.time_ns(), read_only=())
    if owner is None:  # in slot 0, a view is the whole mount
        return Record(new_key(0, ""), "mount", "attached", view=replace(view, origin="folder", mounted=True))
    process = ProcessId.of(pid_of(owner))
    return Record(records.new_key(), "run", "attached", process, view=replace(view, origin="command"))


def node_record(decider: Decider, records: Records, keeper_pid: int) -> Record | None:
    """Return the record that puts the policy's `limit` on the daemon's own mount namespace.

    If an earlier daemon has left one, that goes on with the new limit or, if the policy is bad, as it is.
    Raises Failure.
    """
    from vsysfs.policy.selection.decide import assign_limit

    here = mount_namespace("self")
    # The runtime folder may outlive a node, and the kernel gives its namespace's number to the next one.
    booted = ProcessId.of(1).started
    since_boot = (r for r in records if r.process and r.process.started >= booted)
    earlier = next(
        (r for r in since_boot if r.view and (r.view.origin, r.view.namespace) == ("node", here)), None
    )
    if earlier and decider.policies.loaded is None:
        return None
    machine, policy = decider.machine, decider.policies.current
    inventory = machine.with_port_states(None)
    try:
        assignment = assign_limit(policy, machine.host, inventory, os.environ)
    except Failure as error:
        if earlier is None:
            raise
        log.error("the node keeps its view as it was: %s", describe(error))
        return None
    if earlier and earlier.view:
        return replace(earlier, view=replace(earlier.view, assignment=assignment))
    if policy.audit:
        log.info(
            "the node: audit: would get %s", as_text(summarize(assignment, inventory, of_container=False))
        )
        return None
    view = SavedView(assignment, "node", born=time.time_ns(), read_only=())
    return Record(records.new_key(), "node", "attached", ProcessId.of(keeper_pid), view=view)
