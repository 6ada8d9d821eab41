"""Finds the container that a user means."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

from vsysfs.base.errors import BadInput


class Named(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def name(self) -> str: ...


_T = TypeVar("_T", bound=Named)


def step_names(job: int | str, step: str) -> tuple[str, str]:
    """Return the id and the name of a Slurm step."""
    return f"{job}.{step}", f"Slurm job {job}, step {step}"


def job_of(container: Named) -> str | None:
    """Return the id of a Slurm step's job, or None for any other container."""
    job, _, step = container.id.partition(".")
    return job if container.name == step_names(job, step)[1] else None


def find_named(text: str, containers: Iterable[_T]) -> _T:
    """Return the one container that `text` names. Raises BadInput if there is none, or several.

    A whole id or name is tried first, and then a Slurm job's id, which stands for that job's steps. Last come
    the start of an id, and any run of the names in a pod's `namespace/pod/container`.
    """
    everyone = list(containers)
    found = [c for c in everyone if text and text in (c.id, c.name)]
    found = found or [c for c in everyone if job_of(c) == text]
    others = (c for c in everyone if text and not job_of(c))
    found = found or [c for c in others if c.id.startswith(text) or f"/{text}/" in f"/{c.name}/"]
    if len(found) != 1:
        raise BadInput(f"{len(found) or 'no'} containers match {text!r}; see `vsysfs status`")
    return found[0]
