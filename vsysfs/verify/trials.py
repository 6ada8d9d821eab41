"""Chooses the views that `verify` tries, and writes a policy for each that `vsysfs run` can serve."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vsysfs.host.inventory import Port
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.file.document import read_document
from vsysfs.policy.file.load import load_policy
from vsysfs.policy.selection.access import usable_gpus
from vsysfs.policy.selection.numbering import counted_gpus
from vsysfs.report.devices import carries_data, is_down
from vsysfs.report.preview import Preview, preview_views
from vsysfs.report.survey import Survey
from vsysfs.view.view import View

Keys = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    name: str
    policy: Path  # it has just this view
    assignment: Assignment
    view: View


def choose_trials(survey: Survey, text: bytes, only: str | None, folder: Path) -> list[Trial]:
    """Return the policy's views for this node or, if it has none, the usual ones. Raises BadInput.

    `text` is what the survey's policy was read from. A policy for each view is written into `folder`. It
    keeps all of the user's settings except `audit`, under which `run` would make no view.
    """
    top: Keys = {}
    if path := survey.policy.path:
        data = read_document(text).data
        assert isinstance(data, dict)
        top = data | {"audit": False}
        if top.get("topology"):
            top["topology"] = str(path.absolute().parent / str(top["topology"]))
    written = top.get("views") or []
    names = [rule.name for rule in survey.policy.views]
    by_name = dict(zip(names, [written] if isinstance(written, dict) else written, strict=True))

    def trial(keys: Keys) -> Trial:
        file = folder / f"policy-{len(list(folder.glob('policy-*')))}.json"
        file.write_text(json.dumps(top | {"views": [keys]}))
        assignment = replace(survey, policy=load_policy(file)).assign(None)
        return Trial(str(assignment.view), file, assignment, View(survey.host, survey.inventory, assignment))

    gpus = _gpus_to_try(survey)
    previews = [view for view in preview_views(survey, only) if only or not view.rule.skip]
    previews = [view for view in previews if only or not view.for_other_nodes]
    if only:
        survey.assign(only)  # refuses a view that skips
    if previews:
        return [trial(by_name[view.rule.name] | _sample_grant(view, gpus)) for view in previews]
    trials = [trial(keys) for keys in _gpu_views(gpus)]
    if not any(found.assignment.ports for found in trials):
        trials += map(trial, _adapter_views(survey))
    return [*trials, trial({"name": "no device", "gpus": "none", "rdma": "none"})]


def _gpus_to_try(survey: Survey) -> list[str]:
    """Return the addresses of the GPUs that a job could get, and that this user may open."""
    allowed = survey.allowed().gpus
    gpus = [gpu for gpu in counted_gpus(survey.inventory) if gpu.key in allowed]
    return [gpu.address for gpu in (usable_gpus(gpus) if survey.host.live else gpus)]


def _gpu_views(gpus: list[str]) -> Iterator[Keys]:
    # The first and the last are mostly on different sockets, and in different NVLink pairs.
    for name, least, chosen in (
        ("one GPU", 1, gpus[:1]),
        ("two GPUs", 2, gpus[:1] + gpus[-1:]),
        ("all GPUs", 3, gpus),
    ):
        if len(gpus) >= least:
            yield {"name": name, "gpus": chosen, "rdma": "nearest"}


def _adapter_views(survey: Survey) -> Iterator[Keys]:
    ports = [port for port in survey.held(survey.allowed()) if isinstance(port, Port) and carries_data(port)]
    if ports:
        yield {"name": "one adapter", "gpus": "none", "rdma": [min(ports, key=is_down).label]}
    if len(ports) > 1:
        yield {"name": "all adapters", "gpus": "none", "rdma": "all"}


def _sample_grant(view: Preview, gpus: list[str]) -> Keys:
    """Return keys that stand for what a runtime or batch system would give a view that waits for that."""
    keys: Keys = {}
    if "gpus" in view.depends and not view.assignment.gpus and gpus:
        keys["gpus"] = gpus[: 2 if len(gpus) > 2 else 1]
    if "rdma" in view.depends and view.rule.rdma == "granted":
        keys["rdma"] = "nearest" if keys or view.assignment.gpus else "all"
    return keys
