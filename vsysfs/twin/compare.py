"""Walks /sys with and without a view, and reports how the two differ."""

import functools
import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from vsysfs.twin.known import Difference, Walk, known_as
from vsysfs.twin.side import Side
from vsysfs.twin.walker import Facts
from vsysfs.view.paths import link_target, within
from vsysfs.view.view import View

#: A difference counts only if it is found this many more times, while the real sysfs stays as it is.
_ROUNDS = 2
_EXISTS = "exists"


@dataclass
class Report:
    """Paths are relative to /sys. Of a hidden or made-up folder, only the folder itself is named."""

    #: How many paths the view has, and how many of its files were read.
    paths: int
    files_read: int
    #: False if libudev is not installed on both sides, and so was not compared.
    tried_libudev: bool
    hidden: list[str] = field(default_factory=list)
    made_up: list[str] = field(default_factory=list)
    #: The differences that docs/limits.md lists, by the name of their row.
    known: dict[str, list[Difference]] = field(default_factory=dict)
    #: All other differences. A sound view has none. `str` gives a line for each.
    faults: list[Difference] = field(default_factory=list)


def compare(
    viewed: Sequence[str], plain: Sequence[str] = (), view: View | None = None, skip: Collection[str] = ()
) -> Report:
    """Compare every path of /sys in a view with the same path without one.

    `viewed` and `plain` are what goes before a command to run it with the view and without:

        report = compare(["vsysfs", "run", "policy.yaml", "--"])
        report = compare(["podman", "exec", "-i", "job"], plain=["podman", "exec", "-i", "twin"])

    Each is started once. It must pass standard input and output on, and reach this Python and this package at
    their usual paths. Both should run as the same user, with the same kind of network namespace.

    It compares `lstat`, link texts, the order of listings, whether files open to read and to write, and what
    libudev lists with a clean environment. For the files that vsysfs serves, it also compares `read`,
    `sendfile` and `poll`. It changes nothing (see walker.py), and passes over values that change meanwhile.

    With `view`, a name that is missing or added is a fault unless that view means to hide it or make it up.
    Without, the caller judges `hidden` and `made_up`.
    The folders in `skip`, such as "kernel/slab", are not entered. Raises Failure if a side cannot be walked.
    """
    with closing(Side(viewed)) as inside, closing(Side(plain)) as outside:
        seen, real = inside.describe(None, skip=skip), outside.describe(None, skip=skip)
        served = {path for path in seen.keys() & real.keys() if _is_served_file(seen[path])}
        seen |= inside.describe(served, read=served)
        real |= outside.describe(served, read=served)
        listed = [
            path for path in seen.keys() | real.keys() if _is_in_both(posixpath.dirname(path), seen, real)
        ]
        found = [d for path in listed for d in _differences(path, real.get(path), seen.get(path))]
        # Differences that are allowed for any served path need no second look, and most are of that kind.
        walk = Walk(seen, ())
        allowed = [difference for difference in found if known_as(difference, walk)]
        found = [difference for difference in found if not known_as(difference, walk)]
        for _ in range(_ROUNDS):
            found = _confirmed(found, inside, outside, served)
    report = Report(
        paths=len(seen),
        files_read=sum("read" in facts for facts in seen.values()),
        tried_libudev="libudev" in seen[""] and "libudev" in real[""],
    )
    _sort_into(report, sorted(found + allowed, key=lambda d: (d.path, d.aspect)), seen, view)
    return report


def _is_served_file(facts: Facts) -> bool:
    return bool(facts.get("served") and facts.get("opens to read"))


def _is_in_both(folder: str, seen: Mapping[str, Facts], real: Mapping[str, Facts]) -> bool:
    return all(side.get(folder, {}).get("lists") for side in (seen, real))


def _differences(path: str, real: Facts | None, seen: Facts | None) -> Iterator[Difference]:
    """How one path differs. None stands for a path that its folder does not list."""
    real, seen = real or {"missing": "ENOENT"}, seen or {"missing": "ENOENT"}
    if "missing" in real or "missing" in seen:
        if real.get("missing") != seen.get("missing"):
            yield Difference(path, _EXISTS, real.get("missing", True), seen.get("missing", True))
        return
    for aspect in real.keys() & seen.keys() - {"served", "names"}:
        if real[aspect] != seen[aspect]:
            yield Difference(path, aspect, real[aspect], seen[aspect])
    shared = {*real.get("names", ())} & {*seen.get("names", ())}
    orders = [[name for name in side.get("names", ()) if name in shared] for side in (real, seen)]
    if orders[0] != orders[1]:
        yield Difference(path, "order", *orders)


def _confirmed(found: list[Difference], inside: Side, outside: Side, served: set[str]) -> list[Difference]:
    """Return the differences that are still there on a second look.

    The real sysfs is read both before and after the view, so that a value that is changing does not count.
    """
    paths = {difference.path for difference in found}
    before, seen, after = (side.describe(paths, read=paths & served) for side in (outside, inside, outside))
    return [
        difference
        for path in paths
        for difference in _differences(path, before[path], seen[path])
        if difference in _differences(path, after[path], seen[path])
    ]


def _sort_into(report: Report, found: list[Difference], seen: Mapping[str, Facts], view: View | None) -> None:
    listing = functools.cache(view.listing) if view else None

    def is_meant(path: str, *, listed: bool) -> bool:
        folder, name = posixpath.split(f"sys/{path}")
        return listing is None or (name in listing(folder)) == listed

    for path, *how in found:
        # A stub can open by its name, although its folder does not list it.
        if how in ([_EXISTS, True, "ENOENT"], ["listed", True, False]) and is_meant(path, listed=False):
            report.hidden.append(path)
        elif how == [_EXISTS, "ENOENT", True] and is_meant(path, listed=True):
            report.made_up.append(path)
    explained = {*report.hidden, *report.made_up}
    others = [difference for difference in found if difference.path not in explained]
    moved_links = [d.path for d in others if d.aspect == "link" and _leads_into(d, report.made_up)]
    report.made_up += moved_links
    walk = Walk(seen, [*report.hidden, *report.made_up])
    for difference in others:
        if row := known_as(difference, walk):
            report.known.setdefault(row, []).append(difference)
        elif difference.aspect != "link" or difference.path not in moved_links:
            report.faults.append(difference)


def _leads_into(link: Difference, folders: Collection[str]) -> bool:
    return any(within(link_target(link.path, link.viewed), folder) for folder in folders)
