"""The text of `vsysfs status`, below its first line."""

from collections.abc import Iterator, Mapping
from typing import Any

from vsysfs.oci.container import Container
from vsysfs.policy.summary import LABELS, lost_by_cause


def status_lines(report: Mapping[str, Any]) -> Iterator[str]:
    mode = ", audit only: it changes no new container" if report["audit"] else ""
    yield f"vsysfs {report['daemon_version']}, policy: {report['policy'] or 'none'}{mode}"
    for view in report["views"]:
        yield from _devices(view, "", "loses")
        yield from [f"  {'warning':<14}{view['harm']}"] if view.get("harm") else []
    for container in report["audited"]:
        if container["refusal"]:
            yield f"{_title(container)}: audit: would be refused: {container['refusal']}"
        else:
            yield from _devices(container, ": audit: would get", "would lose")
            yield from [f"  {'would break':<14}{container['harm']}"] if container.get("harm") else []
    for container in report["skipped"]:
        yield f"{_title(container)}: skipped: {container['reason']}"
    for container in report["detached"]:
        yield f"{_title(container)}: detached {container['reason']}"


def _title(container: Mapping[str, Any]) -> str:
    return Container(container["id"], container["name"]).title


def _devices(view: Mapping[str, Any], heading: str, loses: str) -> Iterator[str]:
    yield _title(view) + (f", view {view['view']}" if view["view"] else "") + heading
    for key, label in LABELS.items():
        if view[key] or label in ("gpus", "rdma"):
            yield f"  {label:<14}{' '.join(map(str, view[key])) or 'none'}"
    for why, devices in lost_by_cause(view).items():
        yield f"  {loses:<14}{' '.join(devices)} ({why})"
