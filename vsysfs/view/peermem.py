"""The files by which libraries learn that GPU memory can be registered for RDMA."""

from vsysfs.policy.assignment import Peermem
from vsysfs.view.paths import within

MEMORY_PEERS = "kernel/mm/memory_peers"
_MODULES = ("module/nvidia_peermem", "module/nv_peer_mem")
_VERSION_FILES = (
    "module/nvidia_peermem/version",  # NCCL from 2.23, UCX, NVSHMEM
    "module/nv_peer_mem/version",  # UCX
    f"{MEMORY_PEERS}/nv_mem/version",  # NCCL, UCX, NVSHMEM
    f"{MEMORY_PEERS}/nv_mem_nc/version",  # NCCL
)


def reveals(path: str) -> bool:
    return any(within(path, folder) for folder in _MODULES) or path.startswith(f"{MEMORY_PEERS}/nv")


def files(mode: Peermem, loaded: str | None) -> dict[str, bytes]:
    """What to synthesize where the host lacks it. A false entry would break a job that dma-buf serves."""
    if mode == "never" or (mode == "auto" and loaded is None):
        return {}
    made = dict.fromkeys(_VERSION_FILES, f"{loaded or '1.0'}\n".encode())
    # nvidia-modprobe, and start-up scripts, ask this file whether a module is loaded.
    return made | {f"{module}/initstate": b"live\n" for module in _MODULES}
