"""What a host has. Paths are relative to /sys and hold no link; addresses read `0000:3b:00.0`."""

import enum
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

#: A device's group is the policy's key that chooses it.
Group = Literal["gpus", "nvswitches", "imex_channels", "rdma"]
PortId = tuple[str, int]  # adapter key, port number
BARE = -1  # in place of a port number: an RDMA function that has no adapter, or none with ports


class Role(enum.StrEnum):
    """What a PCI function is to vsysfs. All but the last two are managed: hidden unless assigned."""

    GPU = "gpu"
    GPU_PART = "gpu-part"  # another function of a GPU, such as its audio
    NVSWITCH = "nvswitch"
    RDMA = "rdma"  # also while no RDMA driver is bound to it
    RDMA_PART = "rdma-part"  # the DMA function of a Data Direct adapter
    BRIDGE = "bridge"
    OTHER = "other"

    @property
    def managed(self) -> bool:
        return self not in (Role.BRIDGE, Role.OTHER)


class Use(enum.StrEnum):
    """What a port is for. Only the first can carry a job's data."""

    DATA = "data"
    NVLINK_BRIDGE = "nvlink-bridge"  # through which Fabric Manager reaches an HGX B200's NVSwitches
    MANAGEMENT = "management"  # a plane of a multi-plane adapter, as the subnet manager sees it
    VPORT = "vport"  # a port of the switch inside a card in switchdev mode
    NO_UVERBS = "no-uverbs"


@dataclass(frozen=True, slots=True)
class Function:
    """One PCI function."""

    address: str
    path: str
    role: Role
    pci_class: int  # 24 bits, as in the file `class`
    vendor: int
    device: int
    numa: int | None
    ancestors: tuple[str, ...]  # the addresses above it, from the root bus down
    root: str  # the folder of its root bus, such as "devices/pci0000:16"
    physfn: str | None = None
    vf_rank: int | None = None  # the N of its PF's link `virtfnN`
    sriov: bool = False  # it can make VFs
    classes: frozenset[str] = frozenset()  # its subfolders that some `Kind.classes` lists


@dataclass(frozen=True, slots=True)
class Node:
    """A character device."""

    path: str  # below /dev, such as "infiniband/uverbs3"
    rdev: int
    sys_path: str | None = None  # its folder, if sysfs has one
    inode: int = field(default=0, compare=False)  # that folder's, which tells it from a later namesake


@dataclass(frozen=True, kw_only=True)
class Device:
    """Something that a view holds or hides, with everything that shows and hides with it."""

    group: Group
    #: Identifies it within its group, even if it returns under another name. This is mostly its PCI address.
    key: str
    function: Function | None = None
    parts: tuple[str, ...] = ()  # the addresses of its further functions, such as a GPU's audio
    nodes: tuple[Node, ...] = ()  # any one of them grants it
    #: Nodes that sysfs does not tie to one device. They are in the `nodes` of each device that may own them.
    unplaced_nodes: tuple[Node, ...] = ()
    shared_nodes: tuple[Node, ...] = ()  # its users need these too, as nvidiactl, but they grant nothing
    folders: tuple[str, ...] = ()  # folders of /sys that are its own, though their paths do not show that
    #: Folders that every view lists, because libraries count them. If it is hidden, their files give EPERM.
    guarded_folders: tuple[str, ...] = ()
    #: Files that it reaches by a link into another device's folder, with their values, which never change.
    borrowed_files: tuple[tuple[str, str], ...] = ()
    proc_folder: str | None = None

    @property
    def address(self) -> str | None:
        return self.function.address if self.function else None

    @property
    def addresses(self) -> tuple[str, ...]:
        return (self.function.address, *self.parts) if self.function else self.parts

    @property
    def node(self) -> Node | None:
        """The node through which it is mainly used."""
        return next((node for node in self.nodes if node not in self.unplaced_nodes), None)


@dataclass(frozen=True, kw_only=True)
class Partition:
    """A part of a GPU that is granted singly, and that libraries count as a GPU."""

    nodes: tuple[Node, ...]  # the first is the one that computes
    folders: tuple[str, ...]
    guarded_folders: tuple[str, ...]
    rank: int | None  # libraries count partitions in this order; None if the compute driver lacks it
    gpu_id: int | None  # what the compute driver calls it

    @property
    def key(self) -> str:
        return self.nodes[0].path


