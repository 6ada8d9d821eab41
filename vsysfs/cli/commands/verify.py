"""`verify`: compares what programs say in views with what they say without one."""

import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from vsysfs.base.errors import BadInput
from vsysfs.base.text import say
from vsysfs.cli.options import HostOption, JsonOption
from vsysfs.cli.output import Screen, print_json, styled
from vsysfs.host.capture.output import check_destination
from vsysfs.policy.file.load import parse_policy, read_policy
from vsysfs.policy.file.model import Policy
from vsysfs.report.survey import surveyed_with
from vsysfs.verify import checks
from vsysfs.verify.report import Check, Report
from vsysfs.verify.save import save_report

_STYLES = {"same": "green", "differs": "bold red", "skipped": "yellow"}


def verify(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[POLICY] [-- CMD...]",
            help="A policy whose views to try, and a command of your own to run with and without each.",
        ),
    ] = None,
    view: Annotated[
        str | None, typer.Option("--view", metavar="NAME", help="Try only this view. Default: all of them.")
    ] = None,
    host: HostOption = None,
    programs: Annotated[
        list[str] | None,
        typer.Option(
            "--program",
            metavar="NAME",
            help="Run only the programs whose names start with NAME. It may be given several times.",
        ),
    ] = None,
    deadline: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, max=86400, help="How long each program may take.")
    ] = 300,
    save: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a capture that holds the report, for a bug report."),
    ] = None,
    keep_identifiers: Annotated[
        bool,
        typer.Option(
            "--keep-identifiers",
            help="With --save, keep the GUIDs, addresses and other identifiers, which are otherwise "
            "replaced.",
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check on this node that programs find their devices in a view as they do without one.

    It runs the GPU and RDMA programs that are installed, with and without each view, and compares their
    answers. Without a policy it tries a few typical views. It needs no daemon and no root, but briefly uses
    the GPUs.
    """
    policy, command = _policy_and_command(words or [])
    text = read_policy(policy) if policy else b""  # only once, since it may be a pipe
    request = checks.Request(text, view, checks.programs_named(programs or []), command, deadline)
    if view is not None and policy is None:
        raise BadInput("--view names a view of a policy: give the policy file too")
    if save:
        check_destination(save)
        if host and Path(host).exists() and save.exists() and save.samefile(host):
            raise BadInput(f"{save} is the host being verified; choose another name")
    with surveyed_with(host, parse_policy(text, policy) if policy else Policy()) as survey:
        with _progress() as step:
            report = checks.verify(survey, request, step)
        if as_json:
            print_json(**report.as_data())
        else:
            _print_report(report)
        if save:
            save_report(report, survey.host, save, keep_identifiers=keep_identifiers)
    raise typer.Exit(0 if report.passed else 1)


def _policy_and_command(words: list[str]) -> tuple[Path | None, list[str]]:
    """Split the arguments at `--`. The parser drops that, so it is looked for in the command line itself."""
    command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    before = words[: len(words) - len(command)]
    if len(before) > 1:
        raise BadInput(f"verify takes one policy; put -- before a command, as in: -- {' '.join(before[1:])}")
    if command and not shutil.which(command[0]):
        raise BadInput(
            f"{command[0]}: {'cannot be run' if Path(command[0]).exists() else 'command not found'}"
        )
    return Path(before[0]) if before else None, command


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """Show each step on a terminal, in one line that goes away. A log gets a line for each view."""
    if sys.stderr.isatty():
        with Console(stderr=True).status("") as status:
            yield lambda step: status.update(styled(step))
    else:
        yield lambda step: say(step) if step.endswith(checks.FIRST_STEP) else None


def _print_report(report: Report) -> None:
    """Print a table for each view. A program that is skipped in them all gets one row, after the tables."""
    screen = Screen()
    width = max(len(check.program) for check in report.checks) + 2

    def print_rows(rows: Iterable[Check]) -> None:
        for check in rows:
            lead = styled(f"  {check.program:{width}}") + styled(f"{check.result:9}", _STYLES[check.result])
            screen.paragraph(check.detail, lead)
        screen.line()

    for view, devices in report.views.items():
        screen.paragraph(" ".join(devices) or "nothing", styled(f"{view}: ", "bold"))
        print_rows(c for c in report.checks if c.view == view and c.program not in report.never_compared)
    if report.never_compared:
        screen.line(styled("In every view:", "bold"))
        print_rows(next(c for c in report.checks if c.program == name) for name in report.never_compared)
    screen.line(styled(report.summary, "bold"))
