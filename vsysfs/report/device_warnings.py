"""The warnings of `vsysfs check` about devices that a view gets, but probably was not meant to get."""

from collections.abc import Iterable, Iterator, Sequence

from vsysfs.host.inventory import Port, Use
from vsysfs.policy.file.model import Filter
from vsysfs.policy.selection.reasons import rule_text
from vsysfs.policy.topology.distance import NEAR, Distance
from vsysfs.report.devices import (
    Listed,
    carries_data,
    is_bare,
    is_down,
    listed_devices,
    listed_ports,
    name_of,
)
from vsysfs.report.preview import PolicyWarning, Preview
from vsysfs.report.survey import Survey


def device_warnings(survey: Survey, views: Sequence[Preview]) -> Iterator[PolicyWarning]:
    # Only of these views do we know now which devices they will share or lack.
    settled = [view for view in views if view.settled]
    yield from _shared(survey, settled)
    for view in settled:
        yield from _empty(view)
    for view in views:
        name = view.rule.name
        if view.for_other_nodes and not survey.host.live:
            yield PolicyWarning("hostname", (name,), (), f"{name}: {view.depends['gpus']}")
        ports = [port for port in view.devices if isinstance(port, Port) and not is_bare(port)]
        if view.settled:
            yield from _far(survey, view, ports)
        for port in filter(is_down, ports):
            yield PolicyWarning(
                "down", (name,), (port.label,), f"{name}: {port.label} is {port.state}, not ACTIVE"
            )
        bridges = tuple(port.label for port in ports if port.use is Use.NVLINK_BRIDGE)
        if bridges and view.settled and view.chosen_by("gpus"):
            message = f"{name}: gets the NVLink bridges {', '.join(bridges)}, which break NCCL; use `nearest`"
            yield PolicyWarning("bridge", (name,), bridges, message)
        if view.assignment.peermem == "always" and survey.inventory.peermem is None:
            message = (
                f"{name}: `peermem: always`, but the host has no such module; "
                "jobs that trust the entry can fail to register GPU memory"
            )
            yield PolicyWarning("peermem", (name,), (), message)


def _shared(survey: Survey, views: Sequence[Preview]) -> Iterator[PolicyWarning]:
    """Warn of GPUs and ports that are in several views. NVSwitches are meant to be."""
    held = {v.rule.name: set(map(name_of, v.chosen_by("gpus") + v.chosen_by("rdma"))) for v in views}
    shared: dict[tuple[str, ...], list[str]] = {}
    for device in map(name_of, listed_devices(survey.inventory)):
        if len(names := tuple(name for name in held if device in held[name])) > 1:
            shared.setdefault(names, []).append(device)
    for names, devices in shared.items():
        message = f"{', '.join(names[:-1])} and {names[-1]} share {', '.join(devices)}"
        yield PolicyWarning("shared", names, tuple(devices), message)


def _empty(view: Preview) -> Iterator[PolicyWarning]:
    """Warn of a filter that nothing passes. Unlike a name that the host lacks, that is no error."""
    for key in ("gpus", "rdma"):
        selector = getattr(view.rule, key)
        if (selector == "nearest" or isinstance(selector, Filter)) and not view.chosen_by(key):
            message = f"{view.rule.name}: `{key}: {rule_text(view.rule, key)}` selects nothing on this host"
            yield PolicyWarning("empty", (view.rule.name,), (), message)


def _far(survey: Survey, view: Preview, ports: Sequence[Port]) -> Iterator[PolicyWarning]:
    """Warn of a GPU that is PHB or further from all of the view's ports, if the host has a nearer one."""
    for gpu in view.chosen_by("gpus"):
        own, best = _nearest(survey, gpu, ports), _nearest(survey, gpu, listed_ports(survey.inventory))
        if own and best and own[0] > max(NEAR, best[0]):
            message = (
                f"{view.rule.name}: {name_of(gpu)} is far from all its ports ({own[0]} to {own[1].label}); "
                f"{best[1].label} would be {best[0]}"
            )
            yield PolicyWarning("far", (view.rule.name,), (name_of(gpu),), message)


def _nearest(survey: Survey, gpu: Listed, ports: Iterable[Port]) -> tuple[Distance, Port] | None:
    """Return the GPU's nearest port that carries data, with its distance. One that is up wins a tie."""
    ports = filter(carries_data, ports)
    measured = [(distance, port) for port in ports if (distance := survey.distance(gpu, port))]
    return min(measured, key=lambda pair: (pair[0], is_down(pair[1])), default=None)
