"""PCI functions: where they are, and what each is to vsysfs."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from vsysfs.host.inventory import Function, Role
from vsysfs.host.tree import Folder, Host, Tree

#: Four digits, or five behind Intel VMD, which counts from 10000. More could match part of a word.
_DOMAIN = r"1?[0-9a-f]{4}"
#: A function's address, as a whole name or within a text such as `pci:0000:01:00.1--pci:0000:01:00.0`.
ADDRESS = re.compile(rf"{_DOMAIN}:[0-9a-f]{{2}}:[0-9a-f]{{2}}\.[0-7]")
ROOT_BUS = re.compile(rf"pci{_DOMAIN}:[0-9a-f]{{2}}")
NVIDIA, AMD, INTEL, MELLANOX, AMAZON = 0x10DE, 0x1002, 0x8086, 0x15B3, 0x1D0F
HABANA = 0x1DA3
NETWORK_CLASS, DISPLAY_CLASS, ACCELERATOR_CLASS = 0x02, 0x03, 0x12
INFINIBAND_CLASS, OMNI_PATH_CLASS = 0x0207, 0x0208

_LAST_ADDRESS = re.compile(rf".*/({ADDRESS.pattern})/", re.DOTALL)
_VIRTFN = re.compile(r"virtfn([0-9]+)")
_LINK_SPEED = re.compile(r"([0-9]+(?:\.[0-9]+)?) GT/s")
_MAX_LANES = 32
_BRIDGES = (0x0604, 0x0609)
_GPU_EXTRAS = (0x0403, 0x0C03, 0x0C80)  # audio, USB and its Type-C controller


def pci_order(address: str) -> tuple[int, str]:
    """A key for sorting: a domain may have more than four digits."""
    return len(address), address


def function_zero(address: str) -> str:
    return address.rpartition(".")[0] + ".0"


def device_zero(address: str) -> str:
    return address.rpartition(":")[0] + ":00.0"


def address_above(path: str) -> str | None:
    """The nearest PCI function in a path."""
    match = _LAST_ADDRESS.match(f"/{path}/")
    return match and match[1]


def slot_of(address: str) -> str:
    """Return the part of an address that a card's functions share."""
    return address.rpartition(".")[0]


def is_efa(function: Function) -> bool:
    """Whether it is one of AWS's Elastic Fabric Adapters, whose ids are efa0, efa1 and so on."""
    return function.vendor == AMAZON and function.device >> 4 == 0xEFA


def link_gbps(sys: Tree, function: Function) -> float:
    """Return what a function's PCI link carries, or 0 if that is unknown, as it often is in a guest."""
    known = []
    with sys.folder(function.path) as folder:
        for which in ("current", "max"):
            speed = _LINK_SPEED.match(folder.text(f"{which}_link_speed") or "")
            lanes = folder.number(f"{which}_link_width") or 0
            if speed and 0 < lanes <= _MAX_LANES:
                transfers = float(speed[1])
                known.append(lanes * transfers * (8 / 10 if transfers < 8 else 128 / 130))  # the line code
    return min(known, default=0)


def find_functions(host: Host, device_paths: Collection[str], classes: frozenset[str]) -> dict[str, Function]:
    """Return the functions on the bus or above `device_paths`, in PCI order. `classify` adds their roles."""
    with host.sys.folder("bus/pci/devices") as bus:
        listed = bus.targets()
    paths: dict[str, str] = {}
    seen = {""}
    for path in [*listed, *device_paths]:
        while path not in seen:
            seen.add(path)
            above, _, name = path.rpartition("/")
            if ADDRESS.fullmatch(name):
                paths.setdefault(name, path)
            path = above

    reader = _Reader(host.live, classes)
    with_device = {path.rsplit("/", 2)[0] for path in device_paths}
    found = {}
    for address in sorted(paths, key=pci_order):
        path = paths[address]
        if path in with_device and (vf := reader.further_vf(address, path)):
            found[address] = vf
            continue
        with host.sys.folder(path) as folder:
            if function := reader.read(address, folder):
                found[address] = function
    # What was below a function that went away during the scan is gone too.
    found = {
        a: function for a, function in found.items() if all(above in found for above in function.ancestors)
    }
    for address, function in found.items():
        if function.physfn and function.physfn not in found:
            found[address] = dataclasses.replace(function, physfn=None, vf_rank=None)
    return found


