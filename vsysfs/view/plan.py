"""Turns a view into a `Plan`: all that the mounter must do in the container."""

import os
import posixpath
from collections.abc import Collection
from functools import cached_property

from vsysfs.host.inventory import Gpu
from vsysfs.host.tree import Host, Tree
from vsysfs.mounts import host_dev
from vsysfs.mounts.plan import FolderId, Plan, PlannedNode
from vsysfs.view.covers import Covers, Setting, choose_covers, is_guarded
from vsysfs.view.mentions import Mentions, find_mentions
from vsysfs.view.paths import VIRTUAL_NET, follow, within
from vsysfs.view.peermem import MEMORY_PEERS
from vsysfs.view.present import node_mode
from vsysfs.view.scope import DeviceLayout
from vsysfs.view.view import View

#: What a replayed host replaces of this machine's /sys.
_REPLAYED_TOPS = ("block", "bus", "class", "dev", "devices", "module")
_REPLAYED_IN_KERNEL = ("kernel/irq", "kernel/iommu_groups", "kernel/pci_switch_link", MEMORY_PEERS)
_INTERFACES = ("class/net", VIRTUAL_NET)


class Planner:
    """Makes the plans for all views of one inventory."""

    def __init__(self, host: Host, layout: DeviceLayout) -> None:
        self._host = host
        self._layout = layout
        self._inventory = inventory = layout.inventory
        # A replayed host's files can be bound in as they are, if everyone can read them.
        bindable = not host.live and host.true_modes and all(map(host.sys.exists, _INTERFACES))
        self._bound = [top for top in _REPLAYED_TOPS if bindable and host.sys.exists(top)]
        self.managed_nodes = frozenset(node.rdev for node in {*inventory.nodes} - {*inventory.control_nodes})

    @cached_property
    def _mentions(self) -> Mentions:
        return find_mentions(self._host, self._layout)

    @cached_property
    def _is_in_view(self) -> bool:
        return self._host.is_view

    def _covers(self, view: View, own_dev: bool, mount_points: Collection[str]) -> Covers:
        """Add to the pure choice what a replayed host and a view within a view need."""
        own = view.netns_sysfs
        setting = Setting(own is not None, own_dev, mount_points)
        if self._host.live:
            covers = choose_covers(view.scope, self._mentions, setting)
            # The real folders would show what the outer view hides.
            return covers._replace(bypasses=[]) if self._is_in_view else covers
        whole = [*(top for top in _REPLAYED_TOPS if top not in self._bound), *_REPLAYED_IN_KERNEL]
        if not self._bound:
            return Covers(whole, [])
        setting = setting._replace(replayed_with_virtual_interfaces=own is None or _all_virtual(own))
        served, bypasses = choose_covers(view.scope, self._mentions, setting)
        # `Host.is_view` looks at bus/pci.
        served = [path for path in {*served, "bus/pci"} if not any(within(path, top) for top in whole)]
        return Covers(served + whole, bypasses)

    def _served(self, covers: Covers) -> dict[str, FolderId | None]:
        """Leave out what has no folder to lie on. This machine may have one that a replayed host lacks."""
        ids = {path: _id_of(self._host.sys, path) for path in sorted(covers.served)}
        return {path: id for path, id in ids.items() if id or path.startswith("kernel/") or "/" not in path}

    def _bypasses(self, view: View, covers: Covers) -> dict[str, FolderId]:
        found = {}
        for path in covers.bypasses:
            own = view.netns_sysfs if self._host.live or path in _INTERFACES else None
            # In this order, so that no stranger can have taken the folder's name since the view allowed it.
            if (id := _id_of(own or self._host.sys, path)) and view.verdict(f"sys/{path}").entry:
                found[path] = id
        return found

    def plan(
        self, view: View, folder: str, *, own_dev: bool, container: bool, mount_points: Collection[str] = ()
    ) -> Plan:
        """`mount_points` are the container's masks and mounts, relative to /sys."""
        inventory, assignment = self._inventory, view.scope.assignment
        differs = not self._host.live or is_guarded(view.scope, own_dev)
        held = view.scope.devices
        kept = [*view.scope.nodes, *(node for device in held for node in assignment.nodes_of(device))]
        kept += view.scope.counted_nodes
        if assignment.nvswitches:  # which node is which switch's is not known
            kept += [node for switch in inventory.nvswitches for node in switch.nodes]
        in_proc: dict[str, list[str] | None] = {}
        shown_in_proc = {device.proc_folder for device in held}
        for path in filter(None, (device.proc_folder for device in inventory.devices)):
            above, name = posixpath.split(path)
            in_proc[above] = (in_proc.get(above) or []) + ([] if path in shown_in_proc else [name])
        # A covered /proc stops a job from starting rootless containers. A container's is covered anyway.
        if container and differs:
            in_proc["bus/pci"] = None
        covers = self._covers(view, own_dev, mount_points)
        made_up = view.scope.rebuilt.roots if view.scope.rebuilt else []
        served = self._served(covers)
        if "devices" not in served:
            served |= dict.fromkeys(made_up)
        # A container has a debugfs only if it asked for one, as tracers do.
        if differs and not container:
            served["kernel/debug"] = None
        # What kernel/ holds depends on the running kernel's modules, and a replayed host had others.
        may_lack = [path for path in served if path.startswith("kernel/") or path in made_up]
        sysfs = view.netns_sysfs or (self._host.sys if self._host.live else None)
        return Plan(
            folder=folder,
            replayed_devices=f"{self._host.folder}/sys/devices" if self._bound else None,
            replayed_tops=self._bound,
            served=served,
            bypasses=self._bypasses(view, covers),
            read_only=[],
            mount_points=sorted(mount_points),
            sysfs_device=None if sysfs is None else os.fstat(sysfs.fd).st_dev,
            grafts=[path for path in may_lack if view.verdict(f"sys/{path}").entry],
            rdma_nodes=[
                PlannedNode(name=posixpath.basename(node.path), rdev=node.rdev, mode=node_mode(node))
                for node in view.scope.nodes
            ],
            hidden_nodes=sorted(self.managed_nodes - {node.rdev for node in kept}),
            counted_names=[node.path for node in view.scope.counted_nodes],
            nvidia_minors=[gpu.minor for gpu in held if isinstance(gpu, Gpu) and gpu.minor is not None],
            host_dev_version=None if own_dev else host_dev.version(),
            unbind_nodes=False,
            spare_proc=not container,
            imex_major=inventory.imex_major,
            imex_channels=sorted(assignment.imex_channels),
            hidden_in_proc=in_proc,
            own_dev=own_dev,
        )


def _all_virtual(sysfs: Tree) -> bool:
    folders = (follow(sysfs, f"class/net/{name}") for name in sysfs.names("class/net"))
    return all(within(folder, VIRTUAL_NET) for folder in folders if folder)


def _id_of(tree: Tree, path: str) -> FolderId | None:
    try:
        status = tree.lstat(path)
    except OSError:
        return None
    return [status.st_dev, status.st_ino]
