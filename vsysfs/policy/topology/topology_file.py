"""Reads NCCL's and hwloc's topology files. Where the PCI tree is flat, only they tell what is near.

A policy's file is read when the policy is. A job's libraries go by it only if its view has `rebuild_pci`.
"""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree
from xml.parsers import expat

from vsysfs.base.errors import BadInput
from vsysfs.host.pci import function_zero
from vsysfs.policy.file.files import read_limited
from vsysfs.policy.file.values import as_address
from vsysfs.policy.file.wording import quoted
from vsysfs.policy.topology.hwloc_xml import hwloc_seats
from vsysfs.policy.topology.pci_tree import Link
from vsysfs.policy.topology.seats import Cpu, Part, Seat

MAX_DEPTH = 32
_BRIDGE_CLASS = "0x0604"
_SPEED = re.compile(r"\s*(2\.5|5|8|16|32|64)(?:\.0)? GT/s")
_WIDTHS = ("1", "2", "4", "8", "12", "16", "32")

_Lines = dict[ElementTree.Element, int]  # each element's line, in file order


@dataclass(frozen=True)
class Topology:
    path: Path
    seats: Mapping[str, Seat]  # by address
    text: bytes = field(compare=False, repr=False)
    #: NCCL's <system>, or hwloc's <topology>.
    top: ElementTree.Element = field(compare=False, repr=False)
    #: The line of NCCL's first <pcilink>, which joins two switches past the tree.
    switch_link_line: int | None = None
    #: By address, the line of each of NCCL's <pci> that has no seat: a switch, or one outside every <cpu>.
    unseated: Mapping[str, int] = field(default_factory=dict, compare=False)

    @property
    def is_nccls(self) -> bool:
        return self.top.tag == "system"

    @property
    def addresses(self) -> set[str]:
        """The addresses of the file's devices and, in NCCL's format, of its switches."""
        return {*self.seats, *self.unseated}

    def listed_as(self, address: str) -> str | None:
        """Return the address by which the file lists a function, if it does."""
        # NCCL folds a card's ports into function 0.
        return next((known for known in (address, function_zero(address)) if known in self.seats), None)


def load_topology(path: Path, text: bytes | None = None) -> Topology:
    """Return the file at `path`, or raise BadInput. `text` is its content, if that was saved earlier."""
    text = read_limited(path, "topology") if text is None else text
    top, lines = _parse(text, path)
    is_nccls = top.tag == "system"
    seats: dict[str, Seat] = {}
    for address, seat in (_nccl_seats if is_nccls else hwloc_seats)(top, lines):
        if seats.setdefault(address, seat) != seat:
            first = seats[address].device.line
            raise BadInput(f"{path}:{seat.device.line}: {address} is listed in two places; see line {first}")
    if not seats:
        hint = "expected <pci busid=...> inside <cpu>" if is_nccls else "make it with `lstopo --whole-io`"
        raise BadInput(f"{path}: lists no device: {hint}")
    switch_link_line = next((lines[link] for link in top.iter("pcilink")), None)
    unseated = {_address(pci): lines[pci] for pci in top.iter("pci") if _address(pci) not in seats}
    return Topology(path, seats, text, top, switch_link_line, unseated)


def _nccl_seats(system: ElementTree.Element, lines: _Lines) -> Iterator[tuple[str, Seat]]:
    numbers = {element: number for number, element in enumerate(lines)}

    def walk(element: ElementTree.Element, cpu: Cpu, above: tuple[Part, ...]) -> Iterator[tuple[str, Seat]]:
        part = _nccl_part(element, numbers[element], lines[element])
        if not _is_switch(element):
            yield _address(element), Seat(cpu, (*above, part)[0].number, above, part)
        for child in element.findall("pci"):
            yield from walk(child, cpu, (*above, part))

    for node in system.findall("cpu"):
        cpu = Cpu(node.get("numaid", ""), node.get("affinity", ""), lines[node])
        for element in node.findall("pci"):
            yield from walk(element, cpu, ())


