"""The host as the daemon knows it now."""

import dataclasses
import time
from collections.abc import Callable

import trio

from vsysfs.host.inventory import Adapter, Device, Inventory, Role
from vsysfs.host.pci import NETWORK_CLASS
from vsysfs.host.scan import read_change_counters, scan, with_link_states
from vsysfs.host.tree import Host
from vsysfs.view.plan import Planner
from vsysfs.view.scope import DeviceLayout

#: A new network card may yet turn out to be an RDMA adapter, once its drivers have loaded.
PROBATION_SECONDS = 5


class Machine:
    def __init__(
        self, host: Host, extra_gpus: Callable[[], frozenset[tuple[int, int]]], *, hurried: bool = False
    ) -> None:
        """If `hurried`, the first scan waits for no card's VPD, and may leave the machine `outdated`."""
        self.host = host
        self.scans = 1
        self._extra_gpus = extra_gpus
        self._lock = trio.Lock()
        self._one_scan = trio.CapacityLimiter(1)  # a scan that is stuck in a driver keeps its place
        #: When each such card was first seen. Until its time is up it stays unclassified, and so hidden.
        self.on_probation: dict[str, float] = {}
        self._adopt(self._scan(wait_for_vpd=not hurried))

    def _adopt(self, inventory: Inventory) -> None:
        self.inventory = inventory
        #: With its adapters whose states have been read. One value, because threads take it.
        self._known: tuple[Inventory, dict[str, Adapter]] = inventory, {}
        self.layout = DeviceLayout(inventory)
        self.planner = Planner(self.host, self.layout)

    @property
    def outdated(self) -> bool:
        """Whether there is news that has no event: a GPU is partitioned anew, or a slow VPD has been read."""
        return self.host.vpd.has_late_facts or read_change_counters(self.host) != self.inventory.change_counts

    async def rescan(self) -> bool:
        """Whether anything has changed."""
        async with self._lock:
            found = await trio.to_thread.run_sync(self._scan, abandon_on_cancel=True, limiter=self._one_scan)
            self.scans += 1
            now = time.monotonic()
            new = {
                address: self.on_probation.get(address, now)
                for address, function in found.functions.items()
                if function.role is Role.OTHER
                and function.pci_class >> 16 == NETWORK_CLASS
                and address not in self.inventory.functions
                and not self.host.sys.exists(f"{function.path}/vfio-dev")  # DPDK's, and soon in a pod
            }
            self.on_probation = {address: t for address, t in new.items() if now - t < PROBATION_SECONDS}
            functions = {a: f for a, f in found.functions.items() if a not in self.on_probation}
            old = self.inventory
            self._adopt(dataclasses.replace(found, functions=functions))
            return self.inventory != old

    def _scan(self, wait_for_vpd: bool = True) -> Inventory:
        return scan(self.host, self._extra_gpus(), link_states=False, wait_for_vpd=wait_for_vpd)

    def with_port_states(self, nodes: frozenset[int] | None, *, others: bool = False) -> Inventory:
        """The inventory with fresh states for the adapters that have these nodes, or for all. It may block.

        A port goes up or down with no event, and `nearest` prefers active ports. With `others`, the rest have
        the states that were last read since the scan.
        """
        inventory, last = self._known

        def stated(adapter: Device) -> Device:
            if not isinstance(adapter, Adapter):
                return adapter
            wanted = nodes is None or (adapter.uverbs and adapter.uverbs.rdev in nodes)
            if wanted or (others and adapter.key not in last):
                last[adapter.key] = with_link_states(self.host, adapter)
            return last.get(adapter.key, adapter)

        return dataclasses.replace(inventory, devices=tuple(map(stated, inventory.devices)))
