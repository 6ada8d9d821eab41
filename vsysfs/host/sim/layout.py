"""Enumerates a description's PCI tree, depth first, as firmware does."""

from dataclasses import dataclass, field

from vsysfs.host.pci import AMAZON, AMD, HABANA, INTEL, MELLANOX, NVIDIA, pci_order
from vsysfs.host.sim import description as d

VMBUS = "devices/LNXSYSTM:00/LNXSYBUS:00/ACPI0004:00/VMBUS:00"
_BRIDGE = 0x060400


@dataclass(eq=False)
class Bus:
    domain: int
    number: int
    path: str  # of the root bus or bridge that leads to it
    numa: int
    bridge: "Placed | None" = None

    @property
    def name(self) -> str:
        return f"{self.domain:04x}:{self.number:02x}"


@dataclass(eq=False)
class Placed:
    """A function with its address."""

    bus: Bus
    devfn: int  # from 256 up, a VF spills onto the following buses
    pci_class: int
    vendor: int
    device: int
    driver: str | None
    card: d.Card | None = None
    index: int = 0  # among its card's functions, or its PF's VFs
    multifunction: bool = False
    physfn: "Placed | None" = None
    vfs: list["Placed"] = field(default_factory=list)
    below: tuple[int, int] | None = None  # a bridge's secondary and subordinate bus

    @property
    def bus_number(self) -> int:
        return self.bus.number + (self.devfn >> 8)

    @property
    def address(self) -> str:
        return f"{self.bus.domain:04x}:{self.bus_number:02x}:{self.devfn >> 3 & 31:02x}.{self.devfn & 7}"

    @property
    def path(self) -> str:
        return f"{self.bus.path}/{self.address}"


class Layout:
    def __init__(self, description: d.Description) -> None:
        self.functions: list[Placed] = []
        self.roots: list[Bus] = []
        self.buses: list[Bus] = []
        self.slots: list[Bus] = []  # the buses that a card can be plugged into
        self._last: dict[int, int] = {}  # the highest bus number given out, by domain
        self._vmd_domain = 0x10000
        for root in description.roots:
            guid = f"{root.domain:08x}-{root.domain:04x}-4000-8000-{root.bus:012x}"
            self._root(root, f"{VMBUS}/{guid}" if root.vmbus else "devices")
        self.functions.sort(key=lambda function: pci_order(function.address))
        if len({bus.name for bus in self.buses}) < len(self.buses) or any(b.number > 255 for b in self.buses):
            raise ValueError("a root bus has too few bus numbers for what is below it")

    def of(self, kind: type[d.Card]) -> list[Placed]:
        return [function for function in self.functions if isinstance(function.card, kind)]

    def _root(self, root: d.Root, parent: str) -> None:
        bus = Bus(root.domain, root.bus, f"{parent}/pci{root.domain:04x}:{root.bus:02x}", root.numa)
        self.roots.append(bus)
        self.buses.append(bus)
        self._last[root.domain] = root.bus
        for slot, onboard in enumerate(root.integrated):
            self._card(bus, slot, onboard)
        for slot, card in enumerate(root.cards, len(root.integrated)):
            self._port(Placed(bus, slot << 3, _BRIDGE, INTEL, 0x352A, "pcieport"), card)

    def _open(self, bridge: Placed, number: int = 0) -> Bus:
        above = bridge.bus
        number = self._last[above.domain] = max(number, self._last[above.domain] + 1)
        self.functions.append(bridge)
        self.buses.append(Bus(above.domain, number, bridge.path, above.numa, bridge))
        return self.buses[-1]

    def _port(self, bridge: Placed, card: d.Card | None, number: int = 0) -> None:
        bus = self._open(bridge, number)
        if not isinstance(card, d.Switch):
            self.slots.append(bus)
        if card:
            self._card(bus, 0, card)
        bridge.below = bus.number, self._last[bus.domain]

    def _card(self, bus: Bus, slot: int, card: d.Card) -> None:
        if isinstance(card, d.Switch):
            upstream = Placed(bus, slot << 3, _BRIDGE, card.vendor, card.device, "pcieport", card)
            inner = self._open(upstream)
            for position, child in enumerate(card.cards):
                device, number = card.numbers[position] if card.numbers else (position, 0)
                port = Placed(inner, device << 3, _BRIDGE, card.vendor, card.device, "pcieport")
                self._port(port, child, number)
            upstream.below = inner.number, self._last[bus.domain]
            return
        identities = _identities(card)
        placed = [
            Placed(bus, slot << 3 | index, *identity, card, index, len(identities) > 1)
            for index, identity in enumerate(identities)
        ]
        self.functions += placed
        if isinstance(card, d.Nic):
            device = 0x1004 if card.driver == "mlx4_core" else 0x101E
            self._vfs(placed, card.vfs, device, "vfio-pci" if card.vfio_vfs else card.driver)
        elif isinstance(card, d.IntelGpu):
            self._vfs(placed, card.vfs, placed[0].device, card.driver)
        elif isinstance(card, d.Vmd):
            self._vmd_domain += 1
            self._root(d.Root(0, card.cards, numa=bus.numa, domain=self._vmd_domain - 1), placed[0].path)

    def _vfs(self, pfs: list[Placed], count: int, device: int, driver: str | None) -> None:
        bus, devfn = pfs[0].bus, pfs[-1].devfn
        for pf in pfs:
            for rank in range(count):
                devfn += 1
                vf = Placed(bus, devfn, pf.pci_class, pf.vendor, device, driver, pf.card, rank, physfn=pf)
                pf.vfs.append(vf)
                self.functions.append(vf)
                if devfn % 256 == 0:
                    self._last[bus.domain] = vf.bus_number
                    self.buses.append(Bus(bus.domain, vf.bus_number, bus.path, bus.numa))


