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
    typer.Argument(metavar="[POLICY]", help="The policy file. Default: the devices that /sys shows here."),
]
PolicyOption = Annotated[Path | None, policy_flag("The same as POLICY.")]


def env(
    policy: OptionalPolicyArgument = None,
    policy_option: PolicyOption = None,
    view: ViewOption = None,
    host: HostOption = None,
    task_prolog: Annotated[
        bool,
        typer.Option("--task-prolog", help="Print for Slurm's TaskProlog. The job's own values stay."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Print NCCL, UCX and libfabric variables for a view's ports: eval "$(vsysfs env)"."""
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
    """Print an NCCL topology file, cut down to a view's devices."""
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