def _nccl_part(element: ElementTree.Element, number: int, line: int) -> Part:
    """Return the device or switch of a <pci>. Like NCCL, ignore a value such as the speed "Unknown"."""

    def hexadecimal(name: str) -> int | None:
        found = re.match(r"0x([0-9a-fA-F]{2,4})", element.get(name, "").strip())
        return int(found[1].ljust(4, "0"), 16) if found else None  # a class may be cut short: "0x02"

    speed, width = _SPEED.match(element.get("link_speed", "")), element.get("link_width", "").strip()
    link = Link(
        f"{float(speed[1]):.1f} GT/s PCIe" if speed else None, int(width) if width in _WIDTHS else None
    )
    names = ("vendor", "device", "subsystem_vendor", "subsystem_device")
    vendor, device, sub_vendor, sub_device = (hexadecimal(name) or 0 for name in names)
    return Part(number, line, link, hexadecimal("class"), (vendor, device, sub_vendor, sub_device))


def cut(topology: Topology, addresses: Iterable[str]) -> str:
    """Return NCCL's XML with just these functions, the switches above them, and every CPU."""
    if not topology.is_nccls:
        raise BadInput(f"{topology.path}: this XML is hwloc's; an NCCL topology starts with <system>")
    kept = {topology.listed_as(address) for address in addresses}
    system = copy.deepcopy(topology.top)

    def prune(parent: ElementTree.Element) -> bool:
        for element in parent.findall("pci"):
            if not (prune(element) if _is_switch(element) else _address(element) in kept):
                parent.remove(element)
        return parent.find("pci") is not None

    for cpu in system.findall("cpu"):
        prune(cpu)
    for gpu in system.iter("gpu"):
        for link in gpu.findall("nvlink"):
            target = as_address(link.get("target", ""))
            if target in topology.seats and target not in kept:
                gpu.remove(link)
    ElementTree.indent(system)
    # NCCL's own parser takes neither a declaration nor a space before "/>".
    return ElementTree.tostring(system, encoding="unicode").replace(" />", "/>") + "\n"


def _is_switch(element: ElementTree.Element) -> bool:
    return element.find("pci") is not None or element.get("class", "").startswith(_BRIDGE_CLASS)


def _address(element: ElementTree.Element) -> str:
    return as_address(element.get("busid", "").strip()) or ""


def _parse(data: bytes, path: Path) -> tuple[ElementTree.Element, _Lines]:
    """Return the top element. This drives expat, to refuse entities and deep nesting as they appear."""
    parser, builder = expat.ParserCreate(), ElementTree.TreeBuilder()
    lines: _Lines = {}
    depth = 0

    def refusal(problem: str) -> BadInput:
        return BadInput(f"{path}:{parser.CurrentLineNumber}: {problem}")

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        if depth == 0 and tag not in ("system", "topology"):
            raise refusal("this XML is neither NCCL's, which starts with <system>, nor hwloc's")
        if (depth := depth + 1) > MAX_DEPTH:
            raise refusal(f"nested more than {MAX_DEPTH} levels deep")
        if tag == "pci" and not as_address(attributes.get("busid", "").strip()):
            raise refusal(f"busid {quoted(attributes.get('busid', ''))} is not a PCI address")
        lines[builder.start(tag, attributes)] = parser.CurrentLineNumber

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def doctype(_name: str, _system: str | None, _public: str | None, has_declarations: int) -> None:
        if has_declarations:
            raise refusal("a DOCTYPE that declares entities or anything else is not allowed")

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.StartDoctypeDeclHandler = doctype
    try:
        parser.Parse(data, True)
    except expat.ExpatError as error:
        cause = _usual_cause(data, parser.ErrorByteIndex) or expat.ErrorString(error.code)
        raise BadInput(f"{path}:{error.lineno}: not valid XML: {cause}") from None
    except (LookupError, ValueError) as error:  # an encoding that expat cannot read
        raise refusal(f"{error}; save the file as UTF-8") from None
    return builder.close(), lines


def _usual_cause(data: bytes, index: int) -> str | None:
    """Return a clearer message for two mistakes that NCCL's parser accepts and expat does not, or None."""
    if data[:index].endswith(b"--") and data.rfind(b"<!--", 0, index) > data.rfind(b"-->", 0, index):
        return "a comment may not hold two dashes in a row"
    if data[index:].decode(errors="replace").startswith("\N{REPLACEMENT CHARACTER}"):
        return "save the file as UTF-8"
    return None
