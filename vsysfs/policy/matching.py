"""Which view a container falls under."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from vsysfs.attach.container import Container
from vsysfs.policy.model import Policy, ViewRule


def first_match(policy: Policy, container: Container) -> ViewRule | None:
    return next((view for view in policy.views if matches(view, container)), None)


def matches(view: ViewRule, container: Container) -> bool:
    match = view.match
    if match is None:
        return False
    # The default keeps a view off privileged containers. Leaving them alone needs no such care, and those
    # that are skipped by namespace (drivers, monitors) mostly are privileged.
    either = view.skip and match.privileged is None
    return (
        (either or container.privileged == bool(match.privileged))
        and (match.namespace is None or _fits(container.namespace, match.namespace))
        and _all_fit(container.labels, match.labels)
        and _all_fit(container.annotations, match.annotations)
    )


def _fits(value: str | None, globs: Sequence[str]) -> bool:
    return value is not None and any(fnmatchcase(value, glob) for glob in globs)


def _all_fit(values: Mapping[str, str], globs: Mapping[str, Sequence[str]]) -> bool:
    return all(_fits(values.get(key), globs[key]) for key in globs)
