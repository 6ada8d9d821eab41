"""The front end for Slurm, which the plugin in engines/slurm_plugin.c calls for each step.

It calls before the tasks have reported, so that the view can be mounted while Slurm still starts them, and
again afterwards unless it has an answer by then.

The plugin has no JSON parser, so it brings two files. Each holds records of a word, a space, a text and a
zero byte. Both sides pass over a word that they do not know: the plugin stays when vsysfs is upgraded.

    reports                                        answer
    task N      what follows is about this task;   set N NAME=VALUE   a variable for task N
                -1 is the step                     warn N TEXT        for its standard error
    variable NAME=VALUE                            ok TEXT            the last, if the tasks may start
    namespace INODE    its mount namespace         error TEXT         on-error decides
    opens RDEV, denied RDEV    a node of its /dev  refused TEXT       they must not start
"""

import os
import pwd
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from vsysfs.base.errors import Failure, describe
from vsysfs.base.linux import closing_fd
from vsysfs.base.nodes import find_nodes
from vsysfs.base.processes import ProcessId, namespace, pid_of
from vsysfs.base.protocol import Step
from vsysfs.base.text import printable
from vsysfs.daemon.admission import Admission, Request
from vsysfs.daemon.decider import Refused, in_thread
from vsysfs.frontends.slurm_controller import Controller, Installation
from vsysfs.host.inventory import Inventory
from vsysfs.host.nodes import IMEX_FOLDER
from vsysfs.oci.container import Container
from vsysfs.policy.selection.renumber import Renumbering, renumbers
from vsysfs.policy.selection.slurm_step import Report, grant_of, needs_no_tasks, task_variables

#: The steps that have all of their job's devices, by the numbers that stand for their names.
_WHOLE_JOB = {0xFFFFFFFB: "batch", 0xFFFFFFFA: "interactive"}
_STEP = -1
_NODE = "SLURMD_NODENAME"
_OTHER_NAMESPACE = (
    "a task is not in the step's mount namespace; list vsysfs before pyxis in plugstack.conf, "
    "and after a plugin that makes such namespaces as root"
)
_MAX_REPORTS = 1 << 26


@dataclass
class Steps:
    _admission: Admission
    _controller: Controller = field(default_factory=Controller)

    async def answer(self, step: Step, pidfd: int, reports: int, answer: int) -> None:
        """Give a step its view, and write what its tasks are to do. `pidfd` is the step's holder."""
        try:
            records = ["ok left alone"]
            with self._admission.harmless_in_audit():
                records = await self._handle(step, pidfd, reports)
        except Failure as error:
            records = [f"{'refused' if isinstance(error, Refused) else 'error'} {describe(error)}"]
        os.pwrite(answer, b"".join(os.fsencode(record) + b"\0" for record in records), 0)

    async def _handle(self, step: Step, pidfd: int, reports: int) -> list[str]:
        """Return the answer, or nothing if the plugin is to call again once the tasks have reported."""
        admission, container = self._admission, None
        await admission.decider.catch_up()  # new MIG slices change what Slurm's numbers count
        inventory = admission.decider.machine.inventory
        with admission.noting_failure(_named(step).title):
            pid = pid_of(pidfd)
            record = admission.records.of_process(ProcessId.of(pid))
            is_mounted = record and record.view and record.view.mounted
            whole, tasks = _read_reports(reports, step.tasks)
            if any(task.namespace != namespace(pid, "mnt") for task in set(tasks.values())):
                raise Failure(_OTHER_NAMESPACE)
            if not tasks and not (needs_no_tasks(whole, inventory) and _has_channels(whole, pid, inventory)):
                return []
            if not is_mounted:
                container = await in_thread(lambda: self._describe(step, whole, pid), "Slurm")
        if container:
            record = await admission.admit(Request(container, pidfd, origin="step"))
        if not (record and record.view and record.has_view):
            return ["ok left alone"]
        assignment = record.view.assignment
        needs = {task: task_variables(task, inventory, assignment) for task in set(tasks.values())}
        if any(renumbers(found, task.env) for task, found in needs.items()):
            admission.records.update_view(record.key, renumbered=True)
        return _variables(tasks, needs) if tasks else []

    def _describe(self, step: Step, whole: Report, pid: int) -> Container:
        """Return the step as a container. It may wait for Slurm's controller, and for the user's name."""
        machine, policy = self._admission.decider.machine, self._admission.decider.policies.current
        slurm = Installation(Path(os.readlink(f"/proc/{pid}/exe")), step.config)
        node = whole.env.get(_NODE)  # without it, the step itself has said that it was given GPUs
        grant = grant_of(
            whole,
            machine.host,
            machine.inventory,
            whole_job=step.step in _WHOLE_JOB,
            hands_out_gpus=lambda: not node or self._controller.hands_out_gpus(node, slurm),
        )
        asked = {key for view in policy.views if view.match for key in view.match.slurm}
        job = {"user": _user_name(step.uid)} if "user" in asked else {}
        job |= self._controller.facts_of(step.job, asked, slurm)
        named = _named(step)
        return Container(named.id, named.name, env=grant.env, nodes=grant.nodes, doubt=grant.doubt, slurm=job)


