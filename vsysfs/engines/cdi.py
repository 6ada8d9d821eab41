"""A CDI spec that offers each `grant: true` view as the device `vsysfs.io/view=NAME`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vsysfs.base.errors import BadInput, Failure, describe
from vsysfs.engines.files import Files
from vsysfs.engines.formats import read_json
from vsysfs.engines.wiring import UDEV_SETTING, missing_program
from vsysfs.host.inventory import Inventory, Node
from vsysfs.host.tree import Host
from vsysfs.oci.hook_entry import hook_entry
from vsysfs.policy.file.model import Policy
from vsysfs.policy.selection.decide import assign_view
from vsysfs.policy.selection.grants import nodes_of
from vsysfs.policy.selection.matching import is_for_this_node

KIND = "vsysfs.io/view"


def make_spec(
    policy: Policy, host: Host, inventory: Inventory, environ: Mapping[str, str], runtime_dir: str
) -> dict[str, Any]:
    nodes = _nodes_by_view(policy, host, inventory, environ)
    if not nodes:
        here = " for this node" if any(view.grant for view in policy.views) else ""
        raise BadInput(f"the policy has no view with `grant: true`{here}, so there is no CDI device to offer")
    return {
        # An engine refuses a version above its own. Names may start with a digit from 0.5.0.
        "cdiVersion": "0.5.0" if any(name[0].isdigit() for name in nodes) else "0.3.0",
        "kind": KIND,
        "containerEdits": {"env": [UDEV_SETTING]},
        "devices": [
            {
                "name": name,
                "containerEdits": {
                    "deviceNodes": granted,
                    "hooks": [_hook("createRuntime", runtime_dir, "--view", name)],
                },
            }
            for name, granted in nodes.items()
        ],
    }


def specs_on_disk(root: Path = Path("/")) -> list[Path]:
    """Return the specs of ours that lie in the folders where engines look for CDI specs."""
    files = Files(root)
    paths = (path for folder in ("/etc/cdi", "/var/run/cdi") for path in files.locate(folder).glob("*.*"))
    return sorted(
        path
        for path in paths
        if path.suffix in (".json", ".yaml")
        and path.is_file()
        and os.access(path, os.R_OK)
        and f'"kind": "{KIND}"'.encode() in path.read_bytes()
    )


def why_stale(path: Path, host: Host, inventory: Inventory, policy: Policy | None = None) -> str | None:
    """Return why a spec no longer fits the host, or None if it does.

    Without the policy, two devices that have only swapped their numbers go unnoticed.
    """
    try:
        devices = read_json(Files(Path("/")), os.path.abspath(path)).get(list, "devices") or []
        edits = {device["name"]: device["containerEdits"] for device in devices}
        written = {name: edit["deviceNodes"] for name, edit in edits.items()}
        gone = [missing_program(hook) for edit in edits.values() for hook in edit["hooks"]]
        current = _nodes_by_view(policy, host, inventory, os.environ) if policy else written
        present = [_device_node(node) for node in inventory.nodes]
        lost = [
            node["path"]
            for nodes in written.values()
            for node in nodes
            if node not in present and node["major"] != inventory.imex_major  # a runtime makes any channel
        ]
    except (Failure, OSError) as error:
        return describe(error)
    except (KeyError, TypeError, AttributeError):
        return "it is not as `vsysfs cdi` writes it"
    if program := next(filter(None, gone), None):
        return f"its hook runs {program}, which is missing"
    if lost:
        return f"this host no longer has {lost[0]} with the device numbers that the spec gives"
    for name in sorted({*written, *current}):
        if _in_any_order(written.get(name)) != _in_any_order(current.get(name)):
            return f"the view {name} no longer has the devices that the spec lists"
    return None


def _in_any_order(nodes: list[dict[str, Any]] | None) -> list[str] | None:
    return None if nodes is None else sorted(json.dumps(node, sort_keys=True) for node in nodes)


def spec_text(spec: dict[str, Any]) -> str:
    """Return the spec as JSON. That is YAML too, so the file may have either ending."""
    return json.dumps(spec, indent=2) + "\n"


def _nodes_by_view(
    policy: Policy, host: Host, inventory: Inventory, environ: Mapping[str, str]
) -> dict[str, list[dict[str, Any]]]:
    names = [view.name for view in policy.views if view.grant and is_for_this_node(view)]
    assignments = {name: assign_view(policy, name, host, inventory, environ) for name in names}
    return {
        name: [*map(_device_node, nodes_of(assigned, inventory))] for name, assigned in assignments.items()
    }


def _device_node(node: Node) -> dict[str, Any]:
    return {
        "path": f"/dev/{node.path}",
        "type": "c",
        "major": os.major(node.rdev),
        "minor": os.minor(node.rdev),
    }


def _hook(stage: str, runtime_dir: str, *extra: str) -> dict[str, Any]:
    return {"hookName": stage, **hook_entry(stage, runtime_dir, *extra)}
