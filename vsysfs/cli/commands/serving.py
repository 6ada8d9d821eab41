"""`mount`, `run` and `serve`: the commands that start a daemon."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from vsysfs.cli.options import HostOption, PolicyArgument, RuntimeDirOption, ViewOption, check_metrics_address

_NRI_SOCKET = "/var/run/nri/nri.sock"

OwnRuntimeDirOption = Annotated[
    Path | None,
    typer.Option(
        "--runtime-dir",
        metavar="DIR",
        readable=False,  # as for RuntimeDirOption
        help="The folder of this view's daemon, where `status` can ask. If another daemon uses it, a "
        "new vsysfs-run-* folder below it is taken. Default: a temporary folder.",
    ),
]


class OnStop(StrEnum):
    KEEP = "keep"
    DETACH = "detach"


def _warn(text: str) -> None:
    from vsysfs.cli.output import warn  # rich would slow every start

    warn(text)


def mount(
    policy: PolicyArgument,
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="An empty folder, which is made if it is missing.")
    ],
    view: ViewOption = None,
    host: HostOption = None,
    runtime_dir: OwnRuntimeDirOption = None,
) -> None:
    """Serve one view at DIR/sys and DIR/dev/infiniband, until Ctrl-C or SIGTERM.

    It stays in the foreground, and prints one line when the view is ready. Set `gpus` and `rdma` in the view:
    by default it gets what a container runtime granted, and here there is none.
    """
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
    runtime_dir: OwnRuntimeDirOption = None,
) -> None:
    """Run a command with a view as its /sys and /dev/infiniband.

    It needs no container engine and no root. Set `gpus` and `rdma` in the view: by default it gets what a
    container runtime granted, and here there is none.

    This process becomes the command, which keeps its pid and gets signals directly. CUDA_VISIBLE_DEVICES and
    its AMD and Intel counterparts are renumbered to match the view. Inside a view of the same policy, the
    command just runs.

    With --host, on a machine without NVIDIA's driver, the command also gets that host's /dev/nvidia* and
    /proc/driver.
    """
    from vsysfs.launch.command import Command
    from vsysfs.launch.one_view import start_one_view
    from vsysfs.report.survey import simulator_hint

    with simulator_hint(host):
        start_one_view(runtime_dir, policy, view, host, Command(command, context.obj), _warn)


def serve(
    context: typer.Context,
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- CMD...]",
            help="Become this command. The daemon runs beside it, and stops when it ends.",
        ),
    ] = None,
    policy: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The policy file, which SIGHUP reloads. Without one, each container sees the devices that "
            "it was granted.",
        ),
    ] = None,
    host: HostOption = None,
    runtime_dir: RuntimeDirOption = None,
    nri: Annotated[
        bool, typer.Option("--nri", help="Also act as an NRI plugin of containerd or CRI-O.")
    ] = False,
    nri_socket: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help=f"The engine's NRI socket. Implies --nri. Default: {_NRI_SOCKET}."),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics; HOST is 127.0.0.1 if left out."),
    ] = None,
    take_over: Annotated[
        bool,
        typer.Option(
            "--take-over",
            help="If a daemon already runs in the runtime folder, replace it and go on with its views.",
        ),
    ] = False,
    node: Annotated[
        bool,
        typer.Option(
            "--node",
            help="Also put the policy's `limit` on the daemon's own /sys, as a Usernetes node needs.",
        ),
    ] = False,
    on_stop: Annotated[
        OnStop,
        typer.Option(
            help="What to do on stopping, if no daemon has taken over. With keep, the views stay mounted "
            "and wait for the next daemon. With detach, containers get the real /sys until the next daemon "
            "starts; detaching takes 300 s at most."
        ),
    ] = OnStop.KEEP,
) -> None:
    """Run the node's daemon, which gives each container or Slurm step a view.

    It stays in the foreground, and logs to standard error. `vsysfs install` sets it up as a service.
    """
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
