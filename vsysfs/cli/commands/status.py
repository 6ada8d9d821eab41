"""`status` and `restart`: the commands that talk to a running daemon."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from vsysfs.base import control
from vsysfs.base.errors import Failure
from vsysfs.base.protocol import Op
from vsysfs.base.runtime_dir import default_runtime_dir
from vsysfs.base.text import printable
from vsysfs.cli.options import JsonOption, RuntimeDirOption
from vsysfs.report.status import check_may_ask_by_name, daemon_status, only_of_job, own_step_status

_RESTART_SECONDS = 200


def _plain(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def _text(report: dict[str, Any]) -> str:
    from vsysfs.cli.status_report import status_lines

    return "\n".join(map(printable, status_lines(report)))


def status(
    runtime_dir: RuntimeDirOption = None,
    as_json: JsonOption = False,
    own: Annotated[
        bool,
        typer.Option(
            "--own",
            help="For a readiness probe: also fail unless the daemon runs in this container and is ready "
            "for new containers.",
        ),
    ] = False,
    job: Annotated[
        str | None, typer.Option("--job", metavar="ID", help="List only this Slurm job's steps.")
    ] = None,
) -> None:
    """Show the daemon's health, and each container's devices or why it has no view.

    It exits with 1 if the daemon or its filesystem does not answer. A user in a Slurm step sees only that
    step.
    """
    if not (runtime_dir or own or job) and (step := own_step_status()):
        print(json.dumps({"version": 1, **step}, indent=2) if as_json else _text(step))
        return
    if job and not runtime_dir:
        check_may_ask_by_name()
    report = daemon_status(runtime_dir or Path(default_runtime_dir()), own)
    report = only_of_job(report, job) if job else report
    if as_json:
        print(json.dumps({"version": 1, **report}, indent=2))
    elif report["serving"]:
        state = "healthy" if report["healthy"] else "degraded"
        print(
            f"{state}: worker {report['pid']}, keeper {report['keeper_pid']}, views: {len(report['views'])}"
        )
        print(_text(report))
        for problem in report["problems"]:
            print(f"problem: {_plain(problem)}")
    if not report["serving"]:
        raise Failure("; ".join(map(_plain, report["problems"][:2])))


def restart(runtime_dir: RuntimeDirOption = None, as_json: JsonOption = False) -> None:
    """Renew the whole daemon from the installed code, as after an upgrade.

    Containers keep their views and open files.
    """
    folder = runtime_dir or default_runtime_dir()
    reply = control.request(folder, Op.RESTART, name=control.KEEPER_SOCKET, timeout=_RESTART_SECONDS)
    print(json.dumps({"version": 1, **reply}) if as_json else f"restarted: worker {reply['pid']}")
