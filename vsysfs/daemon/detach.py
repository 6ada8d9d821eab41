"""Gives running containers the real /sys again. The worker does this or, if none answers, the command."""

import os
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import trio

from vsysfs.base.errors import Failure, describe
from vsysfs.base.processes import root_of
from vsysfs.daemon.mounter_link import Mounter
from vsysfs.daemon.naming import find_named
from vsysfs.daemon.places import reconcile_each
from vsysfs.daemon.record import Record
from vsysfs.daemon.users import User
from vsysfs.mounts.plan import Detach, Outcome, Place
from vsysfs.oci.container import Container
from vsysfs.oci.spec import masked_paths

#: How the daemon would treat a read of a cover. A silent daemon may keep the reader waiting for ever.
DaemonState = Literal["answers", "silent", "dead"]
#: How long to wait for one container to close the files of its view, and for all containers together.
_PATIENCE_SECONDS, _TOTAL_PATIENCE_SECONDS = 2, 30
_START_SECONDS = 10


@dataclass(frozen=True)
class Result:
    id: str
    name: str
    error: str | None = None
    #: It still has a file or folder of its view open, which works only while the daemon runs.
    in_use: bool = False

    def __str__(self) -> str:
        title = Container(self.id, self.name).title
        if self.error:
            return f"container {title}: not detached: {self.error}"
        note = "; any file still open in its view works until the daemon stops" if self.in_use else ""
        return f"container {title}: detached{note}"


def has_started(record: Record) -> bool:
    """Return False for a container that has yet to change to its own root, or a step with no view yet."""
    first_root = record.view and record.view.first_root
    return not (record.process and first_root and root_of(record.process.pid) == first_root)


async def detach_each(
    records: Iterable[Record], names: Sequence[str], detach: Callable[[Record, float], Awaitable[Outcome]]
) -> list[Result]:
    """Detach the containers with these names or, with none, all. An unknown name raises BadInput at once.

    `detach` takes a record, and the seconds that it may wait for the view to fall idle.
    """
    known = [record for record in records if record.view and record.process]
    chosen = {(found := find_named(name, known)).key: found for name in names}.values() if names else known
    results, deadline = [], time.monotonic() + _TOTAL_PATIENCE_SECONDS
    for record in chosen:
        try:
            await _await_start(record)
            outcome = await detach(record, max(min(_PATIENCE_SECONDS, deadline - time.monotonic()), 0))
        except (Failure, OSError) as error:
            results.append(Result(record.id, record.name, describe(error)))
        else:
            if names or outcome.changed or record.outcome != "detached":
                results.append(Result(record.id, record.name, in_use=outcome.in_use))
    return results


async def _await_start(record: Record) -> None:
    with trio.move_on_after(_START_SECONDS):
        while not has_started(record):
            await trio.sleep(0.02)
        return
    raise Failure("it is still starting; try again")


async def take_view_out(
    mounter: Mounter, record: Record, users: list[User], daemon: DaemonState, patience: float
) -> Outcome:
    """Give each namespace that has the view its real folders, masks and nodes. Raises Failure."""
    view = record.view
    assert view and record.process

    def goal_for(place: Place) -> Detach:
        masks = {*masked_paths(place.pid), *([] if place.inner else map(os.path.normpath, view.masked))}
        return Detach(record.key, sorted(masks), list(view.dev_nodes), not view.renumbered, daemon, patience)

    # Include the record's own process, because a view may have changed /dev and have no cover left.
    everyone = {user.namespace: user for user in [*users, User.of(record.process)]}
    return await reconcile_each(mounter, view, everyone.values(), goal_for)
