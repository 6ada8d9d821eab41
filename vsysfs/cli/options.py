"""Arguments and options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from vsysfs.base.errors import BadInput

PolicyArgument = Annotated[Path, typer.Argument(metavar="POLICY", help="The policy file.")]
ViewOption = Annotated[
    str | None, typer.Option("--view", metavar="NAME", help="The view to use, if the policy has several.")
]
HOST_HELP = (
    "Read this host in place of this machine: a simulated one, such as h100, or a folder or tar archive "
    "that holds sys/, as `vsysfs capture` writes."
)
HostOption = Annotated[str | None, typer.Option("--host", metavar="PATH", help=HOST_HELP)]
RuntimeDirOption = Annotated[
    Path | None,
    typer.Option(
        "--runtime-dir",
        metavar="DIR",
        readable=False,  # so that the command, and not typer, reports a folder of another user
        help="The folder of the daemon's sockets and state. "
        "Default: /run/vsysfs, or $XDG_RUNTIME_DIR/vsysfs for a user.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object in place of the text.")]
SvgOption = Annotated[
    Path | None,
    typer.Option(
        "--svg",
        metavar="FILE",
        help="Also draw the PCI tree and the distances in FILE. An existing file is replaced only if it is "
        "an SVG picture.",
    ),
]


def policy_flag(help: str) -> Any:
    """Return the option `--policy FILE`. `help` says what the command uses the policy for."""
    return typer.Option("--policy", metavar="FILE", help=help)


def check_metrics_address(address: str | None) -> None:
    found = re.fullmatch(r"(?:[\w.:%\[\]-]*:)?(\d{1,9})", address or "")
    if address is not None and not (found and 0 < int(found[1]) < 65536):
        raise BadInput(f"--metrics takes PORT or HOST:PORT, such as 9479 or 0.0.0.0:9479, not {address!r}")
