"""`check`, `cdi` and `schema`: the commands that work on a policy as a whole."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from vsysfs.base.errors import BadInput
from vsysfs.base.runtime_dir import default_runtime_dir
from vsysfs.cli.options import HOST_HELP, HostOption, JsonOption, PolicyArgument, RuntimeDirOption, SvgOption

OutputOption = Annotated[
    Path | None,
    typer.Option(
        "--output",
        "-o",
        metavar="FILE",
        help="Write the spec to FILE, such as /etc/cdi/vsysfs.json. Default: standard output.",
    ),
]


def check(
    policy: PolicyArgument,
    view: Annotated[
        str | None, typer.Option("--view", metavar="NAME", help="Check only this view. Default: all of them.")
    ] = None,
    hosts: Annotated[
        list[str] | None,
        typer.Option("--host", metavar="PATH", help=f"{HOST_HELP} Repeat it to check several hosts in turn."),
    ] = None,
    svg: SvgOption = None,
    as_json: JsonOption = False,
) -> None:
    """Validate a policy, and show what each view would get.

    A view that depends on a container's grant or a job's variables is described in words. To try one that
    reads variables, set them, as in: SLURM_JOB_GPUS=0,1 vsysfs check POLICY

    If a view has `rebuild_pci`, the rebuilt tree is drawn, and a topology file that does not fit the host is
    an error.
    """
    from vsysfs.cli.check_report import check_data, drawing_of, print_fleet, print_report
    from vsysfs.cli.draw.picture import save_picture
    from vsysfs.cli.output import print_json
    from vsysfs.policy.file.load import load_policy
    from vsysfs.report.check import check_fleet, check_policy

    if hosts and len(hosts) > 1:
        if svg:
            raise BadInput("--svg draws one host; give --host once")
        fleet = check_fleet(load_policy(policy), hosts, view)
        print_fleet(str(policy), fleet, as_json=as_json)
        if errors := [f"{host}: {found}" for host, found in fleet.items() if isinstance(found, str)]:
            raise BadInput("; ".join(errors))
        return
    checked = check_policy(load_policy(policy), hosts[0] if hosts else None, view)
    if svg:
        save_picture(drawing_of(checked), svg)
    if as_json:
        print_json(**check_data(checked))
    else:
        print_report(str(policy), checked)


def cdi(
    policy: PolicyArgument,
    host: HostOption = None,
    runtime_dir: RuntimeDirOption = None,
    output: OutputOption = None,
) -> None:
    """Write a CDI spec, with which a container can ask for a view as a device.

    Each view with `grant: true` becomes the device vsysfs.io/view=NAME.
    """
    from vsysfs.engines.cdi import make_spec, spec_text
    from vsysfs.engines.files import replace_file
    from vsysfs.report.survey import surveyed

    if output and output.suffix not in (".json", ".yaml"):
        raise BadInput(f"{output}: engines read only CDI specs whose names end in .json or .yaml")
    if output and output.exists() and policy.exists() and output.samefile(policy):
        raise BadInput(f"{output}: this is the policy; name another file for the spec")
    folder = os.path.abspath(runtime_dir or default_runtime_dir())
    with surveyed(host, policy) as survey:
        text = spec_text(make_spec(survey.policy, survey.host, survey.inventory, os.environ, folder))
    if output:
        replace_file(output.resolve(), text)
    else:
        print(text, end="", flush=True)


def schema() -> None:
    """Print the JSON Schema of a policy, for editors.

    Save it beside the policy as policy.schema.json. An editor with the YAML language server uses it if the
    policy starts with this line:

    # yaml-language-server: $schema=policy.schema.json

    The schema cannot know a host's devices, so run `vsysfs check` too.
    """
    from vsysfs.cli.output import print_plain
    from vsysfs.policy.file.model import Policy
    from vsysfs.policy.file.schema import json_schema

    print_plain(json.dumps(json_schema(Policy), indent=2))
