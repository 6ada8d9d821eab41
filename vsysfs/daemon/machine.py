"""The host as the daemon knows it now."""

import dataclasses
import time
from collections.abc import Callable

import trio

from vsysfs.host.inventory import Adapter, Inventory, Role
from vsysfs.host.scan import scan
from vsysfs.host.tree import Host
from vsysfs.view.covers import Planner
from vsysfs.view.scope import Layout

#: A new network card may yet turn out to be an RDMA adapter, once its drivers have loaded.
PROBATION_SECONDS = 5
_NETWORK_CLASS = 0x02


class Machine:
    def __init__(self, host: Host, extra_gpus: Callable[[], frozenset[tuple[int, int]]]) -> None:
        self.host = host
        self.scans = 1
        self._extra_gpus = extra_gpus
        self._lock = trio.Lock()
        #: When each such card was first seen. Until its time is up it stays unclassified, and so hidden.
        self.on_probation: dict[str, float] = {}
        self._adopt(scan(host, extra_gpus()))

    def _adopt(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.layout = Layout(inventory)
        self.planner = Planner(self.host, inventory)

    async def rescan(self) -> bool:
        """Whether anything has changed."""
        async with self._lock:
            found = await trio.to_thread.run_sync(scan, self.host, self._extra_gpus())
            self.scans += 1
            now = time.monotonic()
            new = {
                address: self.on_probation.get(address, now)
                for address, function in found.functions.items()
                if function.role is Role.OTHER
                and function.pci_class >> 16 == _NETWORK_CLASS
                and address not in self.inventory.functions
            }
            self.on_probation = {address: t for address, t in new.items() if now - t < PROBATION_SECONDS}
            functions = {a: f for a, f in found.functions.items() if a not in self.on_probation}
            old = self.inventory
            self._adopt(dataclasses.replace(found, functions=functions))
            return self.inventory != old

    def with_port_states(self, nodes: frozenset[int] | None) -> Inventory:
        """The inventory with fresh states for the adapters that have these nodes, or for all. It may block.

        A port goes up or down with no event, and `nearest` prefers active ports.
        """
        inventory = self.inventory

        def fresh(adapter: Adapter) -> Adapter:
            if nodes is not None and not (adapter.uverbs and adapter.uverbs.rdev in nodes):
                return adapter
            ports = []
            for port in adapter.ports:
                text = self.host.sys.text(f"{adapter.path}/ports/{port.number}/state")
                ports.append(dataclasses.replace(port, state=text.split()[-1]) if text else port)
            return (
                adapter if tuple(ports) == adapter.ports else dataclasses.replace(adapter, ports=tuple(ports))
            )

        adapters = tuple(map(fresh, inventory.adapters))
        return (
            inventory if adapters == inventory.adapters else dataclasses.replace(inventory, adapters=adapters)
        )
