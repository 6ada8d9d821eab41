"""Says which devices a container's nodes grant, and which nodes a container needs for its devices."""

import os
from collections.abc import Set

from vsysfs.host.inventory import Adapter, Device, Gpu, Inventory, Node
from vsysfs.host.kinds import DRM_GPUS
from vsysfs.host.kinds.nvidia import sliced_minors
from vsysfs.host.pci import address_above
from vsysfs.host.tree import Host, Tree
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.selection.devices import Devices, partitions_of

_STANDARD_MAJORS = (1, 4, 5, *range(136, 144))
_MISC_MAJOR, _FIXED_MISC_MINORS = 10, range(128, 255)


def granted_by(nodes: Set[int], host: Host, inventory: Inventory) -> Devices:
    """Return the devices that a container is granted by having nodes with these device numbers.

    Only the numbers count, so a node grants its device under any path.
    """
    sliced = sliced_minors(nodes, host.proc)
    others = nodes - {node.rdev for node in inventory.nodes}
    reached = {path for rdev in others for path in _devices_behind(rdev, host.sys)}
    functions = set(map(address_above, reached))
    unplaced = _gpus_of_unplaced_nodes(others, host.sys, inventory)

    def held(node: Node | None) -> bool:
        return node is not None and node.rdev in nodes

    def is_reached(device: Device) -> bool:
        if functions.isdisjoint(device.addresses):
            return False
        # A sub-function is reached by a node of its own, and not by one of its PCI function.
        owner = device.path.rsplit("/", 2)[0] if isinstance(device, Adapter) and device.path else "devices"
        return any(f"{path}/".startswith(f"{owner}/") for path in reached)

    def is_granted(device: Device) -> bool:
        has_slice = isinstance(device, Gpu) and device.minor in sliced
        return any(map(held, device.nodes)) or has_slice or is_reached(device) or device.key in unplaced

    def granted_share(gpu: Gpu) -> Gpu:
        """Return the GPU with only its granted partitions.

        Compute nodes decide, if the container has any of this GPU's. Otherwise its other nodes do.
        """
        computing = [part for part in gpu.partitions if held(part.nodes[0])]
        others = [part for part in gpu.partitions if any(map(held, part.nodes))]
        return gpu.made_of(computing or others or gpu.partitions)

    gpus = list(filter(is_granted, inventory.gpus))
    ports = inventory.ports
    channels = {number for number, node in inventory.imex_channels.items() if held(node)}
    return Devices(
        gpus=frozenset(gpu.key for gpu in gpus),
        partitions=partitions_of(map(granted_share, gpus)),
        nvswitches=frozenset(switch.key for switch in inventory.nvswitches if is_granted(switch)),
        ports=frozenset(
            p.id
            for p in ports
            if any(map(held, (p.adapter.uverbs, *p.adapter.data_nodes, p.umad))) or is_reached(p.adapter)
        ),
        verbs=frozenset(adapter.key for adapter in inventory.adapters if held(adapter.uverbs)),
        mad=frozenset((*p.id, kind) for p in ports for kind in ("umad", "issm") if held(getattr(p, kind))),
        imex_channels=frozenset(channels).union(
            os.minor(n) for n in nodes if os.major(n) == inventory.imex_major
        ),
    )


def _gpus_of_unplaced_nodes(nodes: Set[int], sys: Tree, inventory: Inventory) -> set[str]:
    """Return the accelerators to which any of these nodes may belong, for all that sysfs tells.

    `classify` can name a card of any driver. If no node lies below the card, one that lies below no card may
    be its own.
    """
    gpus = {g.key for g in inventory.gpus if inventory.kinds.get(g.key) == DRM_GPUS.name and g.computes}
    if not gpus or all(_is_standard(rdev) or _devices_behind(rdev, sys) for rdev in nodes):
        return set()
    with sys.folder("dev/char") as folder:
        return gpus.difference(map(address_above, folder.targets()))


def _is_standard(rdev: int) -> bool:
    """Whether a node's fixed number is that of a terminal, or of a node such as `null`, `fuse` or `tun`."""
    major = os.major(rdev)
    return major in _STANDARD_MAJORS or (major == _MISC_MAJOR and os.minor(rdev) in _FIXED_MISC_MINORS)


def _devices_behind(rdev: int, sys: Tree) -> list[str]:
    """Return the folders of the devices that a node reaches, such as a VFIO group's or a PTP clock's.

    VFIO hands a whole IOMMU group over, whether by the group's node or by one device's.
    """
    path = sys.follow(f"dev/char/{os.major(rdev)}:{os.minor(rdev)}") or ""
    above, _, name = path.rpartition("/")
    if above == "devices/virtual/vfio":
        group = f"kernel/iommu_groups/{name.removeprefix('noiommu-')}"
    elif above.endswith("/vfio-dev"):
        group = f"{above.removesuffix('/vfio-dev')}/iommu_group"
    else:
        return [path] if address_above(path) else []
    with sys.folder(f"{group}/devices") as members:
        return [path, *members.targets()]


def nodes_of(assignment: Assignment, inventory: Inventory) -> list[Node]:
    """The nodes that a runtime must add for a container to use the assignment."""
    # Nothing tells which node belongs to which NVSwitch, so either all of them are granted or none.
    with_switches = assignment.nvswitch_nodes and all(
        s.key in assignment.nvswitches for s in inventory.nvswitches
    )
    devices = [
        d for d in assignment.devices(inventory) if d.nodes and (with_switches or d.group != "nvswitches")
    ]
    # A node that may be another device's would give that device away.
    held = {(device.group, device.key) for device in devices}
    others = {node for d in inventory.devices if (d.group, d.key) not in held for node in d.unplaced_nodes}
    own = [node for device in devices for node in assignment.nodes_of(device) if node not in others]
    return list(dict.fromkeys([*own, *(node for device in devices for node in device.shared_nodes)]))
