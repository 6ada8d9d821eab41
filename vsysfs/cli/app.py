"""Builds the typer application from the functions in `vsysfs.cli.commands`."""

from importlib import import_module
from typing import Annotated

import typer

from vsysfs.base.version import VERSION
from vsysfs.cli import usage

#: For each command, the module of `vsysfs.cli.commands` that has a function of the same name. That function's
#: docstring is the command's help, and `vsysfs --help` lists the first sentences in this order.
_MODULES = {
    "capture": "hosts", "cdi": "policies", "check": "policies", "demo": "hosts", "devices": "hosts",
    "doctor": "hosts", "env": "libraries", "explain": "explain", "install": "install", "uninstall": "install",
    "schema": "policies", "mount": "serving", "run": "serving", "serve": "serving", "status": "status",
    "restart": "status", "detach": "detach", "topo": "libraries", "verify": "verify",
}  # fmt: skip


def _print_version(asked: bool) -> None:
    if asked:
        print(f"vsysfs {VERSION}")
        raise typer.Exit


def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Give each container or batch job a /sys and /dev/infiniband with only its own GPUs and RDMA ports.

    What one job sees is called a view, and a policy file says which devices each view gets. To see an
    example, run `vsysfs demo`.
    """


def build_app(first_word: str = "") -> typer.Typer:
    """Return the application. If `first_word` names a command, load only that one, which is faster."""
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
