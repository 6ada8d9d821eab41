"""What `install` warns of in a policy that is valid, but will not do what its author expects."""

from vsysfs.policy.file.model import Policy
from vsysfs.policy.file.wording import quoted
from vsysfs.policy.selection.matching import can_match_a_step

_WITH_PODS = ("containerd", "crio", "usernetes")


def unknowable_matches(policy: Policy, engine: str) -> list[str]:
    """Return a warning for each view that matches on labels, which no hook can learn."""
    remedy = "match on `namespace` or `annotations`, or run `vsysfs serve --nri`"
    remedy = remedy if engine in _WITH_PODS else "only Kubernetes pods have them, through NRI"
    return [
        f"warning: {policy.where('views', number, 'match', 'labels')}: {engine} tells vsysfs no labels, so "
        f"view {quoted(view.name)} matches nothing there; {remedy}."
        for number, view in enumerate(policy.views)
        if view.match and view.match.labels
    ]


def no_view_for_steps(policy: Policy) -> list[str]:
    """Return a warning if no view can narrow a Slurm step. An opt-out beside the others does not count."""
    views = [view for view in policy.views if not view.skip] or policy.views
    if not views or any(map(can_match_a_step, views)):
        return []
    return [
        f"warning: {policy.where('views')}: no view can narrow a Slurm step; `match: {{}}` takes them all."
    ]


def risks_of_audit(policy: Policy, on_error: str) -> list[str]:
    """Return a warning if the policy only audits, but `on_error` could still keep jobs from starting."""
    risk = (
        "warning: the policy only audits, but while the daemon is down nothing with a GPU or adapter starts"
    )
    return [f"{risk}; add --on-error skip."] if policy.audit and on_error == "fail" else []
