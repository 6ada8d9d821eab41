"""`status` and `restart`: the commands that talk to a running daemon."""

import json
from pathlib import Path
from typing import Annotated

import typer

from vsysfs.base import control
from vsysfs.base.errors import Failure
from vsysfs.base.protocol import Op
from vsysfs.base.runtime_dir import default_runtime_dir
from vsysfs.base.text import printable
from vsysfs.cli.options import JsonOption, RuntimeDirOption
from vsysfs.report.status import daemon_status

_RESTART_SECONDS = 200


def _plain(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def status(
    runtime_dir: RuntimeDirOption = None,
    as_json: JsonOption = False,
    own: Annotated[
        bool,
        typer.Option(
            "--own", help="For a readiness probe: fail unless this container's daemon takes containers."
        ),
    ] = False,
) -> None:
    """Show the daemon's health and its views. Exits with 1 if the filesystem does not answer."""
    report = daemon_status(runtime_dir or Path(default_runtime_dir()), own)
    if as_json:
        print(json.dumps({"version": 1, **report}, indent=2))
    elif report["serving"]:
        state = "healthy" if report["healthy"] else "degraded"
        print(
            f"{state}: worker {report['pid']}, keeper {report['keeper_pid']}, views: {len(report['views'])}"
        )
        from vsysfs.cli.status_report import status_lines

        for line in status_lines(report):
            print(printable(line))
        for problem in report["problems"]:
            print(f"problem: {_plain(problem)}")
    if not report["serving"]:
        raise Failure("; ".join(map(_plain, report["problems"][:2])))


def restart(runtime_dir: RuntimeDirOption = None, as_json: JsonOption = False) -> None:
    """Have the daemon run the installed code, as after an upgrade.

    Containers keep their views and open files.
    """
    folder = runtime_dir or default_runtime_dir()
    reply = control.request(folder, Op.RESTART, name=control.KEEPER_SOCKET, timeout=_RESTART_SECONDS)
    print(json.dumps({"version": 1, **reply}) if as_json else f"restarted: worker {reply['pid']}")
