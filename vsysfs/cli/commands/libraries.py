"""`env` and `topo`: the commands that describe a view to NCCL and UCX."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from vsysfs.base.errors import BadInput
from vsysfs.cli.options import HostOption, JsonOption, ViewOption, policy_flag

OptionalPolicyArgument = Annotated[
    Path | None,
    typer.Argument(
        metavar="[POLICY]", help="The policy file. Without one, use the devices that /sys shows here."
    ),
]
PolicyOption = Annotated[Path | None, policy_flag("The same as POLICY.")]


def env(
    policy: OptionalPolicyArgument = None,
    policy_option: PolicyOption = None,
    view: ViewOption = None,
    host: HostOption = None,
    task_prolog: Annotated[
        bool,
        typer.Option(
            "--task-prolog",
            help="Print lines for Slurm's TaskProlog, and leave out the variables that the job's user has "
            "set.",
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Print the variables that keep NCCL, RCCL, UCX and libfabric to a view's ports.

    Inside a view, run: eval "$(vsysfs env)"

    That matters most if the view has one port of a two-port adapter, because NCCL and UCX ask the adapter for
    its ports. Ports that carry no data are left out.

    For RoCE it also chooses a GID index, among the GIDs whose interface and address this network namespace
    has. It prefers routable GIDs, then RoCE v2, then IPv4. If no index suits all ports that are up, it sets
    none and says why.
    """
    from vsysfs.cli.output import print_json, print_plain, warn
    from vsysfs.report.survey import chosen_view
    from vsysfs.report.variables import doubt_about, task_prolog_lines, variables_for

    with chosen_view(host, _one_policy(policy, policy_option), view) as (survey, assignment):
        devices = survey.held(assignment)
        variables, warnings = variables_for(survey.host, devices)
    warnings += filter(None, [assignment.doubt or doubt_about(devices, survey.inventory)])
    if as_json:
        print_json(variables=variables, warnings=warnings)
        return
    for warning in warnings:
        warn(warning)
    exports = [f"export {name}={_quoted(value)}" for name, value in variables.items()]
    for line in task_prolog_lines(variables, os.environ) if task_prolog else exports:
        print_plain(line)


def _quoted(value: str) -> str:
    # shlex leaves a leading "=" bare, which zsh takes for the name of a command to look up.
    quoted = shlex.quote(value)
    return f"'{quoted}'" if quoted.startswith("=") else quoted


def topo(
    nccl: Annotated[
        Path, typer.Option("--nccl", metavar="FILE", help="The NCCL topology file of the whole machine.")
    ],
    policy: OptionalPolicyArgument = None,
    policy_option: PolicyOption = None,
    view: ViewOption = None,
    host: HostOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print an NCCL topology file with only a view's devices and the switches above them.

    Save the output, and name that file in NCCL_TOPO_FILE. A file that lists none of the view's devices is
    refused.

    To have `nearest` go by the whole machine's file too, name it as the policy's `topology`. This command
    warns if that would change the view's ports.
    """
    from vsysfs.cli.output import print_json, print_plain, warn
    from vsysfs.report.nccl_topology import topology_for

    found = topology_for(nccl, host, _one_policy(policy, policy_option), view)
    if as_json:
        print_json(xml=found.xml, kept=found.kept, missing=found.missing)
        return
    for warning in found.warnings:
        warn(warning)
    print_plain(found.xml.rstrip("\n"))


def _one_policy(argument: Path | None, option: Path | None) -> Path | None:
    if argument and option and argument != option:
        raise BadInput("give the policy once: as POLICY, or with --policy")
    return argument or option
