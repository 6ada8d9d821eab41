"""The health and the views of a running daemon, for `vsysfs status`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from vsysfs.base import control
from vsysfs.base.errors import Failure
from vsysfs.base.processes import namespace
from vsysfs.base.protocol import Op

_KEEPER_SECONDS = 7  # it gives up on the filesystem after 5
_BRIEF_SECONDS = 5  # for the worker, once something is known to be wrong


def daemon_status(folder: Path, own: bool) -> dict[str, Any]:
    """Ask the keeper and the worker.

    "serving" says that both answer, and the filesystem too; with `own`, also that the daemon is this
    container's, and ready. "healthy" says that the daemon has no fault besides.
    """
    report: dict[str, Any] = {"healthy": False, "serving": False, "pid": None, "keeper_pid": None}
    report |= {"views": [], "problems": []}
    try:
        keeper = _ask_keeper(folder, report)
        report.update(pid=keeper["pid"], keeper_pid=keeper["keeper_pid"], replacements=keeper["replacements"])
        report["problems"] = keeper["problems"]
        if not keeper["healthy"]:
            raise Failure("the filesystem does not answer")
        worker = control.request(folder, Op.STATUS, timeout=_BRIEF_SECONDS if report["problems"] else 60)
        is_ready, is_degraded = worker.pop("ready"), worker.pop("degraded")
        report.update(worker, serving=True, healthy=not is_degraded)
        if own and keeper["mount_namespace"] != namespace("self", "mnt"):
            raise Failure("the daemon that serves is not this container's")
        if own and not is_ready:
            raise Failure("the daemon is not ready for new containers")
    except Failure as error:
        report.update(healthy=False, serving=False, problems=[str(error), *report["problems"]])
    return report


def _ask_keeper(folder: Path, report: dict[str, Any]) -> dict[str, Any]:
    """Return the keeper's status. If it gives none, the worker may know why: put that in `report`."""
    try:
        return control.request(folder, Op.STATUS, name=control.KEEPER_SOCKET, timeout=_KEEPER_SECONDS)
    except Failure:
        with suppress(Failure):
            worker = control.request(folder, Op.STATUS, timeout=_BRIEF_SECONDS)
            report.update(views=worker["views"], problems=worker["problems"])
        raise
