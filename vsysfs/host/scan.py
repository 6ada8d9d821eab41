"""Reads a host's inventory. Live and replayed hosts take the same path, and neither needs udev."""

from vsysfs.host import gpus, pci, rdma
from vsysfs.host.inventory import Inventory
from vsysfs.host.nodes import IMEX_FOLDER, char_majors, node_at
from vsysfs.host.tree import Host


def scan(
    host: Host, extra_gpus: frozenset[tuple[int, int]] = frozenset(), *, link_states: bool = True
) -> Inventory:
    """`extra_gpus` holds further (vendor, device) pairs that count as GPUs.

    Whatever is missing, or goes away during the scan, is left out. Without `link_states` no port has a state
    or a rate, and a card that hangs does not hold the scan up.
    """
    sys = host.sys
    members = rdma.class_members(sys)
    found = pci.find_functions(host, members)
    adapters = rdma.find_adapters(sys, members, found)
    if link_states:
        adapters = tuple(rdma.with_link_states(sys, adapter) for adapter in adapters)
    driven = frozenset(host.proc.names(gpus.PROC_GPUS) if host.proc else ())
    functions, parts = pci.classify(found, extra_gpus, driven, {adapter.address for adapter in adapters})
    slots = {name: sys.text(f"bus/pci/slots/{name}/address") for name in sys.names("bus/pci/slots")}
    rdma_cm = sys.follow("class/misc/rdma_cm") or "devices/virtual/misc/rdma_cm"
    return Inventory(
        functions=functions,
        gpus=gpus.find_gpus(host, functions, parts),
        nvswitches=gpus.find_nvswitches(host, functions),
        adapters=adapters,
        rdma_cm=node_at(sys, rdma_cm, "infiniband/rdma_cm"),
        imex_channels=gpus.find_imex_channels(host),
        imex_major=char_majors(host.proc).get(IMEX_FOLDER),
        control_nodes=gpus.find_control_nodes(host),
        peermem=gpus.find_peermem(sys),
        slots={name: address for name, address in slots.items() if address},
    )
