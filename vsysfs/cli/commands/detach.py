"""`vsysfs detach`."""

from dataclasses import asdict
from typing import Annotated

import typer

from vsysfs.base.errors import BadInput, Failure
from vsysfs.base.runtime_dir import default_runtime_dir
from vsysfs.base.text import printable
from vsysfs.cli.options import JsonOption, RuntimeDirOption


def detach(
    containers: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ID]...", help="A container's id, the start of one, its name, or its pod's name."
        ),
    ] = None,
    everyone: Annotated[bool, typer.Option("--all", help="Detach every container that has a view.")] = False,
    runtime_dir: RuntimeDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give running containers the real /sys, /proc and device nodes again.

    No read fails meanwhile, and the containers' masks and volumes stay. No daemon gives them a view again.

    This also works when the daemon is dead or frozen. Run it as the daemon's user, and in its pid namespace.
    """
    import syslog

    from vsysfs.cli.output import print_json, print_plain
    from vsysfs.daemon import detach_command

    if everyone == bool(containers):
        raise BadInput("name containers, as `vsysfs status` lists them, or give --all")
    folder = str(runtime_dir or default_runtime_dir())
    syslog.openlog("vsysfs")  # there may be no daemon to log it
    results = detach_command.detach(folder, containers or ())
    for result in results:
        syslog.syslog(syslog.LOG_NOTICE, printable(str(result)))
        if not as_json:
            print_plain(printable(str(result)))
    if as_json:
        print_json(containers=[asdict(result) for result in results])
    elif not results:
        print_plain(printable(f"no container has a view from {folder}"))
    if failed := sum(result.error is not None for result in results):
        raise Failure(f"{failed} of {len(results)} containers could not be detached")
