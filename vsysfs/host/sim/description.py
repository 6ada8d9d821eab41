"""What a simulated host is made of. Addresses, names and numbers follow from it, as they do at boot."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Gpu:
    model: str = "NVIDIA H100 80GB HBM3"
    device: int = 0x2330
    audio: bool = False  # a workstation card: VGA class, with a sound function at .1
    mdev: bool = False  # it offers mediated devices, and has one
    driver: Literal["nvidia", "vfio-pci"] = "nvidia"
    slices: int = 0  # MIG instances
    memory_node: int | None = None  # the NUMA node that its memory is, as on Grace and POWER


@dataclass(frozen=True)
class AmdGpu:
    """An MI300X. All those of a host are one XGMI hive."""

    partitions: Literal[1, 2, 4, 8] = 1
    device: int = 0x74A1
    probed: int = 0  # the driver finds GPUs with a lower value first, and KFD numbers them in that order


@dataclass(frozen=True)
class Gaudi:
    """An accelerator whose function is also an RDMA adapter."""

    ports: int = 2
    #: Its place in sysfs: class/accel, below the function or as a virtual device; or class/habanalabs.
    nodes: Literal["accel", "virtual", "habanalabs"] = "accel"


@dataclass(frozen=True)
class IntelGpu:
    """A Data Center GPU Max."""

    tiles: int = 2
    vfs: int = 0
    driver: Literal["i915", "xe"] = "i915"


@dataclass(frozen=True)
class Neuron:
    """An AWS Trainium2 chip. Its node has no parent in sysfs."""

    device: int = 0x7364


@dataclass(frozen=True)
class NvSwitch:
    device: int = 0x22A3


@dataclass(frozen=True)
class Nic:
    """A ConnectX card."""

    link_layer: Literal["InfiniBand", "Ethernet"] = "InfiniBand"
    device: int = 0x1021
    gbps: int = 400
    functions: int = 1  # 2 is a dual-port card as mlx5 shows it
    ports: int = 1  # of each function: 2 is a dual-port card as mlx4 shows it
    vfs: int = 0  # of each function
    down: tuple[int, ...] = ()  # which of the card's ports have no link, counted from 0
    driver: Literal["mlx5_core", "mlx4_core", "vfio-pci"] | None = "mlx5_core"
    vfio_vfs: bool = False  # its VFs are bound to vfio-pci, as for DPDK
    ibdev: str | None = None  # a name that udev gave the first function's adapter
    partition: int | None = None  # InfiniBand: a second P_Key, with its IPoIB child
    vlan: int | None = None  # Ethernet: a VLAN on the first port
    bond: bool = False  # Ethernet: the functions are bonded, and share the adapter mlx5_bond_N
    switchdev: bool = False  # Ethernet: each VF and sub-function has a representor
    subfunctions: int = 0  # of the first function
    addressed: bool = False  # its first interface, or the bond or VLAN on it, has an IP address
    elsewhere: bool = False  # exclusive mode: its adapters and netdevs are in another network namespace
    link: tuple[float, int] = (32.0, 16)  # its PCI link: GT/s, and lanes
    nvlink_bridge: bool = False  # it leads to the NVSwitches, as the VPD of its first two functions says
    planes: int = 0  # InfiniBand: the ports of a second ibdev, smiN, which has no uverbs node
    vports: bool = False  # with `switchdev`: the adapter has a port for each representor, before its own
    serial: str = ""  # the VPD's field V3, which a `DataDirect` of the same card shares
    disks: int = 0  # reached by iSER, which puts them below the first function
    #: With `vports`: the functions are planes of one adapter, which has the ports of them all.
    shared_ibdev: bool = False


@dataclass(frozen=True)
class DataDirect:
    """The DMA function of the `Nic` with the same serial."""

    serial: str


@dataclass(frozen=True)
class Efa:
    """AWS's Elastic Fabric Adapter. It has no netdev and no MAD nodes."""

    device: int = 0xEFA1
    gbps: int = 100
    link: tuple[float, int] = (16.0, 8)


@dataclass(frozen=True)
class OmniPath:
    """An adapter of the hfi1 driver. A CN5000 has two ports."""

    ports: int = 1
    down: tuple[int, ...] = ()  # which ports have no link, counted from 0
    ibdev: str | None = None  # a name that udev gave it


@dataclass(frozen=True)
class Cassini:
    """A Slingshot adapter."""

    down: bool = False


@dataclass(frozen=True)
class Ethernet:
    """A NIC with no RDMA of its own."""

    name: str = "eno1"
    addressed: bool = True
    software_rdma: Literal["rxe", "siw"] | None = None


@dataclass(frozen=True)
class Nvme:
    pass


@dataclass(frozen=True)
class BmcVga:
    pass


@dataclass(frozen=True)
class IntegratedGraphics:
    """Intel's, which sits in slot 2 of root bus 0."""


@dataclass(frozen=True)
class Chipset:
    """Intel functions that share a slot and have no driver."""

    pci_class: int = 0x088000
    device: int = 0x324D
    functions: int = 1


@dataclass(frozen=True)
class Switch:
    """A PCIe switch, with one downstream port for each entry. None is an empty slot."""

    cards: tuple["Card | None", ...]
    vendor: int = 0x1000
    device: int = 0xC030
    #: The device number and secondary bus of each port, where firmware does not simply count up.
    numbers: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Vmd:
    """Intel's Volume Management Device: an endpoint with a PCI domain of its own behind it."""

    cards: tuple["Card | None", ...]


Card = (
    Gpu
    | AmdGpu
    | Gaudi
    | IntelGpu
    | Neuron
    | NvSwitch
    | Nic
    | OmniPath
    | Cassini
    | DataDirect
    | Efa
    | Ethernet
    | Nvme
    | BmcVga
    | IntegratedGraphics
    | Chipset
    | Switch
    | Vmd
)


@dataclass(frozen=True)
class Root:
    """A root bus. It owns the bus numbers up to the next one's."""

    bus: int
    cards: tuple[Card | None, ...] = ()  # each behind a root port
    integrated: tuple[Card, ...] = ()  # on the root bus itself, a slot each
    numa: int = 0  # -1 if firmware does not say
    domain: int = 0
    vmbus: bool = False  # passed through by Hyper-V


@dataclass(frozen=True)
class Description:
    roots: tuple[Root, ...]
    product: str = "Simulated server"
    vendor: str = "vsysfs"
    hostname: str = "gpu-node-17"
    sockets: int = 2  # a NUMA node each
    cores: int = 2  # of each socket
    threads: int = 1  # of each core
    peermem: Literal["nvidia_peermem", "nv_peer_mem"] | None = "nvidia_peermem"
    imex_channels: int = 0
    just_booted: bool = False  # NVIDIA's modules are loaded, but no program has made their nodes yet
    iommu: bool = True
    gids: int = 8  # the length of each port's GID table, 4 or more
    pkeys: int = 8  # the length of an InfiniBand port's P_Key table, 2 or more