def _identities(card: d.Card) -> list[tuple[int, int, int, str | None]]:
    """The class, vendor, device and driver of each of an endpoint's functions."""
    match card:
        case d.Gpu(audio=True):
            sound = "snd_hda_intel" if card.driver == "nvidia" else card.driver
            return [(0x030000, NVIDIA, card.device, card.driver), (0x040300, NVIDIA, 0x22BA, sound)]
        case d.Gpu():
            return [(0x030200, NVIDIA, card.device, card.driver)]
        case d.AmdGpu():
            return [(0x120000, AMD, card.device, "amdgpu")]
        case d.Gaudi():
            return [(0x120000, HABANA, 0x1020, "habanalabs")]
        case d.IntelGpu():
            return [(0x038000, INTEL, 0x0BD5, card.driver)]
        case d.Neuron():
            return [(0x088000, AMAZON, card.device, "neuron-driver")]
        case d.OmniPath():
            return [(0x020800, INTEL, 0x24F0, "hfi1")]
        case d.NvSwitch():
            return [(0x068000, NVIDIA, card.device, "nvidia-nvswitch")]
        case d.Nic(driver="mlx4_core"):
            return [(0x028000, MELLANOX, 0x1003, card.driver)] * card.functions
        case d.Nic():
            pci_class = 0x020700 if card.link_layer == "InfiniBand" else 0x020000
            return [(pci_class, MELLANOX, card.device, card.driver)] * card.functions
        case d.Cassini():
            return [(0x020000, 0x17DB, 0x0501, "cxi_ss1")]
        case d.DataDirect():
            return [(0x080100, MELLANOX, 0x2100, "mlx5_ib")]
        case d.Efa():
            return [(0x020000, AMAZON, card.device, "efa")]
        case d.Ethernet():
            return [(0x020000, INTEL, 0x1533, "igb")]
        case d.Nvme():
            return [(0x010802, 0x144D, 0xA80A, "nvme")]
        case d.BmcVga():
            return [(0x030000, 0x1A03, 0x2000, "ast")]
        case d.IntegratedGraphics():
            return [(0x030000, INTEL, 0x4680, "i915")]
        case d.Chipset():
            return [(card.pci_class, INTEL, card.device, None)] * card.functions
        case _:
            return [(0x010400, INTEL, 0x28C0, "vmd")]
