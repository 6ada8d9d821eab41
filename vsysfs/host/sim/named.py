"""The hosts that `--host` knows by name. Their wiring follows dumps and reports of real machines."""

import dataclasses
from collections.abc import Callable, Mapping

from vsysfs.host.pci import AMAZON, MELLANOX
from vsysfs.host.sim.description import (
    AmdGpu,
    BmcVga,
    Card,
    Chipset,
    DataDirect,
    Description,
    Efa,
    Ethernet,
    Gpu,
    Nic,
    Nvme,
    NvSwitch,
    Root,
    Switch,
)

_BLUEFIELD_3 = 0xA2DC


def _xeon(first_uncore: int, second_uncore: int, numa: int) -> tuple[Root, ...]:
    """Return the root buses that hold a socket's memory controllers, caches and power unit."""
    memory = (Chipset(0x088000, 0x3250, 5), Chipset(0x088000, 0x3245, 3), Chipset(0x110100, 0x324A, 4))
    return (
        Root(first_uncore, integrated=memory, numa=numa),
        Root(
            second_uncore, integrated=(*[Chipset(functions=8)] * 4, Chipset(0x088000, 0x3258, 6)), numa=numa
        ),
    )


def _south_bridge() -> Root:
    onboard = (
        Chipset(0x088000, 0x09A2, 4),
        Chipset(0x0C0330, 0x1BCD),
        Chipset(0x010601, 0x1BA2),
        Chipset(0x060100, 0x1B81),
    )
    return Root(0x00, (BmcVga(), Ethernet("eno1"), Nvme(), None), onboard)