@dataclass(frozen=True, kw_only=True)
class Gpu(Device):
    """A GPU or another accelerator. Its `key` is its PCI address, and the scan sets its `index`."""

    group: Group = "gpus"
    function: Function
    index: int = 0  # among the GPUs of every kind: the cards in PCI order, and then their VFs
    minor: int | None = None
    uuid: str | None = None
    model: str | None = None
    #: Whether CUDA or a similar library counts it. This is false for one that is bound to vfio-pci.
    computes: bool = True
    sliced: bool = False  # it is divided into MIG slices
    tiles: int = 1  # Intel's libraries count each as a GPU, but they are granted together
    partitions: tuple[Partition, ...] = ()  # an AMD GPU has one or more

    @property
    def address(self) -> str:
        return self.function.address

    def made_of(self, partitions: Sequence[Partition]) -> "Gpu":
        """Return the GPU with just these partitions, and their nodes and folders."""
        return replace(
            self,
            partitions=tuple(partitions),
            nodes=tuple(node for part in partitions for node in part.nodes),
            folders=tuple(folder for part in partitions for folder in part.folders),
            guarded_folders=tuple(folder for part in partitions for folder in part.guarded_folders),
        )


@dataclass(frozen=True, slots=True)
class Netdev:
    name: str
    path: str


@dataclass(frozen=True)
class Port:
    number: int
    state: str = "UNKNOWN"  # "ACTIVE", "DOWN", "INIT", ...
    link_layer: str | None = None  # "InfiniBand", "Ethernet", ...
    rate: str | None = None
    netdevs: tuple[Netdev, ...] = ()
    umad: Node | None = None
    issm: Node | None = None
    vport: bool = False
    adapter: "Adapter" = field(init=False, compare=False, repr=False)  # set by the adapter

    @cached_property
    def id(self) -> PortId:
        return self.adapter.key, self.number

    @property
    def label(self) -> str:
        """The port's name in a policy and in messages, such as mlx5_0 or mlx4_0:2."""
        return self.adapter.name + (f":{self.number}" if len(self.adapter.ports) > 1 else "")

    @cached_property
    def names(self) -> list[str]:
        """Every name that a policy may use for the port."""
        devices = [self.adapter.key, self.adapter.name]
        ports = [] if self.number == BARE else [f"{device}:{self.number}" for device in devices]
        return [*devices, *ports, *(netdev.name for netdev in self.netdevs)]

    @property
    def active(self) -> bool:
        return self.adapter.elsewhere or self.state.startswith("ACTIVE")

    @property
    def gbps(self) -> float | None:
        """Its rate as a number, if that is known."""
        number = re.match(r"[0-9]+(\.[0-9]+)?", self.rate or "")
        return float(number[0]) if number else None

    @property
    def use(self) -> Use:
        adapter = self.adapter
        if adapter.nvlink_bridge:
            return Use.NVLINK_BRIDGE
        if adapter.uverbs is None:
            return Use.MANAGEMENT if adapter.management else Use.NO_UVERBS
        return Use.VPORT if self.vport else Use.DATA

    @cached_property
    def wire(self) -> PortId:
        """The physical port that it sends through. A VF, sub-function or software device uses another's."""
        seat = self.adapter.seat
        return (seat.physfn or seat.address, self.number) if seat else self.id


