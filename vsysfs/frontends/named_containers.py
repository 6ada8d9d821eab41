"""Keeps the steps working that share a container through pyxis's `--container-name`.

A step that names a running container enters the mount namespace of the step that started it, and so that
step's view, but has GPUs of its own. So each step that names a container gets a view of its whole job. When
another job joins the container, that view gains the other job's devices.

pyxis starts another container under `NAME:no_exec`, or if the first is not running yet, and does not tell us.
So all the steps that name a container get the same GPUs, and their numbers hold in any of those views.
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
_CANNOT_SHARE = "because the pyxis container that it names cannot be given its devices"
_ONLY_OWNERS = (
    "this step joins the running container of job {}, and sees only that job's devices; "
    "give --container-name a name of this job's own"
)


def name_of(step: Report) -> str:
    """Return the name of the step's container, without the flag after a colon, or else ""."""
    return (step.container or step.env.get("PYXIS_CONTAINER_NAME", "")).partition(":")[0]


async def settle(admission: Admission, step: Record) -> tuple[Assignment | None, str]:
    """Return the devices that a starting step will see, or None for the whole node's, and any warning.

    The container's other steps must all be settled, and have had `note_renumbered` if they need it.
    """
    if len(_sharing(admission.records, step)) > 1:
        await admission.upkeep.catch_up(
            _CATCH_UP_SECONDS
        )  # so that a step that has just ended does not count
    owner, *others = _sharing(admission.records, step)
    ours, theirs = (record.view if record.has_view else None for record in (step, owner))
    if theirs is None:
        if ours is None:
            return None, ""
        await admission.upkeep.detach(_NO_VIEW, step, 0)
        return None, f"this step sees the whole node, {_NO_VIEW}"
    if job_of(owner) == job_of(step):
        if ours and not ours.assignment.gpus >= theirs.assignment.gpus:
            await _widen(admission, step, theirs.assignment)
        return theirs.assignment, ""
    if ours and (both := _with_devices_of(theirs, ours.assignment)):
        for record in (owner, *others):
            if await _widen(admission, record, both) and record.key != step.key:
                log.info("container %s: gains the devices of %s, which joins it", record.title, step.title)
        return both, ""
    if ours:  # its variables stay as they are, so its own view would not suit them
        await admission.upkeep.detach(_CANNOT_SHARE, step, 0)
    return None, _ONLY_OWNERS.format(job_of(owner))


async def _widen(admission: Admission, step: Record, more: Assignment) -> bool:
    """Add devices to a step's view, and return whether that changed it."""
    record = admission.records.get(step.key)
    if not (record and record.has_view and record.view):
        return False
    wider = _with_devices_of(record.view, more)
    if wider is None or wider == record.view.assignment:
        return False
    await admission.reassign(record, wider)
    return True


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
