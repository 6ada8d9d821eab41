"""Prints what NCCL would learn from /sys about the GPUs and adapters named in the arguments.

The steps are those of `ncclTopoGetXmlFromSys` and `ncclIbGetPciPath` in NCCL 2.30.
"""

import json
import os
import re
import sys

FILES = ("class", "vendor", "device", "subsystem_vendor", "subsystem_device", "numa_node")
LINK_FILES = ("max_link_speed", "max_link_width", "../max_link_speed", "../max_link_width")
PEERMEM = ("kernel/mm/memory_peers/nv_mem/version", "module/nvidia_peermem/version")


def read(path):
    try:
        with open(path) as file:
            return file.read()
    except OSError as error:
        return error.strerror


def chain(address):
    """A function, and each switch above it."""
    path = os.path.realpath(f"/sys/class/pci_bus/{address[:7]}/../../{address}", strict=True)
    while re.fullmatch(r"\w{4}:\w\w:\w\w\.\d", os.path.basename(path)):
        found = {name: read(f"{path}/{name}") for name in FILES + LINK_FILES}
        cpus = read(f"/sys/devices/system/node/node{found['numa_node'].strip()}/cpumap")
        yield {"path": path, "cpus": cpus, **found}
        path = os.path.dirname(os.path.dirname(path))


def adapter(name):
    real = os.path.realpath(f"/sys/class/infiniband/{name}/device", strict=True)
    merged = real[:-4] + "00.0"  # ports and VFs of one card count as its first function
    return {
        "real": real,
        "subsystem": os.path.realpath(f"{merged}/subsystem", strict=True),
        "chain": list(chain(os.path.basename(merged))),
        "gid_types": [read(f"/sys/class/infiniband/{name}/ports/1/gid_attrs/types/{i}") for i in range(8)],
    }


devices = {name: adapter(name) if name.startswith("mlx") else list(chain(name)) for name in sys.argv[1:]}
print(json.dumps({"devices": devices, "peermem": [os.access(f"/sys/{path}", os.F_OK) for path in PEERMEM]}))
