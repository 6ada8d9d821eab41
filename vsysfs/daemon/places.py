"""Sends the mounter to each mount namespace that has a view."""

from collections.abc import Callable, Iterable

from vsysfs.base.errors import Failure, describe
from vsysfs.base.linux import closing_fd
from vsysfs.base.processes import root_of
from vsysfs.daemon.mounter_link import Mounter
from vsysfs.daemon.record import SavedView
from vsysfs.daemon.users import User
from vsysfs.mounts.plan import Detach, Outcome, Place, Plan


def is_inner(user: User, view: SavedView) -> bool:
    """Return whether a process is in a namespace that the job has made, and not in the view's own."""
    return view.namespace is None or user.namespace != view.namespace


async def reconcile_each(
    mounter: Mounter, view: SavedView, users: Iterable[User], goal_for: Callable[[Place], Plan | Detach]
) -> Outcome:
    """Bring the namespace of each user into line with its goal.

    If one fails, the others are still done before Failure is raised. A user that exits is no failure.
    """
    total, errors = Outcome(False, [], False), []
    for user in sorted(users, key=lambda user: is_inner(user, view)):
        if (pidfd := user.process.open()) is None:
            continue
        with closing_fd(pidfd):
            place = Place(user.process.pid, pidfd, inner=is_inner(user, view))
            try:
                done = await mounter.reconcile(place, goal_for(place))
            except (Failure, OSError) as error:
                if root_of(place.pid) is not None:
                    errors.append(f"in its process {place.pid}: " * place.inner + describe(error))
                continue
        put_back = total.put_back + ([] if place.inner else done.put_back)
        total = Outcome(total.changed or done.changed, put_back, total.in_use or done.in_use)
    if errors:
        raise Failure(errors[0])
    return total
