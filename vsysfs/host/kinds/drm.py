"""GPUs that have only the kernel's own nodes: Intel's, and those that a policy's `classify` adds."""

import os
import re
from collections.abc import Iterator

from vsysfs.host.inventory import Function, Gpu, Node, Role
from vsysfs.host.kind import Kind, PciScan
from vsysfs.host.nodes import node_at
from vsysfs.host.pci import DISPLAY_CLASS, INTEL
from vsysfs.host.tree import Tree

_NODE = re.compile(r"(card|renderD|accel)[0-9]+")
_TILE = re.compile(r"(tile|gt)[0-9]+")
#: A GPU that is bound to one of these is counted by no compute library.
_IDLE_DRIVERS = ("vfio-pci", "nvgrace_gpu_vfio_pci", "pci-stub", "pciback", "nouveau", "uio_pci_generic")


class DrmGpus(Kind):
    name = "drm"
    role = Role.GPU
    dev_folders = ("accel", "dri")

    def claims(self, function: Function) -> bool:
        """Claim Intel's display devices. Those of its accelerator class are NPUs and FPGAs, not GPUs."""
        return function.vendor == INTEL and function.pci_class >> 16 == DISPLAY_CLASS

    def find(self, scan: PciScan) -> Iterator[Gpu]:
        sys = scan.host.sys
        for function in scan.claimed:
            yield Gpu(
                key=function.address,
                function=function,
                nodes=tuple(drm_nodes(sys, function.path)),
                computes=not is_idle(sys, function),
                tiles=_tiles(sys, function),
            )


def _tiles(sys: Tree, function: Function) -> int:
    """Count a GPU's tiles. The xe driver has a folder for each, and i915 one for each tile's GT."""
    if is_integrated(function):  # whose second GT is only for media
        return 1
    drm = f"{function.path}/drm"
    gts = [name for card in sys.names(drm) for name in sys.names(f"{drm}/{card}/gt")]
    return sum(_TILE.fullmatch(name) is not None for name in (*sys.names(function.path), *gts)) or 1


def is_integrated(function: Function) -> bool:
    """Whether it is the graphics of an Intel processor."""
    return function.vendor == INTEL and function.address == "0000:00:02.0"


def drm_nodes(sys: Tree, parent: str) -> Iterator[Node]:
    """Yield the nodes of the device whose folder is `parent`."""
    for kind, dev_folder in (("drm", "dri"), ("accel", "accel")):
        for name in filter(_NODE.fullmatch, sys.names(f"{parent}/{kind}")):
            if node := node_at(sys, f"{parent}/{kind}/{name}", f"{dev_folder}/{name}"):
                yield node


def is_idle(sys: Tree, function: Function) -> bool:
    """Whether a driver such as vfio-pci keeps a GPU from compute libraries.

    A GPU with no driver is not idle, because its vendor's driver may still load.
    """
    with sys.folder(function.path) as folder:
        return os.path.basename(folder.link("driver")) in _IDLE_DRIVERS