@dataclass(frozen=True, kw_only=True)
class Adapter(Device):
    """A network adapter that jobs use directly, such as one `ibdev`.

    Its key is its function's address, with a suffix for a sub-function, or `guid:<node_guid>` for a software
    device such as rxe, which has no function. A function whose driver has made no adapter yet is a bare one,
    with its address for a name, and no path.
    """

    group: Group = "rdma"
    kind: str = "verbs"  # the `Kind.name` of the kind that found it
    name: str
    path: str = ""  # its folder, such as "devices/.../infiniband/mlx5_0"
    ports: tuple[Port, ...] = ()
    uverbs: Node | None = None  # the one of its nodes that carries a job's data
    data_nodes: tuple[Node, ...] = ()  # any others that do, outside /dev/infiniband
    #: Its number, if its libraries find adapters and ports by counting from the first, as Omni-Path's do.
    unit: int | None = None
    guid: str | None = None
    #: The function that gives it its place in the PCI tree: its own, or that of a software device's netdev.
    seat: Function | None = None
    dma: Function | None = None  # with Data Direct: the function through which it reaches its GPU
    nvlink_bridge: bool = False
    switchdev: bool = False  # it is a PF that has vports or representors
    management: bool = False  # a function's second ibdev, with no `uverbs`, such as a ConnectX-8's smi0
    #: True if it was moved into another network namespace, so that only its nodes are left in this sysfs.
    elsewhere: bool = False
    inode: int = field(default=0, compare=False)  # of `path`

    def __post_init__(self) -> None:
        """Set each port's `adapter`. A port that already belongs to another adapter is copied first."""
        ports = tuple(replace(port) if hasattr(port, "adapter") else port for port in self.ports)
        object.__setattr__(self, "ports", ports)
        for port in self.selectable:
            object.__setattr__(port, "adapter", self)

    @cached_property
    def selectable(self) -> tuple[Port, ...]:
        """Its ports or, if it has none, one numbered BARE that stands for it in a selection."""
        return self.ports or (Port(BARE),)

    @property
    def place(self) -> str | None:
        """The address from which its distance to a GPU is measured."""
        function = self.dma or self.seat
        return function.address if function else None

    @property
    def built_in(self) -> bool:
        """Whether it is part of an accelerator, as a Gaudi's is. It serves that one alone."""
        return self.function is not None and self.function.role is Role.GPU

    @property
    def vf(self) -> bool:
        return self.function is not None and self.function.physfn is not None


@dataclass(frozen=True)
class Inventory:
    """The PCI functions and managed devices that one scan found."""

    functions: Mapping[str, Function] = field(default_factory=dict)  # by address, in PCI order
    devices: tuple[Device, ...] = ()  # of every kind
    #: The major of all IMEX channels, whose minor is their number. A runtime may make one that /dev lacks.
    imex_major: int | None = None
    #: The version of the peer-memory module, under whichever name it is loaded; None if it is not.
    peermem: str | None = None
    #: Hot-plug slots: the name in bus/pci/slots to its address, such as "0000:43:00".
    slots: Mapping[str, str] = field(default_factory=dict)
    #: The `Kind.name` of each function that a kind has claimed, by address.
    kinds: Mapping[str, str] = field(default_factory=dict)
    #: The folders below managed functions that hold disks. They show in every view.
    disk_folders: tuple[str, ...] = ()
    #: What the kinds' `change_counters` read before the scan, by path.
    change_counts: Mapping[str, str] = field(default_factory=dict)
    #: A warning of what may be wrong because a card's vital product data (VPD) was not read. Mostly empty.
    vpd_doubt: str = ""

    @cached_property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(device for device in self.devices if isinstance(device, Gpu))

    @cached_property
    def nvswitches(self) -> tuple[Device, ...]:
        return tuple(device for device in self.devices if device.group == "nvswitches")

    @cached_property
    def imex_channels(self) -> Mapping[int, Node]:
        return {int(d.key): d.nodes[0] for d in self.devices if d.group == "imex_channels"}

    @cached_property
    def adapters(self) -> tuple[Adapter, ...]:
        """The adapters that a driver has made. Bare functions are left out."""
        return tuple(device for device in self.devices if isinstance(device, Adapter) and device.path)

    @cached_property
    def adapter_by_key(self) -> Mapping[str, Adapter]:
        return {adapter.key: adapter for adapter in self.adapters}

    @cached_property
    def ports(self) -> list[Port]:
        """Every port and bare function, in PCI order."""
        adapters = (device for device in self.devices if isinstance(device, Adapter))
        return sorted((port for adapter in adapters for port in adapter.selectable), key=lambda port: port.id)

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node of every device, the shared ones too."""
        every = (node for device in self.devices for node in (*device.nodes, *device.shared_nodes))
        return list(dict.fromkeys(every))

    @property
    def control_nodes(self) -> tuple[Node, ...]:
        """The shared nodes that every view keeps: all but those of /dev/infiniband."""
        return tuple(dict.fromkeys(n for d in self.devices if d.group != "rdma" for n in d.shared_nodes))

    @property
    def rdma_cm(self) -> Node | None:
        return next((node for adapter in self.adapters for node in adapter.shared_nodes), None)
