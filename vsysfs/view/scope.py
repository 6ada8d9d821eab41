"""Which of the host's devices a view holds, worked out once for each inventory."""

import posixpath
from collections.abc import Iterable
from functools import cached_property

from vsysfs.host.inventory import Adapter, Gpu, Inventory, Role
from vsysfs.host.pci import address_above, device_zero, function_zero
from vsysfs.policy.assignment import Assignment, mad_key, reason_key
from vsysfs.policy.topology.efa_groups import listed_gpus
from vsysfs.view import stubs
from vsysfs.view.paths import VMBUS_GUID
from vsysfs.view.rebuilt import Rebuilt


class DeviceLayout:
    """Lookup tables that are worked out from an inventory, and shared by all of its views."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        functions = inventory.functions.values()
        above_managed = {above for f in functions if f.role.managed for above in f.ancestors}
        #: Shown in every view: whatever is not managed, with the bridges that lead to it.
        self.common: set[str] = set()
        #: Bridges that lead to no managed device, each with the nearest bridge above it that does. The first
        #: shows whenever the second does.
        self.idle: dict[str, str] = {}
        self.by_slot: dict[str, list[str]] = {}
        self.by_root: dict[str, list[str]] = {}
        for function in functions:
            address = function.address
            anchor = next((a for a in reversed(function.ancestors) if a in above_managed), None)
            if function.role is Role.BRIDGE and anchor and address not in above_managed:
                self.idle[address] = anchor
            elif function.role is Role.OTHER or not (function.role.managed or address in above_managed):
                self.common.update((address, *function.ancestors))
            self.by_slot.setdefault(address[:-2], []).append(address)
            self.by_root.setdefault(function.root, []).append(address)
        for root, addresses in list(self.by_root.items()):
            if VMBUS_GUID.fullmatch(posixpath.basename(channel := posixpath.dirname(root))):
                self.by_root[channel] = addresses
        #: The port of each netdev that belongs to a PCI adapter, by the netdev's folder.
        self.port_of: dict[str, tuple[str, int]] = {
            netdev.path: (adapter.key, port.number)
            for adapter in inventory.adapters
            for port in adapter.ports
            for netdev in port.netdevs
            if adapter.address and f"/{adapter.address}/" in netdev.path
        }
        self.folder_owners = {folder: device for device in inventory.devices for folder in device.folders}
        self.guarded_owners = {folder: d for d in inventory.devices for folder in d.guarded_folders}
        #: Whether sysfs holds any managed device. An IMEX channel is only a node.
        self.has_devices = bool(self.folder_owners or inventory.adapters) or any(
            f.role.managed for f in functions
        )
        self.adapter_at = {adapter.path: adapter for adapter in inventory.adapters}
        self.adapter_names = frozenset(adapter.name for adapter in inventory.adapters)
        #: Whether a root bus lies below another device, as with Hyper-V.
        self.has_nested_roots = any(root.count("/") > 1 for root in self.by_root)

    def shown_with(self, functions: set[str]) -> set[str]:
        """Return the functions that show in a view which holds these and the bridges above them."""
        shown = self.common | functions
        return shown.union(bridge for bridge, anchor in self.idle.items() if anchor in shown)

    @cached_property
    def cause_keys(self) -> dict[str, list[str]]:
        """The keys of `Assignment.left_out` that can hide a PCI address, or an adapter's or node's name."""
        found: dict[str, list[str]] = {}
        for device in self.inventory.devices:
            if not isinstance(device, Adapter):
                found.update((address, [device.key]) for address in device.addresses)
                continue
            keys = [reason_key(port.id) for port in device.selectable]
            for port in device.ports:
                for kind, node in (("umad", port.umad), ("issm", port.issm)):
                    if node:
                        found[posixpath.basename(node.path)] = [mad_key(port.id, kind), reason_key(port.id)]
            for name in (*device.addresses, device.name, *(posixpath.basename(n.path) for n in device.nodes)):
                found.setdefault(name, keys)
        return found


class Scope:
    """One assignment, as the functions, folders and nodes that the rules ask about."""

    def __init__(self, layout: DeviceLayout, assignment: Assignment) -> None:
        self.inventory = inventory = layout.inventory
        self.assignment = assignment
        self.layout = layout
        self.rebuilt = Rebuilt(assignment.pci_tree, inventory) if assignment.pci_tree else None
        self.ports = assignment.ports_on(inventory)
        adapters = [inventory.adapter_by_key[key] for key in self.ports]
        self.adapter_names = frozenset(adapter.name for adapter in adapters)
        self.nodes = assignment.rdma_nodes(inventory)
        #: By adapter key. These can be more than the assigned ports.
        self.shown_ports = {a.key: stubs.shown_ports(a, self.ports[a.key]) for a in adapters}
        self.port_stubs = stubs.port_stubs(inventory, self.shown_ports)
        self.first_unit_stubs = stubs.first_unit_stubs(inventory, adapters)
        #: The hidden adapters' nodes that stay in /dev. A container that lacks one gets an empty file.
        self.counted_nodes = stubs.counted_nodes(inventory, adapters)

        #: The assigned adapters' folders and those of their nodes, with their inode numbers.
        self.rdma_folders = {adapter.path: adapter.inode for adapter in adapters}
        self.rdma_folders.update((node.sys_path, node.inode) for node in self.nodes if node.sys_path)
        self.rdma_classes = {posixpath.dirname(path) for path in self.rdma_folders}
        #: The assigned ports' netdevs: name to folder.
        self.netdevs = {
            netdev.name: netdev.path
            for adapter in adapters
            for port in adapter.ports
            if port.number in self.ports[adapter.key]
            for netdev in port.netdevs
        }

        self.devices = assignment.devices(inventory)
        self._held_folders = {folder for device in self.devices for folder in device.folders}
        held = {folder for device in self.devices for folder in device.guarded_folders}
        #: The `guarded_folders` of the devices that the view lacks, each with a slash at its end.
        self.guarded_folders = tuple(f"{folder}/" for folder in layout.guarded_owners.keys() - held)
        self.gpus = [device for device in self.devices if isinstance(device, Gpu)]
        self.functions = self.with_ancestors(a for device in self.devices for a in device.addresses)
        rdma = {a for device in self.devices if device.group == "rdma" for a in device.addresses[:1]}

        # NCCL rewrites an adapter's address to function 0, and to device 0 as well, and reads that folder.
        wanted = {rewrite(a) for a in rdma & self.functions for rewrite in (function_zero, device_zero)}
        if assignment.peer_stubs:
            wanted.update(gpu.address for gpu in inventory.gpus)
        #: The stubs that `bus/pci/devices` lists.
        self.listed_stubs = listed_gpus(inventory, assignment.gpus, self.ports.keys() - assignment.mad_only)[
            0
        ]
        wanted.update(self.listed_stubs, filter(None, map(address_above, inventory.disk_folders)))
        wanted -= layout.shown_with(self.functions)
        #: Hidden functions of which the identity files remain: address to folder.
        self.stubs = {a: inventory.functions[a].path for a in wanted if a in inventory.functions}
        self.functions |= self.with_ancestors(self.stubs) - self.stubs.keys()
        #: The addresses of all functions that show, managed or not.
        self.shown = layout.shown_with(self.functions)

    def with_ancestors(self, addresses: Iterable[str]) -> set[str]:
        known = self.inventory.functions
        return {a for address in addresses if address in known for a in (address, *known[address].ancestors)}

    def hidden_folder_of(self, path: str) -> str | None:
        """Return the folder of an unassigned device that holds this path, or None if there is none."""
        owners = self.layout.folder_owners
        while owners and path:
            if path in owners and path not in self._held_folders:
                return path
            path = path.rpartition("/")[0]
        return None

    def why_stub(self, path: str, address: str | None) -> str:
        """Return why a path shows although its device or port is hidden, or "" if that is not hidden."""
        if stubs.is_port_stub(path, self.port_stubs):
            return "the port is hidden, and not listed; but verbs tells of it, so its tables open by name"
        if address not in self.stubs:
            return ""
        if address in self.listed_stubs:
            return f"{address} is a stub: aws-ofi-nccl counts the GPUs on each switch to share out its EFAs"
        if address in map(address_above, self.inventory.disk_folders):
            return f"{address} is a stub: the kernel puts disks below it"
        is_gpu = any(gpu.address == address for gpu in self.inventory.gpus)
        return f"{address} is a stub: NCCL reads its identity files" + self.why("peer_stubs", "") * is_gpu

    def why(self, key: str, fallback: str) -> str:
        """Return the policy's reason for a device or key, in brackets, or "" if it gives none."""
        reasons = self.assignment.reasons
        reason = reasons.get(key) or reasons.get(fallback)
        return f" ({reason})" if reason else ""

    def why_not(self, name: str, group: str) -> str:
        """Return why the view lacks a device, in brackets. `name` is a key of `cause_keys`."""
        left_out, keys = self.assignment.left_out, self.layout.cause_keys.get(name, [name])
        cause = next((left_out[key] for key in (*keys, group) if key in left_out), None)
        return f" ({cause})" if cause else self.why(group, "rdma" if group == "umad" else "")
