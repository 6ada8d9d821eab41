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
    container NAME     the step's --container-name
"""

import os
import pwd
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import trio

from vsysfs.base.channel import readable
from vsysfs.base.errors import Failure, describe
from vsysfs.base.linux import closing_fd
from vsysfs.base.nodes import find_nodes
from vsysfs.base.processes import ProcessId, namespace, pid_of
from vsysfs.base.protocol import Step
from vsysfs.base.text import printable
from vsysfs.daemon.admission import Admission, Request
from vsysfs.daemon.decider import Refused, in_thread
from vsysfs.daemon.naming import job_of, step_names
from vsysfs.daemon.problems import DAEMON, fault
from vsysfs.daemon.record import SlurmStep
from vsysfs.daemon.status import WorkerStatus
from vsysfs.frontends import named_containers, slurm_job
from vsysfs.frontends.job_socket import JobSocket
from vsysfs.frontends.podman_pause import PodmanPauses
from vsysfs.frontends.slurm_controller import Controller, Installation, shares_containers_between_jobs
from vsysfs.frontends.slurm_reports import NODE, read_reports, whole_step
from vsysfs.host.inventory import Inventory
from vsysfs.host.nodes import IMEX_FOLDER
from vsysfs.oci.container import Container
from vsysfs.policy.selection.renumber import Renumbering, renumbers
from vsysfs.policy.selection.slurm_step import Report, grant_of, needs_no_tasks, task_variables

#: The steps that have all of their job's devices, by the numbers that stand for their names.
_WHOLE_JOB = {0xFFFFFFFB: "batch", 0xFFFFFFFA: "interactive"}
_LEFT_ALONE = "ok left alone"
_OTHER_NAMESPACE = (
    "a task is not in the step's mount namespace; list vsysfs before pyxis in plugstack.conf, "
    "and after a plugin that makes such namespaces as root"
)


class Steps:
    def __init__(self, admission: Admission, status: WorkerStatus) -> None:
        self._admission, self._controller = admission, Controller()
        self._job_socket = JobSocket(admission, status)
        self._podman = PodmanPauses(admission.records, admission.problems)
        self._has_had_a_step = trio.Event()
        #: A user's steps that name a container start in turn, because each can change the others' views.
        self._turns = defaultdict[int, trio.Lock](trio.Lock)

    async def run(self) -> None:
        """Do what running steps need. A node that never has one does nothing."""
        if not any(map(job_of, self._admission.records)):
            await self._has_had_a_step.wait()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._job_socket.serve)
            nursery.start_soon(self._podman.watch)

    async def answer(self, step: Step, pidfd: int, reports: int, answer: int) -> None:
        """Give a step its view, and write the answer for its tasks.

        `pidfd` is that of the holder, the process that holds the step's mount namespace.
        """
        self._has_had_a_step.set()
        try:
            records = [_LEFT_ALONE]
            with self._admission.harmless_in_audit():
                records = await self._handle(step, pidfd, reports)
            if records:
                self._note_trouble(None)
        except Refused as error:
            records = [f"refused {describe(error)}"]
        except Failure as error:
            records = [f"error {describe(error)}"]
            if not readable(pidfd, 0):  # or it was only cancelled
                self._note_trouble(describe(error))
        os.pwrite(answer, b"".join(os.fsencode(record) + b"\0" for record in records), 0)

    def _note_trouble(self, cause: str | None) -> None:
        """Have `status` say why the last step got no view or, with None, that steps are served again."""
        problem = fault(cause and f"the last Slurm step got no view: {cause}")
        self._admission.problems.set(DAEMON, "steps", problem)

    async def _handle(self, step: Step, pidfd: int, reports: int) -> list[str]:
        """Return the answer, or nothing if the plugin is to call again once the tasks have reported."""
        admission, request = self._admission, None
        with admission.noting_failure(_named(step).title):
            await admission.decider.catch_up()  # new MIG slices change what Slurm's numbers count
            inventory = admission.decider.machine.inventory
            holder = ProcessId.of(pid_of(pidfd))
            record = admission.records.of_process(holder)
            own, tasks = read_reports(reports, step.tasks)
            if any(task.namespace != namespace(holder.pid, "mnt") for task in set(tasks.values())):
                raise Failure(_OTHER_NAMESPACE)
            if not tasks and not _tells_all(own, holder.pid, inventory):
                return []
            if not (record and (record.view is None or record.view.mounted)):
                request = await in_thread(lambda: self._describe(step, own, tasks, pidfd), "Slurm")
        async with self._turns[step.uid] if named_containers.name_of(own) else nullcontext():
            if request and request.step:
                await admission.admit(replace(request, step=replace(request.step, began=time.monotonic_ns())))
            if (record := admission.records.of_process(holder)) is None:
                return [_LEFT_ALONE]
            if record.has_view and not tasks:
                return []
            in_force, warning = await named_containers.settle(admission, record)
            needs = {t: task_variables(t, inventory, in_force) for t in set(tasks.values()) if in_force}
            if any(renumbers(found, task.env) for task, found in needs.items()):
                named_containers.note_renumbered(admission.records, record)
        warnings = [warning, await self._podman.prepare_for(admission.records.get(record.key) or record)]
        if not needs:
            return [*_warning_records(dict.fromkeys(warnings, 0)), _LEFT_ALONE]
        return _answer_for(tasks, needs, warnings)

    def _describe(self, step: Step, own: Report, tasks: dict[int, Report], pidfd: int) -> Request:
        """Return the step as a container that has not begun. It may wait for Slurm, and for a user's name."""
        pid = pid_of(pidfd)
        machine, policy = self._admission.decider.machine, self._admission.decider.policies.current
        slurm, controller = Installation(Path(os.readlink(f"/proc/{pid}/exe")), step.config), self._controller
        report, has_whole_job = whole_step(own, tasks), step.step in _WHOLE_JOB
        node = report.env.get(NODE, "")  # without it, the step itself has said that it was given GPUs
        if (name := named_containers.name_of(own)) and not has_whole_job:
            report = slurm_job.whole_job(
                report, own, pid, machine.inventory, lambda: controller.gpu_numbers(step.job, node, slurm)
            )
            has_whole_job = True
        grant = grant_of(
            report,
            machine.host,
            machine.inventory,
            whole_job=has_whole_job,
            hands_out_gpus=lambda: not node or controller.hands_out_gpus(node, slurm),
        )
        asked = {key for view in policy.views if view.match for key in view.match.slurm}
        job = {"job": str(step.job), **controller.facts_of(step.job, asked, slurm)}
        job |= {"user": _user_name(step.uid)} if "user" in asked else {}
        if name and not shares_containers_between_jobs(step.config):
            name = f"{step.job}_{name}"
        container = replace(_named(step), env=grant.env, nodes=grant.nodes, doubt=grant.doubt, slurm=job)
        facts = SlurmStep(step.uid, 0, own.env.get("XDG_RUNTIME_DIR", ""), name)
        return Request(container, pidfd, origin="step", step=facts)


