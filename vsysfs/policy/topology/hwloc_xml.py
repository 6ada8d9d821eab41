"""Reads where each PCI device sits from the XML that `lstopo` writes, in hwloc 1 to 3."""

import itertools
import re
from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element

from vsysfs.host.pci import ACCELERATOR_CLASS, DISPLAY_CLASS, NETWORK_CLASS
from vsysfs.policy.file.values import as_address
from vsysfs.policy.topology.pci_tree import Link
from vsysfs.policy.topology.seats import Cpu, Part, Seat

_ID_PAIR = r"\[([0-9a-f]{4}):([0-9a-f]{4})\]"
#: Such as "0302 [10de:2330] [10de:16c1] a1": the class, the ids, the subsystem's ids, and the revision.
_PCI_TYPE = re.compile(rf"([0-9a-f]{{4}}) {_ID_PAIR} {_ID_PAIR}")
_COMPUTE_GPU = 0x0302
#: The `osdev_type` of an ibdev: up to hwloc 2, and from hwloc 3 on.
_IBDEV_TYPES = ("3", "48")
#: By a lane's GT/s, the GB/s that hwloc counts for it.
_LANE_GB = {2.5: 0.25, 5.0: 0.5, **{rate: rate * 128 / 130 / 8 for rate in (8.0, 16.0, 32.0, 64.0)}}


def hwloc_seats(top: Element, lines: Mapping[Element, int]) -> Iterator[tuple[str, Seat]]:
    """Yield each PCI device's address and seat. `lines` has each element's line, in file order."""
    numbers = {element: number for number, element in enumerate(lines)}

    def part(element: Element) -> Part:
        found = _PCI_TYPE.match(element.get("pci_type", ""))
        if found is None:
            return Part(numbers[element], lines[element], _link(element))
        pci_class, vendor, device, sub_vendor, sub_device = (int(word, 16) for word in found.groups())
        # hwloc notes a link's speed of the moment, and an idle GPU slows its link to a crawl.
        link = Link() if pci_class >> 8 == DISPLAY_CLASS else _link(element)
        return Part(
            numbers[element], lines[element], link, pci_class, (vendor, device, sub_vendor, sub_device)
        )

    def walk(parent: Element, cpu: Cpu, root: int | None, bridges: list[Part]) -> Iterator[tuple[str, Seat]]:
        for element in parent.findall("object"):
            address = as_address(element.get("pci_busid", "").strip())
            own_root = numbers[element] if root is None else root
            if element.get("type") == "Bridge":  # one with no address is a host bridge
                yield from walk(element, cpu, own_root, [*bridges, part(element)] if address else bridges)
            elif address:
                # From the device up, every second bridge is the upstream port of a switch.
                switches, device = tuple(bridges[len(bridges) % 2 :: 2]), part(element)
                yield address, Seat(cpu, own_root, switches, device, _is_gpu_or_adapter(element, device))
            elif "cpuset" in element.attrib:
                yield from walk(element, _cpu(element, lines[element]), None, [])

    return walk(top, Cpu("-1", "", lines[top]), None, [])


def _is_gpu_or_adapter(element: Element, device: Part) -> bool:
    pci_class = device.pci_class or 0
    if pci_class >> 8 == NETWORK_CLASS:
        return any(child.get("osdev_type") in _IBDEV_TYPES for child in element.findall("object"))
    return pci_class == _COMPUTE_GPU or pci_class >> 8 == ACCELERATOR_CLASS


def _cpu(element: Element, line: int) -> Cpu:
    """Return the NUMA node and the CPUs of an object that has root buses, such as a package or a group."""
    nodes = _mask(element.get("nodeset", ""))
    if not re.fullmatch(r"[0-9a-f,]+", nodes):
        return Cpu("-1", "", line)
    bits = int(nodes.replace(",", ""), 16)
    # Beside the node that has its CPUs, it can have higher ones that are only memory, such as a GPU's.
    own = [child for child in element.findall("object") if child.get("type") == "NUMANode"]
    has_memory_nodes = len(own) > 1 and len({child.get("cpuset") for child in own}) == 1
    if bits.bit_count() != 1 and not (bits and has_memory_nodes):
        return Cpu("-1", "", line)
    lowest = (bits & -bits).bit_length() - 1
    return Cpu(str(lowest), _mask(element.get("cpuset", "")), line)


def _mask(bitmap: str) -> str:
    """Return hwloc's "0x000000ff,,0x00000003" as the kernel's "000000ff,00000000,00000003"."""
    return ",".join(word.removeprefix("0x").zfill(8) for word in bitmap.split(","))


def _link(element: Element) -> Link:
    """Return the widest PCIe link that has an element's bandwidth. hwloc records only the GB/s."""
    try:
        total = float(element.get("pci_link_speed", ""))
    except ValueError:
        return Link()
    for width, (rate, lane) in itertools.product((16, 8, 4, 2, 1), _LANE_GB.items()):
        if abs(width * lane - total) < 0.001 * total:
            return Link(f"{rate:.1f} GT/s PCIe", width)
    return Link()
