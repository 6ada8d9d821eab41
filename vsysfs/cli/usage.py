"""Makes typer write usage lines as the manual does, and report a usage error in one line."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from vsysfs.base.errors import BadInput

# Depending on its version, typer uses click or a private copy of it. So we cannot import click's classes:
# we find UsageError through its subclass, and type contexts as `Any`.
_UsageError: Any = typer.BadParameter.__base__


class OneLineCommand(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(p.metavar) for p in self.params if p.param_type_name == "argument")]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _one_line(ctx, args):
            return super().parse_args(ctx, args)


class OneLineGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args:  # asks for the help
            return super().parse_args(ctx, args)
        with _one_line(ctx, args):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _one_line(ctx, []):
            return super().invoke(ctx)


@contextmanager
def _one_line(ctx: Any, args: Sequence[str]) -> Iterator[None]:
    """Turn a usage error into BadInput, with one line that names the problem and a remedy."""
    has_separator = "--" in args  # noted first, because the parser empties the list
    try:
        yield
    except _UsageError as error:
        problem = " ".join(error.format_message().replace("Value error, ", "").split()).rstrip(".")
        usage = " ".join([ctx.command_path, *ctx.command.collect_usage_pieces(ctx)])
        remedy = f"see `{ctx.command_path} --help`"
        if "-- CMD" in usage and not has_separator and hasattr(error, "possibilities"):
            remedy = f"if it is the command's, put -- before the command: {usage}"
        elif isinstance(ctx.command, OneLineCommand):
            remedy = f"usage: {usage}"
        raise BadInput(f"{problem[:1].lower()}{problem[1:]}; {remedy}") from None
