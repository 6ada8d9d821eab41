"""Arguments and options that the reporting commands share."""

from pathlib import Path
from typing import Annotated

import typer

SvgOption = Annotated[Path | None, typer.Option("--svg", metavar="FILE", help="Also draw a picture in FILE.")]
OptionalPolicyArgument = Annotated[
    Path | None,
    typer.Argument(metavar="[POLICY]", help="The policy file. Default: the devices that /sys shows here."),
]
