"""From NRI's picture of a container to ours, and from a grant to NRI's adjustment."""

import dataclasses
import os
from collections.abc import Iterable

from vsysfs.frontends.nri.messages import Message
from vsysfs.host.inventory import Node
from vsysfs.oci import spec
from vsysfs.oci.container import Config, Container
from vsysfs.oci.device_rules import NVIDIA_HOOK
from vsysfs.oci.hook_entry import UDEV_VARIABLE


def describe_container(pod: Message, container: Message, root: int | None = None) -> Container:
    """Describe a container. With no `root`, as at its creation, nodes that are bound in are not known."""
    return dataclasses.replace(
        spec.container_from_config(container.id, _config(container), root, pid=container.pid),
        name=f"{pod.namespace}/{pod.name}/{container.name}",
        namespace=pod.namespace,
        labels=_strings(pod.labels),
        annotations=_strings(pod.annotations) | _strings(container.annotations),
    )


def describe_started(pod: Message, container: Message) -> Container:
    with spec.container_root(container.pid, "/") as root:
        described = describe_container(pod, container, root)
    # NRI does not tell `maskedPaths`, but by now they are mounts.
    return dataclasses.replace(described, masked=spec.masked_paths(container.pid))


def adjustment(container: Message, nodes: Iterable[Node]) -> dict[str, object]:
    """Return NRI's adjustment that adds these nodes and libudev's variable.

    It adds nothing that is there already, because the runtime fails a container if two plugins set the same
    thing.
    """
    present = {device.path for device in container.linux.devices}
    devices = [
        {"path": path, "type": "c", "major": os.major(node.rdev), "minor": os.minor(node.rdev)}
        for node in nodes
        if (path := os.fsencode(f"/dev/{node.path}")) not in present
    ]
    key, value = map(str.encode, UDEV_VARIABLE)
    is_set = any(word.startswith(key + b"=") for word in container.env)
    return {"linux": {"devices": devices}, "env": [] if is_set else [{"key": key, "value": value}]}


def _strings(pairs: Iterable[Message]) -> dict[str, str]:
    return {os.fsdecode(pair.key): os.fsdecode(pair.value) for pair in pairs}


def _config(container: Message) -> Config:
    """NRI sends parts of the OCI config. Put back in that form, they are read as a hook's are."""
    rules = [
        {
            "allow": rule.allow,
            "type": rule.type,
            "access": rule.access,
            **{key: getattr(rule, key).value for key in ("major", "minor") if rule.HasField(key)},
        }
        for rule in container.linux.resources.devices
    ]
    mounts = [
        {
            "destination": os.fsdecode(mount.destination),
            "source": os.fsdecode(mount.source),
            "type": mount.type,
            "options": list(mount.options),
        }
        for mount in container.mounts
    ]
    devices = [{"type": d.type, "major": d.major, "minor": d.minor} for d in container.linux.devices]
    hooks = [{"path": hook.path, "args": list(hook.args)} for hook in container.hooks.create_runtime]
    return {
        "process": {"env": [os.fsdecode(word) for word in container.env]},
        "mounts": mounts,
        "hooks": {"prestart": [NVIDIA_HOOK], "createRuntime": hooks},
        "linux": {"devices": devices, "resources": {"devices": rules}},
    }
