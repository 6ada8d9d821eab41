"""What Slurm's variables say of a task's GPUs and adapters."""

import re
from collections.abc import Mapping
from pathlib import Path

#: Slurm sets these afresh for every task. Without `ConstrainDevices`, they repeat the current variable.
_FRESH = {"GPUS": "CUDA_VISIBLE_DEVICES", "NICS": "OMPI_MCA_btl_openib_if_include"}
#: The title of a slurmstepd whose task has the whole job's devices.
_WHOLE_JOB = re.compile(rb"slurmstepd: \[[^]]*\.(batch|interactive|extern)\]")


def current_variable(env: Mapping[str, str], resource: str, *, ours: bool) -> str:
    """Return SLURM_STEP_<resource> or SLURM_JOB_<resource>, whichever describes this task.

    Slurm sets one, and the task inherits the other from whoever submitted it. So a batch script that was
    submitted from a step has that step's GPUs in SLURM_STEP_GPUS. `ours` says that `env` is this process's.
    """
    of_step, of_job = f"SLURM_STEP_{resource}", f"SLURM_JOB_{resource}"
    if not env.get(of_step, "").strip() or (ours and _has_whole_job(env.get("SLURM_TASK_PID", ""))):
        return of_job
    outside_any_step = "SLURM_JOB_ID" in env and "SLURM_STEP_ID" not in env
    if env.get(of_job) and (outside_any_step or env[of_job] == env.get(_FRESH[resource])):
        return of_job
    return of_step


def _has_whole_job(task_pid: str) -> bool:
    """Whether the task is a batch script or `salloc`'s shell. Only its parent's title tells that."""
    try:
        status = Path(f"/proc/{int(task_pid)}/status").read_bytes()
        parent = int(status.partition(b"\nPPid:")[2].split()[0])
        return _WHOLE_JOB.match(Path(f"/proc/{parent}/cmdline").read_bytes()) is not None
    except (OSError, ValueError):
        return False


def binds_gpus_to_ranks(env: Mapping[str, str]) -> bool:
    """Whether the node's other ranks have GPUs that this one was not told of, as with --gpus-per-task."""
    on_node, own = env.get("SLURM_GPUS_ON_NODE", ""), env.get("SLURM_STEP_GPUS", "")
    several_ranks = "," in env.get("SLURM_GTIDS", "")
    return several_ranks and on_node.isdecimal() and bool(own) and len(own.split(",")) < int(on_node[:9])


def is_adopted_login(env: Mapping[str, str]) -> bool:
    """Whether pam_slurm_adopt has put this SSH session in a job. It names the job, and none of its GPUs."""
    return "SLURM_JOB_ID" in env and "SLURMD_NODENAME" not in env
