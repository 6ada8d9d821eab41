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

#: How long a new network card stays hidden. It may turn out to be an RDMA adapter once its drivers load.
PROBATION_SECONDS = 5


class Machine:
    def __init__(
        self, host: Host, extra_gpus: Callable[[], frozenset[tuple[int, int]]], *, hurried: bool = False
    ) -> None:
        """Scan the host.

        If `hurried`, this scan does not wait for any card's vital product data (VPD), which is slow to read.
        It may then leave the machine `outdated`.
        """
        self.host = host
        self.scans = 1
        self._extra_gpus = extra_gpus
        self._lock = trio.Lock()
        # A scan that is stuck in a driver keeps any other from starting.
        self._one_scan = trio.CapacityLimiter(1)
        #: When each new network card was first seen. Until its time is up it stays unclassified, and so
        #: hidden.
        self.on_probation: dict[str, float] = {}
        self._adopt(self._scan(wait_for_vpd=not hurried))

    def _adopt(self, inventory: Inventory) -> None:
        self.inventory = inventory
        #: The inventory, and the adapters whose port states have been read since the scan. They are one value
        #: so that a thread always gets a matching pair.
        self._known: tuple[Inventory, dict[str, Adapter]] = inventory, {}
        self.layout = DeviceLayout(inventory)
        self.planner = Planner(self.host, self.layout)

    @property
    def outdated(self) -> bool:
        """Whether the host has changed without an event: a GPU was repartitioned, or a slow VPD arrived."""
        return self.host.vpd.has_late_facts or read_change_counters(self.host) != self.inventory.change_counts

    async def rescan(self) -> bool:
        """Scan the host again, and return whether anything has changed."""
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
                # Bound to VFIO for DPDK; a pod will soon need it.
                and not self.host.sys.exists(f"{function.path}/vfio-dev")
            }
            self.on_probation = {address: t for address, t in new.items() if now - t < PROBATION_SECONDS}
            functions = {a: f for a, f in found.functions.items() if a not in self.on_probation}
            old = self.inventory
            self._adopt(dataclasses.replace(found, functions=functions))
            return self.inventory != old

    def _scan(self, wait_for_vpd: bool = True) -> Inventory:
        return scan(self.host, self._extra_gpus(), link_states=False, wait_for_vpd=wait_for_vpd)

    def with_port_states(self, nodes: frozenset[int] | None, *, others: bool = False) -> Inventory:
        """Return the inventory with fresh port states for the adapters that have these nodes. It may block.

        With None for `nodes`, all adapters are read. A port goes up or down with no event, and `nearest`
        prefers active ports. With `others`, the remaining adapters get states too, which are read only once
        after each scan.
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
