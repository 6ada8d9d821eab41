"""Resolves policies on simulated hosts, and reads the results in the names that users see."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

from vsysfs.host.inventory import Inventory
from vsysfs.host.tree import Host
from vsysfs.oci.container import Container
from vsysfs.policy.file.load import parse_policy
from vsysfs.policy.selection.decide import assign_container, assign_view


def parse(text):
    return parse_policy(textwrap.dedent(text).lstrip("\n").encode(), Path("policy.yaml"))


def one_view(keys, top=""):
    """`keys` is the inside of a flow mapping. The view is on line 1, and matches every container."""
    return parse(f"views: [{{name: v, match: {{}}, {keys}}}]\n{top}")


@dataclass
class Machine:
    host: Host
    inventory: Inventory

    def view(self, keys, top="", **environ):
        return assign_view(one_view(keys, top), None, self.host, self.inventory, environ)

    def container(self, policy, nodes=frozenset(), environ=None, **facts):
        container = Container("c1", nodes=frozenset(nodes), **facts)
        return assign_container(policy, container, self.host, self.inventory, environ or {})

    def adapter(self, name):
        return next(adapter for adapter in self.inventory.adapters if adapter.name == name)

    def nodes(self, *devices):
        """The device numbers that grant these GPU indexes and adapter names."""
        return {
            self.inventory.gpus[device].nodes[0].rdev
            if isinstance(device, int)
            else self.adapter(device).uverbs.rdev
            for device in devices
        }

    def all_adapters(self):
        return self.nodes(*(adapter.name for adapter in self.inventory.adapters))

    def shown(self, assignment):
        """GPU indexes, adapter names (with the port, if the adapter has several), then bare functions."""
        found = [gpu.index for gpu in self.inventory.gpus if gpu.address in assignment.gpus]
        for adapter in self.inventory.adapters:
            for port in adapter.ports:
                if (adapter.key, port.number) in assignment.ports:
                    found.append(adapter.name + (f":{port.number}" if len(adapter.ports) > 1 else ""))
        return found + sorted(assignment.bare_functions)


def mlx5(*numbers):
    return [f"mlx5_{number}" for number in numbers]
