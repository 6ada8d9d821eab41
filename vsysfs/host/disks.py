"""Disks that the kernel puts below a managed device, as it does those of iSER and SRP below their adapter."""

import re
from collections.abc import Mapping

from vsysfs.host.inventory import Function
from vsysfs.host.pci import address_above
from vsysfs.host.tree import Tree

#: A new SCSI host comes before its disks. Its event calls for a new scan.
SUBSYSTEM = "scsi_host"
_SCSI_HOST = re.compile(r".*?/host[0-9]+(?=/)")


def disk_folders(sys: Tree, functions: Mapping[str, Function]) -> tuple[str, ...]:
    """Return the folders below managed functions that hold a disk, or a SCSI host that may get one."""
    found = set()
    for listing in (f"class/{SUBSYSTEM}", "block"):
        with sys.folder(listing) as folder:
            paths = folder.targets()
        for path in paths:
            function = functions.get(address_above(path) or "")
            if function and function.role.managed and path.startswith(f"{function.path}/"):
                below = path.removeprefix(function.path)
                scsi_host = _SCSI_HOST.match(below)
                found.add(function.path + (scsi_host[0] if scsi_host else "/" + below.split("/")[1]))
    return tuple(sorted(found))
