"""Lets a policy treat a Slurm step as a container: says what it was granted, and sets its variables."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from vsysfs.host.inventory import Inventory, Node
from vsysfs.host.tree import Host
from vsysfs.oci.hook_entry import UDEV_VARIABLE
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.selection import access, adapter_variables, slurm
from vsysfs.policy.selection.numbering import counted_gpus
from vsysfs.policy.selection.renumber import Renumbering, renumbered
from vsysfs.policy.selection.sources import Job, gpus_from

#: As root, and when it is setuid, Apptainer or SingularityCE would mount a new sysfs in place of the view.
_BIND_SYS = "type=bind,source=/sys,destination=/sys"
_MOUNT_VARIABLES = ("APPTAINER_MOUNT", "SINGULARITY_MOUNT")
#: The plugin cuts a variable to this many bytes.
VALUE_BYTES = 4096


@dataclass(eq=False)
class Report:
    """What Slurm's plugin reports of a task, or of a whole step, before that enters the view."""

    env: dict[str, str] = field(default_factory=dict)
    #: Whether it may open each node of its /dev, by device number.
    nodes: dict[int, bool] = field(default_factory=dict)
    namespace: int | None = None  # the inode of a task's mount namespace
    container: str = ""  # a step's --container-name, which is pyxis's option

    def may_open(self, node: Node | None) -> bool | None:
        return None if node is None else self.nodes.get(node.rdev)


class Grant(NamedTuple):
    nodes: frozenset[int]
    env: Mapping[str, str]  # for a policy's `from`
    doubt: str


def grant_of(
    step: Report, host: Host, inventory: Inventory, *, whole_job: bool, hands_out_gpus: Callable[[], bool]
) -> Grant:
    """Return the GPUs that Slurm gave the step, and the adapters and IMEX channels that it may open.

    `whole_job` is for a batch script and `salloc`'s shell. `hands_out_gpus` asks Slurm whether the node has
    GPUs as a resource: where it has not, no job is given any, and every job uses them.
    """
    gpus, doubt = _gpus(step, host, inventory, whole_job, hands_out_gpus)
    own = [node for gpu in inventory.gpus if gpu.key in gpus for node in gpu.nodes]
    nodes = {node.rdev for node in own if step.may_open(node) is not False}
    for adapter in inventory.adapters:
        if step.may_open(adapter.uverbs) is not False:
            mad = [node for port in adapter.ports for node in (port.umad, port.issm) if step.may_open(node)]
            nodes.update(node.rdev for node in (adapter.uverbs, *mad) if node)
    nodes.update(
        rdev for rdev, opens in step.nodes.items() if opens and os.major(rdev) == inventory.imex_major
    )
    # `gpus: {from: slurm}` has nothing to add, and would count in PCI order where gres.conf does not.
    env = _about_this_step(step.env, "NICS", whole_job) | _only(step.env, *adapter_variables.VARIABLES)
    return Grant(frozenset(nodes), env, doubt)


def needs_no_tasks(step: Report, inventory: Inventory) -> bool:
    """Whether slurmstepd's own report shows the step's devices, so that no task's report is needed.

    Under cgroup v2, slurmstepd may open all of the job's devices, and only the tasks are kept to the step's.
    """
    gpus = counted_gpus(inventory)
    count = step.env.get("SLURM_GPUS_ON_NODE", "0")
    return (
        count == str(len(access.usable_gpus(gpus, step.may_open)))
        and not any(gpu.sliced or len(gpu.partitions) > 1 for gpu in gpus)
        and not any(name.endswith("_NICS") for name in step.env)
        and all(step.may_open(adapter.uverbs) is not False for adapter in inventory.adapters)
    )


def _about_this_step(env: Mapping[str, str], resource: str, whole_job: bool) -> dict[str, str]:
    """Return Slurm's variable for a resource, without the one that the step inherited from its submitter."""
    name = f"SLURM_JOB_{resource}" if whole_job else slurm.current_variable(env, resource, ours=False)
    return _only(env, name)


def _only(env: Mapping[str, str], *names: str) -> dict[str, str]:
    return {name: env[name] for name in names if name in env}


def _gpus(
    step: Report, host: Host, inventory: Inventory, whole_job: bool, hands_out_gpus: Callable[[], bool]
) -> tuple[set[str], str]:
    # A step with --gres=none inherits its job's numbers, but Slurm takes the count away.
    env = _about_this_step(step.env, "GPUS", whole_job) if "SLURM_GPUS_ON_NODE" in step.env else {}
    env |= _only(step.env, "CUDA_VISIBLE_DEVICES")  # whose MIG names tell that Slurm's numbers count slices
    answer = gpus_from("slurm", Job(env, may_open=step.may_open), host, inventory, frozenset())
    usable = access.usable_gpus(counted_gpus(inventory), step.may_open)
    if usable and not answer.devices and not hands_out_gpus():
        return {gpu.key for gpu in usable}, ""
    doubt = answer.doubt and f"keeps every GPU that it may use, not those of {answer.origin}: {answer.doubt}"
    return set(answer.devices or ()), doubt


def task_variables(task: Report, inventory: Inventory, assignment: Assignment) -> Renumbering:
    """Return the variables that a task needs in the view. One that was cut short stays as it is."""
    cut = {name for name, value in task.env.items() if len(os.fsencode(value)) >= VALUE_BYTES}
    env = {name: value for name, value in task.env.items() if name not in cut}
    numbers = renumbered(env, inventory, assignment, task.may_open)
    variables = dict(numbers.variables)
    if UDEV_VARIABLE[0] not in cut:
        variables[UDEV_VARIABLE[0]] = env.get(*UDEV_VARIABLE)
    for name in _MOUNT_VARIABLES:  # Apptainer reads both, and warns if they differ
        source = next((known for known in (name, *_MOUNT_VARIABLES) if known in task.env), name)
        if source not in cut:
            variables[name] = "\n".join(dict.fromkeys([_BIND_SYS, *env.get(source, "").splitlines()]))
    had = {port.id for port in inventory.ports if task.may_open(port.adapter.uverbs) is not False}
    conflict = adapter_variables.conflict_with(env, inventory, had, assignment.ports)
    too_long = [f"{name} is too long to be adapted to the view, and stays as it is" for name in sorted(cut)]
    return Renumbering(variables, "; ".join(filter(None, [numbers.warning, conflict, *too_long])))