class _Reader:
    """Reads PCI functions. They must come in PCI order, so that a PF is read before its VFs."""

    def __init__(self, live: bool, classes: frozenset[str]) -> None:
        self.live = live
        self.classes = classes
        self.ranks: dict[str, tuple[str, int]] = {}  # by VF: its PF, and its rank there
        self.first_vfs: dict[str, Function] = {}  # by PF

    def further_vf(self, address: str, path: str) -> Function | None:
        """Return a VF with the ids of its PF's first VF, without reading it. None if that is not known.

        The kernel, too, reads the ids only from a PF's first VF.
        """
        physfn, rank = self.ranks.get(address, ("", None))
        if not (first := self.first_vfs.get(physfn)):
            return None
        identity = first.pci_class, first.vendor, first.device, first.numa
        return Function(address, path, Role.OTHER, *identity, first.ancestors, first.root, physfn, rank)

    def read(self, address: str, folder: Folder) -> Function | None:
        names = frozenset(folder.names())
        physfn, rank = self.ranks.get(address, (None, None))
        if physfn is None and "physfn" in names:
            physfn = _last_name(folder.link("physfn")) or None
        vendor, device, pci_class = (folder.number(name, 16) for name in ("vendor", "device", "class"))
        # A capture may lack these. A live function without them is leaving, and must not pass as OTHER.
        if None in (vendor, device, pci_class) and (self.live or folder.inode() is None):
            return None
        numa = folder.number("numa_node")
        above = folder.path.split("/")[:-1]
        # The outermost one: behind VMD there is a second root bus, below an ordinary function.
        depth = next((i for i, name in enumerate(above) if ROOT_BUS.fullmatch(name)), None)
        function = Function(
            address,
            folder.path,
            Role.OTHER,
            pci_class or 0,
            vendor or 0,
            device or 0,
            numa if numa is not None and numa >= 0 else None,
            ancestors=tuple(filter(ADDRESS.fullmatch, above)),
            root=f"devices/pci{address[:-5]}" if depth is None else "/".join(above[: depth + 1]),
            physfn=physfn,
            vf_rank=rank,
            sriov="sriov_totalvfs" in names or "virtfn0" in names,
            classes=names & self.classes,
        )
        if physfn:
            self.first_vfs[physfn] = function
        for name in names if function.sriov else ():
            if match := _VIRTFN.fullmatch(name):
                self.ranks[_last_name(folder.link(name))] = address, int(match[1])
        return function


def _last_name(link: str) -> str:
    return link.rstrip("/").rpartition("/")[2]


def classify(
    found: Mapping[str, Function], managed: Mapping[str, Role]
) -> tuple[dict[str, Function], dict[str, tuple[str, ...]]]:
    """Give each function its role, and find each GPU's other functions. `managed` has the kinds' roles."""
    parents = {above for function in found.values() for above in function.ancestors}
    roles = {}
    slots = defaultdict(list)
    for address, function in found.items():
        is_bridge = function.pci_class >> 8 in _BRIDGES or (not function.pci_class and address in parents)
        roles[address] = managed.get(address, Role.BRIDGE if is_bridge else Role.OTHER)
        if not function.physfn:
            slots[address[:-2]].append(function)

    parts = {}
    for address, function in found.items():
        if roles[address] is Role.GPU and not function.physfn:
            parts[address] = tuple(
                other.address
                for other in slots[address[:-2]]
                if roles[other.address] in (Role.OTHER, Role.GPU_PART) and _one_card(function, other)
            )
            roles.update(dict.fromkeys(parts[address], Role.GPU_PART))
    return {
        a: f if f.role is roles[a] else dataclasses.replace(f, role=roles[a]) for a, f in found.items()
    }, parts


def _one_card(gpu: Function, other: Function) -> bool:
    """Whether another function in a GPU's slot is part of that GPU.

    On a root bus, a chipset packs unrelated functions into one slot, but a guest has whole cards there too.
    So there only a display device's audio and USB functions count.
    """
    if other.vendor != gpu.vendor:
        return False
    return bool(gpu.ancestors) or (
        gpu.pci_class >> 16 == DISPLAY_CLASS and other.pci_class >> 8 in _GPU_EXTRAS
    )
