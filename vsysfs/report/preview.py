"""What each view of a policy gets on this host, as far as `check` can know that before a job starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vsysfs.base.errors import BadInput
from vsysfs.host.inventory import Port
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.file.model import Filter, ViewRule
from vsysfs.policy.selection.matching import is_for_this_node
from vsysfs.policy.selection.reasons import rule_text
from vsysfs.policy.selection.sources import SOURCES
from vsysfs.report.devices import Listed
from vsysfs.report.survey import Survey

#: What `Preview.depends` calls whoever grants a job its devices.
RUNTIME = "the runtime"


@dataclass(frozen=True)
class PolicyWarning:
    kind: str
    views: tuple[str, ...]
    devices: tuple[str, ...]
    message: str


@dataclass(frozen=True)
class Preview:
    """One view of a policy, with the devices that it would get."""

    rule: ViewRule
    #: What `mount` or `run` would give here and now. A view that skips gets nothing.
    assignment: Assignment
    devices: Sequence[Listed]
    #: A description of "gpus" and of "rdma", for each that a container's grant or a job's variables decide.
    depends: Mapping[str, str]
    #: The view's `hostname` does not match this node. A replayed host's name is not known, so there this
    #: means that the view has a `hostname` and names devices that the host lacks.
    for_other_nodes: bool = False

    @property
    def among_granted(self) -> bool:
        """Whether a container gets only those of the view's devices that its runtime granted."""
        return self.rule.match is not None and not self.rule.grant and not self.rule.skip

    @property
    def settled(self) -> bool:
        """Whether the view gets just these devices, whatever the container or job."""
        return not (self.rule.skip or self.among_granted or self.rule.sources or self.rule.hostnames)

    def chosen_by(self, key: str) -> list[Listed]:
        """Return the devices of one key of the policy, such as "gpus"."""
        return [d for d in self.devices if (d.adapter if isinstance(d, Port) else d).group == key]


def preview_views(survey: Survey, only: str | None) -> list[Preview]:
    rules = [rule for rule in survey.policy.views if only in (None, rule.name)]
    if only is not None and not rules:
        survey.assign(only)  # raises BadInput, which lists the policy's views
    return [_preview(survey, rule) for rule in rules]


def _preview(survey: Survey, rule: ViewRule) -> Preview:
    if rule.skip:
        return Preview(rule, Assignment(), [], {})
    if survey.host.live and not is_for_this_node(rule):
        return _for_other_nodes(rule, "none on this node")
    try:
        assignment = survey.assign(rule.name)
    except BadInput as error:
        if survey.host.live or not rule.hostnames:
            raise
        return _for_other_nodes(rule, f"if its `hostname` matches this host, it fails: {error}")
    return Preview(rule, assignment, survey.held(assignment), _depends(rule))


def _for_other_nodes(rule: ViewRule, words: str) -> Preview:
    return Preview(rule, Assignment(), [], {"gpus": words, "rdma": "likewise"}, for_other_nodes=True)


def _depends(rule: ViewRule) -> dict[str, str]:
    found = {}
    for key, selector in (("gpus", rule.gpus), ("rdma", rule.rdma)):
        if source := rule.sources.get(key):
            found[key] = SOURCES[key][source].gives
        elif selector == "granted" and (rule.match or rule.grant):
            found[key] = f"those that {RUNTIME} grants"
    nearest = rule.uses_nearest
    if nearest and "rdma" in found:
        found["rdma"] = f"the nearest to its GPUs of {found['rdma']}"
    elif nearest and rule.match and not rule.grant:
        found["rdma"] = f"the nearest to its GPUs of those that {RUNTIME} grants"
    elif nearest and "gpus" in rule.sources:
        found["rdma"] = "the nearest to its GPUs, or all if it has none"
    for key in found:
        selector = getattr(rule, key)
        if isinstance(selector, Filter) and selector.model_fields_set - {"source"}:
            found[key] += f", by {rule_text(rule, key)}"
    return found
