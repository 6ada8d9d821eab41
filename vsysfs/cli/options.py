"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

PolicyArgument = Annotated[Path, typer.Argument(metavar="POLICY", help="The policy file.")]
ViewOption = Annotated[
    str | None, typer.Option("--view", metavar="NAME", help="Which view; not needed if the policy has one.")
]
HostOption = Annotated[
    str | None,
    typer.Option(
        "--host",
        metavar="PATH",
        help="A folder or tar archive that holds sys/, or a simulated host: h100, dgx2, hyperv. "
        "Default: this machine.",
    ),
]
RuntimeDirOption = Annotated[
    Path | None,
    typer.Option(
        "--runtime-dir",
        metavar="DIR",
        readable=False,  # another user's folder is for the command to report
        help="The daemon's sockets and state. Default: /run/vsysfs, or $XDG_RUNTIME_DIR/vsysfs for a user.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
