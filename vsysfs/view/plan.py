"""Turns a view into a `Plan`: all that the mounter must do in the container."""

import os
import posixpath
from collections.abc import Collection
from functools import cached_property

from vsysfs.base.runtime_dir import in_user_namespace
from vsysfs.host.inventory import Gpu, Inventory
from vsysfs.host.tree import Host, Tree
from vsysfs.mounts import host_dev, replayed
from vsysfs.mounts.plan import FolderId, Plan, PlannedNode, ReplayedDriver
from vsysfs.policy.topology.pci_tree import RebuiltTree
from vsysfs.view.bypasses import Mounts, lay_out, outermost
from vsysfs.view.covers import CLASS_NET, Setting, choose_served, is_guarded
from vsysfs.view.mentions import Mentions
from vsysfs.view.paths import VIRTUAL_NET, follow, within
from vsysfs.view.peermem import MEMORY_PEERS
from vsysfs.view.present import node_mode
from vsysfs.view.scope import DeviceLayout
from vsysfs.view.view import View

#: The folders of this machine's /sys that a replayed host replaces.
REPLAYED_TOPS = ("block", "bus", "class", "dev", "devices", "module")
REPLAYED_IN_KERNEL = ("kernel/irq", "kernel/iommu_groups", "kernel/pci_switch_link", MEMORY_PEERS)
_INTERFACES = (CLASS_NET, VIRTUAL_NET)


class Planner:
    """Makes the plans for all views of one inventory."""

    def __init__(self, host: Host, layout: DeviceLayout) -> None:
        self._host = host
        self._layout = layout
        self._inventory = inventory = layout.inventory
        # A replayed host's files can be bound in as they are, if everyone can read them.
        bindable = not host.live and host.true_modes and all(map(host.sys.exists, _INTERFACES))
        self._bound = [top for top in REPLAYED_TOPS if bindable and host.sys.exists(top)]
        self.managed_nodes = frozenset(node.rdev for node in {*inventory.nodes} - {*inventory.control_nodes})
        self._mentions: dict[RebuiltTree | None, Mentions] = {}
        # A job can write as the host's root only if the daemon is that root and the host is not replayed.
        self._serves_root = host.live and os.geteuid() == 0 and not in_user_namespace()

    @cached_property
    def _is_in_view(self) -> bool:
        return self._host.is_view

    def _mounts(self, view: View, setting: Setting) -> Mounts:
        tree = view.scope.assignment.pci_tree
        if tree not in self._mentions:
            self._mentions[tree] = Mentions(self._host, self._layout, tree)
        if not self._host.live:
            return self._replayed_mounts(view, self._mentions[tree], setting)
        served = choose_served(view, self._mentions[tree], setting)
        if self._is_in_view:  # the real folders would show what the outer view hides
            return Mounts(outermost({*served.filtered, *served.whole}), {})
        return lay_out(view, served, setting)

    def _replayed_mounts(self, view: View, mentions: Mentions, setting: Setting) -> Mounts:
        """Return the mounts for a replayed host.

        The daemon also serves the folders that cannot be bound in, and a container keeps its own interfaces.
        """
        whole = {*(top for top in REPLAYED_TOPS if top not in self._bound), *REPLAYED_IN_KERNEL}
        if not self._bound:
            return Mounts(sorted(whole), {})
        served = choose_served(view, mentions, setting)
        served.filtered.add("bus/pci/devices")  # `Host.is_view` looks there
        own_ids = {}
        if own := view.netns_sysfs:
            unchanged = set(_INTERFACES) - served.filtered if _all_virtual(own) else ()
            own_ids = {path: id for path in unchanged if (id := _id_of(own, path))}
            whole.update(_INTERFACES)
        served.whole.update(whole)
        covers, bypasses = lay_out(view, served, setting)
        return Mounts(covers, bypasses | own_ids)

    def _existing(self, covers: list[str]) -> dict[str, FolderId | None]:
        """Return the covers whose folder exists on the host, each with that folder's id.

        Top folders and those in kernel/ always stay, since this machine may have one that a replayed host
        lacks.
        """
        ids = {path: _id_of(self._host.sys, path) for path in covers}
        return {path: id for path, id in ids.items() if id or path.startswith("kernel/") or "/" not in path}

    def plan(
        self,
        view: View,
        folder: str,
        *,
        own_dev: bool,
        container: bool,
        mount_points: Collection[str] = (),
        read_only: Collection[str] = (),
    ) -> Plan:
        """Return the plan for one job.

        `mount_points` are its masks and mounts, relative to /sys. `read_only` is as in `Plan`.
        """
        inventory, assignment = self._inventory, view.scope.assignment
        differs = not self._host.live or is_guarded(view.scope, own_dev)
        held = view.scope.devices
        kept = [*view.scope.nodes, *(node for device in held for node in assignment.nodes_of(device))]
        kept += view.scope.counted_nodes
        if assignment.nvswitches:  # we cannot tell which node belongs to which switch, so keep them all
            kept += [node for switch in inventory.nvswitches for node in switch.nodes]
        in_proc: dict[str, list[str] | None] = {}
        shown_in_proc = {device.proc_folder for device in held}
        for path in filter(None, (device.proc_folder for device in inventory.devices)):
            above, name = posixpath.split(path)
            in_proc[above] = (in_proc.get(above) or []) + ([] if path in shown_in_proc else [name])
        # A mount inside /proc stops a job from starting rootless containers. So hide /proc/bus/pci only in a
        # container, where the runtime has made such mounts already.
        if container and differs:
            in_proc["bus/pci"] = None
        setting = Setting(own_dev, mount_points, self._serves_root, writable="/sys" not in read_only)
        covers, bypasses = self._mounts(view, setting)
        made_up = view.scope.rebuilt.roots if view.scope.rebuilt else []
        served = self._existing(covers)
        if "devices" not in served:
            served |= dict.fromkeys(made_up)
        # What kernel/ holds depends on the running kernel's modules, and a replayed host had others.
        may_lack = [path for path in served if path.startswith("kernel/") or path in made_up]
        sysfs = view.netns_sysfs or (self._host.sys if self._host.live else None)
        return Plan(
            folder=folder,
            replayed_devices=f"{self._host.folder}/sys/devices" if self._bound else None,
            replayed_tops=self._bound,
            replayed_driver=None if container or own_dev else replayed_driver(self._host, inventory),
            served=served,
            bypasses=bypasses,
            read_only=list(read_only),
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


def replayed_driver(host: Host, inventory: Inventory) -> ReplayedDriver | None:
    """Return None for a live host, and for one without NVIDIA's driver."""
    if host.live or not (host.proc and host.proc.exists(replayed.DRIVER)):
        return None
    nodes = {node.path: node.rdev for node in inventory.nodes if node.path.startswith("nvidia")}
    return ReplayedDriver(proc=f"{host.folder}/proc", nodes=nodes)


def _all_virtual(sysfs: Tree) -> bool:
    folders = (follow(sysfs, f"class/net/{name}") for name in sysfs.names("class/net"))
    return all(within(folder, VIRTUAL_NET) for folder in folders if folder)


def _id_of(tree: Tree, path: str) -> FolderId | None:
    try:
        status = tree.lstat(path)
    except OSError:
        return None
    return [status.st_dev, status.st_ino]
