"""Finds the view that matches a container, and the views that earlier ones keep from ever matching."""

import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from vsysfs.oci.container import Container
from vsysfs.policy.file.model import Match, Policy, ViewRule


def first_match(policy: Policy, container: Container) -> ViewRule | None:
    return next((view for view in policy.views if matches(view, container)), None)


def matches(view: ViewRule, container: Container) -> bool:
    match = view.match
    if match is None:
        return False
    return (
        container.privileged in _privileges(view)
        and match.has_devices in (None, container.has_devices)
        and is_for_this_node(view)
        and (match.namespace is None or _fits(container.namespace, match.namespace))
        and _all_fit(container.slurm, match.slurm)
        and _all_fit(container.labels, match.labels)
        and _all_fit(container.annotations, match.annotations)
    )


def can_match_a_step(view: ViewRule) -> bool:
    """Whether a view can match a Slurm step, which is never privileged and is in no pod."""
    match = view.match
    return match is not None and not (
        match.privileged or match.namespace or match.labels or match.annotations
    )


def matched_kinds(view: ViewRule) -> str:
    """Return what a view with a `match` is for, in words."""
    if view.match and view.match.slurm:
        return "Slurm steps"
    return "containers and Slurm steps" if can_match_a_step(view) and not view.grant else "containers"


def is_for_this_node(view: ViewRule) -> bool:
    """Whether a view's `hostname`, if it has one, fits this machine's name, with or without its domain."""
    name, globs = os.uname().nodename.lower(), _lower(view.hostnames)
    return not globs or _fits(name, globs) or _fits(name.partition(".")[0], globs)


def _lower(globs: Sequence[str]) -> list[str]:
    return [glob.lower() for glob in globs]


def shadowed_by(view: ViewRule, earlier: Sequence[ViewRule]) -> dict[bool, tuple[str, ...]]:
    """Return the names of the earlier views that take all the containers that a view matches.

    The key True is for its privileged containers, and False for the others. The names are empty if some
    container may still reach the view.
    """
    if view.match is None:
        return {}
    found = {}
    for privileged in _privileges(view):
        rivals = [other for other in earlier if privileged in _privileges(other)]
        takers = [
            next(
                (
                    other.name
                    for other in rivals
                    if other.match and _matches_all_of(other.match, view.match, glob)
                ),
                "",
            )
            for glob in view.match.namespace or [None]
        ]
        found[privileged] = tuple(dict.fromkeys(takers)) if all(takers) else ()
    return found


def _privileges(view: ViewRule) -> tuple[bool, ...]:
    """Return the values of `Container.privileged` that a view matches."""
    if view.match is None:
        return ()
    if view.match.slurm and view.match.privileged is None:  # no step is privileged
        return (False,)
    # The default keeps a view off privileged containers. Leaving them alone needs no such care, and those
    # that are skipped by namespace (drivers, monitors) mostly are privileged.
    return (False, True) if view.skip and view.match.privileged is None else (bool(view.match.privileged),)


def _matches_all_of(wide: Match, narrow: Match, namespace: str | None) -> bool:
    """Whether `wide` matches every container that `narrow` matches in this one of its namespaces."""
    if wide.has_devices not in (None, narrow.has_devices):
        return False
    if wide.hostname and not all(
        _within(glob, _lower(wide.hostname)) for glob in _lower(narrow.hostname or ["*"])
    ):
        return False
    return (wide.namespace is None or (namespace is not None and _within(namespace, wide.namespace))) and all(
        key in theirs and all(_within(glob, globs) for glob in theirs[key])
        for ours, theirs in (
            (wide.labels, narrow.labels),
            (wide.annotations, narrow.annotations),
            (wide.slurm, narrow.slurm),
        )
        for key, globs in ours.items()
    )


def _within(glob: str, globs: Sequence[str]) -> bool:
    """Whether every text that fits `glob` also fits one of `globs`. If that is unclear, the answer is no."""
    if not set(glob) & set("*?["):
        return _fits(glob, globs)
    # Only a star can stand for another glob's wildcards.
    starred = [other for other in globs if not set(other) & set("?[")]
    return glob in globs or _fits(re.sub(r"\[.*\]", "*", glob), starred)


def _fits(value: str | None, globs: Sequence[str]) -> bool:
    return value is not None and any(fnmatchcase(value, glob) for glob in globs)


def _all_fit(values: Mapping[str, str], globs: Mapping[str, Sequence[str]]) -> bool:
    return all(_fits(values.get(key), globs[key]) for key in globs)
