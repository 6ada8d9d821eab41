"""NVIDIA's GPUs, with their MIG slices, control nodes and peer-memory module."""

import os
import re
from collections.abc import Iterator, Set

from vsysfs.base.nodes import NVIDIA_MAJOR
from vsysfs.host.inventory import Function, Gpu, Node, Role
from vsysfs.host.kind import Kind, PciScan
from vsysfs.host.kinds.drm import drm_nodes, is_idle
from vsysfs.host.nodes import char_majors, nvidia_nodes
from vsysfs.host.pci import ACCELERATOR_CLASS, DISPLAY_CLASS, NVIDIA
from vsysfs.host.tree import Host, Tree

PROC_GPUS = "driver/nvidia/gpus"
_PROC_SLICES = "driver/nvidia/capabilities"
_MIG_MINORS = "driver/nvidia-caps/mig-minors"
_MIG_MINORS_SIZE = 1024 * 1024  # the file has a line for every slice that 32 GPUs could have
_CONTROL_NODES = ("nvidiactl", "nvidia-modeset", "nvidia-uvm", "nvidia-uvm-tools")
_PEERMEM_FOLDERS = (
    "module/nvidia_peermem",
    "module/nv_peer_mem",
    "kernel/mm/memory_peers/nv_mem",
    "kernel/mm/memory_peers/nv_mem_nc",
)


class NvidiaGpus(Kind):
    name = "nvidia"
    role = Role.GPU
    sys_files = ("kernel/mm/memory_peers/[^/]+/version", "module/nvidia_peermem/parameters/[^/]+")
    proc_files = (
        f"{PROC_GPUS}/*/information",
        f"{PROC_GPUS}/*/numa_status",
        f"{_PROC_SLICES}/*/mig/*/access",
        _MIG_MINORS,
    )
    dev_folders = ("nvidia-caps",)
    dev_names = ("nvidia.*",)

    def claims(self, function: Function) -> bool:
        return function.vendor == NVIDIA and function.pci_class >> 16 in (DISPLAY_CLASS, ACCELERATOR_CLASS)

    def state_without_events(self, host: Host) -> str:
        """Return the names of the GPUs that have MIG slices."""
        proc = host.proc
        gpus = [name for name in proc.names(_PROC_SLICES) if name.startswith("gpu")] if proc else []
        return " ".join(sorted(gpu for gpu in gpus if proc and proc.names(f"{_PROC_SLICES}/{gpu}/mig")))

    def find(self, scan: PciScan) -> Iterator[Gpu]:
        host = scan.host
        control_nodes = _control_nodes(host) if scan.claimed else ()
        held = host.proc.names(PROC_GPUS) if host.proc else []
        for function in scan.claimed:
            proc_folder = f"{PROC_GPUS}/{function.address}"
            text = (host.proc and host.proc.text(f"{proc_folder}/information")) or ""
            facts = {
                key: value.strip() for key, _, value in (line.partition(":") for line in text.splitlines())
            }
            minor_text, uuid = facts.get("Device Minor", ""), facts.get("GPU UUID", "")
            minor = int(minor_text) if re.fullmatch(r"[0-9]{1,3}", minor_text) else None
            own_node = [] if minor is None else [Node(f"nvidia{minor}", os.makedev(NVIDIA_MAJOR, minor))]
            # While the driver holds no GPU at all, CUDA may yet load it.
            computes = function.address in held if held else not is_idle(host.sys, function)
            yield Gpu(
                key=function.address,
                function=function,
                nodes=(*own_node, *drm_nodes(host.sys, function.path)),
                shared_nodes=control_nodes,
                proc_folder=proc_folder,
                minor=minor,
                # Until a GPU has been initialized, the driver prints question marks for its UUID.
                uuid=uuid if uuid and "?" not in uuid else None,
                model=facts.get("Model"),
                computes=computes and facts.get("GPU Excluded") != "Yes",
                sliced=bool(host.proc and host.proc.names(f"{_PROC_SLICES}/gpu{minor}/mig")),
            )


def _control_nodes(host: Host) -> tuple[Node, ...]:
    """Return the nodes that all GPUs share, such as nvidiactl, even if /dev does not have them yet.

    nvidia-modeset counts only if it exists, because compute jobs do not need it.
    """
    expected = nvidia_nodes(host.proc)
    expected.pop("nvidia-modeset", None)
    known = {**expected, **host.dev_nodes("")}
    return tuple(Node(name, known[name]) for name in _CONTROL_NODES if name in known)


def sliced_minors(nodes: Set[int], proc: Tree | None) -> set[int]:
    """Return the minors of the GPUs of which these nodes grant a MIG slice."""
    major = char_majors(proc).get("nvidia-caps")
    caps = {os.minor(node) for node in nodes if os.major(node) == major}
    if not (caps and proc and proc.exists(_MIG_MINORS)):
        return set()
    slices = re.findall(
        rb"^gpu([0-9]+)/\S+ ([0-9]+)$", proc.read(_MIG_MINORS, _MIG_MINORS_SIZE), re.MULTILINE
    )
    return {int(gpu) for gpu, cap in slices if int(cap) in caps}


def peermem_version(sys: Tree) -> str | None:
    """The version of the peer-memory module, under whichever name it is loaded; None if it is not."""
    loaded = [folder for folder in _PEERMEM_FOLDERS if sys.exists(folder)]
    versions = (sys.text(f"{folder}/version") for folder in [*loaded, "module/nvidia"])
    return next(filter(None, versions), "unknown") if loaded else None
