"""An assignment: the devices that the policy gives one job.

The worker imports this module before it answers any reader, so it must not import the policy's parser.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from vsysfs.host.inventory import BARE, Adapter, Device, Gpu, Group, Inventory, Node, PortId
from vsysfs.host.kinds.imex import channels_beyond_dev
from vsysfs.policy.topology.pci_tree import RebuiltTree

Peermem = Literal["auto", "always", "never"]
#: The key of `Assignment.reasons` under which a warning is kept.
DOUBT = "doubt"
#: The key of `Assignment.reasons` that says why the job would run worse in the view than without it.
HARM = "harm"


def reason_key(port: PortId) -> str:
    """Return a port's key in `Assignment.reasons` and `Assignment.left_out`."""
    return port[0] if port[1] == BARE else f"{port[0]}:{port[1]}"


def mad_key(port: PortId, kind: str) -> str:
    return f"{kind} {reason_key(port)}"


def channel_key(number: int) -> str:
    return f"channel{number}"


@dataclass(frozen=True)
class Assignment:
    """The devices of one view. Each is named by its `Device.key`, which survives a replug."""

    view: str | None = None  # the view's name in the policy
    gpus: frozenset[str] = frozenset()
    #: Pairs of a GPU's key and a `Partition.key`. An assigned GPU that is in no pair is assigned whole.
    partitions: frozenset[tuple[str, str]] = frozenset()
    nvswitches: frozenset[str] = frozenset()
    ports: frozenset[tuple[str, int]] = frozenset()  # adapter key, port number
    #: RDMA functions that had no adapter when they were chosen. If one appears, all its ports show.
    bare_functions: frozenset[str] = frozenset()
    mad: frozenset[tuple[str, int, str]] = frozenset()  # adapter key, port number, "umad" or "issm"
    #: The keys of adapters granted by another node, such as `umad`, which come without their `uverbs`.
    mad_only: frozenset[str] = frozenset()
    imex_channels: frozenset[int] = frozenset()
    #: Whether a grant includes the switches' nodes. They manage the fabric, and no job needs them to use it.
    nvswitch_nodes: bool = False
    peermem: Peermem = "auto"
    peer_stubs: bool = False
    #: With `rebuild_pci`, the tree that the view shows in place of the host's.
    pci_tree: RebuiltTree | None = None
    #: Why each device was chosen, by address or `<adapter key>:<port>`; and, by policy key ("gpus", "rdma",
    #: "nvswitches", "imex_channels", "umad", "peermem", "peer_stubs"), the rule and line that left the rest
    #: out.
    reasons: Mapping[str, str] = field(default_factory=dict, compare=False)
    #: Why the view lacks a device, by its address, `reason_key`, `mad_key` or `channel_key`. An entry under
    #: a group's name, such as "gpus", holds for the group's other devices. A container has single entries
    #: only for the devices that it was granted.
    left_out: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def doubt(self) -> str:
        """A warning, such as where `nearest` had to guess or a device's owner is unknown. Mostly empty."""
        return self.reasons.get(DOUBT, "")

    @property
    def harm(self) -> str:
        """Why the view breaks its job, as far as that can be told when it is made. Mostly empty."""
        return self.reasons.get(HARM, "")

    @property
    def lost(self) -> dict[str, str]:
        """For a container, the devices that it was granted and does not get, each with the cause."""
        return {key: why for key, why in self.left_out.items() if key not in get_args(Group)}

    @property
    def concerns_devices(self) -> bool:
        """Whether its container has any device, or was granted one that it does not get."""
        held = (self.gpus, self.nvswitches, self.ports, self.bare_functions, self.imex_channels)
        return any(held) or bool(self.lost)

    def ports_on(self, inventory: Inventory) -> dict[str, frozenset[int]]:
        """The assigned port numbers of each adapter that the host has now, by adapter key."""
        found: dict[str, frozenset[int]] = {}
        for key, number in self.ports:
            if key in inventory.adapter_by_key:
                found[key] = found.get(key, frozenset()) | {number}
        for address in self.bare_functions:
            if adapter := inventory.adapter_by_key.get(address):
                found[address] = frozenset(port.number for port in adapter.ports)
        return found

    def devices(self, inventory: Inventory) -> list[Device]:
        """The assigned devices that the host has now, and IMEX channels that a runtime must make."""
        keys = {
            "gpus": self.gpus,
            "nvswitches": self.nvswitches,
            "imex_channels": set(map(str, self.imex_channels)),
            "rdma": self.bare_functions.union(key for key, _ in self.ports),
        }
        held = [self._share_of(device) for device in inventory.devices if device.key in keys[device.group]]
        return held + channels_beyond_dev(self.imex_channels, inventory)

    def _share_of(self, device: Device) -> Device:
        """Return a GPU without the partitions that are not assigned, and any other device as it is."""
        keys = {key for gpu, key in self.partitions if gpu == device.key}
        if keys and isinstance(device, Gpu):
            return device.made_of([partition for partition in device.partitions if partition.key in keys])
        return device

    def nodes_of(self, device: Device) -> list[Node]:
        """Return the nodes that come with an assigned device. An adapter's are assigned one by one."""
        if not isinstance(device, Adapter):
            return list(device.nodes)
        nodes = [None if device.key in self.mad_only else device.uverbs, *device.data_nodes]
        for port in device.ports:
            nodes += [getattr(port, kind) for kind in ("umad", "issm") if (*port.id, kind) in self.mad]
        return [node for node in nodes if node]

    def rdma_nodes(self, inventory: Inventory) -> list[Node]:
        """Return the nodes that the job's /dev/infiniband should hold."""
        adapters = [inventory.adapter_by_key[key] for key in sorted(self.ports_on(inventory))]
        own = [node for adapter in adapters for node in self.nodes_of(adapter)]
        shared = [node for adapter in adapters for node in adapter.shared_nodes]
        return [node for node in dict.fromkeys(own + shared) if node.path.startswith("infiniband/")]
