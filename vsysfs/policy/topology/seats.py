"""What a topology file says of a device, in either of its formats."""

from dataclasses import dataclass, field

from vsysfs.policy.topology.pci_tree import Link


@dataclass(frozen=True)
class Part:
    """A device or a PCIe switch of the file."""

    number: int  # its position in the file. This tells switches apart, as their addresses are made up
    line: int
    link: Link
    pci_class: int | None = None  # 16 bits: the class and the subclass
    #: The vendor, the device, the subsystem's vendor and the subsystem's device.
    ids: tuple[int, int, int, int] = (0, 0, 0, 0)


@dataclass(frozen=True)
class Cpu:
    """A NUMA node of the file. Its values stay text until they are needed: distances can do without them."""

    numa: str  # "-1" if the file does not know
    mask: str = field(compare=False)  # its CPUs, in the form of `cpumap`; "" if the file does not say
    line: int = field(compare=False)


@dataclass(frozen=True)
class Seat:
    """Where the file puts a device."""

    cpu: Cpu
    #: A number for its root bus. NCCL's format has no root buses, so each child of a <cpu> gets its own.
    root: int = field(compare=False)
    switches: tuple[Part, ...]  # those above it, from the CPU down
    device: Part = field(compare=False)
    #: False for what hwloc lists beside the GPUs and adapters, such as a disk. The host need not have it.
    required: bool = field(default=True, compare=False)
