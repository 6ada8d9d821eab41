"""Finds all of a job's devices on this node, for a step that has only some. See named_containers.py."""

import os
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vsysfs.base.mountinfo import read_mounts
from vsysfs.base.processes import stat_of
from vsysfs.host.inventory import Inventory, Node
from vsysfs.policy.selection import access
from vsysfs.policy.selection.numbering import counted_gpus
from vsysfs.policy.selection.slurm_step import Report


def whole_job(
    step: Report, own: Report, holder: int, inventory: Inventory, gpu_numbers: Callable[[], list[int]]
) -> Report:
    """Return the report that the job's batch script would give on this node. This may block.

    `own` is slurmstepd's report. Under cgroup v2 that has the job's device rules, but under v1 the step's.
    `gpu_numbers` asks Slurm, for a job whose device rules deny it no GPU.
    """
    cgroup = _jobs_cgroup_v1(holder)
    of_job = _opened_in(cgroup, inventory.nodes) if cgroup else own.nodes
    nodes = {rdev: opens or of_job.get(rdev, False) for rdev, opens in step.nodes.items()}
    job = Report({k: v for k, v in step.env.items() if not re.search("GPUS|_NICS", k)}, nodes)
    gpus = counted_gpus(inventory)
    if len(access.usable_gpus(gpus, job.may_open)) == len(gpus):
        # The step keeps its own GPUs even if Slurm's answer has a form that we do not know.
        own_numbers = step.env.get("SLURM_STEP_GPUS", "") if "SLURM_GPUS_ON_NODE" in step.env else ""
        if numbers := sorted({*map(str, gpu_numbers()), *own_numbers.split(",")} - {""}):
            job.env |= {"SLURM_JOB_GPUS": ",".join(numbers), "SLURM_GPUS_ON_NODE": str(len(numbers))}
    return job


def _jobs_cgroup_v1(holder: int) -> str | None:
    """Return the folder of the job's cgroup, if slurmstepd is in one of the `devices` controller."""
    groups = Path(f"/proc/{stat_of(holder).parent}/cgroup").read_text()
    if not (job := re.search(r"^\d+:devices:(.*/job_\d+)/", groups, re.MULTILINE)):
        return None
    for mount in read_mounts():
        if mount.kind == "cgroup" and job[1].startswith(root := mount.root.rstrip("/") + "/"):
            folder = f"{mount.point}/{job[1].removeprefix(root)}"
            if os.path.exists(f"{folder}/devices.list"):
                return folder
    return None


def _opened_in(cgroup: str, nodes: Iterable[Node]) -> dict[int, bool]:
    """Return whether a cgroup allows each node that all users may open.

    A cgroup's rules cannot be read, so a thread enters it and tries to open each node.
    """

    def enter_and_try() -> dict[int, bool]:
        Path(cgroup, "tasks").write_text(str(threading.get_native_id()))
        return {n.rdev: os.stat(f"/dev/{n.path}").st_mode & 6 == 6 for n in nodes if access.may_open(n)}

    with ThreadPoolExecutor(max_workers=1) as thread:  # which leaves the cgroup by ending
        return thread.submit(enter_and_try).result()
