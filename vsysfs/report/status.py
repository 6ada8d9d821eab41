"""The health and the views of a running daemon, for `vsysfs status`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from vsysfs.base import control
from vsysfs.base.errors import BadInput, Failure
from vsysfs.base.job_socket import NoDaemon, ask_about_own_job
from vsysfs.base.processes import namespace
from vsysfs.base.protocol import Op
from vsysfs.base.runtime_dir import SYSTEM, default_runtime_dir

_KEEPER_SECONDS = 7  # longer than the 5 s that the keeper waits for the filesystem
_BRIEF_SECONDS = 5  # how long to wait for the worker once something is known to be wrong


def own_step_status() -> dict[str, Any] | None:
    """Return the status of the Slurm step that this process is in.

    Return None outside a step, for root, and for a user who runs a daemon of their own.
    """
    with suppress(NoDaemon):
        return ask_about_own_job(op="status") if _is_user_without_daemon() else None
    return None


def check_may_ask_by_name() -> None:
    """Raise Failure for a user who names a job or container, although only root's daemon knows any."""
    if _is_user_without_daemon() and Path(SYSTEM).exists():
        raise Failure(
            "only root may ask the node's daemon by name; for a Slurm job of your own, leave the name out "
            "and put `srun --jobid ID --overlap` before the command"
        )


def _is_user_without_daemon() -> bool:
    folder = default_runtime_dir()
    return folder != SYSTEM and not Path(folder, control.WORKER_SOCKET).exists()


def only_of_job(report: dict[str, Any], job: str) -> dict[str, Any]:
    """Return a daemon's status with only the steps of one Slurm job."""
    steps = {
        kind: [step for step in report.get(kind, ()) if step["id"].startswith(f"{job}.")]
        for kind in ("views", "audited", "skipped", "detached")
    }
    if report["serving"] and not any(steps.values()):
        raise BadInput(
            f"no step of job {job!r} runs on this node; the daemon's log has those that have ended"
        )
    return report | steps


def daemon_status(folder: Path, own: bool) -> dict[str, Any]:
    """Ask the keeper and the worker, and return what `status --json` prints.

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
