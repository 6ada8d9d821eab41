"""What `vsysfs check` finds out about a policy on one host, or on several."""

from collections.abc import Sequence
from typing import NamedTuple

from vsysfs.base.errors import BadInput, describe
from vsysfs.policy.file.model import Policy
from vsysfs.report.device_warnings import device_warnings
from vsysfs.report.preview import PolicyWarning, Preview, preview_views
from vsysfs.report.rule_warnings import rule_warnings
from vsysfs.report.survey import Survey, surveyed_with


class Checked(NamedTuple):
    """What `check` found on one host."""

    survey: Survey  # its host is closed by now, so only its inventory and policy can be read
    views: Sequence[Preview]
    warnings: Sequence[PolicyWarning]


def check_policy(policy: Policy, host_spec: str | None, only_view: str | None) -> Checked:
    """Work out each view's devices on a host, and the warnings about them.

    Raises BadInput if the host cannot be read, or lacks a device that the policy names.
    """
    with surveyed_with(host_spec, policy) as survey:
        survey.allowed()  # checks `limit`, which can name a missing device even if there is no view
        views = preview_views(survey, only_view)
        rules = [view.rule for view in views if not view.for_other_nodes]
        return Checked(survey, views, [*rule_warnings(survey, rules), *device_warnings(survey, views)])


def check_fleet(policy: Policy, host_specs: Sequence[str], only_view: str | None) -> dict[str, Checked | str]:
    """Check a policy on several hosts. Return, by host, what was found or else the error message."""
    found: dict[str, Checked | str] = {}
    for spec in dict.fromkeys(host_specs):
        try:
            found[spec] = check_policy(policy, spec, only_view)
        except BadInput as error:
            found[spec] = describe(error)
    return found
