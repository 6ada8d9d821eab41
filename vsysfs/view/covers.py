"""Chooses the folders of /sys that the daemon serves. The kernel keeps all the rest.

A folder is served if its view can differ from the real one: something in it is hidden, is added, or can
arrive. The outermost such folders get a cover, which is a mount of the view. Within a cover, a large or busy
folder that cannot differ gets a bypass, which is a mount of the real folder. Paths are relative to /sys.
"""

import posixpath
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from vsysfs.host.inventory import Adapter, Function
from vsysfs.host.kinds import KINDS, amd
from vsysfs.view import peermem
from vsysfs.view.mentions import Mentions
from vsysfs.view.paths import VIRTUAL_NET, within
from vsysfs.view.scope import Scope

#: Each costs a mount at every start, and a line for whoever reads the mount table.
MAX_BYPASSES = 64
_CLASS_NET = "class/net"
_CLASSES = [name for kind in KINDS for name in kind.classes]
#: Where libraries look for GPUs and adapters, and what names a device with no event to tell us.
_GUARDED = (
    *("bus/pci", "class/drm", "class/accel", amd.KFD),
    *(f"{top}/{name}" for name in _CLASSES for top in ("class", "devices/virtual")),
    *("kernel/irq", "kernel/iommu_groups", "kernel/pci_switch_link", "devices/virtual/iommu"),
)
_PORT_TABLES = ("gids", "gid_attrs", "pkeys", "counters", "hw_counters")


class Setting(NamedTuple):
    """What matters of a container, besides its devices."""

    own_network: bool = False  # its sysfs is that of another network namespace than the host's
    own_dev: bool = True  # it gets no node that the host gains
    #: Its masks, and all that is mounted in its /sys.
    mount_points: Collection[str] = ()
    #: None on the live host. On a replayed one, whether the container's interfaces are all virtual.
    replayed_with_virtual_interfaces: bool | None = None


class Covers(NamedTuple):
    served: list[str]  # none lies within another
    bypasses: list[str]  # each lies within one of `served`, and none within another


def is_guarded(scope: Scope, own_dev: bool) -> bool:
    """Whether the host has a device to hide, or could gain one that the container would be able to open."""
    return scope.layout.has_devices or not own_dev


def choose_covers(scope: Scope, mentions: Mentions, setting: Setting) -> Covers:
    """Return the mounts that give a container its view. Some of the folders may not exist."""
    shown = {address: f for address, f in scope.inventory.functions.items() if address in scope.shown}
    differing = {*_peer_memory(scope), *_interfaces(scope, mentions, setting), *_rebuilt_folders(scope)}
    if is_guarded(scope, setting.own_dev):
        differing.update(
            _GUARDED, mentions.folders, _pci_folders(scope, shown), _port_folders(scope, setting)
        )
        differing.update(_device_folders(scope))
        differing.update(folder for folder, address in mentions.device_links if address not in shown)
        if not setting.own_dev and not mentions.has_rdma_classes:
            differing.add("class")  # a cover needs a folder to lie on, and the first adapter makes them
    differing.update(f for f in mentions.unreadable if not (setting.own_network and within(f, VIRTUAL_NET)))
    own_interfaces = _own_interfaces(differing, setting)
    served = _outermost(map(_area, [*differing, *own_interfaces]))

    blocked = _with_ancestors([*differing, *setting.mount_points])
    covered = tuple(f"{folder}/" for folder in served)
    functions = _function_candidates(scope, [f for f in shown.values() if f.path.startswith(covered)])
    candidates = [
        folder
        for folder in (*own_interfaces, *_polled_folders(scope), *_port_candidates(scope), *functions)
        if folder not in blocked and f"{folder}/".startswith(covered)
    ]
    outermost = set(_outermost(candidates))
    return Covers(served, sorted([folder for folder in candidates if folder in outermost][:MAX_BYPASSES]))


def _peer_memory(scope: Scope) -> tuple[str, ...]:
    if scope.assignment.peermem == "never":
        return "module", *map(posixpath.dirname, amd.PEERMEM_FOLDERS), peermem.MEMORY_PEERS
    return ("module", peermem.MEMORY_PEERS) if peermem.files(scope) else ()


