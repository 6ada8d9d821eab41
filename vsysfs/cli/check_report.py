"""The report of `vsysfs check`, as text and as data."""

from collections.abc import Mapping
from dataclasses import asdict

from vsysfs.cli.draw import text
from vsysfs.cli.draw.model import Drawing
from vsysfs.cli.output import Screen, print_json, styled
from vsysfs.host.inventory import Port
from vsysfs.policy.assignment import reason_key
from vsysfs.policy.file.wording import counted
from vsysfs.policy.selection.matching import matched_kinds
from vsysfs.report.check import Checked
from vsysfs.report.devices import fabric_of, id_of, is_bare, name_of
from vsysfs.report.host_data import host_data
from vsysfs.report.preview import RUNTIME, Preview
from vsysfs.report.survey import Survey

_UNMATCHED = {
    "granted": "A container or Slurm step that no view matches sees what it was granted.",
    "skip": "A container or Slurm step that no view matches is left alone.",
    "refuse": "A container or Slurm step that no view matches may not start.",
}
#: Who grants the devices, by what a view matches.
_GRANTERS = {
    "containers": RUNTIME,
    "Slurm steps": "Slurm",
    "containers and Slurm steps": f"{RUNTIME} or Slurm",
}


def drawing_of(checked: Checked) -> Drawing:
    held = {view.rule.name: view.devices for view in checked.views if not view.rule.skip}
    rebuilt = next(filter(None, (view.assignment.pci_tree for view in checked.views)), None)
    return Drawing(checked.survey, held, rebuilt)


def print_fleet(path: str, fleet: Mapping[str, Checked | str], *, as_json: bool) -> None:
    """Print the report on each host. `fleet` has an error message for a host on which the policy fails."""
    if as_json:
        print_json(
            hosts=[
                {"name": host, "error": found}
                if isinstance(found, str)
                else {"name": host, "error": None, **check_data(found)}
                for host, found in fleet.items()
            ]
        )
        return
    screen = Screen()
    for host, found in fleet.items():
        screen.line(styled(f"== {host} ==", "bold"))
        if isinstance(found, str):
            screen.paragraph(found, styled("error: ", "bold red"))
        else:
            print_report(path, found)
        screen.line()
    valid = sum(not isinstance(found, str) for found in fleet.values())
    screen.line(styled(f"{path} is valid on {valid} of {counted(len(fleet), 'host')}.", "bold"))


def print_report(path: str, checked: Checked) -> None:
    screen, drawing = Screen(), drawing_of(checked)
    policy, views, warnings = checked.survey.policy, checked.views, checked.warnings
    screen.line(f"Host: {drawing.summary}")
    if any(view.devices or view.assignment.pci_tree for view in views):
        text.print_tree(screen, drawing)
        text.print_matrix(screen, drawing)
    for view in views:
        screen.line()
        _print_view(screen, drawing, view)
    screen.line()
    screen.paragraph(_UNMATCHED[policy.unmatched])
    if policy.limit:
        where = policy.where("limit")
        screen.paragraph(f"The limit at {where} caps every container or Slurm step that is not skipped.")
    for warning in warnings:
        screen.paragraph(warning.message, styled("warning: ", "bold yellow"))
    counts = f"{counted(len(policy.views), 'view')}, {counted(len(warnings), 'warning')}"
    screen.line(styled(f"{path} is valid: {counts}.", "bold"))


def _print_view(screen: Screen, drawing: Drawing, view: Preview) -> None:
    name, kinds = view.rule.name, matched_kinds(view.rule)
    if view.rule.skip:
        screen.line(styled(name, "bold"), f": {kinds} that match are left alone")
        return
    use = "for mount, run and --view"
    if view.rule.grant:
        use = f"grants its devices to containers that {'match' if view.rule.match else 'ask for it'}"
    elif view.among_granted:
        use = f"for {kinds} that match"
    if view.rule.hostnames:
        use += f", on nodes named {' or '.join(view.rule.hostnames)}"
    screen.line(text.view_label(drawing, name), f": {use}")
    for key in ("gpus", "rdma"):
        names = ", ".join(name_of(d) + (" (no ibdev)" if is_bare(d) else "") for d in view.chosen_by(key))
        if key in view.depends:
            words = view.depends[key].replace(RUNTIME, _GRANTERS[kinds])
            words += f" (here and now: {names})" if names else ""
        elif names and view.among_granted:
            words = f"{names}, as far as {_GRANTERS[kinds]} grants them"
        elif not names and getattr(view.rule, key) == "granted":
            words = "none (`granted`, the default, means none outside a container)"
        else:
            words = names or "none"
        screen.paragraph(words, f"  {key:12}")
    for key, held in fabric_of(view.assignment).items():
        screen.paragraph(", ".join(map(str, held)), f"  {key.partition('_')[0]:12}")
    if any(rule.rebuild_pci for rule in drawing.survey.policy.views):
        screen.paragraph("rebuilt" if view.rule.rebuild_pci else "the host's", f"  {'PCI tree':12}")


def check_data(checked: Checked) -> dict[str, object]:
    return {
        "views": [_view_data(checked.survey, view) for view in checked.views],
        "unmatched": checked.survey.policy.unmatched,
        "warnings": [asdict(warning) for warning in checked.warnings],
        "host": host_data(checked.survey),
    }


def _view_data(survey: Survey, view: Preview) -> dict[str, object]:
    reasons, tree = view.assignment.reasons, view.assignment.pci_tree
    return {
        "name": view.rule.name,
        "skip": view.rule.skip,
        "grant": view.rule.grant,
        "among_granted": view.among_granted,
        "depends": view.depends,
        **{key: list(map(id_of, view.chosen_by(key))) for key in ("gpus", "rdma")},
        **fabric_of(view.assignment),
        "rebuild_pci": view.rule.rebuild_pci,
        "moved": {m.function.address: f"/sys/{m.path}" for m in tree.moves(survey.inventory)} if tree else {},
        "reasons": {
            id_of(d): reasons.get(reason_key(d.id) if isinstance(d, Port) else d.key) for d in view.devices
        },
    }
