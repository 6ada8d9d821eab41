"""`mount`, `run` and `serve`: the commands that become a daemon."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from vsysfs.cli.options import HostOption, PolicyArgument, RuntimeDirOption, ViewOption, check_metrics_address

_NRI_SOCKET = "/var/run/nri/nri.sock"


class OnStop(StrEnum):
    KEEP = "keep"
    DETACH = "detach"


def _warn(text: str) -> None:
    from vsysfs.cli.output import warn  # rich would slow every start

    warn(text)


def mount(
    policy: PolicyArgument,
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="An empty folder; it is made if missing.")],
    view: ViewOption = None,
    host: HostOption = None,
    runtime_dir: RuntimeDirOption = None,
) -> None:
    """Serve one view at DIR/sys and DIR/dev/infiniband, until Ctrl-C or SIGTERM."""
    from vsysfs.launch.one_view import start_one_view
    from vsysfs.report.survey import simulator_hint

    with simulator_hint(host):
        start_one_view(runtime_dir, policy, view, host, directory, _warn)


def run(
    context: typer.Context,
    policy: PolicyArgument,
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...", help="The command and its arguments.")],
    view: ViewOption = None,
    host: HostOption = None,
    runtime_dir: RuntimeDirOption = None,
) -> None:
    """Run a command with a view as its /sys and /dev/infiniband. Needs no engine and no root."""
    from vsysfs.launch.command import Command
    from vsysfs.launch.one_view import start_one_view
    from vsysfs.report.survey import simulator_hint

    with simulator_hint(host):
        start_one_view(runtime_dir, policy, view, host, Command(command, context.obj), _warn)


def serve(
    context: typer.Context,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- CMD...]", help="Live as long as this command does.")
    ] = None,
    policy: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Narrows what containers were granted. SIGHUP reloads it."),
    ] = None,
    host: HostOption = None,
    runtime_dir: RuntimeDirOption = None,
    nri: Annotated[bool, typer.Option("--nri", help="Be an NRI plugin of containerd or CRI-O.")] = False,
    nri_socket: Annotated[
        Path | None, typer.Option(metavar="PATH", help=f"Implies --nri. Default: {_NRI_SOCKET}.")
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics; HOST is 127.0.0.1 if left out."),
    ] = None,
    take_over: Annotated[
        bool,
        typer.Option("--take-over", help="If a daemon runs in the runtime folder, go on with its views."),
    ] = False,
    node: Annotated[
        bool, typer.Option("--node", help="Put the policy's `limit` on this mount namespace too (Usernetes).")
    ] = False,
    on_stop: Annotated[
        OnStop,
        typer.Option(
            help="If no daemon takes over: keep the views, or give containers the real /sys until one starts."
        ),
    ] = OnStop.KEEP,
) -> None:
    """The node daemon: a view for each container, with the devices that its runtime granted."""
    from vsysfs.keeper.settings import Settings
    from vsysfs.launch.command import Command
    from vsysfs.launch.serve import start_node_daemon

    check_metrics_address(metrics)
    settings = Settings(
        str(runtime_dir or ""),
        policy=str(policy.absolute()) if policy else None,
        nri_socket=str(nri_socket.absolute()) if nri_socket else _NRI_SOCKET if nri else None,
        metrics=metrics,
        node=node,
        take_over=take_over,
        detach_on_stop=on_stop is OnStop.DETACH,
    )
    start_node_daemon(settings, host, Command(command, context.obj) if command else None)
