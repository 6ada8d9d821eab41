"""Tells whether a view breaks its job or only narrows it. An audit reports the two differently."""

from collections.abc import Mapping
from dataclasses import replace

from vsysfs.host.inventory import Inventory
from vsysfs.policy.assignment import DOUBT, HARM, Assignment
from vsysfs.policy.selection.adapter_variables import conflict_with
from vsysfs.policy.selection.devices import Devices


def with_harm(
    assignment: Assignment,
    env: Mapping[str, str],
    inventory: Inventory,
    had: Devices,
    *,
    is_step: bool = False,
) -> Assignment:
    """Return the assignment with a note of how it would break a job that `had` these devices.

    A policy may mean to leave a job no GPU or no adapter, so that is only noted as harm. A variable that no
    longer selects an adapter also gets a warning.
    """
    conflict = conflict_with(env, inventory, had.ports, assignment.ports)
    harms = [conflict]
    if had.gpus and not assignment.gpus:
        harms.append("it has none of its GPUs")
    elif is_step and had.gpus - assignment.gpus:  # a container may be granted more than it means to use
        harms.append("it has fewer GPUs than it asked Slurm for")
    if had.gpus and had.ports and not (assignment.ports or assignment.bare_functions):
        harms.append("it has none of its adapters")
    notes = {DOUBT: [assignment.doubt, conflict], HARM: harms}
    added = {key: "; ".join(filter(None, texts)) for key, texts in notes.items() if any(texts)}
    return replace(assignment, reasons={**assignment.reasons, **added})