def h100(vfs: int = 8) -> Description:
    """An HGX H100 node. The two ports of its Ethernet card share `vfs` VFs; 1,000 is a busy cloud host."""
    rail = Switch((Switch((Nic(),)), Switch((Gpu(),))))
    fabric = Switch((NvSwitch(),) * 4, vendor=0x11F8, device=0x4128)
    storage = Nic("Ethernet", gbps=200, functions=2, vfs=vfs // 2, vlan=100)
    roots = (
        _south_bridge(),
        *(Root(bus, (rail,)) for bus in (0x07, 0x25, 0x3C, 0x53)),
        Root(0x17, (fabric,)),
        *_xeon(0x7E, 0x7F, 0),
        *(Root(bus, (rail,), numa=1) for bus in (0x81, 0xA0, 0xB8, 0xD0)),
        Root(0xE0, (storage,), numa=1),
        *_xeon(0xFE, 0xFF, 1),
    )
    return Description(roots, "Simulated HGX H100", cores=32, threads=2, imex_channels=2)


def dgx2() -> Description:
    """16 GPUs in pairs, each pair with an InfiniBand adapter, on two boards of six NVSwitches."""
    gpu = Gpu("Tesla V100-SXM3-32GB", 0x1DB8)
    hca = Nic(device=0x1017, gbps=100)
    storage = Nic("Ethernet", device=0x1017, gbps=100, functions=2, bond=True, addressed=True)

    def pair(bus: int) -> Switch:
        return Switch((gpu, hca, gpu), 0x10B5, 0x9781, ((0x00, bus), (0x04, bus + 1), (0x10, bus + 2)))

    def fabric(bus: int) -> Switch:
        numbers = zip((2, 3, 4, 10, 11, 12), (bus + n for n in (0, 1, 2, 4, 5, 6)), strict=True)
        return Switch((NvSwitch(0x1AC2),) * 6, 0x10B5, 0x8725, tuple(numbers))

    def root(bus: int, numa: int, first: int, with_fabric: bool = False) -> Root:
        """Return a root bus with two pairs of GPUs. `first` is the bus of its first GPU."""
        cards: list[Card] = [pair(first), pair(first + 5), *([fabric(first + 10)] if with_fabric else [])]
        numbers = ((0x04, first - 2), (0x0C, first + 3), (0x10, first + 8))
        return Root(bus, (Switch(tuple(cards), 0x10B5, 0x9781, numbers),), numa=numa)

    roots = (
        _south_bridge(),
        root(0x2B, 0, 0x34),
        root(0x4E, 0, 0x57, with_fabric=True),
        Root(0x85, (storage,), numa=1),
        root(0xAE, 1, 0xB7, with_fabric=True),
        root(0xD7, 1, 0xE0),
    )
    return Description(roots, "Simulated DGX-2", cores=24, threads=2, peermem="nv_peer_mem")


def hyperv() -> Description:
    """A guest like Azure's ND H100 v5. Each device has a PCI domain to itself, so the tree says nothing."""
    cards: list[tuple[int, int, Card]] = []
    for rail, domain in enumerate((0x1, 0x2, 0x3, 0x8, 0x9, 0xA, 0xB, 0xC)):
        hca = Nic(device=0x101E, ibdev=f"mlx5_ib{rail}", partition=0x8012)
        cards += [(domain, rail // 4, Gpu()), (0x101 + rail, rail // 4, hca)]
    roots = tuple(Root(0, (), (card,), numa, domain, vmbus=True) for domain, numa, card in cards)
    return Description(roots, "Virtual Machine", "Microsoft Corporation", cores=48, iommu=False)


def mi300x() -> Description:
    """Eight GPUs of four partitions, at the addresses of a real node, each on a switch with a RoCE rail."""
    rail = Switch((AmdGpu(partitions=4), Nic("Ethernet", addressed=True)))
    roots = (
        Root(bus + socket, (rail,), numa=socket, domain=socket)
        for socket in (0, 1)
        for bus in (0x07, 0x7D, 0xA1, 0xC5)
    )
    return Description((_south_bridge(), *roots), "Simulated MI300X", cores=56, threads=2)


def b200() -> Description:
    """An HGX B200 as in a DGX. Its NVSwitches are off the PCI bus, behind four functions of a ConnectX-7."""
    gpu = Gpu("NVIDIA B200", 0x2901)
    rail = Switch((Nic(), Switch((gpu,), MELLANOX, 0x1979)), MELLANOX, 0x1979, ((0, 0), (2, 0)))
    bridges = Nic(gbps=100, functions=4, link=(16.0, 2), nvlink_bridge=True)
    front_end = Nic("Ethernet", _BLUEFIELD_3, gbps=200, functions=2)
    roots = (
        dataclasses.replace(_south_bridge(), cards=(BmcVga(), Ethernet("eno1"), Nvme(), None, bridges)),
        *(Root(bus, (rail,)) for bus in (0x15, 0x3D, 0x4C, 0x5B)),
        Root(0x28, (front_end,)),
        *(Root(bus, (rail,), numa=1) for bus in (0x97, 0xBD, 0xCB, 0xD9)),
        Root(0xA9, (front_end,), numa=1),
    )
    return Description(roots, "Simulated HGX B200", cores=8)


def _grace_tray(product: str, socket: Callable[[int], Mapping[int, Card]]) -> Description:
    """Return a tray of two Grace CPUs, with 16 PCI domains each. `socket` gives a CPU's cards by domain."""
    roots = tuple(
        Root(0, (card,), numa=numa, domain=0x10 * numa + domain)
        for numa in (0, 1)
        for domain, card in socket(numa).items()
    )
    return Description(roots, product, cores=8, imex_channels=1)


def _grace_gpu(model: str, device: int, numa: int, slot: int) -> Gpu:
    """The first or second GPU of a socket. Its memory is a NUMA node, and the next seven are kept for MIG."""
    return Gpu(model, device, memory_node=2 + 8 * (2 * numa + slot))


def _behind_switch(card: Card) -> Switch:
    """The switch that a ConnectX or BlueField has built in."""
    return Switch((card,), MELLANOX, 0x197C)


def gb200() -> Description:
    """A GB200 tray with ConnectX-7. Its rails and its front-end ports are all at NODE distance."""
    rail = _behind_switch(Nic())
    front_end = _behind_switch(Nic("Ethernet", _BLUEFIELD_3, functions=2, addressed=True))

    def socket(numa: int) -> Mapping[int, Card]:
        first, second = (_grace_gpu("NVIDIA GB200", 0x2941, numa, slot) for slot in (0, 1))
        return {0: rail, 2: rail, 6: front_end, 8: first, 9: second}

    return _grace_tray("Simulated GB200 tray", socket)


def gb300() -> Description:
    """A tray with multi-plane ConnectX-8 and Data Direct. The pairs are crossed against PCI order."""

    def rail(serial: str) -> Switch:
        return _behind_switch(Nic(device=0x1023, gbps=800, planes=4, serial=serial))

    def gpu(serial: str, numa: int, slot: int) -> Switch:
        card = _grace_gpu("NVIDIA GB300", 0x31C2, numa, slot)
        return Switch((DataDirect(serial), _behind_switch(card)), MELLANOX, 0x197C)

    def socket(numa: int) -> Mapping[int, Card]:
        first, second = f"card{numa}a", f"card{numa}b"
        return {0: rail(first), 2: rail(second), 8: gpu(second, numa, 0), 9: gpu(first, numa, 1)}

    return _grace_tray("Simulated GB300 tray", socket)


def p5() -> Description:
    """An AWS p5.48xlarge. Each GPU shares a switch with four EFAs and a disk. Of its 32 ENAs it has one."""

    def root(bus: int, numa: int) -> Root:
        cards: list[Card] = [Efa(), Efa(), Efa(), Efa(), Gpu(), Nvme()]
        numbers = [(1 + position, bus + 11 + position) for position in range(len(cards))]
        if bus == 0x44:
            cards, numbers = [Ethernet("enp71s0"), *cards], [(0, bus + 3), *numbers]
        return Root(bus, (Switch(tuple(cards), AMAZON, 0x0200, tuple(numbers)),), numa=numa)

    fabric = Root(0xCC, (Switch((NvSwitch(),) * 4, AMAZON, 0x0200),), numa=1)
    roots = (*(root(0x44 + 0x11 * n, n // 4) for n in range(8)), fabric)
    return Description(roots, "p5.48xlarge", "Amazon EC2", cores=8, peermem=None, iommu=False)


NAMED: Mapping[str, Description] = {
    "h100": h100(),
    "dgx2": dgx2(),
    "hyperv": hyperv(),
    "mi300x": mi300x(),
    "b200": b200(),
    "gb200": gb200(),
    "gb300": gb300(),
    "p5": p5(),
}
