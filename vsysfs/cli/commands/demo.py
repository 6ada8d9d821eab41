"""`vsysfs demo`."""

import typer

from vsysfs.cli.options import JsonOption


def demo(as_json: JsonOption = False) -> None:
    """Mount two views of a simulated 8-GPU host, and show the host and the views side by side."""
    from vsysfs.cli.demo import POLICY, print_demo, read_demo
    from vsysfs.cli.output import print_json

    seen = read_demo()
    if as_json:
        print_json({"version": 1, "policy": POLICY, "seen": seen})
    else:
        print_demo(seen)


def register(app: typer.Typer) -> None:
    app.command()(demo)
