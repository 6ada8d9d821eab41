"""Chooses the folders of /sys that the daemon serves. The kernel answers for all the rest.

A folder is served if it lists a hidden or made-up name, or if libraries look there for a device that can
arrive later. bypasses.py gives its unchanged subfolders back to the kernel. Paths are relative to /sys.
"""

import posixpath
from collections.abc import Collection, Iterator
from typing import NamedTuple

from vsysfs.host.kinds import KINDS, amd
from vsysfs.view import peermem
from vsysfs.view.mentions import Mentions
from vsysfs.view.paths import VIRTUAL_NET, PathKind, kind_of, within
from vsysfs.view.rules import Rules
from vsysfs.view.scope import Scope
from vsysfs.view.view import View

CLASS_NET = "class/net"
_CLASSES = [name for kind in KINDS for name in kind.classes]
#: Where libraries look for GPUs and adapters.
_SEARCHED = (
    *("bus/pci/devices", "class/drm", "class/accel"),
    *(f"{top}/{name}" for name in _CLASSES for top in ("class", "devices/virtual")),
)
#: Folders that are served with all that is below them. Their subfolders name devices, can number thousands,
#: and come and go without an event.
_UNANNOUNCED = (
    *("kernel/irq", "kernel/iommu_groups", "kernel/pci_switch_link"),
    *(amd.KFD_NODES, amd.KFD_PROCESSES),
)


class Setting(NamedTuple):
    """The facts about a job, besides its view, that affect which mounts it needs."""

    own_dev: bool = True  # it has its own /dev, and so gets no node that the host gains later
    #: Its masks, and all that is mounted in its /sys.
    mount_points: Collection[str] = ()
    #: `may_be_root`: a process in it could be the host's root. `writable`: its /sys is not read-only.
    may_be_root: bool = False
    writable: bool = False


class Served(NamedTuple):
    """The folders that the daemon serves. Some may be hidden, or may not exist."""

    filtered: set[str]  # the daemon serves the listings and links in these
    whole: set[str]  # the daemon serves these and all that is below them


def is_guarded(scope: Scope, own_dev: bool) -> bool:
    """Whether the host has a device to hide, or could gain one that the container would be able to open."""
    return scope.layout.has_devices or not own_dev


def choose_served(view: View, mentions: Mentions, setting: Setting) -> Served:
    scope, sys = view.scope, view.host.sys
    served = Served(set(), set())
    _add_peer_memory(served, scope)
    _add_rebuilt(served, scope)
    if is_guarded(scope, setting.own_dev):
        served.filtered.update(_SEARCHED, mentions.empty_slots)
        served.filtered.update(map(posixpath.dirname, scope.port_stubs))
        served.whole.update(_UNANNOUNCED, scope.stubs.values(), scope.port_stubs)
        if not setting.own_dev and not sys.exists("class/infiniband_verbs"):
            # The first adapter will create folders there, too late to cover them.
            served.filtered.add("class")
        _add_hiding(served, view, mentions, setting)
    if view.netns_sysfs:
        served.filtered.update(_lacking_in_own_network(view))
        if not view.host.live:
            served.whole.update(mentions.interface_folders - {VIRTUAL_NET})
    elif any(port.adapter.function for port in scope.inventory.ports):
        served.filtered.add(CLASS_NET)
    # A replayed file must give the error that it gave when it was captured.
    unreadable = map(posixpath.dirname, sys.read_errors)
    served.filtered.update(f for f in unreadable if not (view.netns_sysfs and within(f, VIRTUAL_NET)))
    return served


def _add_peer_memory(served: Served, scope: Scope) -> None:
    is_off = scope.assignment.peermem == "never"
    if is_off or peermem.files(scope):
        served.filtered.add("module")
        served.whole.add(peermem.MEMORY_PEERS)
    if is_off:
        served.whole.update(map(posixpath.dirname, amd.PEERMEM_FOLDERS))


def _add_rebuilt(served: Served, scope: Scope) -> None:
    """Add what `rebuild_pci` changes: the made-up root buses, and the real folders that gain a name."""
    if scope.rebuilt:
        served.whole.update(scope.rebuilt.roots)
        served.filtered.update({*map(posixpath.dirname, scope.rebuilt.made_up)} - {"devices"})


def _add_hiding(served: Served, view: View, mentions: Mentions, setting: Setting) -> None:
    """Add the folders that list a name which this view hides."""
    # A container's own sysfs lacks the host's interfaces, unless it has a volume that shows them.
    has_hosts_interfaces = not view.netns_sysfs or not {"class", CLASS_NET}.isdisjoint(setting.mount_points)
    for hidden in mentions.hidden_by(Rules(view.host, view.scope, None)):
        folder, name = posixpath.split(hidden.path)
        if name == "physical_node" or folder == "devices":
            # `physical_node` marks a hidden function's own ACPI folder, so serve that whole. In devices/,
            # serve only the hidden folder itself, because every process reads devices/system.
            served.whole.add(hidden.path if folder == "devices" else folder)
        elif kind_of(folder) is not PathKind.NETWORK or not view.netns_sysfs:
            served.filtered.add(folder)
        if folder == CLASS_NET and has_hosts_interfaces:
            served.filtered.add(CLASS_NET)
        if folder == CLASS_NET and not view.netns_sysfs:
            served.filtered.add(VIRTUAL_NET)  # a hidden adapter's interface shows there once it is in use


def _lacking_in_own_network(view: View) -> Iterator[str]:
    """The folders to which a view adds what the kernel leaves out of a container's network namespace."""
    scope, own = view.scope, view.netns_sysfs
    if scope.netdevs:
        yield from (CLASS_NET, *map(posixpath.dirname, scope.netdevs.values()))
    for key, numbers in scope.shown_ports.items() if own and view.host.live else ():
        adapter = scope.inventory.adapter_by_key[key].path
        yield from (f"{adapter}/ports/{number}" for number in numbers)  # for their counters
        if own and not own.exists(adapter):  # the kernel is in RDMA's exclusive mode
            yield posixpath.dirname(adapter)
