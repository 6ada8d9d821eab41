"""The one place that decides whether a path is hidden."""

import re
from functools import cached_property

from vsysfs.host.inventory import Role
from vsysfs.host.tree import Host, Tree
from vsysfs.view import peermem
from vsysfs.view.paths import ADDRESS, VMBUS_GUID, follow, within
from vsysfs.view.scope import Scope

#: All that NCCL reads of a function that it only wants to place in the PCI tree.
STUB_FILES = frozenset(
    {
        *("class", "vendor", "device", "subsystem_vendor", "subsystem_device", "revision", "subsystem"),
        *("max_link_speed", "max_link_width", "current_link_speed", "current_link_width"),
        *("numa_node", "local_cpus", "local_cpulist"),
    }
)

_RDMA = re.compile(r"(devices/.+?)/(infiniband\w*)(?:/([^/]+)(?:/ports/(\d+))?)?(?:/|$)")
_NUMBERED = re.compile(r"(kernel/irq|kernel/iommu_groups|bus/pci/slots)/[^/]+")
_NESTED_ROOT = re.compile(rf"devices/.+?/(?:pci[0-9a-f]+:[0-9a-f]{{2}}|{VMBUS_GUID.pattern})(?=/|$)")
_WORD = re.compile(r"[\w-]+")
_POLICY_KEY = {Role.GPU: "gpus", Role.GPU_PART: "gpus", Role.NVSWITCH: "nvswitches", Role.RDMA: "rdma"}
_RDMA_CM = "devices/virtual/misc/rdma_cm"


class Rules:
    """Lives for one request, because a container's interfaces come and go with no event that we could see."""

    def __init__(self, host: Host, scope: Scope, own: Tree | None) -> None:
        self._host = host
        self._scope = scope
        self._own = own if host.live else None
        #: Set when an answer may change before an event tells us.
        self.unannounced = False
        #: Set when a path is a software device's: see `Verdict.guard`.
        self.guard: tuple[str, int] | None = None

    def hidden(self, path: str, *, as_target: bool = False) -> str | None:
        """Why a path is hidden, or None.

        No link leads to a stub, so a link's target is judged `as_target`.
        """
        if reason := self.names_hidden(path, stubs=not as_target):
            return reason
        if path.startswith("devices/"):
            return self._hidden_device(path)
        if match := _NUMBERED.match(path):
            return self._hidden_numbered(match[1], match[0])
        if self._scope.assignment.peermem == "never" and peermem.reveals(path):
            return "peer memory is switched off" + self._scope.why("peermem", "")
        return None

    def names_hidden(self, text: str, *, stubs: bool = False) -> str | None:
        """Why an address in the text must not show, or None."""
        for address in reversed(ADDRESS.findall(text)):
            if not self._shows(address) and not (stubs and self.is_stub(text, address)):
                return self._reason(address)
        return None

    def is_stub(self, path: str, address: str) -> bool:
        folder = self._scope.stubs.get(address)
        if folder is None or not within(path, folder):
            return False
        return path == folder or path[len(folder) + 1 :] in STUB_FILES

    def _shows(self, address: str) -> bool:
        if self._scope.has(address):
            return True
        if self._own and address in self._own_functions:
            self.unannounced = True
            return True
        return False

    @cached_property
    def _own_functions(self) -> set[str]:
        assert self._own
        targets = (follow(self._own, f"class/net/{name}") for name in self._own.names("class/net"))
        return {address for target in targets for address in ADDRESS.findall(target or "")}

    def _reason(self, address: str) -> str:
        function = self._scope.inventory.functions.get(address)
        if function is None:
            return f"{address} has not been classified yet"
        if function.role not in _POLICY_KEY:
            return f"bridge {address} leads only to hidden devices"
        return f"{function.role} {address} is not assigned" + self._scope.why(_POLICY_KEY[function.role], "")

    def _hidden_device(self, path: str) -> str | None:
        if match := _RDMA.match(path):
            return self._hidden_rdma(*match.groups())
        if within(path, _RDMA_CM) and not self._scope.ports:
            return "the view has no RDMA port"
        # Hyper-V gives each device a VMBus channel and a root bus of its own, whose names hold its domain.
        if match := _NESTED_ROOT.match(path):
            below = self._scope.layout.by_root.get(match[0], ())
            if below and not any(self._shows(a) or a in self._scope.stubs for a in below):
                return "this bus leads only to hidden devices"
        return None

    def _hidden_rdma(self, parent: str, kind: str, name: str | None, port: str | None) -> str | None:
        scope = self._scope
        virtual = parent == "devices/virtual"
        if name is None or kind not in ("infiniband", "infiniband_verbs", "infiniband_mad"):
            # The folder of a class, or an upper-layer driver's device such as infiniband_srp.
            shown = f"{parent}/{kind if name is None and kind == 'infiniband_mad' else 'infiniband'}"
            if shown in scope.rdma_classes or (virtual and name is None):
                return None
            return "nothing in this folder is assigned" + scope.why("rdma", "")
        folder = f"{parent}/{kind}/{name}"
        if folder not in scope.rdma_folders:
            return f"{name} is not assigned" + scope.why("umad" if kind == "infiniband_mad" else "", "rdma")
        if virtual and self._replaced(folder):
            return f"{name} has not been classified yet"
        adapter = scope.layout.adapter_at.get(folder)
        if adapter and port and int(port) not in scope.ports[adapter.key]:
            return f"port {port} of {name} is not assigned" + scope.why("rdma", "")
        return None

    def _replaced(self, folder: str) -> bool:
        """A software device has no address, and a stranger can take its name before we hear of it."""
        if inode := self._scope.rdma_folders[folder]:
            self.guard = folder, inode
        try:
            return inode not in (0, self._host.sys.lstat(folder).st_ino)
        except OSError:
            return False

    def _hidden_numbered(self, kind: str, folder: str) -> str | None:
        """Folders with a bare number for a name, that tell of a device only by what is in them."""
        sys, scope = self._host.sys, self._scope
        if kind == "kernel/irq":
            text = " ".join(sys.text(f"{folder}/{name}") or "" for name in ("actions", "chip_name"))
            named = scope.layout.adapter_names.intersection(_WORD.findall(text)) - scope.adapter_names
            return self.names_hidden(text) or (f"{min(named)} is not assigned" if named else None)
        if kind == "kernel/iommu_groups":
            reasons = [self.names_hidden(name) for name in sys.names(f"{folder}/devices")]
            return reasons[0] if reasons and all(reasons) else None
        slot = sys.text(f"{folder}/address") or ""
        if held := scope.layout.by_slot.get(slot) or scope.layout.by_slot.get(f"{slot}:00"):
            return None if any(map(self._shows, held)) else self._reason(held[0])
        bus = ":".join(slot.split(":")[:2])
        return self.names_hidden(f"{follow(sys, f'class/pci_bus/{bus}')}") or (
            self._reason(f"{slot}.0") if sys.exists(f"bus/pci/devices/{slot}.0") else None
        )
