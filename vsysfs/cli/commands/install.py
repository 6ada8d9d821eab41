"""`vsysfs install` and `vsysfs uninstall`."""

import enum
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vsysfs.cli.options import JsonOption, RuntimeDirOption, check_metrics_address, policy_flag
from vsysfs.engines.supported import ENGINES

if TYPE_CHECKING:
    from vsysfs.engines.files import Change
    from vsysfs.engines.install import Installer

EngineName = enum.StrEnum("EngineName", list(ENGINES))  # type: ignore[misc]


class OnError(enum.StrEnum):
    FAIL = "fail"
    SKIP = "skip"


EngineArgument = Annotated[
    EngineName, typer.Argument(metavar="ENGINE", case_sensitive=False, help=f"One of {', '.join(ENGINES)}.")
]
RootOption = Annotated[
    Path | None,
    typer.Option(
        "--root",
        metavar="DIR",
        help="Change only files under DIR, and run no systemctl. "
        "For usernetes, DIR is its checkout, and the default is the current folder.",
    ),
]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Show the changes, and make none.")]
OnErrorOption = Annotated[
    OnError | None,
    typer.Option(
        "--on-error",
        help="What happens to a container with a GPU or RDMA device, or to a Slurm step, when no daemon "
        "answers. With fail it does not start, and with skip it starts unfiltered. "
        "Default: fail, but skip for slurm.",
    ),
]


def install(
    engine: EngineArgument,
    policy: Annotated[
        Path | None, policy_flag("The policy file for the daemon, which all engines share.")
    ] = None,
    runtime_dir: RuntimeDirOption = None,
    on_error: OnErrorOption = None,
    metrics: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST:]PORT", help="Have the daemon serve Prometheus metrics here. `off` undoes that."
        ),
    ] = None,
    root: RootOption = None,
    dry_run: DryRunOption = False,
    json: JsonOption = False,
) -> None:
    """Set up a container engine or Slurm to give its jobs views, and start the daemon.

    It prints the files that it changed, and any steps that are left for you. You can run it again; an option
    that you leave out then keeps its last value.
    """
    from vsysfs.engines.install import NO_METRICS, installer_for

    if metrics not in (None, NO_METRICS):
        check_metrics_address(metrics)
    policy_path, folder = (os.path.abspath(path) if path else None for path in (policy, runtime_dir))
    installer = installer_for(engine.value, root, dry_run)
    changes = installer.install(policy_path, folder, on_error.value if on_error else None, metrics)
    _report(installer, changes, json)


def uninstall(
    engine: EngineArgument, root: RootOption = None, dry_run: DryRunOption = False, json: JsonOption = False
) -> None:
    """Undo `install` for a container engine or Slurm.

    Running containers keep their views, and the daemon goes on running. `vsysfs detach --all` takes the views
    away.
    """
    from vsysfs.engines.install import installer_for

    installer = installer_for(engine.value, root, dry_run)
    _report(installer, installer.uninstall(), json)


def _report(installer: "Installer", changes: "list[Change]", json: bool) -> None:
    """Print the changes, the notes, and the steps that are left to the user."""
    from vsysfs.base.text import printable
    from vsysfs.cli.output import print_json, print_plain

    setup, shown = installer.setup, installer.setup.files.shown
    if json:
        files = [{"path": shown(c.path), "action": c.action, "diff": c.diff()} for c in changes]
        about = {"engine": installer.engine, "dry_run": installer.dry_run}
        print_json(**about, changes=files, steps=setup.steps, notes=setup.notes)
        return
    lines = [] if changes else ["No file needs a change."]
    for change in changes:
        if installer.dry_run:
            lines += [
                f"would {change.action} {shown(change.path)}",
                *(f"    {line}" for line in change.diff()),
            ]
        else:
            lines.append(f"{change.action.removesuffix('e')}ed {shown(change.path)}")
    lines += setup.notes
    if setup.steps:
        lines += ["", "Left to do:", *(f"  {step}" for step in setup.steps)]
    print_plain("\n".join(printable(line.expandtabs()) for line in lines))
