"""Podman's `precreate` stage, the one in which a hook may edit the container's config."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from vsysfs.base.linux import memfd_create
from vsysfs.base.text import say
from vsysfs.oci.container import Config
from vsysfs.oci.hook_entry import UDEV_VARIABLE, hook_entry, is_ours


def precreate(config: Config, folder: str, on_error: str, ask: Callable[[int], dict[str, Any]]) -> int:
    """Print the config with the nodes that the daemon grants and our hook, and return the exit code.

    If no daemon answers, this only warns. The `createRuntime` hook then decides whether the container starts.
    """
    fd = memfd_create("config")
    os.write(fd, json.dumps(config).encode())
    reply = ask(fd)
    if reply.get("final"):
        say(f"the container cannot start: {reply['error']}")
        return 1
    if "error" in reply:
        say(f"warning: nothing was granted: {reply['error']}")
    _add_nodes(config, reply.get("nodes", []), rootless=reply.get("rootless", False))
    _add_hooks(config, folder, on_error, reply.get("view"))
    process = config.setdefault("process", {})
    is_set = any(word.startswith(f"{UDEV_VARIABLE[0]}=") for word in process.get("env") or ())
    if not is_set and not reply.get("audit"):
        _extend(process, "env", ["=".join(UDEV_VARIABLE)])
    json.dump(config, sys.stdout)
    return 0


def _extend(parent: Config, key: str, items: list[Any]) -> None:
    if items:
        parent[key] = [*(parent.get(key) or ()), *items]


def _add_nodes(config: Config, nodes: list[dict[str, Any]], *, rootless: bool) -> None:
    linux = config.setdefault("linux", {})
    taken = {device["path"] for device in linux.get("devices") or ()}
    for node in nodes:
        numbers = {"type": "c", "major": node["major"], "minor": node["minor"]}
        if node["path"] not in taken:
            _extend(linux, "devices", [{"path": node["path"], **numbers, "fileMode": node["mode"]}])
        if not rootless:  # a rootless container has no device cgroup, and a rule for one makes it fail
            _extend(
                linux.setdefault("resources", {}), "devices", [{"allow": True, **numbers, "access": "rw"}]
            )


def _add_hooks(config: Config, folder: str, on_error: str, view: str | None) -> None:
    hooks = config["hooks"] = config.get("hooks") or {}
    if view or not any(map(is_ours, hooks.get("createRuntime") or ())):
        extra = ["--on-error", on_error, *(["--view", view] if view else [])]
        _extend(hooks, "createRuntime", [hook_entry("createRuntime", folder, *extra)])
