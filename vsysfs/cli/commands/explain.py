"""`vsysfs explain`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vsysfs.base.errors import BadInput
from vsysfs.base.runtime_dir import default_runtime_dir
from vsysfs.cli.options import HostOption, JsonOption, RuntimeDirOption, ViewOption, policy_flag

if TYPE_CHECKING:
    from vsysfs.report.explain import Step

_USAGE = "give either --policy FILE (with --view and --host), or --container ID; a Slurm step needs neither"
_STYLES = {"shown": "bold green", "synthesized": "bold cyan", "hidden": "bold red", "absent": "bold"}


def explain(
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH",
            help="A path in /sys or /dev/infiniband, or a device: a name such as mlx5_3 or GPU2, a PCI "
            "address, or a node such as uverbs3.",
        ),
    ],
    policy: Annotated[Path | None, policy_flag("Ask about a view of this policy.")] = None,
    view: ViewOption = None,
    host: HostOption = None,
    container: Annotated[
        str | None,
        typer.Option(
            "--container",
            metavar="ID",
            help="Ask the daemon about this container, by id or name. A Slurm job's id stands for its "
            "oldest step on this node.",
        ),
    ] = None,
    runtime_dir: RuntimeDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say whether a view shows, hides or makes up a path or a device, and why.

    Name the view with --policy or --container. In a Slurm step, give neither to ask about that step.

    Links are followed as `stat` follows them. For a hidden device, the reason is the first rule that left it
    out: the grant, the limit, a list, a filter or `nearest`.
    """
    from vsysfs.base.job_socket import NoDaemon
    from vsysfs.cli.output import print_json
    from vsysfs.report.explain import explain_in_container, explain_in_own_job, explain_in_policy
    from vsysfs.report.status import check_may_ask_by_name

    if container is None and policy is not None:
        steps = explain_in_policy(path, policy, view, host)
    elif container is not None and (policy, view, host) == (None, None, None):
        if runtime_dir is None:
            check_may_ask_by_name()
        steps = explain_in_container(path, container, str(runtime_dir or default_runtime_dir()))
    elif (container, policy, view, host, runtime_dir) == (None,) * 5:
        try:
            steps = explain_in_own_job(path)
        except NoDaemon:
            raise BadInput(_USAGE) from None
    else:
        raise BadInput(_USAGE)
    if as_json:
        *links, last = steps
        followed = [
            {"path": f"/{s.path}", "target": s.link, "state": s.state, "reason": s.reason} for s in links
        ]
        answer = {"state": last.state, "reason": last.reason, "resolved": f"/{last.path}"}
        print_json(path=path, **answer, refused=last.refused, links=followed)
    else:
        _print(path, steps)


def _print(path: str, steps: "list[Step]") -> None:
    from vsysfs.cli.output import Screen, styled

    *links, last = steps
    screen = Screen()
    screen.line(path, ": ", styled(last.answer, _STYLES[last.state]))
    for link in links:
        if link.path != path.strip("/"):
            screen.line(f"  link  /{link.path}")
        if link.state == "synthesized":
            screen.paragraph(f"(synthesized: {link.reason})", " " * 8)
    if last.path != path.strip("/"):
        screen.line(f"  {'to' if links else 'at'}    /{last.path}")
    screen.paragraph(last.reason, "  why   ")
    if last.refused:
        screen.paragraph(
            "It shows, but does not open: the daemon never uses its own privileges for a job.", "  note  "
        )
