"""A PCI function's `config` header, for when there is no device to read it from."""

import struct

from vsysfs.host.privilege import CONFIG_BYTES


def config_header(
    ids: tuple[int, int],
    subsystem_ids: tuple[int, int],
    pci_class: int,
    revision: int,
    buses: tuple[int, int, int] | None,
    multifunction: bool,
) -> bytes:
    """Return a header with the fields from which lspci and hwloc build their trees.

    A bridge has `buses`: its own, its secondary and its subordinate. The header declares no capabilities, so
    no reader looks past it.
    """
    header = bytearray(CONFIG_BYTES)
    kind = bool(buses) | multifunction << 7
    struct.pack_into("<HHHHIxxB", header, 0, *ids, 0x0006, 0, pci_class << 8 | revision, kind)
    if buses:
        struct.pack_into("BBB", header, 0x18, *buses)
    else:
        struct.pack_into("<HH", header, 0x2C, *subsystem_ids)
    return bytes(header)
