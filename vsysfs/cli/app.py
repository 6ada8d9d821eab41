"""The commands, as typer knows them."""

from importlib import import_module
from typing import Annotated

import typer

from vsysfs.base.version import installed_version
from vsysfs.cli import usage

#: Each command's function has its name, in this module of `vsysfs.cli.commands`. The help keeps this order.
_MODULES = {
    "capture": "hosts", "cdi": "policies", "check": "policies", "demo": "hosts", "devices": "hosts",
    "doctor": "hosts", "env": "libraries", "explain": "explain", "install": "install", "uninstall": "install",
    "schema": "policies", "mount": "serving", "run": "serving", "serve": "serving", "status": "status",
    "restart": "status", "detach": "detach", "topo": "libraries", "verify": "verify",
}  # fmt: skip


def _print_version(asked: bool) -> None:
    if asked:
        print(f"vsysfs {installed_version()}")
        raise typer.Exit


def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Gives each container a /sys and /dev/infiniband with only its own GPUs and RDMA ports."""


def build_app(first_word: str = "") -> typer.Typer:
    """Return all the commands or, to save loading the others, only the one that `first_word` names."""
    app = typer.Typer(
        cls=usage.OneLineGroup,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_top)
    for name in [first_word] if first_word in _MODULES else _MODULES:
        command = getattr(import_module(f"vsysfs.cli.commands.{_MODULES[name]}"), name)
        # Left to itself, typer would cut a long first sentence short.
        summary = " ".join((command.__doc__ or "").split()).partition(". ")[0].rstrip(".") + "."
        app.command(cls=usage.OneLineCommand, short_help=summary)(command)
    return app
