"""Says why a view lacks each device. The cause is the first step of the choice that dropped it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import get_args

from vsysfs.host.inventory import Group
from vsysfs.policy.assignment import channel_key, mad_key, reason_key
from vsysfs.policy.file.model import Filter, RdmaFilter
from vsysfs.policy.selection.devices import Devices
from vsysfs.policy.selection.reasons import rule_text
from vsysfs.policy.selection.selectors import Selector

NOT_GRANTED = "it was not granted to this container"
_GROUPS: tuple[Group, ...] = get_args(Group)

#: One step of a choice: its selectors, and all that they chose. The next step chooses among those devices.
Step = tuple[Sequence[Selector], Devices]


def lost_by_container(granted: Devices, steps: Sequence[Step], *, privileged: bool) -> dict[str, str]:
    """Return `Assignment.left_out` for a container."""
    causes = {key: why for group in _GROUPS for key, why in _causes(group, granted, steps).items()}
    kept = steps[-1][1]
    for adapter, number, kind in sorted(granted.mad - kept.mad):
        if (adapter, number) in kept.ports:
            selectors = next(
                selectors for selectors, chosen in steps if (adapter, number, kind) not in chosen.mad
            )
            causes[mad_key((adapter, number), kind)] = selectors[0].cite("umad", "false")
    return causes if privileged else causes | dict.fromkeys(("gpus", "rdma", "imex_channels"), NOT_GRANTED)


def left_out_of_view(whole: Devices, steps: Sequence[Step]) -> dict[str, str]:
    """Return `Assignment.left_out` for a view that chooses among all of a host's devices.

    Those may be thousands, so each group's most common cause is stored once, under the group's name.
    """
    found: dict[str, str] = {}
    for group in _GROUPS:
        causes = _causes(group, whole, steps)
        for usual, _ in Counter(causes.values()).most_common(1):
            found |= {group: usual} | {key: why for key, why in causes.items() if why != usual}
    return found


def _keys(group: Group, devices: Devices) -> set[str]:
    if group == "rdma":
        return set(map(reason_key, devices.ports))
    return (
        set(map(channel_key, devices.imex_channels))
        if group == "imex_channels"
        else set(getattr(devices, group))
    )


def _causes(group: Group, offered: Devices, steps: Sequence[Step]) -> dict[str, str]:
    causes: dict[str, str] = {}
    left = _keys(group, offered)
    for selectors, chosen in steps:
        dropped = left - _keys(group, chosen)
        causes |= _dropped_by(selectors[0], group, dropped, has_gpus=bool(chosen.gpus))
        left -= dropped
    return dict(sorted(causes.items()))


def _dropped_by(selector: Selector, group: Group, dropped: set[str], *, has_gpus: bool) -> dict[str, str]:
    rule = selector.rule
    value = getattr(rule, group)
    is_limit = rule is selector.policy.limit

    def cite(why: str) -> str:
        return selector.cite(group, f"cut by `limit`: {why}" if is_limit else why)

    @cache
    def alone(part: Filter) -> tuple[str, set[str]]:
        """Return one key of a filter as text, and what that would keep by itself."""
        narrowed = rule.model_copy(update={group: part, "failover": False})
        kept = replace(selector, rule=narrowed, doubts={}).select()[0]
        return rule_text(narrowed, group)[1:-1], _keys(group, kept)

    def cause(key: str) -> str:
        if isinstance(value, tuple):
            return f"not in the list {rule_text(rule, group)}"
        for part in _parts(value) if isinstance(value, Filter) else ():
            text, kept = alone(part)
            if key not in kept:
                return f"left out by `{text}`"
        if group == "rdma" and rule.uses_nearest:
            if not has_gpus and not selector.job.contained:
                return "with no GPU, `nearest` means `granted`, which outside a container is none"
            return "not among the nearest to its GPUs" if has_gpus else "`nearest`, and it has no GPU"
        if value == "granted" and not selector.job.contained:
            return "granted, which outside a container is none"
        return "another view, with `grant`, chose others" if value == "granted" else rule_text(rule, group)

    return {key: cite(cause(key)) for key in dropped}


def _parts(whole: Filter) -> list[Filter]:
    """Split a filter into filters of one key each, to find which key dropped a device.

    `nearest` and `include` are left out, because they do not test a device by itself.
    """
    kind = type(whole)
    names = [name for name, field in kind.model_fields.items() if getattr(whole, name) != field.default]
    keys = [
        {name: getattr(whole, name)} for name in names if name not in ("nearest", "include", "full_member")
    ]
    if isinstance(whole, RdmaFilter) and whole.full_member:
        keys.append({"pkey": whole.pkey, "full_member": True})
    return [kind().model_copy(update=key) for key in keys]
