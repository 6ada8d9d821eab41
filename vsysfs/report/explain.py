"""Follows a path through a view as the kernel would, asking the view about each name on the way."""

import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vsysfs.base.control import request
from vsysfs.base.errors import BadInput
from vsysfs.base.job_socket import ask_about_own_job
from vsysfs.base.protocol import Explain, Locate
from vsysfs.host.pci import address_above
from vsysfs.policy.selection.locate import path_of_device
from vsysfs.report.survey import surveyed
from vsysfs.view.view import View

_MAX_LINKS = 40
_MAX_PATH = 4096
#: No device lies this many folders below a hidden bridge.
_MAX_BELOW = 64


@dataclass(frozen=True)
class Step:
    """A view's answer about one path, in which only the last name may be a link."""

    path: str  # such as "sys/class/net"
    state: str
    reason: str
    mode: int | None = None  # None if nothing is there
    link: str | None = None
    refused: bool = False
    audit: bool = False  # the view is only audited, so the job has the real /sys

    @classmethod
    def of(cls, path: str, verdict: Mapping[str, Any]) -> Self:
        facts = {key: verdict[key] for key in ("state", "reason", "mode", "link", "refused")}
        return cls(path, **facts, audit=verdict.get("audit", False))

    @property
    def answer(self) -> str:
        """The state, in words that are true of the job as it runs."""
        return f"would be {self.state}" if self.audit and self.state != "absent" else self.state


def explain_in_policy(path: str, policy: Path, view_name: str | None, host: str | None) -> list[Step]:
    with surveyed(host, policy) as survey:
        view = View(survey.host, survey.inventory, survey.assign(view_name))

        def ask(here: str) -> Step:
            return Step.of(here, view.explain(here).as_dict())

        return (
            _walk_to_device(path_of_device(path, survey.inventory), ask)
            if _is_device(path)
            else walk(path, ask)
        )


def explain_in_container(path: str, container: str, runtime_dir: str) -> list[Step]:
    def ask(here: str) -> Step:
        return Step.of(here, request(runtime_dir, Explain(container, here)))

    return (
        _walk_to_device(request(runtime_dir, Locate(path))["path"], ask)
        if _is_device(path)
        else walk(path, ask)
    )


def explain_in_own_job(path: str) -> list[Step]:
    """Ask the node's daemon about the Slurm step that this process is in."""

    def ask(here: str) -> Step:
        return Step.of(here, ask_about_own_job(op="explain", path=here))

    if _is_device(path):
        return _walk_to_device(ask_about_own_job(op="locate", device=path)["path"], ask)
    return walk(path, ask)


def _walk_to_device(on_host: str, ask: Callable[[str], Step]) -> list[Step]:
    """Walk to a device's folder, given its path on the host.

    If `rebuild_pci` has moved the folder, reach it through its function's link in /sys/bus/pci/devices.
    """
    steps, address = walk(on_host, ask), address_above(on_host)
    if steps[-1].mode is None and address:
        moved = walk(f"/sys/bus/pci/devices/{address}{on_host.rpartition(address)[2]}", ask)
        return steps if moved[-1].mode is None else moved
    return steps


def _is_device(text: str) -> bool:
    return "/" not in text and text not in ("", "sys") and len(text) < _MAX_PATH


def walk(path: str, ask: Callable[[str], Step]) -> list[Step]:
    """Follow `path`, and return a step for each link on the way and a last one with the answer.

    `ask` returns the view's answer about one path.
    """
    if len(path) >= _MAX_PATH:
        raise BadInput(f"a path has at most {_MAX_PATH - 1} characters")
    links: list[Step] = []
    done: list[str] = []
    todo = path.split("/")
    while todo:
        name, *todo = todo
        if name == "..":
            done = done[:-1]
        if name in ("", ".", ".."):
            continue
        here = "/".join([*done, name])
        if here != "dev" and not _in_view(here):
            return _left_view(path, here, links)
        step = ask(here)
        if step.mode is None:
            return [*links, _with_deeper_reason(step, todo, ask)]
        if step.link is not None:
            links.append(step)
            if len(links) > _MAX_LINKS:
                return [*links, Step(here, "absent", "its links form a loop")]
            done = [] if step.link.startswith("/") else done
            todo = step.link.split("/") + todo
        elif todo and not stat.S_ISDIR(step.mode):
            return [*links, Step(here, "absent", "it is not a folder, so nothing is below it")]
        else:
            done.append(name)
    end = "/".join(done)
    return [*links, ask(end)] if _in_view(end) else _left_view(path, end, links)


def _in_view(path: str) -> bool:
    return f"{path}/".startswith(("sys/", "dev/infiniband/"))


def _left_view(asked: str, reached: str, links: list[Step]) -> list[Step]:
    if not links:
        raise BadInput(
            f"{asked!r} is not in /sys or /dev/infiniband; try a path such as /sys/class/infiniband/mlx5_0"
        )
    return [*links, Step(reached, "absent", "the path leads out of the view")]


def _with_deeper_reason(stop: Step, rest: list[str], ask: Callable[[str], Step]) -> Step:
    """Return the deepest hidden step on the rest of the path, or else `stop`.

    The kernel would stop at a hidden bridge. The useful reason is that of the device behind it, because
    policies name devices.
    """
    names = [name for name in rest if name not in ("", ".")]
    if stop.state != "hidden" or ".." in names:
        return stop
    del names[_MAX_BELOW:]
    while names:
        if (deeper := ask("/".join([stop.path, *names]))).state == "hidden":
            return deeper
        names.pop()
    return stop
