"""`vsysfs check`."""

from typing import Annotated

import typer

from vsysfs.cli.options import HostOption, JsonOption, PolicyArgument
from vsysfs.cli.report_options import SvgOption


def check(
    policy: PolicyArgument,
    view: Annotated[
        str | None, typer.Option("--view", metavar="NAME", help="Only this view. Default: all of them.")
    ] = None,
    host: HostOption = None,
    svg: SvgOption = None,
    as_json: JsonOption = False,
) -> None:
    """Validate a policy, and show what each view would get."""
    from vsysfs.cli.check_report import print_report, report_data
    from vsysfs.cli.draw.picture import save_picture
    from vsysfs.cli.outlook import outlooks
    from vsysfs.cli.output import print_json
    from vsysfs.cli.review import review
    from vsysfs.cli.review_rules import review_rules
    from vsysfs.cli.survey import surveyed

    with surveyed(host, policy) as survey:
        survey.allowed()  # a policy with no view can still name a device that is not there
        found = outlooks(survey, view)
        concerns = list(review_rules(survey, found))
    drawing = survey.drawing({o.rule.name: o.assignment for o in found if o.assignment})
    concerns += review(survey.policy, drawing, settled={o.rule.name for o in found if o.settled})
    if svg:
        save_picture(drawing, svg)
    if as_json:
        print_json(report_data(survey.policy, drawing, found, concerns))
    else:
        print_report(str(policy), survey.policy, drawing, found, concerns)


def register(app: typer.Typer) -> None:
    app.command()(check)
