"""Checks whether jobs can use the host's RDMA ports at full speed."""

import resource
from collections.abc import Iterator

from vsysfs.host.inventory import Inventory, Use
from vsysfs.host.kinds import amd
from vsysfs.host.pci import AMD, NVIDIA
from vsysfs.host.tree import Host
from vsysfs.report.doctor.finding import Finding
from vsysfs.report.usable_gids import is_roce, usable_gids


def check_rdma(host: Host, inventory: Inventory, memlock: int) -> Iterator[Finding]:
    # This comes first, because in exclusive mode a missing adapter may just be in another namespace.
    yield from _namespace_mode(host)
    if not inventory.adapters:
        remedy = "If the host has one, load its driver: modprobe mlx5_ib, or the like."
        yield Finding("note", "rdma", "No RDMA adapter shows in /sys.", remedy)
        return
    yield _verbs(inventory)
    if inventory.vpd_doubt:
        message = f"On this host {inventory.vpd_doubt}."
        yield Finding("warning", "vpd", message, "Run vsysfs as root, or name the rails in the policy.")
    yield from _gids(host, inventory)
    if inventory.gpus:
        yield _gpudirect(host, inventory)
    yield _memlock(memlock)


def _namespace_mode(host: Host) -> Iterator[Finding]:
    shared = host.sys.text("module/ib_core/parameters/netns_mode")
    if shared == "Y":
        yield Finding("ok", "netns", "RDMA is in shared mode: every network namespace has every adapter.")
    elif shared == "N":
        yield Finding(
            "note",
            "netns",
            "RDMA is in exclusive mode: a container with a network of its own can use only the adapters "
            "that were moved into it, whatever its view.",
            "Have the network plugin move them (dranet, RDMA CNI), or: rdma system set netns shared",
        )


def _verbs(inventory: Inventory) -> Finding:
    if lacking := [a.name for a in inventory.adapters if a.selectable[0].use is Use.NO_UVERBS]:
        message = f"No uverbs node for {', '.join(lacking)}: programs cannot open it."
        return Finding("warning", "rdma", message, "As root: modprobe ib_uverbs")
    return Finding("ok", "rdma", "Every adapter has a uverbs node.")


def _gids(host: Host, inventory: Inventory) -> Iterator[Finding]:
    # A VF beside its PF is waiting for a container, and gets its address there. A Gaudi needs none.
    routable = {
        port.label: any(not gid.link_local for gid in usable_gids(host, port))
        for port in inventory.ports
        if port.state == "ACTIVE"
        and not (port.adapter.vf or port.adapter.built_in or port.vport)
        and is_roce(host, port)
    }
    if lacking := [name for name, has_one in routable.items() if not has_one]:
        yield Finding(
            "warning",
            "gid",
            f"RoCE with no routable GID in this network namespace: {', '.join(lacking)}.",
            "Give the port's interface an IP address here. In a container, use the host's network, or move "
            "a VF or macvlan of the port into it.",
        )
    elif routable:
        yield Finding("ok", "gid", "Every active RoCE port has a usable GID.")


def _gpudirect(host: Host, inventory: Inventory) -> Finding:
    only_amd = all(gpu.function.vendor == AMD for gpu in inventory.gpus)
    if inventory.peermem is not None or (only_amd and any(map(host.sys.exists, amd.PEERMEM_FOLDERS))):
        return Finding("ok", "gpudirect", "A peer-memory module is loaded.")
    if all(gpu.function.vendor != NVIDIA for gpu in inventory.gpus):
        message = "No peer-memory module is loaded, and vsysfs cannot tell whether these GPUs offer dma-buf."
        return Finding("note", "gpudirect", message, "See the GPU vendor's guide to RDMA.")
    driver = host.proc.text("driver/nvidia/version") if host.proc else None
    if "Open Kernel Module" in (driver or ""):
        return Finding("ok", "gpudirect", "No peer-memory module, but NVIDIA's open driver offers dma-buf.")
    return Finding(
        "warning",
        "gpudirect",
        "Neither nvidia-peermem nor NVIDIA's open driver (for dma-buf) is loaded, so RDMA traffic of the "
        "GPUs is copied through host memory.",
        "As root: modprobe nvidia-peermem. Or install NVIDIA's open kernel modules.",
    )


def _memlock(limit: int) -> Finding:
    if limit == resource.RLIM_INFINITY:
        return Finding("ok", "memlock", "Locked memory is unlimited.")
    return Finding(
        "warning",
        "memlock",
        f"Locked memory is limited to {limit // 1024} KiB here, and registering more for RDMA fails.",
        "Set memlock to unlimited in /etc/security/limits.conf, LimitMEMLOCK=infinity in the unit of the "
        "engine or batch daemon, or --ulimit memlock=-1 on a container.",
    )
