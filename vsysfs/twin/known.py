"""The ways in which a view may differ from sysfs, besides its hidden and made-up names.

This is the whole of the table "Where a view differs from sysfs" in docs/limits.md, which gives the kernel's
reason for each. A test keeps the two alike.
"""

import posixpath
import re
import select
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from vsysfs.host.kinds.amd import KFD_NODES
from vsysfs.host.pci import ADDRESS
from vsysfs.twin.walker import Facts
from vsysfs.view.paths import NUMBERED_FOLDERS, VIRTUAL_NET

_ACCESS = ("opens to read", "opens to write", "lists")
_SLOT_POWER = re.compile(r"bus/pci/slots/[^/]+/(power|adapter)")


class Difference(NamedTuple):
    path: str  # relative to /sys
    aspect: str  # such as "mode", "order", "sendfile" or "libudev"
    plain: Any
    viewed: Any

    def __str__(self) -> str:
        return f"/sys/{self.path}: {self.aspect}: {self.plain} without a view, {self.viewed} in it"


class Walk:
    """What is known of the view as a whole. `changed` are its hidden and made-up paths, and changed links."""

    def __init__(self, viewed: Mapping[str, Facts], changed: Collection[str]) -> None:
        self._viewed = viewed
        self._changed = set(changed)
        self._filtered = set(map(posixpath.dirname, changed))
        self._has_hot_plug = any(map(_SLOT_POWER.fullmatch, viewed))

    def is_served(self, path: str) -> bool:
        return bool(self._viewed.get(path, {}).get("served"))

    def must_be_served(self, folder: str) -> bool:
        """Whether a folder lists a hidden or made-up name, or is a bus to which a card can be added."""
        names = self._viewed.get(folder, {}).get("names", ())
        is_empty_or_root = not (ADDRESS.search(folder) and any(map(ADDRESS.fullmatch, names)))
        return folder in self._filtered or (self._has_hot_plug and "pci_bus" in names and is_empty_or_root)

    def is_left_of_hidden_device(self, path: str) -> bool:
        """Whether a path is in a stub, in a hidden function's ACPI node, or in AMD's topology."""
        while path and path != KFD_NODES:
            is_stub = ADDRESS.fullmatch(posixpath.basename(path)) and not self._changed.isdisjoint(
                f"{path}/{name}" for name in ("uevent", "power", "remove")
            )
            if is_stub or f"{path}/physical_node" in self._changed:
                return True
            path = posixpath.dirname(path)
        return bool(path)


def _libudev(found: Difference, walk: Walk) -> bool:
    return found.aspect == "libudev" and walk.must_be_served(found.path)


def _poll(found: Difference, walk: Walk) -> bool:
    return found.aspect == "poll" and found.viewed == select.POLLIN


def _status(found: Difference, walk: Walk) -> bool:
    is_true_length = found.aspect == "size" and found.plain == 4096 > found.viewed
    is_in_tmpfs = found.aspect in ("order", "owner") and found.path in ("devices", "kernel", "kernel/mm")
    return found.aspect == "link count" or is_true_length or is_in_tmpfs


def _long_lists(found: Difference, walk: Walk) -> bool:
    is_module = found.path.startswith("module/") and found.aspect != "opens to write"
    return found.aspect in _ACCESS and (is_module or found.path.startswith(NUMBERED_FOLDERS))


def _remains(found: Difference, walk: Walk) -> bool:
    is_withheld = found.viewed == "EPERM"
    return (is_withheld or found.aspect in (*_ACCESS, "libudev")) and walk.is_left_of_hidden_device(
        found.path
    )


def _late_interface(found: Difference, walk: Walk) -> bool:
    is_late = found.path.startswith(f"{VIRTUAL_NET}/") and not walk.is_served(f"{VIRTUAL_NET}/lo")
    return is_late and found.aspect in (*_ACCESS, "libudev")


#: Each row's name, and whether a difference at a path that vsysfs serves belongs to it.
KNOWN: dict[str, Callable[[Difference, Walk], bool]] = {
    "libudev": _libudev,
    "Waiting for a change": _poll,
    "File status": _status,
    "Long lists": _long_lists,
    "What is left of a hidden device": _remains,
    "Made-up and new folders": _late_interface,
}


def known_as(found: Difference, walk: Walk) -> str | None:
    """Return the name of the row that allows a difference, or None if it is a fault."""
    rows = (name for name, allows in KNOWN.items() if allows(found, walk))
    return next(rows, None) if walk.is_served(found.path) else None
