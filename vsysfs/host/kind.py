"""What vsysfs must know of one kind of device. Each module of `kinds` has one subclass."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vsysfs.host.inventory import Adapter, Device, Function, Role
from vsysfs.host.tree import Host, Tree


@dataclass(frozen=True)
class PciScan:
    """What a scan has found on the PCI bus. `Kind.find` looks for its devices in this."""

    host: Host
    functions: Mapping[str, Function]  # all of them, by address, in PCI order
    claimed: Sequence[Function]  # those that are this kind's
    members: Sequence[str]  # the device folders that this kind's `classes` link to


class Provider(NamedTuple):
    """The part of libfabric that drives an adapter. NCCL and RCCL use it through their OFI plugin."""

    name: str
    variable: str  # lists the adapters that it may use


class Kind:
    """One kind of device. A subclass sets the attributes and overrides the methods that it needs.

    Attributes:
        name: Saved with each view, to tell which kinds were managed when it was made. Never change it.
        role: The role of its PCI functions, or None if it has none.
        classes: Folders of /sys/class that hold only this kind's devices. A function with a device in one is
            the kind's, whatever its ids. A kind that `claims` by ids needs none.
        subsystems: Further subsystems whose events call for a new scan.
        change_counters: Files of /sys that count changes that come with no event.
        sys_files, proc_files, dev_folders, dev_names: What a capture must save for `find` to work on it.
            They are regular expressions for files of /sys, globs for files of /proc, folders of /dev, and
            regular expressions for the nodes in /dev itself.
    """

    name = ""
    role: Role | None = None
    classes: tuple[str, ...] = ()
    subsystems: tuple[str, ...] = ()
    change_counters: tuple[str, ...] = ()
    sys_files: tuple[str, ...] = ()
    proc_files: tuple[str, ...] = ()
    dev_folders: tuple[str, ...] = ()
    dev_names: tuple[str, ...] = ()

    def claims(self, function: Function) -> bool:
        """Whether a function is of this kind by its ids, even while no driver is bound to it."""
        return False

    def claims_if_classified(self, function: Function) -> bool:
        """Whether a function is of this kind once a policy's `classify` names it as a GPU."""
        return False

    def find(self, scan: PciScan) -> Iterable[Device]:
        """Return the devices of this kind. Leave out any that is missing, or goes away meanwhile."""
        return ()

    def complete(self, sys: Tree, devices: Sequence[Device]) -> Sequence[Device]:
        """Return the devices of all kinds, with whatever this kind adds to those that another has found."""
        return devices

    def state_without_events(self, host: Host) -> str:
        """Return, as text, any state that changes with no event or counter. A change starts a new scan."""
        return ""

    def with_link_states(self, sys: Tree, adapter: Adapter) -> Adapter:
        """Return an adapter of this kind with each port's current state and rate. This may block."""
        raise NotImplementedError

    def provider(self, adapter: Adapter) -> Provider | None:
        """Return the libfabric provider through which jobs use an adapter, or None if they use none."""
        return None
