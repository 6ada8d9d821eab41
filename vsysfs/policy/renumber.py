"""Keeps a job's GPU numbers true inside its view."""

from collections.abc import Mapping

from vsysfs.host.inventory import Inventory
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.sources import may_use

_CUDA, _ROCM = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_AFTER_ROCM = ("HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


def renumbered(environ: Mapping[str, str], inventory: Inventory, assignment: Assignment) -> dict[str, str]:
    """The variables to replace for a command that is about to enter the view. Call it from outside.

    CUDA and ROCm count only the GPUs whose nodes they can open. So where Flux says "2,3", a view of just
    those two needs "0,1"; under Slurm's device cgroup the numbers already start at 0.
    """
    usable = [gpu for gpu in inventory.gpus if may_use(gpu)] or inventory.gpus  # a replayed host has no nodes
    shown = [gpu for gpu in usable if gpu.address in assignment.gpus]
    inside = {str(old): str(shown.index(gpu)) for old, gpu in enumerate(usable) if gpu in shown}
    hidden = {str(old) for old in range(len(usable))} - inside.keys()
    names = {_ROCM, _CUDA, "ZE_AFFINITY_MASK", *_AFTER_ROCM}
    if first := environ.get(_ROCM):
        # These count within what ROCm's own variable left, unless they repeat it: Slurm sets all alike.
        later = _AFTER_ROCM if any(gpu.minor is not None for gpu in shown) else (*_AFTER_ROCM, _CUDA)
        names -= {name for name in later if environ.get(name) != first}
    changed = {}
    for name in sorted(names):
        words = [word.strip() for word in environ.get(name, "").split(",")]
        # Numbers of which none is in the view were meant as the view's own.
        if inside.keys() & words:
            changed[name] = ",".join(inside.get(word, word) for word in words if word not in hidden)
    return changed
