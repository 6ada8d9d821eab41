"""Step two of a view: whether a path shows. No other module hides anything."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from vsysfs.host.inventory import Device, Role
from vsysfs.host.kinds.amd import KFD_PROCESSES, gpu_ids_told_by
from vsysfs.host.pci import ADDRESS, ROOT_BUS
from vsysfs.host.tree import Host, Tree
from vsysfs.view import peermem
from vsysfs.view.origins import Origin
from vsysfs.view.paths import NUMBERED_FOLDERS, VMBUS_GUID, follow, within
from vsysfs.view.scope import Scope
from vsysfs.view.stubs import LISTED_STUB_FILES, STUB_FILES, is_port_stub
from vsysfs.view.verdict import State, Verdict

BELOW_MASK = Verdict(State.HIDDEN, "it is below a mask or a mount point")
BELOW_REFUSED = Verdict(
    State.HIDDEN, "only root may open its folder, and vsysfs serves only what every user may read"
)
#: A view shows these as empty folders. Other filesystems are mounted there, which are not sysfs, and of which
#: debugfs names every device.
MOUNT_POINTS = (
    *("fs/cgroup", "fs/bpf", "fs/pstore", "fs/resctrl", "fs/selinux", "fs/fuse/connections"),
    *("kernel/debug", "kernel/tracing", "kernel/security", "kernel/config", "firmware/efi/efivars"),
)

_RDMA = re.compile(r"(devices/.+?)/(infiniband\w*)(?:/([^/]+)(?:/ports/(\d+))?)?(?:/|$)")
_NESTED_ROOT = re.compile(rf"devices/.+?/(?:{ROOT_BUS.pattern}|{VMBUS_GUID.pattern})(?=/|$)")
_WORD = re.compile(r"[\w-]+")
_POLICY_KEY = {
    Role.GPU: "gpus",
    Role.GPU_PART: "gpus",
    Role.NVSWITCH: "nvswitches",
    Role.RDMA: "rdma",
    Role.RDMA_PART: "rdma",
}
_NO_INTERFACE = "bonding_masters"  # the one plain file in class/net
_RDMA_CM = "devices/virtual/misc/rdma_cm"


@dataclass(frozen=True)
class Rules:
    """Decides what one view hides. Each `hide_` method returns a verdict if it hides, and None otherwise.

    Make a new instance for each request. It caches interfaces and their addresses, which change without any
    event that we could see.
    """

    host: Host
    scope: Scope
    netns_sysfs: Tree | None
    #: PCI functions that show although they are not in the scope.
    extra_functions: frozenset[str] = frozenset()
    #: Devices' own folders, such as a sub-function's, that show although they are not in the scope.
    extra_folders: frozenset[str] = frozenset()

    @cached_property
    def with_netns_functions(self) -> "Rules | None":
        """Rules that also show the functions of the container's interfaces; None if that would add none."""
        tree = self.netns_sysfs
        if tree is None or not self.host.live:
            return None
        interfaces = [follow(tree, f"class/net/{name}") or "" for name in tree.names("class/net")]
        extra = frozenset(a for a in ADDRESS.findall(" ".join(interfaces)) if a not in self.scope.shown)
        folders = frozenset(filter(None, map(self.scope.hidden_folder_of, interfaces)))
        return replace(self, extra_functions=extra, extra_folders=folders) if extra or folders else None

    def hide_path(self, origin: Origin) -> Verdict | None:
        reason = self._hidden(origin, stubs=True)
        if not reason and not self._interface_shows(origin):
            reason = "the interface is neither the view's own nor an assigned port's"
        if not reason and self.scope.rebuilt and not origin.rebuilt:
            reason = self.scope.rebuilt.why_gone(origin.path)
        return Verdict(State.HIDDEN, reason) if reason else None

    def hidden_by_name(self, folder: str, names: set[str]) -> set[str]:
        """Return the names to leave out of a folder's listing that can be told from the name alone.

        These are the unlisted stubs, and some of the names that the other methods would hide. Most of a
        listing can be hidden, and working out a verdict for each such name would be slow.
        """
        scope = self.scope
        if folder == "class/infiniband":
            return (names & scope.layout.adapter_names) - scope.adapter_names
        if scope.port_stubs and folder.endswith("/ports"):
            real = scope.rebuilt.old_path(folder) if scope.rebuilt else folder
            return {name for name in names if f"{real}/{name}" in scope.port_stubs}
        if scope.rebuilt:  # `rebuild_pci` changes addresses, so a name alone tells nothing
            return set()
        if folder == "class/net" and self.netns_sysfs:
            return names - scope.netdevs.keys() - {*self.netns_sysfs.names(folder), _NO_INTERFACE}
        hidden = (names & scope.inventory.functions.keys()) - scope.shown - scope.stubs.keys()
        wider = self.with_netns_functions if hidden else None
        return hidden - wider.extra_functions if wider else hidden

    def hide_made_up(self, functions: Iterable[str], what: str) -> Verdict | None:
        """Hide a made-up part of a rebuilt PCI tree if none of the functions that need it shows."""
        if any(self._shows(address) or address in self.scope.stubs for address in functions):
            return None
        return Verdict(State.HIDDEN, f"it leads only to hidden devices; {what}")

    def hide_link(self, link: Origin, target: Origin) -> Verdict | None:
        """Hide a link if its target is hidden. A link to a stub shows only in bus/pci/devices."""
        if link.interface and link.moved and posixpath.basename(link.path) == "device":
            return Verdict(State.HIDDEN, "the interface shows as a virtual one")
        if target.interface and not self._interface_shows(target):
            name = posixpath.basename(target.interface)
            return Verdict(State.HIDDEN, f"it leads to the hidden interface {name}")
        reason = self._hidden(target, stubs=self._lists_stub(link.path))
        if not reason and self.scope.rebuilt and not target.rebuilt:
            reason = self.scope.rebuilt.why_gone(target.path)
        # A link that dangles in a capture stays as it is, unless it gives a hidden address away.
        if reason and (
            self.host.live or target.tree.exists(target.real) or self._hidden_address(target.real)
        ):
            return Verdict(State.HIDDEN, f"it leads to a hidden path: {reason}")
        return None

    def withhold_value(self, origin: Origin) -> str | None:
        """Return why reads of a file that shows must fail with EPERM, or None if they may succeed.

        The kernel gives that error to a reader that may not use the file's device.
        """
        if folder := next(filter(origin.real.startswith, self.scope.guarded_folders), None):
            return self._lacks(self.scope.layout.guarded_owners[folder.removesuffix("/")])
        return None

    def hide_node(self, path: str) -> Verdict | None:
        """Hide a path such as "dev/infiniband/umad0" if it is one of the host's unassigned RDMA nodes."""
        inventory = self.scope.inventory
        verbs = [inventory.rdma_cm, *(adapter.uverbs for adapter in inventory.adapters)]
        mad = [n for adapter in inventory.adapters for port in adapter.ports for n in (port.umad, port.issm)]
        for key, nodes in (("rdma", verbs), ("umad", mad)):
            if any(node and f"dev/{node.path}" == path for node in nodes):
                name = posixpath.basename(path)
                return Verdict(State.HIDDEN, f"{name} is not assigned{self.scope.why_not(name, key)}")
        return None

    def _interface_shows(self, origin: Origin) -> bool:
        """Whether the interface that a path is part of shows at that place. True if there is none."""
        folder = origin.interface
        if folder is None or origin.tree is self.netns_sysfs:
            return True
        name = posixpath.basename(folder)
        if self.netns_sysfs:
            return self.scope.netdevs.get(name) == folder and not self.netns_sysfs.exists(f"class/net/{name}")
        port = self.scope.layout.port_of.get(folder)
        on_hidden_port = port is not None and port[1] not in self.scope.ports.get(port[0], ())
        if not on_hidden_port and not self._hidden(Origin(folder, origin.tree, folder), stubs=True):
            return not origin.moved
        # An interface that is in use shows as a virtual one even if its adapter is hidden. Sockets need it.
        return origin.moved and (name in self._addressed or origin.tree.exists(f"{folder}/master"))

    @cached_property
    def _addressed(self) -> frozenset[str]:
        return self.host.addressed()

    def _hidden(self, origin: Origin, *, stubs: bool) -> str | None:
        """Return why a path is hidden, or None.

        An interface is judged by where it shows, so one that shows as virtual is not hidden with its device.
        """
        path = origin.path if origin.interface else origin.real
        if any(
            within(path, disk) or (stubs and within(disk, path)) for disk in self.scope.inventory.disk_folders
        ):
            return None
        if reason := self._hidden_address(path, stubs=stubs):
            return reason
        if (folder := self.scope.hidden_folder_of(path)) and folder not in self.extra_folders:
            return self._lacks(self.scope.layout.folder_owners[folder])
        if path.startswith(f"{KFD_PROCESSES}/"):
            return self._hidden_gpu_process(path)
        if path.startswith("devices/"):
            return self._hidden_device(path)
        if path.startswith(NUMBERED_FOLDERS):
            return self._hidden_numbered(path)
        if self.scope.assignment.peermem == "never" and peermem.reveals(path):
            return "peer memory is switched off" + self.scope.why("peermem", "")
        return None

    def _lacks(self, owner: Device) -> str:
        """Return the reason for hiding something that belongs to an unassigned device."""
        in_part = owner.group == "gpus" and owner.key in self.scope.assignment.gpus
        what = f"a partition of {owner.key} that" if in_part else f"{owner.key}, which"
        return f"it belongs to {what} is not assigned" + self.scope.why_not(owner.key, owner.group)

    def _hidden_gpu_process(self, path: str) -> str | None:
        held = {partition.gpu_id for gpu in self.scope.gpus for partition in gpu.partitions}
        if held.isdisjoint(gpu_ids_told_by(self.host.sys, path)):
            return "it tells of no GPU that is assigned" + self.scope.why("gpus", "")
        return None

    def _hidden_address(self, text: str, *, stubs: bool = False) -> str | None:
        """Why a PCI address in the text must not show, or None."""
        addresses = ADDRESS.findall(text)
        if self.scope.shown.issuperset(addresses):
            return None
        for address in reversed(addresses):
            if not self._shows(address) and not (stubs and self._is_stub(text, address)):
                return self._reason(address)
        return None

    def _is_stub(self, path: str, address: str) -> bool:
        folder = self.scope.stubs.get(address)
        if folder is None:
            return False
        files = LISTED_STUB_FILES if address in self.scope.listed_stubs else STUB_FILES
        return path == folder or path.removeprefix(f"{folder}/") in files or self._lists_stub(path)

    def _lists_stub(self, path: str) -> bool:
        return path.removeprefix("bus/pci/devices/") in self.scope.listed_stubs

    def _shows(self, address: str) -> bool:
        return address in self.scope.shown or address in self.extra_functions

    def _reason(self, address: str) -> str:
        function = self.scope.inventory.functions.get(address)
        if function is None:
            return f"{address} has not been classified yet"
        if function.role not in _POLICY_KEY:
            return f"bridge {address} leads only to hidden devices"
        return f"{function.role} {address} is not assigned" + self.scope.why_not(
            address, _POLICY_KEY[function.role]
        )

    def _hidden_device(self, path: str) -> str | None:
        if "/infiniband" in path and (match := _RDMA.match(path)):
            return None if is_port_stub(path, self.scope.port_stubs) else self._hidden_rdma(*match.groups())
        if within(path, _RDMA_CM) and not self.scope.nodes:
            return "the view has no RDMA port that verbs can use"
        # Hyper-V gives each device a VMBus channel and a root bus of its own, whose names hold its domain.
        if self.scope.layout.has_nested_roots and (match := _NESTED_ROOT.match(path)):
            below = self.scope.layout.by_root.get(match[0], ())
            if below and not any(self._shows(a) or a in self.scope.stubs for a in below):
                return "this bus leads only to hidden devices"
        return None

    def _hidden_rdma(self, parent: str, kind: str, name: str | None, port: str | None) -> str | None:
        scope = self.scope
        virtual = parent == "devices/virtual"
        if name is None or kind not in ("infiniband", "infiniband_verbs", "infiniband_mad"):
            # This is the folder of a class, or an upper-layer driver's device such as infiniband_srp. It
            # stays even if it is left empty, so that the adapter's function can still be bypassed.
            if f"{parent}/infiniband" in scope.rdma_classes or (virtual and name is None):
                return None
            return "nothing in this folder is assigned" + scope.why("rdma", "")
        folder = f"{parent}/{kind}/{name}"
        if folder not in scope.rdma_folders:
            return f"{name} is not assigned" + scope.why_not(
                name, "umad" if kind == "infiniband_mad" else "rdma"
            )
        if virtual and self._replaced(folder):
            return f"{name} has not been classified yet"
        adapter = scope.layout.adapter_at.get(folder)
        if adapter and port and int(port) not in scope.shown_ports[adapter.key]:
            return f"port {port} of {name} is not assigned" + scope.why_not(f"{adapter.key}:{port}", "rdma")
        return None

    def _replaced(self, folder: str) -> bool:
        """Whether another software device has taken this one's name since the scan.

        Such a device has no PCI address, so only its folder's inode number tells the two apart.
        """
        try:
            return self.scope.rdma_folders[folder] not in (0, self.host.sys.lstat(folder).st_ino)
        except OSError:
            return False

    def _hidden_numbered(self, path: str) -> str | None:
        """Return why an interrupt, an IOMMU group or a slot is hidden, or None."""
        sys, scope = self.host.sys, self.scope
        kind = next(filter(path.startswith, NUMBERED_FOLDERS))
        folder = kind + path.removeprefix(kind).partition("/")[0]
        if kind == "kernel/irq/":
            text = " ".join(sys.text(f"{folder}/{name}") or "" for name in ("actions", "chip_name"))
            named = scope.layout.adapter_names.intersection(_WORD.findall(text)) - scope.adapter_names
            return self._hidden_address(text) or (f"{min(named)} is not assigned" if named else None)
        if kind == "kernel/iommu_groups/":
            reasons = [self._hidden_address(name) for name in sys.names(f"{folder}/devices")]
            return reasons[0] if reasons and all(reasons) else None
        slot = sys.text(f"{folder}/address") or ""
        if held := scope.layout.by_slot.get(slot) or scope.layout.by_slot.get(f"{slot}:00"):
            return None if any(map(self._shows, held)) else self._reason(held[0])
        bus = ":".join(slot.split(":")[:2])
        return self._hidden_address(f"{follow(sys, f'class/pci_bus/{bus}')}") or (
            self._reason(f"{slot}.0") if sys.exists(f"bus/pci/devices/{slot}.0") else None
        )
