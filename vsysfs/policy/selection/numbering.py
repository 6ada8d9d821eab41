"""Which GPUs a library or a batch system numbers. A policy's index counts every GPU, but theirs may not."""

from collections.abc import Sequence
from math import inf

from vsysfs.host.inventory import Gpu, Inventory, Partition
from vsysfs.host.kinds.drm import is_integrated
from vsysfs.host.pci import NVIDIA, pci_order
from vsysfs.policy.selection.access import MayOpen, may_open, usable_partitions

_VGA_CLASS = 0x0300


def counted_gpus(inventory: Inventory, vendor: int | None = None) -> list[Gpu]:
    """The GPUs that a vendor's library numbers, in its order: mostly by PCI address.

    ROCm goes by KFD's order, and Intel's libraries put integrated graphics last. With no vendor, or one of
    which the host has no GPU, they are the GPUs that a batch system hands out: graphics that only drive a
    screen beside them are left out.
    """
    working = [gpu for gpu in inventory.gpus if gpu.computes]
    working.sort(key=lambda gpu: (is_integrated(gpu.function), pci_order(gpu.address)))
    working.sort(
        key=lambda gpu: min((part.rank for part in gpu.partitions if part.rank is not None), default=inf)
    )
    if of_vendor := [gpu for gpu in working if gpu.function.vendor == vendor]:
        return of_vendor

    def rank(gpu: Gpu) -> int:
        function = gpu.function
        if is_integrated(function):
            return 0
        return 1 if function.vendor != NVIDIA and function.pci_class >> 8 == _VGA_CLASS else 2

    best = max(map(rank, working), default=0)
    return [gpu for gpu in working if rank(gpu) == best]


def counted_partitions(gpus: Sequence[Gpu], opens: MayOpen = may_open) -> list[tuple[Gpu, Partition | None]]:
    """Return what a library in this process numbers on these GPUs. ROCm numbers each partition."""
    parts = [(gpu, part) for gpu in gpus for part in usable_partitions(gpu, opens) if part.rank is not None]
    parts.sort(key=lambda pair: pair[1].rank or 0)
    return [*parts] or [(gpu, None) for gpu in gpus]