def is_slurmstepd(pid: int) -> bool:
    """Return whether a process runs the node's own slurmstepd, and not a container's copy."""
    with suppress(OSError):
        program = os.readlink(f"/proc/{pid}/exe")
        return (
            os.path.basename(program).startswith("slurmstepd")
            and os.path.samefile(f"/proc/{pid}/exe", program)
            and os.path.samefile(f"/proc/{pid}/root", "/")
            and os.stat(program).st_uid == 0
        )
    return False


def _named(step: Step) -> Container:
    return Container(*step_names(step.job, _WHOLE_JOB.get(step.step, str(step.step))))


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _tells_all(own: Report, pid: int, inventory: Inventory) -> bool:
    """Whether slurmstepd's report is enough to decide without waiting for the tasks' reports.

    It is not if Slurm has made IMEX channels in the job's namespace that the report lacks.
    """
    if named_containers.name_of(own) or not needs_no_tasks(own, inventory):
        return False
    with closing_fd(os.open(f"/proc/{pid}/root", os.O_PATH)) as root:
        channels = {rdev for _, rdev in find_nodes(root, f"/dev/{IMEX_FOLDER}")}
    return channels == {rdev for rdev in own.nodes if os.major(rdev) == inventory.imex_major}


def _answer_for(
    tasks: Mapping[int, Report], needs: Mapping[Report, Renumbering], for_all: list[str]
) -> list[str]:
    """Return the answer for tasks that have their view. Only one of them gives each warning."""
    records, warnings = [], dict.fromkeys(for_all, min(tasks))
    for number, task in tasks.items():
        records += [f"set {number} {name}={value}" for name, value in needs[task].variables.items()]
        warnings.setdefault(needs[task].warning, number)
    return [*records, *_warning_records(warnings), "ok attached"]


def _warning_records(task_by_text: Mapping[str, int]) -> list[str]:
    return [f"warn {task} {printable(text)}" for text, task in task_by_text.items() if text]
