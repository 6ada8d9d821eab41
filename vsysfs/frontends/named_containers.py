"""Keeps the steps working that share a container through pyxis's `--container-name`.

A step that names a running container enters the mount namespace of the step that started it, and so that
step's view, but has GPUs of its own. So each step that names a container gets a view of its whole job. When
another job joins the container, that view gains the other job's devices.
"""

import logging
from dataclasses import replace

from vsysfs.daemon.admission import Admission
from vsysfs.daemon.naming import job_of
from vsysfs.daemon.record import Record, SavedView
from vsysfs.daemon.records import Records
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.selection.slurm_step import Report

log = logging.getLogger(__name__)

_CATCH_UP_SECONDS = 3
_NO_VIEW = "because the pyxis container that it joins has no view"
_ONLY_OWNERS = (
    "this step joins the running container of job {}, and sees only that job's devices; "
    "give --container-name a name of this job's own"
)


def name_of(step: Report) -> str:
    """Return the name of the step's container, without the flag after a colon, or else ""."""
    return (step.container or step.env.get("PYXIS_CONTAINER_NAME", "")).partition(":")[0]


async def settle(admission: Admission, step: Record) -> tuple[Assignment | None, str]:
    """Return the devices that a starting step will see, or None for the whole node's, and any warning."""
    if len(_sharing(admission.records, step)) > 1:
        await admission.upkeep.catch_up(
            _CATCH_UP_SECONDS
        )  # so that a step that has just ended does not count
    owner = _sharing(admission.records, step)[0]
    ours, theirs = (record.view if record.has_view else None for record in (step, owner))
    if theirs is None:
        if ours is None:
            return None, ""
        await admission.upkeep.detach(_NO_VIEW, step, 0)
        return None, f"this step sees the whole node, {_NO_VIEW}"
    if job_of(owner) == job_of(step):
        return theirs.assignment, ""
    if ours and (both := _with_devices_of(theirs, ours.assignment)):
        if both != theirs.assignment:
            await admission.reassign(owner, both)
            log.info("container %s: gains the devices of %s, which joins it", owner.title, step.title)
        return both, ""
    return theirs.assignment if ours else None, _ONLY_OWNERS.format(job_of(owner))


def _with_devices_of(view: SavedView, more: Assignment) -> Assignment | None:
    """Return a view's devices and more, or None if that would mislead the tasks that have the view."""
    old = view.assignment
    # CUDA counts by PCI address, so a GPU before one of the view's would shift a renumbered variable.
    shifts = view.renumbered and any(gpu < max(old.gpus, default="") for gpu in more.gpus - old.gpus)
    if shifts or old.pci_tree:
        return None
    sets = ("gpus", "partitions", "nvswitches", "ports", "bare_functions", "mad", "imex_channels")
    return replace(
        old,
        **{name: getattr(old, name) | getattr(more, name) for name in sets},
        reasons={**more.reasons, **old.reasons},
        left_out={key: why for key, why in old.left_out.items() if key in more.left_out},
    )


def note_renumbered(records: Records, step: Record) -> None:
    """Save that a step's variables count its view's GPUs, also with the steps whose view it may enter."""
    for other in _sharing(records, step):
        records.update_view(other.key, renumbered=True)


def _sharing(records: Records, step: Record) -> list[Record]:
    """Return the steps of a step's user that name the same container, oldest first. It is among them."""
    if not ((ours := step.step) and ours.container):
        return [step]
    steps = [
        (o.step.began, o)
        for o in records
        if o.step and (o.step.uid, o.step.container) == (ours.uid, ours.container)
    ]
    return [other for _, other in sorted(steps, key=lambda pair: pair[0])] or [step]
