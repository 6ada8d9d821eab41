"""The warnings of `vsysfs check` about parts of a policy that do not take effect as they are written."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar, get_args

from vsysfs.host.inventory import Gpu, Group, Inventory, Port
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.file.model import Limit, Match, RdmaFilter, Selection, ViewRule
from vsysfs.policy.file.values import as_address
from vsysfs.policy.file.wording import listed, quoted
from vsysfs.policy.selection.devices import gpus_named, ports_named
from vsysfs.policy.selection.matching import can_match_a_step, matched_kinds, shadowed_by
from vsysfs.policy.topology.seats import Part
from vsysfs.report.devices import is_bare, name_of, names_in, place_of
from vsysfs.report.preview import PolicyWarning
from vsysfs.report.survey import Survey

_Rule = TypeVar("_Rule", bound=Selection)
_LOOK_ALIKE = str.maketrans("oli", "011", "-_")


def rule_warnings(survey: Survey, views: Sequence[ViewRule]) -> Iterator[PolicyWarning]:
    limit = survey.policy.limit
    rules: list[Selection] = [*views, *([limit] if limit else [])]
    yield from _blind_nearest(survey, [rule for rule in rules if rule.uses_nearest])
    yield from _rebuilt_apart(survey, [view for view in views if view.rebuild_pci])
    yield from _privileged_under_limit(survey)
    yield from _no_step(survey)
    for view in views:
        yield from _shadowed(survey, view)
        yield from _limited(survey, view)
    for rule in rules:
        yield from _guesses(survey, rule)
        yield from _kept_vfs(survey, rule)
        for name, meant in _exclude_typos(rule, survey.inventory):
            message = f"{_label(rule)}: {quoted(name)} in `exclude` matches nothing, but is much like {meant}"
            yield PolicyWarning("exclude", _names([rule]), (meant,), message)


def _blind_nearest(survey: Survey, rules: Sequence[Selection]) -> Iterator[PolicyWarning]:
    """Warn where `nearest` cannot tell what is near: the tree is flat, or `topology` lacks a device."""
    inventory, topology = survey.inventory, survey.policy.topology
    guided = False
    if topology:
        unlisted: dict[tuple[str, ...], list[Selection]] = {}
        for rule in rules:
            places = _candidates(survey, rule)
            lacking = tuple(name for name, address in places.items() if not topology.listed_as(address))
            guided |= not lacking or len(lacking) < len(places)
            if lacking:
                unlisted.setdefault(lacking, []).append(rule)
        for lacking, alike in unlisted.items():
            message = (
                f"{', '.join(map(_label, alike))}: {topology.path.name} does not list {listed(lacking)}, so "
                "`nearest` places them by /sys; is it this machine's?"
            )
            yield PolicyWarning("topology", _names(alike), lacking, message)
    flat = not any(inventory.functions[gpu.address].ancestors for gpu in inventory.gpus)
    if rules and flat and not guided and min(len(inventory.gpus), len(inventory.adapters)) > 1:
        message = (
            f"{', '.join(map(_label, rules))}: the PCI tree is flat, as in a cloud guest, so `nearest` goes "
            "only by NUMA node; name the provider's topology file as `topology`, and set `rebuild_pci: true` "
            "so that NCCL, UCX and NVSHMEM go by it too"
        )
        yield PolicyWarning("flat", _names(rules), (), message)


def _rebuilt_apart(survey: Survey, views: Sequence[ViewRule]) -> Iterator[PolicyWarning]:
    """Warn where `rebuild_pci` goes by a file that has no adapter beside a GPU."""
    inventory, topology = survey.inventory, survey.policy.topology
    if not (views and topology and inventory.gpus and inventory.adapters):
        return

    def switches_above(addresses: Iterable[str]) -> set[Part]:
        known = filter(None, map(topology.listed_as, addresses))
        return {switch for address in known for switch in topology.seats[address].switches}

    above_gpus = switches_above(gpu.function.physfn or gpu.address for gpu in inventory.gpus)
    if above_gpus.isdisjoint(switches_above(filter(None, (a.place for a in inventory.adapters)))):
        message = (
            f"{', '.join(map(_label, views))}: {topology.path.name} has no adapter on a GPU's switch, so the "
            "rebuilt tree has none; is it the provider's file? One made in a guest is as flat as the guest"
        )
        yield PolicyWarning("topology", _names(views), (), message)


def _candidates(survey: Survey, rule: Selection) -> dict[str, str]:
    """Return, by name, the PCI address of each GPU and port that the rule's `nearest` may compare."""
    chosen = _widest(survey, rule, _without_nearest(_for_any_job(rule)))
    weighed = [d for d in survey.held(chosen) if isinstance(d, Gpu | Port) and not is_bare(d)]
    places = {name_of(device): place_of(device) for device in weighed}
    return {name: place.physfn or place.address for name, place in places.items() if place and chosen.gpus}


