"""PCI functions: where they are, and what each is to vsysfs."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from vsysfs.host.inventory import Function, Role
from vsysfs.host.tree import Folder, Host

ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
ROOT_BUS = re.compile(r"pci[0-9a-f]{4,8}:[0-9a-f]{2}")
NVIDIA, AMD, INTEL, MELLANOX, AMAZON = 0x10DE, 0x1002, 0x8086, 0x15B3, 0x1D0F

_LAST_ADDRESS = re.compile(rf".*/({ADDRESS.pattern})/", re.DOTALL)
_VIRTFN = re.compile(r"virtfn([0-9]+)")
_NETWORK, _DISPLAY, _ACCELERATOR = 0x02, 0x03, 0x12
_BRIDGES = (0x0604, 0x0609)
_FABRICS = (0x0207, 0x0208, 0x0C06)  # InfiniBand, Omni-Path, and InfiniBand as older cards declare it
_GPU_EXTRAS = (0x0403, 0x0C03, 0x0C80)  # audio, USB and its Type-C controller
_BOARD_VGA = ((AMD, 0x4752), (AMD, 0x515E))  # Rage XL and ES1000: the consoles of older servers
_RDMA_FOLDERS = frozenset({"infiniband", "infiniband_verbs", "infiniband_mad"})


@dataclass(frozen=True, slots=True)
class Found:
    """A function, and the names to look for in its folder."""

    function: Function
    names: frozenset[str]


def pci_order(address: str) -> tuple[int, str]:
    """A key for sorting: a domain may have more than four digits."""
    return len(address), address


def address_above(path: str) -> str | None:
    """The nearest PCI function in a path."""
    match = _LAST_ADDRESS.match(f"/{path}/")
    return match and match[1]


def find_functions(host: Host, device_paths: Collection[str]) -> dict[str, Found]:
    """The functions on the bus or above `device_paths`, in PCI order, for `classify`."""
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

    reader = _Reader(host.live)
    with_rdma = {path.rsplit("/", 2)[0] for path in device_paths}
    found = {}
    for address in sorted(paths, key=pci_order):
        path = paths[address]
        if path in with_rdma and (vf := reader.further_vf(address, path)):
            found[address] = Found(vf, _RDMA_FOLDERS)
            continue
        with host.sys.folder(path) as folder:
            if one := reader.read(address, folder):
                found[address] = one
    # What was below a function that went away during the scan is gone too.
    found = {a: one for a, one in found.items() if all(above in found for above in one.function.ancestors)}
    for address, one in found.items():
        if one.function.physfn and one.function.physfn not in found:
            found[address] = Found(dataclasses.replace(one.function, physfn=None, vf_rank=None), one.names)
    return found


class _Reader:
    """Takes functions in PCI order, in which a PF comes before its VFs."""

    def __init__(self, live: bool) -> None:
        self.live = live
        self.ranks: dict[str, tuple[str, int]] = {}  # by VF: its PF, and its rank there
        self.first_vfs: dict[str, Function] = {}  # by PF

    def further_vf(self, address: str, path: str) -> Function | None:
        """The kernel, too, reads only a PF's first VF, and gives the others its identity."""
        physfn, rank = self.ranks.get(address, ("", None))
        if not (first := self.first_vfs.get(physfn)):
            return None
        identity = first.pci_class, first.vendor, first.device, first.numa
        return Function(address, path, Role.RDMA, *identity, first.ancestors, first.root, physfn, rank)

    def read(self, address: str, folder: Folder) -> Found | None:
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
        )
        if physfn:
            self.first_vfs[physfn] = function
        for name in names if function.sriov else ():
            if match := _VIRTFN.fullmatch(name):
                self.ranks[_last_name(folder.link(name))] = address, int(match[1])
        return Found(function, names)


def _last_name(link: str) -> str:
    return link.rstrip("/").rpartition("/")[2]


def classify(
    found: Mapping[str, Found],
    extra_gpus: Collection[tuple[int, int]],
    driven_gpus: Collection[str],
    with_adapter: Collection[str | None],
) -> tuple[dict[str, Function], dict[str, tuple[str, ...]]]:
    """The functions with their roles, and the other functions of each GPU."""
    parents = {above for one in found.values() for above in one.function.ancestors}
    roles = {}
    slots = defaultdict(list)
    for address, one in found.items():
        function = one.function
        if (function.vendor, function.device) in extra_gpus or address in driven_gpus or _is_gpu(function):
            roles[address] = Role.GPU
        elif function.vendor == NVIDIA and function.pci_class >> 8 == 0x0680:
            roles[address] = Role.NVSWITCH
        elif address in with_adapter or one.names & _RDMA_FOLDERS or _is_rdma(function):
            roles[address] = Role.RDMA
        elif function.pci_class >> 8 in _BRIDGES or (not function.pci_class and address in parents):
            roles[address] = Role.BRIDGE
        else:
            roles[address] = Role.OTHER
        if not function.physfn:
            slots[address[:-2]].append(function)

    parts = {}
    for address, one in found.items():
        function = one.function
        if function.physfn:
            if roles[address] is Role.OTHER and roles[function.physfn] in (Role.GPU, Role.RDMA):
                roles[address] = roles[function.physfn]
        elif roles[address] is Role.GPU:
            parts[address] = tuple(
                other.address
                for other in slots[address[:-2]]
                if roles[other.address] in (Role.OTHER, Role.GPU_PART) and _one_card(function, other)
            )
            roles.update(dict.fromkeys(parts[address], Role.GPU_PART))
    return {address: _with_role(one.function, roles[address]) for address, one in found.items()}, parts


def _with_role(function: Function, role: Role) -> Function:
    return function if function.role is role else dataclasses.replace(function, role=role)


def _is_gpu(function: Function) -> bool:
    if function.pci_class >> 16 == _ACCELERATOR:  # Intel's devices of this class are NPUs and FPGAs
        return function.vendor in (NVIDIA, AMD)
    return (
        function.pci_class >> 16 == _DISPLAY
        and function.vendor in (NVIDIA, AMD, INTEL)
        and (function.vendor, function.device) not in _BOARD_VGA
    )


def _is_rdma(function: Function) -> bool:
    """Whether it gets an adapter once its driver loads. A ConnectX's data-direct function does not."""
    efa = function.vendor == AMAZON and function.device >> 4 == 0xEFA
    connectx = function.vendor == MELLANOX and function.pci_class >> 16 == _NETWORK
    return efa or connectx or function.pci_class >> 8 in _FABRICS


def _one_card(gpu: Function, other: Function) -> bool:
    """On a root bus a chipset packs unrelated functions into a slot, and a guest sees whole cards."""
    if other.vendor != gpu.vendor:
        return False
    return bool(gpu.ancestors) or (gpu.pci_class >> 16 == _DISPLAY and other.pci_class >> 8 in _GPU_EXTRAS)
