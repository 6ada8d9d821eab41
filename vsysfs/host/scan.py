"""Reads a host's inventory. Live and replayed hosts go through the same code, and neither needs udev."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from vsysfs.host import pci
from vsysfs.host.disks import disk_folders
from vsysfs.host.inventory import Adapter, Device, Function, Gpu, Inventory, Role
from vsysfs.host.kind import Kind, PciScan
from vsysfs.host.kinds import DRM_GPUS, KIND_NAMED, KINDS, NVIDIA_GPUS, connectx, nvidia
from vsysfs.host.nodes import IMEX_FOLDER, char_majors
from vsysfs.host.tree import Host


def scan(
    host: Host,
    extra_gpus: frozenset[tuple[int, int]] = frozenset(),
    *,
    link_states: bool = True,
    wait_for_vpd: bool = True,
) -> Inventory:
    """Find a host's PCI functions and managed devices. Whatever goes away during the scan is left out.

    `extra_gpus` holds further (vendor, device) pairs that count as GPUs.

    A card that hangs can block the scan. Without `link_states`, no port gets a state or a rate, and the scan
    waits only for the card's VPD, once and until a deadline. Without `wait_for_vpd` it does not wait for that
    either, and `host.vpd.has_late_facts` tells whether to scan again.
    """
    sys = host.sys
    change_counts = read_change_counters(host)
    members: dict[Kind, list[str]] = {kind: [] for kind in KINDS}
    for kind in KINDS:
        for name in kind.classes:
            with sys.folder(f"class/{name}") as folder:
                members[kind] += folder.targets()
    classes = frozenset(name for kind in KINDS for name in kind.classes)
    found = pci.find_functions(host, [path for paths in members.values() for path in paths], classes)
    owners = _owners(found, members, extra_gpus, host.proc.names(nvidia.PROC_GPUS) if host.proc else ())
    functions, parts = pci.classify(
        found, {address: kind.role for address, kind in owners.items() if kind.role}
    )

    devices: Sequence[Device] = []
    for kind in KINDS:
        claimed = [function for address, function in functions.items() if owners.get(address) is kind]
        devices = [*devices, *kind.find(PciScan(host, functions, claimed, members[kind]))]
    for kind in KINDS:
        devices = kind.complete(sys, devices)
    gpus = [device for device in devices if isinstance(device, Gpu) and not _is_stub(host, device)]
    gpus.sort(key=lambda gpu: (gpu.function.physfn is not None, pci.pci_order(gpu.address)))
    numbered = [
        dataclasses.replace(gpu, index=index, parts=(*gpu.parts, *parts.get(gpu.address, ())))
        for index, gpu in enumerate(gpus)
    ]
    others = [
        with_link_states(host, device) if link_states and isinstance(device, Adapter) else device
        for device in devices
        if not isinstance(device, Gpu)
    ]
    slots = {name: sys.text(f"bus/pci/slots/{name}/address") for name in sys.names("bus/pci/slots")}
    inventory = Inventory(
        functions=functions,
        devices=(*numbered, *others),
        imex_major=char_majors(host.proc).get(IMEX_FOLDER),
        peermem=nvidia.peermem_version(sys),
        slots={name: address for name, address in slots.items() if address},
        kinds={address: kind.name for address, kind in owners.items()},
        disk_folders=disk_folders(sys, functions),
        change_counts=change_counts,
    )
    return connectx.with_vpd(host, inventory, wait=wait_for_vpd)


def with_link_states(host: Host, adapter: Adapter) -> Adapter:
    """Return an adapter with each port's state and rate as they are now. This may block."""
    return KIND_NAMED[adapter.kind].with_link_states(host.sys, adapter)


def read_change_counters(host: Host) -> dict[str, str]:
    """Return what `Inventory.change_counts` would hold now. If that differs, a new scan is due."""
    counts = {path: text for kind in KINDS for path in kind.change_counters if (text := host.sys.text(path))}
    return counts | {kind.name: state for kind in KINDS if (state := kind.state_without_events(host))}


def _is_stub(host: Host, gpu: Gpu) -> bool:
    """Whether the host is a view that lists this GPU only for aws-ofi-nccl to count."""
    return not gpu.nodes and not host.sys.exists(f"{gpu.function.path}/driver") and host.is_view


def _owners(
    functions: Mapping[str, Function],
    members: Mapping[Kind, list[str]],
    extra_gpus: Collection[tuple[int, int]],
    held_by_nvidia: Collection[str],
) -> dict[str, Kind]:
    """The kind of each managed function, by address. A VF that no kind claims is of its PF's kind."""
    with_members = {kind: set(map(pci.address_above, paths)) for kind, paths in members.items()}
    owners: dict[str, Kind] = {}
    for address, function in functions.items():
        claimants = (
            kind
            for kind in KINDS
            if kind.claims(function) or address in with_members[kind] or function.classes & {*kind.classes}
        )
        owner = NVIDIA_GPUS if address in held_by_nvidia else next(claimants, None)
        if (function.vendor, function.device) in extra_gpus and not (owner and owner.role is Role.GPU):
            owner = next((kind for kind in KINDS if kind.claims_if_classified(function)), DRM_GPUS)
        if owner := owner or owners.get(function.physfn or ""):
            owners[address] = owner
    return owners
