"""Notices when the ranks of one job get different views on a node.

NCCL numbers each rank's adapters from 0, and then merges the ranks' topologies by those numbers. So it loses
channels or fails to start. It also takes another rank's hidden GPU for an NVSwitch.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from vsysfs.keeper.folder import RANK
from vsysfs.policy.assignment import Assignment

#: These name one launch of ranks, under Slurm (with the job's id), Flux or mpirun.
_LAUNCH = ("SLURM_STEP_ID", "FLUX_JOB_ID", "PMIX_NAMESPACE")
_WARNING = (
    "another rank of this job on this node has other devices in its view, which breaks NCCL; "
    "give every rank all of the job's GPUs on the node"
)


def compare_with_ranks(own: Path, shared: Path, environ: Mapping[str, str], assignment: Assignment) -> str:
    """Leave a note of this rank's devices, and return a warning if another rank's note differs.

    `own` is this run's runtime folder, and `shared` the folder that holds all runs' folders. Each rank writes
    before it reads, so at least one of any two notices.
    """
    if not any(name in environ for name in _LAUNCH):
        return ""
    launch = ascii([environ.get(name) for name in ("SLURM_JOB_ID", *_LAUNCH)])
    mine = f"{launch}\n{sorted(assignment.gpus)} {sorted(assignment.ports)}\n"
    (own / RANK).write_text(mine)
    for path in (shared / RANK, *shared.glob(f"*/{RANK}")):
        with suppress(OSError):
            theirs = path.read_text()
            if theirs.startswith(f"{launch}\n") and theirs.endswith("]\n") and theirs != mine:
                return _WARNING
    return ""
