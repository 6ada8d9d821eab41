"""The files by which libraries learn that GPU memory can be registered for RDMA."""

from vsysfs.host.kinds import amd
from vsysfs.host.pci import AMD, NVIDIA
from vsysfs.view.paths import within
from vsysfs.view.scope import Scope

MEMORY_PEERS = "kernel/mm/memory_peers"
_MODULES = ("module/nvidia_peermem", "module/nv_peer_mem")
_VERSION_FILES = (
    "module/nvidia_peermem/version",  # NCCL from 2.23, UCX, NVSHMEM
    "module/nv_peer_mem/version",  # UCX
    f"{MEMORY_PEERS}/nv_mem/version",  # NCCL, UCX, NVSHMEM
    f"{MEMORY_PEERS}/nv_mem_nc/version",  # NCCL
)


def reveals(path: str) -> bool:
    """Whether a path would tell a library that the host has peer memory."""
    folders = (*_MODULES, *amd.PEERMEM_FOLDERS)
    return any(within(path, folder) for folder in folders) or path.startswith(f"{MEMORY_PEERS}/nv")


def files(scope: Scope) -> dict[str, bytes]:
    """Return the peer-memory files that a view makes up where the host lacks them, with their contents.

    By default there are none unless a module is loaded. Claiming one falsely would break a job that works
    through dma-buf.
    """
    mode, loaded = scope.assignment.peermem, scope.inventory.peermem
    vendors = {gpu.function.vendor for gpu in scope.gpus or scope.inventory.gpus}
    if AMD in vendors and NVIDIA not in vendors:  # RCCL would take NVIDIA's client for its own
        return {}
    if mode == "never" or (mode == "auto" and loaded is None):
        return {}
    made = dict.fromkeys(_VERSION_FILES, f"{loaded or '1.0'}\n".encode())
    # nvidia-modprobe, and start-up scripts, ask this file whether a module is loaded.
    return made | {f"{module}/initstate": b"live\n" for module in _MODULES}
