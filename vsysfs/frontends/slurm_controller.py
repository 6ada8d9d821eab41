"""Asks Slurm's controller what the plugin is not told, and a job could fake in its environment."""

import glob
import os
import re
import shutil
import subprocess
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from vsysfs.base.errors import Failure
from vsysfs.base.slurm_config import config_candidates, config_lines, plugstack_path

_ANSWER_SECONDS = 20
_KEEP_SECONDS = 60  # a job may start a thousand steps a minute
#: `srun --no-allocate` makes up an id from here on, which the controller does not know.
_FIRST_MADE_UP_JOB = 0xFFFF0000
#: squeue's fields for the keys of `match`.
_FIELDS = {"partition": "%P", "account": "%a", "qos": "%q"}
#: A job's share of some nodes, as scontrol gives it: "Nodes=a[1-2] CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:0,2)".
_SHARE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=.* GRES\w*=(.*)", re.MULTILINE)
_GPU_INDEXES = re.compile(r"\b(?:gpu|shard|mps)\b[^(]*\(IDX:([\d,-]+)\)")
#: Newer releases give a job's part of each GPU in turn: "shard:1(0/2,1/2)".
_GPU_PARTS = re.compile(r"\b(?:shard|mps)\b[^(]*\(([\d/,]+)\)")


class Installation(NamedTuple):
    """Which Slurm to ask: the one that runs the step."""

    slurmstepd: Path
    config: str  # slurmd's SLURM_CONF, or empty


class Controller:
    """Runs Slurm's commands, and caches their answers. Each call blocks, and may raise Failure."""

    def __init__(self) -> None:
        self._answers: dict[tuple[Installation, tuple[str, ...]], tuple[float, str]] = {}

    def facts_of(self, job: int, keys: Collection[str], slurm: Installation) -> dict[str, str]:
        """Return what a job has for these keys of `match`. A key for which it has nothing is left out."""
        facts: dict[str, str] = {}
        if job >= _FIRST_MADE_UP_JOB:
            return facts
        if _FIELDS.keys() & keys:
            facts.update(
                zip(_FIELDS, self._row(job, "|".join(_FIELDS.values()), slurm).split("|"), strict=False)
            )
        if "comment" in keys:  # asked separately, because a user could put a forged row into a comment
            facts["comment"] = self._row(job, "%k", slurm)
        return {key: value for key, value in facts.items() if value not in ("", "(null)")}

    def _row(self, job: int, fields: str, slurm: Installation) -> str:
        listed = self._ask(
            slurm, "squeue", "--noheader", "--states=all", f"--jobs={job}", f"--format=%A|{fields}"
        )
        for line in listed.splitlines():  # the id of an array stands for all of its jobs
            id, _, row = line.partition("|")
            if id == str(job):
                return row
        raise Failure(f"squeue does not list job {job}")

    def hands_out_gpus(self, node: str, slurm: Installation) -> bool:
        """Whether Slurm tells the node's jobs which GPUs are theirs. With `CountOnly` it only counts them."""
        resources = self._ask(
            slurm, "sinfo", "--noheader", "--all", "--Node", f"--nodes={node}", "--format=%G"
        )
        return re.search(r"(^|,)gpu\b", resources, re.MULTILINE) is not None and not any(
            not hosts or self._is_among(node, hosts, slurm) for hosts in _count_only_hosts(slurm)
        )

    def gpu_numbers(self, job: int, node: str, slurm: Installation) -> list[int]:
        """Return what SLURM_JOB_GPUS would say on a node. A step has only the first node's value."""
        if job >= _FIRST_MADE_UP_JOB:
            return []
        # The id of an array or of a heterogeneous job stands for all of its jobs.
        listed = self._ask(slurm, "scontrol", "--details", "show", "job", str(job))
        for record in re.split(r"(?<=\n\n)(?=JobId=)", listed):  # a comment may have an empty line too
            for hosts, resources in _SHARE.findall(record) if record.startswith(f"JobId={job} ") else ():
                if self._is_among(node, hosts, slurm):
                    return _gpus_in(resources)
        return []

    def _is_among(self, node: str, hosts: str, slurm: Installation) -> bool:
        """Whether a host list such as `gpu[01-16]` has a node."""
        return node == hosts or node in self._ask(slurm, "scontrol", "show", "hostnames", hosts).split()

    def _ask(self, slurm: Installation, *command: str) -> str:
        now = time.monotonic()
        answers = {key: value for key, value in list(self._answers.items()) if value[0] > now}
        if (slurm, command) not in answers:
            answers[slurm, command] = now + _KEEP_SECONDS, _run(slurm, *command)
        self._answers = answers
        return answers[slurm, command][1]


def _gpus_in(resources: str) -> list[int]:
    """Return the numbers of the GPUs that scontrol's list of resources gives a job, in whole or in part."""
    ranges = re.findall(r"(\d{1,4})(?:-(\d{1,4}))?", ",".join(_GPU_INDEXES.findall(resources)))
    numbers = [n for first, last in ranges for n in range(int(first), int(last or first) + 1)]
    for parts in _GPU_PARTS.findall(resources):
        numbers += [n for n, part in enumerate(parts.split(",")) if not part.startswith("0")]
    return numbers


def _count_only_hosts(slurm: Installation) -> Iterator[str]:
    """Yield the NodeName of each line of gres.conf that has GPUs with `CountOnly`, or "" if it has none."""
    for line in _lines_of("gres.conf", slurm.config):
        settings = {key.lower(): value for key, value in re.findall(r'(\w+)\s*=\s*"?([^\s"]+)', line)}
        if settings.get("name") == "gpu" and "countonly" in settings.get("flags", "").lower():
            yield settings.get("nodename", "")


def shares_containers_between_jobs(config: str) -> bool:
    """Whether pyxis knows a container by its name alone, as it does by default. `config` is SLURM_CONF."""
    found = _slurm_conf(config)
    stack = _lines(plugstack_path(found, _lines(found))) if found else []
    return not any("container_scope=job" in line for line in stack)


def _lines_of(name: str, config: str) -> list[str]:
    """Return the lines of a file that lies beside slurm.conf."""
    found = _slurm_conf(config)
    return _lines(f"{os.path.dirname(found)}/{name}") if found else []


def _slurm_conf(config: str) -> str | None:
    return next(filter(os.path.exists, config_candidates(config)), None)


def _lines(path: str) -> list[str]:
    return config_lines(path, _read, glob.glob)


def _read(path: str) -> str | None:
    return Path(path).read_text(errors="replace") if os.path.isfile(path) else None


def _run(slurm: Installation, name: str, *args: str) -> str:
    prefix = slurm.slurmstepd.parents[1]
    program = shutil.which(name, path=f"{prefix}/bin:{os.environ.get('PATH', os.defpath)}")
    if program is None:
        raise Failure(f"the daemon needs Slurm's {name}, which is neither in {prefix}/bin nor in its PATH")
    env = {"SLURM_CONF": slurm.config} if slurm.config else {}
    try:
        result = subprocess.run(
            [program, *args], env=env, capture_output=True, errors="replace", timeout=_ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Failure(f"{name} did not answer within {_ANSWER_SECONDS} s") from None
    if result.returncode:
        raise Failure(f"{name} failed: {' '.join(result.stderr.split())[:200]}")
    return result.stdout