def _interfaces(scope: Scope, mentions: Mentions, setting: Setting) -> Iterator[str]:
    """The folders that lose a hidden adapter's interfaces, or gain an assigned port's."""
    # Where nothing is guarded, a card that is yet to be classified shows, and so do its interfaces.
    hides_interfaces = mentions.hides_interfaces and is_guarded(scope, setting.own_dev)
    if not setting.own_network:
        if hides_interfaces or any(port.adapter.function for port in scope.inventory.ports):
            yield from (_CLASS_NET, VIRTUAL_NET)
        return
    yield from map(posixpath.dirname, scope.netdevs.values())
    if scope.netdevs:
        yield _CLASS_NET
    if setting.replayed_with_virtual_interfaces is None:
        # A volume there would show the host's interfaces.
        if hides_interfaces and not {"class", _CLASS_NET}.isdisjoint(setting.mount_points):
            yield _CLASS_NET
    else:
        yield from mentions.interface_folders - {VIRTUAL_NET}
        if not setting.replayed_with_virtual_interfaces:
            yield from (_CLASS_NET, VIRTUAL_NET)


def _own_interfaces(differing: Collection[str], setting: Setting) -> list[str]:
    """On a replayed host, the folders that must be the container's own and not the replayed ones."""
    replayed = setting.own_network and setting.replayed_with_virtual_interfaces is not None
    return [folder for folder in (_CLASS_NET, VIRTUAL_NET) if replayed and folder not in differing]


def _rebuilt_folders(scope: Scope) -> Iterator[str]:
    """With `rebuild_pci`: where functions leave and arrive, and all that may link to one of any kind."""
    if scope.rebuilt is None:
        return
    yield from ("block", "bus", "class", "dev", "devices/virtual", *scope.rebuilt.roots)
    for move in scope.rebuilt.moves:
        yield from ("/".join(move.function.path.split("/")[:2]), move.function.path)


def _pci_folders(scope: Scope, shown: Collection[str]) -> Iterator[str]:
    for function in scope.inventory.functions.values():
        if function.address not in shown:
            if not function.ancestors or function.ancestors[-1] in shown:
                yield _above_function(function)
        elif function.role.managed and (function.sriov or function.physfn):
            # VFs arrive beside their PF, and the two have links to each other.
            yield from (_above_function(function), function.path)
        if function.role.managed and function.physfn and function.physfn in shown:
            yield scope.inventory.functions[function.physfn].path  # which may be a plain card's


def _above_function(function: Function) -> str:
    """The folder that lists a function. A root bus below another device hides with its functions."""
    folder = function.path.rpartition("/")[0]
    above, _, name = folder.rpartition("/")
    return above if name.startswith("pci") and above != "devices" else folder


def _device_folders(scope: Scope) -> Iterator[str]:
    """Those in which some view changes a part of a device, although no address says so."""
    for device in scope.inventory.devices:
        for folder in (*device.folders, *device.guarded_folders):
            above = posixpath.dirname(folder)
            yield folder if above == "devices" else above  # every process reads devices/system
        # An adapter's function gains and loses parts as its drivers load.
        if device.function and (isinstance(device, Adapter) or device.borrowed_files):
            yield device.function.path


def _port_folders(scope: Scope, setting: Setting) -> Iterator[str]:
    """The kernel leaves a port's counters out of other network namespaces, and a view adds them."""
    if setting.own_network and setting.replayed_with_virtual_interfaces is None:
        yield from _ports(scope)


def _ports(scope: Scope) -> Iterator[str]:
    for key, numbers in scope.ports.items():
        adapter = scope.inventory.adapter_by_key[key]
        yield from (f"{adapter.path}/ports/{number}" for number in sorted(numbers))


def _polled_folders(scope: Scope) -> Iterator[str]:
    """libcxi waits in `poll` for files below its node's folder, and only the kernel's own wake it."""
    for device in scope.devices:
        if isinstance(device, Adapter) and device.kind != "verbs":
            yield from (node.sys_path for node in device.nodes if node.sys_path)


def _port_candidates(scope: Scope) -> Iterator[str]:
    for port in _ports(scope):
        yield from (port, *(f"{port}/{name}" for name in _PORT_TABLES))


def _function_candidates(scope: Scope, shown: Collection[Function]) -> list[str]:
    """The functions' folders: the assigned ones first, and then those with most below them."""
    below = Counter(above for function in shown for above in function.ancestors)
    return [
        f.path for f in sorted(shown, key=lambda f: (f.address not in scope.functions, -below[f.address]))
    ]


def _area(folder: str) -> str:
    """Outside the PCI tree, many small folders share one cover."""
    if not folder.startswith("devices/") or folder.startswith("devices/pci"):
        return folder
    names = folder.split("/")
    return "/".join(names[: 3 if names[1] == "virtual" else 2])


def _outermost(folders: Iterable[str]) -> list[str]:
    found: list[str] = []
    for folder in sorted(set(folders), key=lambda folder: f"{folder}/"):
        if not found or not within(folder, found[-1]):
            found.append(folder)
    return found


def _with_ancestors(paths: Iterable[str]) -> set[str]:
    found = {""}
    for path in paths:
        while path not in found:
            found.add(path)
            path = path.rpartition("/")[0]
    return found
