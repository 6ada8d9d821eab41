"""Decides whether a view keeps hidden GPUs as stubs.

A stub has a GPU's identity files, but no device node, and `lspci` does not list it. Without it, NCCL would
plan rings over NVLinks that do not exist.
"""

from collections.abc import Collection, Sequence

from vsysfs.host.inventory import Inventory
from vsysfs.host.pci import NVIDIA
from vsysfs.policy.file.model import ViewRule
from vsysfs.policy.selection.slurm import binds_gpus_to_ranks
from vsysfs.policy.selection.sources import Job


def needs_peer_stubs(
    views: Sequence[ViewRule], gpus: Collection[str], inventory: Inventory, job: Job
) -> bool:
    """Resolve `peer_stubs` for the union of `views`, which holds `gpus`. With no view it is `auto`.

    `auto` gives stubs wherever a hidden GPU may be an NVLink peer, which is on any host without NVSwitches.
    NCCL takes a peer that /sys lacks for an NVSwitch, and so joins any two GPUs that have one. One GPU in the
    view is enough for that, because NCCL merges what all the ranks on a node see.

    A rank that Slurm bound to its GPUs gets stubs on any host, as NCCL 2.21 looks the other ranks' GPUs up.
    """
    settings = [view.peer_stubs for view in views] or ["auto"]
    if True in settings:
        return True
    has_nvidia_gpu = any(gpu.function.vendor == NVIDIA for gpu in inventory.gpus if gpu.key in gpus)
    if "auto" not in settings or not has_nvidia_gpu:
        return False
    return not inventory.nvswitches or (job.running and binds_gpus_to_ranks(job.env))
