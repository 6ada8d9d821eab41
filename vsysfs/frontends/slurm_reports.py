"""Reads what Slurm's plugin reports of a step and its tasks. frontends/slurm.py describes the format."""

import os

from vsysfs.base.errors import Failure
from vsysfs.policy.selection.slurm_step import Report

NODE = "SLURMD_NODENAME"
_STEP = -1
_MAX_REPORTS = 1 << 26


def read_reports(fd: int, count: int) -> tuple[Report, dict[int, Report]]:
    """Return slurmstepd's report, and those of `count` tasks. Tasks that report the same share one object."""
    text = os.fsdecode(os.pread(fd, min(os.fstat(fd).st_size, _MAX_REPORTS), 0))
    parts = (part.partition("\0") for part in f"\0{text}".rstrip("\0").split("\0task ")[1:])
    texts = {int(task): records for task, _, records in parts if count or int(task) == _STEP}
    if _STEP not in texts or len(texts) != count + 1:
        raise Failure(f"the plugin has sent {len(texts)} reports of {count + 1}")
    own = _parse(texts.pop(_STEP))
    own.env.pop(NODE, None)  # this came from the submitter; Slurm sets it only for the tasks
    parsed = {records: _parse(records) for records in set(texts.values())}
    return own, {task: parsed[records] for task, records in texts.items()}


def whole_step(own: Report, tasks: dict[int, Report]) -> Report:
    """Return what a step has as a whole: slurmstepd's variables, and each node that some task may open."""
    if not (reports := list(dict.fromkeys(tasks.values()))):
        return own
    nodes = {rdev: any(r.nodes.get(rdev) for r in reports) for report in reports for rdev in report.nodes}
    return Report(own.env | {NODE: reports[0].env.get(NODE, "")}, nodes)


def _parse(records: str) -> Report:
    report = Report()
    for record in records.split("\0"):
        word, _, text = record.partition(" ")
        if word in ("opens", "denied"):
            report.nodes[int(text)] = word == "opens" or report.nodes.get(int(text), False)
        elif word == "variable":
            report.env.setdefault(*text.partition("=")[::2])
        elif word == "container":
            report.container = text
        elif word == "namespace":
            report.namespace = int(text)
    return report