def _named(step: Step) -> Container:
    name = _WHOLE_JOB.get(step.step, step.step)
    return Container(f"{step.job}.{name}", f"Slurm job {step.job}, step {name}")


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _has_channels(step: Report, pid: int, inventory: Inventory) -> bool:
    """Whether the report has the step's IMEX channels, which Slurm may make in the job's own namespace."""
    with closing_fd(os.open(f"/proc/{pid}/root", os.O_PATH)) as root:
        channels = {rdev for _, rdev in find_nodes(root, f"/dev/{IMEX_FOLDER}")}
    return channels == {rdev for rdev in step.nodes if os.major(rdev) == inventory.imex_major}


def _variables(tasks: Mapping[int, Report], needs: Mapping[Report, Renumbering]) -> list[str]:
    """Return the answer for tasks that have their view. Only one of them gives each warning."""
    records, warnings = [], dict[str, int]()
    for number, task in tasks.items():
        records += [f"set {number} {name}={value}" for name, value in needs[task].variables.items()]
        warnings.setdefault(needs[task].warning, number)
    return [*records, *(f"warn {n} {printable(text)}" for text, n in warnings.items() if text), "ok attached"]


def _read_reports(fd: int, count: int) -> tuple[Report, dict[int, Report]]:
    """Return the step's report, and those of `count` tasks. Tasks that report the same share one object.

    With tasks, the step may open the nodes that one of them may.
    """
    text = os.fsdecode(os.pread(fd, min(os.fstat(fd).st_size, _MAX_REPORTS), 0))
    parts = (part.partition("\0") for part in f"\0{text}".rstrip("\0").split("\0task ")[1:])
    texts = {int(task): records for task, _, records in parts if count or int(task) == _STEP}
    if _STEP not in texts or len(texts) != count + 1:
        raise Failure(f"the plugin has sent {len(texts)} reports of {count + 1}")
    whole = _parse(texts.pop(_STEP))
    whole.env.pop(_NODE, None)  # its submitter's word: Slurm sets only the tasks'
    parsed = {records: _parse(records) for records in set(texts.values())}
    if parsed:
        nodes = [task.nodes for task in parsed.values()]
        whole.nodes = {rdev: any(task.get(rdev) for task in nodes) for rdev in set[int]().union(*nodes)}
        whole.env[_NODE] = next(iter(parsed.values())).env.get(_NODE, "")
    return whole, {task: parsed[records] for task, records in texts.items()}


def _parse(records: str) -> Report:
    report = Report()
    for record in records.split("\0"):
        word, _, text = record.partition(" ")
        if word in ("opens", "denied"):
            report.nodes[int(text)] = word == "opens" or report.nodes.get(int(text), False)
        elif word == "variable":
            report.env.setdefault(*text.partition("=")[::2])
        elif word == "namespace":
            report.namespace = int(text)
    return report
