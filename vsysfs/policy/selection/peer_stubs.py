"""Whether a view keeps hidden GPUs as stubs."""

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

    NCCL takes an NVLink peer that /sys lacks for an NVSwitch, and so joins any two GPUs that have one.
    Where the links do end at switches, or there is no second GPU to join, the guess does no harm.
    A rank with GPUs of its own needs stubs on any host: NCCL 2.21 crashes if another rank's is hidden.
    """
    settings = [view.peer_stubs for view in views] or ["auto"]
    if True in settings:
        return True
    nvidia_gpus = sum(gpu.function.vendor == NVIDIA for gpu in inventory.gpus if gpu.key in gpus)
    if "auto" not in settings or not nvidia_gpus:
        return False
    return (nvidia_gpus >= 2 and not inventory.nvswitches) or (job.running and binds_gpus_to_ranks(job.env))