def _guesses(survey: Survey, rule: Selection) -> Iterator[PolicyWarning]:
    """Warn where `nearest` cannot tell the rails from other cards."""
    if rule.uses_nearest and (doubt := _widest(survey, rule, _without_source(rule, "rdma")).doubt):
        yield PolicyWarning("rails", _names([rule]), (), f"{_label(rule)}: {doubt}")


def _kept_vfs(survey: Survey, rule: Selection) -> Iterator[PolicyWarning]:
    """Warn of VFs that pass although their port is excluded, unless the filter asks for VFs."""
    if not isinstance(rule.rdma, RdmaFilter) or not rule.rdma.exclude or rule.rdma.vf:
        return
    ports = survey.inventory.ports
    excluded = {port.id: port for name in rule.rdma.exclude for port in ports_named(name, ports)}
    kept = _widest(survey, rule, _without_source(rule, "rdma")).ports
    if vfs := [port for port in ports if port.id in kept and port.adapter.vf and port.wire in excluded]:
        names, dropped = [vf.label for vf in vfs], list(dict.fromkeys(excluded[vf.wire].label for vf in vfs))
        message = (
            f"{_label(rule)}: `exclude` drops {listed(dropped)} but keeps the VFs {listed(names, 8)}; "
            "add `vf: false`, or exclude them too"
        )
        yield PolicyWarning("exclude", _names([rule]), tuple(names), message)


def _widest(survey: Survey, rule: Selection, rdma: object) -> Assignment:
    """Return what `rdma` would choose for a job that has all the GPUs that the rule allows."""
    gpus = "all" if rule.gpus == "granted" else _without_source(rule, "gpus")
    view = ViewRule(name="any").model_copy(update={"gpus": gpus, "rdma": rdma})
    return _assign(survey, view, survey.policy.limit if isinstance(rule, ViewRule) else None)


def _shadowed(survey: Survey, view: ViewRule) -> Iterator[PolicyWarning]:
    views = survey.policy.views
    earlier = views[: [other.name for other in views].index(view.name)]
    takers = shadowed_by(view, earlier)
    # `takers` is keyed by whether a container is privileged. Those are mostly left alone anyway, so a `skip`
    # view has lost its purpose once earlier views take all of its other containers.
    if first := takers.get(False, takers.get(True)):
        whole = all(takers.values())
        names = tuple(dict.fromkeys(name for some in takers.values() for name in some)) if whole else first
        fate = "never matches: all its" if whole else "matches only privileged containers: all its other"
        message = f"{view.name}: {fate} {matched_kinds(view)} go to {' or '.join(names)} first; move it up"
        yield PolicyWarning("shadowed", (view.name, *names), (), message)


def _no_step(survey: Survey) -> Iterator[PolicyWarning]:
    """Warn of a policy that is written for Slurm, and that its plugin would never apply."""
    views = survey.policy.views
    for_slurm = [v for v in views if "slurm" in v.sources.values() or (v.match and v.match.slurm)]
    # Where only a `skip` view speaks of Slurm, the others are meant for the steps that it leaves.
    meant = [view for view in for_slurm if not (view.skip and can_match_a_step(view))] or views
    dead = [view for view in meant if not can_match_a_step(view)]
    if for_slurm and dead and not any(can_match_a_step(view) and not view.skip for view in views):
        message = (
            f"{', '.join(map(_label, dead))}: no Slurm step can match, so under `vsysfs install slurm` "
            "the policy narrows nothing; `match: {}` takes every step"
        )
        yield PolicyWarning("steps", _names(dead), (), message)


