"""From device nodes to devices, and back."""

import os
import re
from collections.abc import Set

from vsysfs.host.inventory import Inventory, Node
from vsysfs.host.nodes import char_majors
from vsysfs.host.tree import Host
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.devices import Devices, rdma_ports

_MIG_MINORS_SIZE = 1024 * 1024  # the file has a line for every slice that 32 GPUs could have


def granted_by(nodes: Set[int], host: Host, inventory: Inventory) -> Devices:
    """The devices behind these device numbers."""

    def held(node: Node | None) -> bool:
        return node is not None and node.rdev in nodes

    verbs = frozenset(adapter.key for adapter in inventory.adapters if held(adapter.uverbs))
    mad = frozenset(
        (adapter.key, port.number, kind)
        for adapter in inventory.adapters
        for port in adapter.ports
        for kind, node in (("umad", port.umad), ("issm", port.issm))
        if held(node)
    )
    channels = {number for number, node in inventory.imex_channels.items() if held(node)}
    channels |= {os.minor(node) for node in nodes if os.major(node) == inventory.imex_major}
    sliced = _mig_parents(nodes, host)
    return Devices(
        gpus=frozenset(g.address for g in inventory.gpus if g.minor in sliced or any(map(held, g.nodes))),
        nvswitches=frozenset(switch.address for switch in inventory.nvswitches if held(switch.node)),
        ports=frozenset(p.id for p in rdma_ports(inventory) if p.id[0] in verbs or (*p.id, "umad") in mad),
        verbs=verbs,
        mad=mad,
        imex_channels=frozenset(channels),
    )


def nodes_of(assignment: Assignment, inventory: Inventory) -> list[Node]:
    """The nodes that a runtime must add for a container to use the assignment."""
    nodes = [node for gpu in inventory.gpus if gpu.address in assignment.gpus for node in gpu.nodes]
    switches = []
    # Which node is which switch's is not known, so only all of them can be granted.
    if assignment.nvswitch_nodes and all(s.address in assignment.nvswitches for s in inventory.nvswitches):
        switches = [switch.node for switch in inventory.nvswitches if switch.node]
    control = [node for node in inventory.control_nodes if (switches if "nvswitch" in node.path else nodes)]
    return [*nodes, *switches, *control, *assignment.imex_nodes(inventory), *assignment.rdma_nodes(inventory)]


def _mig_parents(nodes: Set[int], host: Host) -> set[int]:
    """The minors of the GPUs that these nodes give a MIG slice of."""
    if host.proc is None:
        return set()
    major = char_majors(host.proc).get("nvidia-caps")
    caps = {os.minor(node) for node in nodes if os.major(node) == major}
    if not caps:
        return set()
    try:
        table = host.proc.read("driver/nvidia-caps/mig-minors", _MIG_MINORS_SIZE)
    except OSError:
        return set()
    slices = re.findall(rb"^gpu([0-9]+)/\S+ ([0-9]+)$", table, re.MULTILINE)
    return {int(gpu) for gpu, cap in slices if int(cap) in caps}
