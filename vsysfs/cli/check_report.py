"""The report of `vsysfs check`, as text and as data."""

from collections.abc import Sequence
from dataclasses import asdict

from vsysfs.cli.concern import Concern
from vsysfs.cli.draw import text
from vsysfs.cli.draw.data import host_data
from vsysfs.cli.draw.model import Device, Drawing
from vsysfs.cli.outlook import Outlook
from vsysfs.cli.output import Screen, counted, styled
from vsysfs.policy.model import Policy

_UNMATCHED = {
    "granted": "A container that no view matches sees what the runtime granted it.",
    "skip": "A container that no view matches is left alone.",
    "refuse": "A container that no view matches may not start.",
}


def print_report(
    path: str, policy: Policy, drawing: Drawing, outlooks: Sequence[Outlook], concerns: Sequence[Concern]
) -> None:
    screen = Screen()
    screen.line(f"Host: {text.summary(drawing)}")
    if any(map(drawing.views_of, drawing.devices)):
        text.print_tree(screen, drawing)
        text.print_matrix(screen, drawing)
    for outlook in outlooks:
        screen.line()
        _print_view(screen, drawing, outlook)
    screen.line()
    screen.paragraph(_UNMATCHED[policy.unmatched])
    if policy.limit:
        screen.paragraph(f"The limit at {policy.where('limit')} caps every container that is not skipped.")
    for concern in concerns:
        screen.paragraph(concern.message, styled("warning: ", "bold yellow"))
    views, warnings = counted(len(policy.views), "view"), counted(len(concerns), "warning")
    screen.line(styled(f"{path} is valid: {views}, {warnings}.", "bold"))


def _print_view(screen: Screen, drawing: Drawing, outlook: Outlook) -> None:
    name, assignment = outlook.rule.name, outlook.assignment
    if assignment is None:
        screen.line(styled(name, "bold"), ": containers that match are left alone")
        return
    use = "for mount, run and --view"
    if outlook.rule.grant:
        use = f"grants its devices to containers that {'match' if outlook.rule.match else 'ask for it'}"
    elif outlook.among_granted:
        use = "for containers that match"
    screen.line(text.view_label(drawing, name), f": {use}")
    for key, kinds in (("gpus", ["gpu"]), ("rdma", ["port", "bare"])):
        names = ", ".join(_label(device) for device in drawing.held_by(name, *kinds))
        if key in outlook.depends:
            words = outlook.depends[key] + (f" (here and now: {names})" if names else "")
        elif names and outlook.among_granted:
            words = f"{names}, as far as the runtime grants them"
        elif not names and getattr(outlook.rule, key) == "granted":
            words = "none (`granted`, the default, means none outside a container)"
        else:
            words = names or "none"
        screen.paragraph(words, f"  {key:12}")
    if assignment.nvswitches:
        screen.paragraph(", ".join(sorted(assignment.nvswitches)), f"  {'nvswitches':12}")
    if assignment.imex_channels:
        screen.paragraph(", ".join(map(str, sorted(assignment.imex_channels))), f"  {'imex':12}")


def _label(device: Device) -> str:
    return f"{device.id} (no ibdev)" if device.kind == "bare" else device.name


def report_data(
    policy: Policy, drawing: Drawing, outlooks: Sequence[Outlook], concerns: Sequence[Concern]
) -> dict[str, object]:
    return {
        "version": 1,
        "views": [_view_data(drawing, outlook) for outlook in outlooks],
        "unmatched": policy.unmatched,
        "warnings": [asdict(concern) for concern in concerns],
        "host": host_data(drawing),
    }


def _view_data(drawing: Drawing, outlook: Outlook) -> dict[str, object]:
    rule, assignment = outlook.rule, outlook.assignment
    held = {
        device.full_name if device.port else device.id: device
        for device in drawing.devices
        if rule.name in drawing.views_of(device)
    }
    return {
        "name": rule.name,
        "skip": rule.skip,
        "grant": rule.grant,
        "among_granted": outlook.among_granted,
        "depends": outlook.depends,
        "gpus": [name for name, device in held.items() if device.kind == "gpu"],
        "rdma": [name for name, device in held.items() if device.kind in ("port", "bare")],
        "nvswitches": [name for name, device in held.items() if device.kind == "nvswitch"],
        "imex_channels": sorted(assignment.imex_channels) if assignment else [],
        "reasons": {name: assignment.reasons.get(d.id) for name, d in held.items()} if assignment else {},
    }