def _privileged_under_limit(survey: Survey) -> Iterator[PolicyWarning]:
    """Warn that a limit also hides devices from privileged containers.

    There is no warning if one view matches them all, or if `unmatched` is `skip`.
    """
    policy = survey.policy
    every_one = ViewRule(name="any").model_copy(update={"match": Match(privileged=True)})
    if policy.limit and policy.unmatched != "skip" and not shadowed_by(every_one, policy.views)[True]:
        message = (
            "limit: under `serve` it hides devices from privileged pods too, so driver installers and "
            "SR-IOV operators cannot set those up; give them a `skip` view"
        )
        yield PolicyWarning("privileged", (), (), message)


def _limited(survey: Survey, view: ViewRule) -> Iterator[PolicyWarning]:
    """Warn of devices that a view names and the limit cuts."""
    if survey.policy.limit is None:
        return
    lists = {key: v if isinstance(v := getattr(view, key), tuple) else "none" for key in get_args(Group)}
    if isinstance(view.rdma, RdmaFilter) and isinstance(view.rdma.include, tuple):
        lists["rdma"] = view.rdma.include
    named = ViewRule(name=view.name).model_copy(update=lists)
    asked, left = (
        names_in(_assign(survey, named, limit), survey.inventory) for limit in (None, survey.policy.limit)
    )
    if cut := [name for name in asked if name not in left]:
        message = f"{view.name}: names {listed(cut)}, which the limit at {survey.policy.where('limit')} cuts"
        yield PolicyWarning("limit", (view.name,), tuple(cut), message)


def _exclude_typos(rule: Selection, inventory: Inventory) -> Iterator[tuple[str, str]]:
    """Yield each name in `exclude` that matches nothing, with the device's name that it resembles.

    A name that resembles none is left out, because it may be meant for another kind of host.
    """
    for name in getattr(rule.gpus, "exclude", ()):
        if name.startswith("GPU-") and not gpus_named(name, inventory):
            starts = [gpu.uuid[: len(name)] for gpu in inventory.gpus if gpu.uuid]
            yield from ((name, meant) for meant in difflib.get_close_matches(name, starts, 1, 0.9))
    ports = inventory.ports
    known = [name for port in ports for name in port.names]
    for name in getattr(rule.rdma, "exclude", ()):
        if not ports_named(name, ports):
            yield from ((name, meant) for meant in _like(name, known)[:1])


def _like(name: str, known: Sequence[str]) -> list[str]:
    """Return the known names of which `name` may be a misspelling, as MLX5_0 and mlx5-0 are of mlx5_0."""
    known = [other for other in known if ":" in name or ":" not in other]
    pattern = name.lower().translate(_LOOK_ALIKE)
    if alike := [other for other in known if fnmatchcase(other.lower().translate(_LOOK_ALIKE), pattern)]:
        return alike
    if as_address(name) or as_address(name.rpartition(":")[0]):  # its letters are hex digits
        return []
    # Other digits make another device: mlx5_12 is no typo for mlx5_1.
    same_digits = [other for other in known if re.findall(r"\d+", other) == re.findall(r"\d+", name)]
    return difflib.get_close_matches(name.lower(), same_digits, 1, 0.8)


def _assign(survey: Survey, view: ViewRule, limit: Limit | None) -> Assignment:
    """Return what a view would get as the policy's only one, under the widest form of `limit`."""
    return survey.with_policy(views=(view,), limit=limit and _for_any_job(limit)).assign(None)


def _for_any_job(rule: _Rule) -> _Rule:
    """Return the rule without its `from` sources, so that it selects all that any job could get."""
    filters = {key: _without_source(rule, key) for key in rule.sources}
    wide = rule.model_copy(update=filters)
    return wide.model_copy(update={"rdma": _without_nearest(wide)}) if filters else rule


def _without_source(rule: Selection, key: str) -> object:
    selector = getattr(rule, key)
    return selector.model_copy(update={"source": None}) if key in rule.sources else selector


def _without_nearest(rule: Selection) -> object:
    if isinstance(rule.rdma, RdmaFilter):
        return rule.rdma.model_copy(update={"nearest": None})
    return "all" if rule.rdma == "nearest" else rule.rdma


def _label(rule: Selection) -> str:
    return rule.name if isinstance(rule, ViewRule) else "limit"


def _names(rules: Sequence[Selection]) -> tuple[str, ...]:
    """Return the names for a warning's `views`. A warning about `limit` does not list it there."""
    return tuple(rule.name for rule in rules if isinstance(rule, ViewRule))
