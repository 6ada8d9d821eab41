"""What an assignment holds and what it lost, by the names that people use."""

from collections.abc import Mapping
from typing import Any

from vsysfs.host.inventory import Inventory
from vsysfs.policy.assignment import Assignment, channel_key, mad_key, reason_key

#: The lists of a summary that people read, each with its label.
LABELS = {
    "gpu_names": "gpus",
    "adapters": "rdma",
    "functions": "functions",
    "nvswitches": "nvswitches",
    "imex_channels": "imex_channels",
}


def summarize(assignment: Assignment, inventory: Inventory, *, of_container: bool = True) -> dict[str, Any]:
    """Return the keys that `status --json` has for a view. Only a container can lose what it was granted."""
    ports, names = assignment.ports_on(inventory), _names(inventory)
    held = [port for port in inventory.ports if port.number in ports.get(port.adapter.key, ())]
    gpus = [gpu.key for gpu in inventory.gpus if gpu.key in assignment.gpus]
    lost = assignment.lost if of_container else {}
    return {
        "view": assignment.view,
        "gpus": sorted(assignment.gpus),
        "rdma": sorted(f"{inventory.adapter_by_key[key].name}:{n}" for key in ports for n in ports[key]),
        "nvswitches": sorted(assignment.nvswitches),
        "imex_channels": sorted(assignment.imex_channels),
        "gpu_names": [*(names[key] for key in gpus), *sorted(assignment.gpus.difference(gpus))],
        "adapters": [port.label for port in held],
        "functions": sorted(assignment.bare_functions.difference(port.adapter.key for port in held)),
        "lost": [{"device": names.get(key, key), "reason": why} for key, why in lost.items()],
        "harm": assignment.harm,
    }


def devices_in(summary: Mapping[str, Any]) -> list[str]:
    """Return the name of each device that a summary holds."""
    named = (name for key in LABELS if key != "imex_channels" for name in summary[key])
    return [*named, *map(channel_key, summary["imex_channels"])]


def as_text(summary: Mapping[str, Any], loses: str = "loses") -> str:
    """Return a summary as one line, such as "GPU2 mlx5_2; loses mlx5_7 (site.yaml:4: rdma: none)"."""
    losses = [f"{loses} {' '.join(devices)} ({why})" for why, devices in lost_by_cause(summary).items()]
    return "; ".join([" ".join(devices_in(summary)) or "no devices", *losses])


def lost_by_cause(summary: Mapping[str, Any]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for loss in summary["lost"]:
        found.setdefault(loss["reason"], []).append(loss["device"])
    return found


def _names(inventory: Inventory) -> dict[str, str]:
    """Return the name that users know, such as GPU2, for each key of `Assignment.left_out`."""
    names = {gpu.key: f"GPU{gpu.index}" for gpu in inventory.gpus}
    for port in inventory.ports:
        names[reason_key(port.id)] = port.label
        for kind, node in (("umad", port.umad), ("issm", port.issm)):
            if node:
                names[mad_key(port.id, kind)] = node.path.rpartition("/")[2]
    return names
