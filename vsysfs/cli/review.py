"""What is valid in the devices that views get, and yet probably not meant."""

from collections.abc import Container, Iterator

from vsysfs.cli.concern import Concern
from vsysfs.cli.draw.model import DISTANCES, Device, Drawing
from vsysfs.policy.model import GpuFilter, Policy, RdmaFilter
from vsysfs.policy.reasons import rule_text

_NEAREST_FIRST = list(DISTANCES)
#: By default NCCL uses GPUDirect RDMA only between devices below the same PCIe switches.
_NEAR = ("PIX", "PXB")


def review(policy: Policy, drawing: Drawing, settled: Container[str]) -> list[Concern]:
    """Only views that are `settled` can be known to share a device, or to lack one."""
    concerns = [*_shared(drawing, settled), *_empty(policy, drawing, settled)]
    for view, assignment in drawing.views.items():
        if view in settled:
            concerns += _far(drawing, view)
        for port in drawing.held_by(view, "port"):
            if port.port and port.down:
                message = f"{view}: {port.name} is {port.port.state}, not ACTIVE"
                concerns.append(Concern("down", (view,), (port.name,), message))
        if assignment.peermem == "always" and drawing.inventory.peermem is None:
            message = (
                f"{view}: `peermem: always`, but the host has no such module; "
                "jobs that trust the entry can fail to register GPU memory"
            )
            concerns.append(Concern("peermem", (view,), (), message))
    return concerns


def _shared(drawing: Drawing, settled: Container[str]) -> Iterator[Concern]:
    """NVSwitches are left out: every view of several GPUs has them all."""
    shared: dict[tuple[str, ...], list[str]] = {}
    for device in drawing.of_kind("gpu", "port", "bare"):
        if len(views := [view for view in drawing.views_of(device) if view in settled]) > 1:
            shared.setdefault(tuple(views), []).append(device.id if device.kind == "bare" else device.name)
    for names, devices in shared.items():
        message = f"{', '.join(names[:-1])} and {names[-1]} share {', '.join(devices)}"
        yield Concern("shared", names, tuple(devices), message)


def _empty(policy: Policy, drawing: Drawing, settled: Container[str]) -> Iterator[Concern]:
    """A name that the host lacks is an error, but a filter that nothing passes would go unnoticed."""
    for rule in (rule for rule in policy.views if rule.name in settled):
        for key, kinds in (("gpus", ["gpu"]), ("rdma", ["port", "bare"])):
            selector = getattr(rule, key)
            chooses = selector == "nearest" or isinstance(selector, GpuFilter | RdmaFilter)
            if chooses and not drawing.held_by(rule.name, *kinds):
                message = f"{rule.name}: `{key}: {rule_text(rule, key)}` selects nothing on this host"
                yield Concern("empty", (rule.name,), (), message)


def _far(drawing: Drawing, view: str) -> Iterator[Concern]:
    """Only where the host has a nearer port, or a host without PCIe switches could never pass."""
    for gpu in drawing.held_by(view, "gpu"):
        own = _nearest(drawing, gpu, drawing.held_by(view, "port"))
        best = _nearest(drawing, gpu, drawing.of_kind("port"))
        if own and best and own[0] not in _NEAR and own[0] != best[0]:
            message = (
                f"{view}: {gpu.name} is far from all its ports ({own[0]} to {own[1].name}); "
                f"{best[1].name} would be {best[0]}"
            )
            yield Concern("far", (view,), (gpu.name,), message)


def _nearest(drawing: Drawing, gpu: Device, ports: list[Device]) -> tuple[str, Device] | None:
    measured = [(distance, port) for port in ports if (distance := drawing.distance(gpu, port))]
    return min(measured, key=lambda pair: (_NEAREST_FIRST.index(pair[0]), pair[1].down), default=None)
