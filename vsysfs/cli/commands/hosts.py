"""`devices`, `doctor`, `capture` and `demo`: the commands that look at a host."""

import errno
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from vsysfs.base.errors import BadInput
from vsysfs.base.runtime_dir import default_runtime_dir
from vsysfs.base.text import say
from vsysfs.cli.options import HostOption, JsonOption, RuntimeDirOption, SvgOption, policy_flag
from vsysfs.report.doctor.finding import Finding

_LEVEL_STYLES = {"ok": "green", "note": "cyan", "warning": "bold yellow", "error": "bold red"}


def devices(
    host: HostOption = None,
    policy: Annotated[
        Path | None,
        policy_flag("Find GPUs by this policy's `classify`, and measure distances by its `topology`."),
    ] = None,
    svg: SvgOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the host's GPUs, NVSwitches and RDMA ports, with their PCI tree and distances.

    The tree shows only the bridges at which the ways to devices part, and a `switch tree` has further
    switches below it. NVSwitches and VFs that lie side by side are counted instead of listed. A Data Direct
    adapter is drawn at its DMA function.
    """
    from vsysfs.cli.draw import text
    from vsysfs.cli.draw.model import Drawing
    from vsysfs.cli.draw.picture import save_picture
    from vsysfs.cli.output import Screen, print_json, warn
    from vsysfs.report.host_data import host_data
    from vsysfs.report.survey import surveyed

    with surveyed(host, policy) as survey:
        drawing = Drawing(survey, {})
    if svg:
        save_picture(drawing, svg)
    if as_json:
        print_json(**host_data(survey))
        return
    screen = Screen()
    screen.line(drawing.summary)
    if not drawing.tree and host is None:
        screen.line("To see a simulated GPU server: vsysfs devices --host h100")
    text.print_tables(screen, survey.inventory)
    text.print_tree(screen, drawing)
    text.print_matrix(screen, drawing)
    if survey.inventory.vpd_doubt:
        warn(survey.inventory.vpd_doubt)


def doctor(
    policy: Annotated[
        Path | None,
        policy_flag(
            "Find GPUs by this policy's `classify`, and check that the CDI specs still agree with the policy."
        ),
    ] = None,
    host: HostOption = None,
    runtime_dir: RuntimeDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find what would keep views or RDMA jobs from working on this node, and print each remedy.

    Run it as the user, and in the network namespace, that you want to know about. It exits with 1 if a
    finding is an error.
    """
    from vsysfs.cli.output import print_json
    from vsysfs.report.doctor.examine import examine

    findings = examine(policy, host, str(runtime_dir or default_runtime_dir()))
    healthy = all(finding.level != "error" for finding in findings)
    if as_json:
        print_json(healthy=healthy, findings=[asdict(finding) for finding in findings])
    else:
        _print_findings(findings)
    raise typer.Exit(0 if healthy else 1)


def _print_findings(findings: list[Finding]) -> None:
    from vsysfs.cli.output import Screen, styled
    from vsysfs.policy.file.wording import counted

    screen = Screen()
    for finding in findings:
        lead = styled(f"{finding.level:8}", _LEVEL_STYLES[finding.level]) + f"{finding.check:10}"
        screen.paragraph(finding.message, lead)
        if finding.remedy:
            screen.paragraph(finding.remedy, styled(" " * len(lead) + "-> ", "bold"))
    levels = [finding.level for finding in findings]
    screen.heading(
        f"{counted(levels.count('error'), 'error')}, {counted(levels.count('warning'), 'warning')}"
    )


def capture(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The archive to write, such as host.tar.gz.")],
    host: HostOption = None,
    keep_identifiers: Annotated[
        bool,
        typer.Option(
            "--keep-identifiers", help="Keep GUIDs, MAC and IP addresses, UUIDs, serials and the host's name."
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Save this machine's devices as an archive, which --host can read on any other machine.

    By default it replaces GUIDs, addresses and other identifiers.
    """
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    from vsysfs.cli.output import print_json
    from vsysfs.host.capture.collect import collect
    from vsysfs.host.capture.identifiers import anonymize
    from vsysfs.host.capture.output import check_destination, write_archive
    from vsysfs.host.load import loaded_host

    check_destination(file)
    if host and os.path.exists(host) and file.exists() and file.samefile(host):
        raise BadInput(f"{file} is the host being captured; choose another name")
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    with bar, loaded_host(host) as source:
        task = bar.add_task("Reading", total=None)
        snapshot = collect(source, lambda: bar.advance(task))
        if not keep_identifiers:
            snapshot = anonymize(snapshot)
        bar.reset(task, description="Writing", total=len(snapshot) + 1)
        fits = write_archive(snapshot, file, lambda: bar.advance(task))

    timed_out = sorted(path for path, code in snapshot.read_errors.items() if code == errno.ETIMEDOUT)
    size, identifiers = file.stat().st_size, "kept" if keep_identifiers else "replaced"
    if as_json:
        counts = {"bytes": size, "entries": len(snapshot), "read_errors": len(snapshot.read_errors)}
        print_json(file=str(file), **counts, timed_out=timed_out, identifiers=identifiers)
    else:
        name = typer.format_filename(file)
        print(f"Wrote {name}: {len(snapshot):,} entries, {size:,} bytes. Identifiers are {identifiers}.")
    for folder in sorted({os.path.dirname(path) for path in timed_out}):
        say(f"/{folder} did not answer; its files are saved as read errors")
    if not fits:
        say("the archive is too large for --host; unpack it with tar and give the folder")


def demo(as_json: JsonOption = False) -> None:
    """Mount two views of a simulated 8-GPU host, and show the host and the views side by side.

    It needs /dev/fuse but no root, and unmounts the views again.
    """
    from vsysfs.cli.demo_report import print_demo
    from vsysfs.cli.output import print_json
    from vsysfs.report.demo import POLICY, read_demo

    seen = read_demo()
    if as_json:
        print_json(policy=POLICY, seen=seen)
    else:
        print_demo(seen)
