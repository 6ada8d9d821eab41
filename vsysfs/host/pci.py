"""PCI functions: where they are, and what each is to vsysfs."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from vsysfs.host.inventory import Function, Role
from vsysfs.host.tree import Host, Tree

ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
ROOT_BUS = re.compile(r"pci[0-9a-f]{4,8}:[0-9a-f]{2}")
NVIDIA, AMD, INTEL, MELLANOX, AMAZON = 0x10DE, 0x1002, 0x8086, 0x15B3, 0x1D0F

_NETWORK, _DISPLAY, _ACCELERATOR = 0x02, 0x03, 0x12
_BRIDGES = (0x0604, 0x0609)
_FABRICS = (0x0207, 0x0208, 0x0C06)  # InfiniBand, Omni-Path, and InfiniBand as older cards declare it
_GPU_EXTRAS = (0x0403, 0x0C03, 0x0C80)  # audio, USB and its Type-C controller
_BOARD_VGA = ((AMD, 0x4752), (AMD, 0x515E))  # Rage XL and ES1000: the consoles of older servers
_RDMA_FOLDERS = frozenset({"infiniband", "infiniband_verbs", "infiniband_mad"})


@dataclass(frozen=True, slots=True)
class Found:
    """A function, and the names in its folder."""

    function: Function
    names: frozenset[str]


def pci_order(address: str) -> tuple[int, str]:
    """A key for sorting: a domain may have more than four digits."""
    return len(address), address


def address_above(path: str) -> str | None:
    """The nearest PCI function in a path."""
    return next((name for name in reversed(path.split("/")) if ADDRESS.fullmatch(name)), None)


def find_functions(host: Host, device_paths: Iterable[str]) -> dict[str, Found]:
    """The functions on the bus or above `device_paths`, in PCI order, with no role yet."""
    sys = host.sys
    listed = [sys.follow(f"bus/pci/devices/{name}") for name in sys.names("bus/pci/devices")]
    paths: dict[str, str] = {}
    for path in filter(None, [*listed, *device_paths]):
        while path and paths.get(name := path.rpartition("/")[2]) != path:
            if ADDRESS.fullmatch(name):
                paths.setdefault(name, path)
            path = path.rpartition("/")[0]

    found = {}
    for address in sorted(paths, key=pci_order):
        if one := _read_function(host, address, paths[address]):
            found[address] = one
    # What was below a function that went away during the scan is gone too.
    found = {a: one for a, one in found.items() if all(above in found for above in one.function.ancestors)}
    _join_vfs(sys, found)
    return found


def _read_function(host: Host, address: str, path: str) -> Found | None:
    names = frozenset(host.sys.names(path))
    vendor, device, pci_class = (host.sys.number(f"{path}/{n}", 16) for n in ("vendor", "device", "class"))
    # A capture may lack these. A live function lacks them only on its way out, and must not pass as OTHER.
    if host.live and None in (vendor, device, pci_class):
        return None
    numa = host.sys.number(f"{path}/numa_node")
    above = path.split("/")[:-1]
    # The outermost one: behind VMD there is a second root bus, below an ordinary function.
    depth = next((i for i, name in enumerate(above) if ROOT_BUS.fullmatch(name)), None)
    function = Function(
        address,
        path,
        Role.OTHER,
        pci_class or 0,
        vendor or 0,
        device or 0,
        numa if numa is not None and numa >= 0 else None,
        ancestors=tuple(name for name in above if ADDRESS.fullmatch(name)),
        root=f"devices/pci{address[:-5]}" if depth is None else "/".join(above[: depth + 1]),
        sriov="sriov_totalvfs" in names or "virtfn0" in names,
    )
    return Found(function, names)


def _linked_name(sys: Tree, path: str) -> str:
    try:
        return sys.readlink(path).rstrip("/").rpartition("/")[2]
    except OSError:
        return ""


def _join_vfs(sys: Tree, found: dict[str, Found]) -> None:
    ranks = {}
    for address, one in found.items():
        for name in one.names if one.function.sriov else ():
            if match := re.fullmatch(r"virtfn([0-9]+)", name):
                ranks[_linked_name(sys, f"{one.function.path}/{name}")] = address, int(match[1])
    for address, one in found.items():
        physfn, rank = ranks.get(address, (None, None))
        if physfn is None and "physfn" in one.names:
            physfn = _linked_name(sys, f"{one.function.path}/physfn")
        if physfn in found:
            found[address] = Found(dataclasses.replace(one.function, physfn=physfn, vf_rank=rank), one.names)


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
    return {a: dataclasses.replace(one.function, role=roles[a]) for a, one in found.items()}, parts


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
