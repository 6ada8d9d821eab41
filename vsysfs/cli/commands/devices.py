"""`vsysfs devices`."""

from pathlib import Path
from typing import Annotated

import typer

from vsysfs.cli.options import HostOption, JsonOption
from vsysfs.cli.report_options import SvgOption


def devices(
    host: HostOption = None,
    policy: Annotated[
        Path | None,
        typer.Option("--policy", metavar="FILE", help="Use this policy's `classify` and `topology`."),
    ] = None,
    svg: SvgOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the host's GPUs, NVSwitches and RDMA ports, with their PCI tree and distances."""
    from vsysfs.cli.draw import text
    from vsysfs.cli.draw.data import host_data
    from vsysfs.cli.draw.picture import save_picture
    from vsysfs.cli.output import Screen, print_json
    from vsysfs.cli.survey import surveyed

    with surveyed(host, policy) as survey:
        drawing = survey.drawing({})
    if svg:
        save_picture(drawing, svg)
    if as_json:
        print_json({"version": 1, **host_data(drawing)})
        return
    screen = Screen()
    screen.line(text.summary(drawing))
    if not drawing.devices and host is None:
        screen.line("To see a simulated GPU server: vsysfs devices --host h100")
    text.print_tables(screen, drawing)
    text.print_tree(screen, drawing)
    text.print_matrix(screen, drawing)


def register(app: typer.Typer) -> None:
    app.command()(devices)
