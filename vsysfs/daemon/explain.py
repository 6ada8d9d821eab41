"""Says why a container's view shows or hides a path, for `vsysfs explain`."""

from functools import partial

from vsysfs.base.channel import Message
from vsysfs.base.errors import BadInput
from vsysfs.daemon.admission import Admission
from vsysfs.daemon.decider import in_thread
from vsysfs.daemon.record import Record
from vsysfs.view.view import View

#: Far deeper than any path of sysfs. A view looks at each folder above a path, by recursion.
_MAX_DEPTH = 200


async def explain_path(admission: Admission, record: Record, path: str) -> Message:
    """Return a container's verdict on a path or, if it was audited, the one that it would have had.

    Any user of a Slurm job may send the path. Raises BadInput unless it is like "sys/class/net".
    """
    machine, names = admission.decider.machine, path.split("/")
    if len(names) > _MAX_DEPTH or not {"", ".", ".."}.isdisjoint(names):
        raise BadInput("the path is too deep, or not in a plain form such as sys/class/net")
    if record.has_view:
        if (served := admission.upkeep.views.served.get(record.key)) is None:
            raise BadInput(f"container {record.title} has ended")
        return (await served.offloader.run(path, partial(served.view.explain, path))).as_dict()
    if record.would_get is None:
        what = "would be refused" if record.outcome == "audited" else f"was {record.outcome}"
        raise BadInput(f"container {record.title} has the real /sys; it {what}: {record.reason}")
    would_be = View(machine.host, machine.layout, record.would_get)
    verdict = await in_thread(partial(would_be.explain, path), "an adapter")
    return verdict._replace(reason=f"audit only: {verdict.reason}").as_dict() | {"audit": True}
