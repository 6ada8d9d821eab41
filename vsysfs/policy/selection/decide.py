"""Applies a policy: decides which devices a view, a container or a whole node gets."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from vsysfs.base.errors import BadInput, Forbidden
from vsysfs.host.inventory import BARE, Inventory
from vsysfs.host.kinds.imex import possible_channels
from vsysfs.host.tree import Host
from vsysfs.oci.container import Container
from vsysfs.policy.assignment import DOUBT, Assignment, reason_key
from vsysfs.policy.file.model import Limit, Policy, Selection, ViewRule
from vsysfs.policy.file.wording import Place, listed, near_match, quoted
from vsysfs.policy.selection.access import may_open
from vsysfs.policy.selection.causes import Step, left_out_of_view, lost_by_container
from vsysfs.policy.selection.devices import Devices, everything, of_split_gpus
from vsysfs.policy.selection.grants import granted_by
from vsysfs.policy.selection.harm import with_harm
from vsysfs.policy.selection.matching import first_match, matches
from vsysfs.policy.selection.passed_through import passed_through
from vsysfs.policy.selection.peer_stubs import needs_peer_stubs
from vsysfs.policy.selection.reasons import KEYS, rule_text
from vsysfs.policy.selection.selectors import Selector
from vsysfs.policy.selection.sources import Job
from vsysfs.policy.topology.efa_groups import listed_gpus
from vsysfs.policy.topology.rebuild import rebuild

log = logging.getLogger(__name__)

_STALE_VARIABLE = (
    "unset NCCL_TOPO_FILE: `rebuild_pci` gives the adapters addresses that the file lacks, "
    "so NCCL would find them far from every GPU"
)
_BLIND_AGENT = "its view has no device; if it must find them, put a view with `skip: true` first"


@dataclass(frozen=True)
class Skipped:
    """The decision to leave a container as it would be without vsysfs."""

    reason: str


def assign_view(
    policy: Policy,
    name: str | None,
    host: Host,
    inventory: Inventory,
    environ: Mapping[str, str],
    *,
    running: bool = False,
) -> Assignment:
    """Return the devices that a view chooses among the host's, within `limit`. Raises BadInput.

    With `running`, it is for a command that this process is about to run, which keeps its IMEX channels.
    """
    view = _view_named(policy, name)
    limit = _limit(policy, host, inventory, environ)
    had = Devices(imex_channels=frozenset(inventory.imex_channels if running else ()))
    allowed = limit.select()[0]
    selector = _for_rule(limit, view, replace(limit.job, running=running), allowed, had)
    devices, reasons = selector.select()
    kept, why = passed_through(selector, devices)
    devices, reasons = devices | kept, reasons | why
    left_out = left_out_of_view(everything(inventory), [([limit], allowed), ([selector], devices)])
    assignment = replace(_assignment([selector], devices, reasons), left_out=left_out)
    if running:
        usable = frozenset(port.id for port in inventory.ports if may_open(port.adapter.uverbs) is not False)
        assignment = with_harm(assignment, environ, inventory, Devices(ports=usable))
    return _with_pci_tree(assignment, [view], selector)


def assign_limit(policy: Policy, host: Host, inventory: Inventory, environ: Mapping[str, str]) -> Assignment:
    """Return all the devices that `limit` allows. Raises BadInput."""
    limit = _limit(policy, host, inventory, environ)
    allowed, reasons = limit.select()
    return _assignment([limit], allowed & everything(inventory), reasons)


def why_empty(policy: Policy, assignment: Assignment) -> str:
    """Return a warning if `assign_view` gave no device and the view did not ask for that, or else ""."""
    view, a = _view_named(policy, assignment.view), assignment
    stated = [selector for selector in (view.gpus, view.rdma) if selector != "granted"]
    named_channels = a.imex_channels and view.imex_channels != "granted"
    if a.gpus or a.ports or a.bare_functions or a.nvswitches or named_channels:
        return ""
    if stated and all(selector in ("none", "all") for selector in stated):
        return ""
    return f"view {quoted(view.name)} gets no device ({a.reasons['gpus']}; {a.reasons['rdma']})"


def changes_nothing(assignment: Assignment, inventory: Inventory) -> bool:
    """Whether an assignment keeps all of an inventory's devices, its tree and its peer-memory files."""
    if assignment.partitions or assignment.pci_tree:
        return False
    whole = everything(inventory)
    ports = assignment.ports | {(address, BARE) for address in assignment.bare_functions}
    kept = (assignment.gpus, assignment.nvswitches, ports, assignment.imex_channels)
    return kept == (whole.gpus, whole.nvswitches, whole.ports, whole.imex_channels) and (
        assignment.peermem != ("never" if inventory.peermem else "always")
    )


def grant_for(
    policy: Policy, container: Container, host: Host, inventory: Inventory, environ: Mapping[str, str]
) -> Assignment | None:
    """Return the devices to add to a new container, if the first view that matches it has `grant`."""
    container = _with_has_devices(container, _granted(container, host, inventory))
    view = None if container.pause else first_match(policy, container)
    return assign_view(policy, view.name, host, inventory, environ) if view and view.grant else None


def assign_container(
    policy: Policy, container: Container, host: Host, inventory: Inventory, environ: Mapping[str, str]
) -> Assignment | Skipped:
    """Return a container's devices, or why it is left alone. Raises Failure if it may not start.

    It never gets more than its nodes grant, except for NVSwitches. `environ` is the daemon's own environment,
    which the sources of `limit` read.
    """
    if container.pause:
        return Skipped("a pause container")
    if container.own_kernel:
        return Skipped("it does not run on this kernel")
    whole, granted = everything(inventory), _granted(container, host, inventory)
    container = _with_has_devices(container, granted)
    matched = first_match(policy, container)
    if matched and matched.skip:
        return Skipped(
            f"{policy.where(*_place(policy, matched), 'skip')}: view {quoted(matched.name)} skips it"
        )
    manager = "" if matched else _why_it_manages_the_node(container)
    if manager and policy.limit is None:
        return Skipped(manager)
    if manager:
        granted |= whole
    asked = _asked_for(policy, container)
    granting = [view for view in asked if view.grant]
    narrowing = [view for view in asked if not view.grant]
    if not matched and not granting:
        if policy.unmatched == "skip" and not narrowing:
            return Skipped(f"{policy.where('unmatched')}: no view matches, and `unmatched` is skip")
        if policy.unmatched == "refuse" and not manager:
            raise Forbidden(f"{policy.where('unmatched')}: no view matches, and `unmatched` is refuse")

    # The driver of a device that `limit` names may load late, and from a container. So a missing device is
    # an error only for an unprivileged container that was granted a GPU or an adapter.
    has_all = container.privileged or bool(manager)
    strict = not has_all and bool(granted.gpus or granted.ports)
    limit = replace(_limit(policy, host, inventory, environ), strict=strict)
    offered = limit.select()[0] & replace(granted, nvswitches=whole.nvswitches)
    job = Job(container.env, container.annotations, contained=True, netdevs=container.netdevs)
    rules: Sequence[Selection] = granting or [matched or Selection()]
    selectors = [_for_rule(limit, rule, job, offered, _left_to_others(granted, granting)) for rule in rules]
    devices, reasons = _union(selectors)
    steps: list[Step] = [([limit], offered), (selectors, devices)]
    if narrowing:
        selectors = [_for_rule(limit, view, job, devices, granted) for view in narrowing]
        devices, reasons = _union(selectors)
        steps.append((selectors, devices))
    lost = lost_by_container(granted, steps, privileged=has_all)
    assignment = replace(_assignment(selectors, devices, reasons), left_out=lost)
    if matched and _is_agent(container):
        doubt = f"it mounts {container.agent_volume} as a device plugin does, but {_BLIND_AGENT}"
        return replace(assignment, reasons={**assignment.reasons, DOUBT: doubt})
    assignment = with_harm(assignment, container.env, inventory, granted, is_step=bool(container.slurm))
    if not (devices.gpus or devices.ports):  # it must start, even if the topology file does not fit
        return assignment
    return _with_pci_tree(assignment, [*rules, *narrowing], selectors[0])


def _why_it_manages_the_node(container: Container) -> str:
    """Return why a container needs to see all of the node's devices, or "" if it is a workload."""
    if container.privileged:
        return "a privileged container"
    if _is_agent(container):
        return f"a node agent: it mounts {container.agent_volume}, and was granted no device"
    return ""


def _is_agent(container: Container) -> bool:
    """Whether it is a device plugin, a DRA driver or the like, which offers the devices that it finds."""
    return bool(container.agent_volume) and not container.has_devices


def _with_pci_tree(assignment: Assignment, rules: Sequence[Selection], selector: Selector) -> Assignment:
    """Add the rebuilt PCI tree, if any of the views asks for it. Raises BadInput."""
    policy, inventory = selector.policy, selector.inventory
    view = next((rule for rule in rules if isinstance(rule, ViewRule) and rule.rebuild_pci), None)
    if view is None or policy.topology is None:
        return assignment
    try:
        tree = rebuild(policy.topology, selector.host, inventory)
    except BadInput as error:
        where = policy.where(*_place(policy, view), "rebuild_pci")
        raise BadInput(f"{where}: cannot rebuild the PCI tree from {error}") from None
    reasons = dict(assignment.reasons)
    if tree and selector.job.env.get("NCCL_TOPO_FILE") and any(m.renumbered for m in tree.moves(inventory)):
        reasons[DOUBT] = "; ".join(filter(None, (assignment.doubt, _STALE_VARIABLE)))
    return replace(assignment, pci_tree=tree, reasons=reasons)


def _granted(container: Container, host: Host, inventory: Inventory) -> Devices:
    granted = granted_by(container.nodes, host, inventory)
    return granted | everything(inventory) if container.privileged else granted


def _with_has_devices(container: Container, granted: Devices) -> Container:
    has_any = bool(granted.gpus or granted.ports or granted.nvswitches or granted.imex_channels)
    return replace(container, has_devices=container.has_devices or has_any)


def _union(selectors: Sequence[Selector]) -> tuple[Devices, dict[str, str]]:
    devices, reasons = Devices(), dict[str, str]()
    for selector in selectors:
        chosen, why = selector.select()
        devices, reasons = devices | chosen, why | reasons
    for selector in selectors:  # two views of one GPU each need the switches as much as one view of both
        switches = selector.nvswitches(len(devices.gpus))
        devices, reasons = devices | Devices(nvswitches=frozenset(switches)), reasons | switches
    return devices, reasons


def _view_named(policy: Policy, name: str | None) -> ViewRule:
    names = [view.name for view in policy.views]
    where = policy.where("views")
    if not names:
        raise BadInput(f"{where}: the policy has no view; add one under `views`")
    if name is None and len(names) > 1:
        raise BadInput(f"{where}: the policy has several views; choose with --view: {listed(names)}")
    if name is not None and name not in names:
        raise BadInput(f"{where}: no view {quoted(name)}; there are {listed(names)}{near_match(name, names)}")
    view = policy.views[0 if name is None else names.index(name)]
    if view.skip:
        where = policy.where(*_place(policy, view), "skip")
        raise BadInput(f"{where}: view {quoted(view.name)} has `skip: true`, so there is nothing to serve")
    return view


def _asked_for(policy: Policy, container: Container) -> list[ViewRule]:
    """Return the views that a container asks for by name and may have. Log the other names."""
    by_name = {view.name: view for view in policy.views if not view.skip}
    found = []
    for name in dict.fromkeys(container.views):
        view = by_name.get(name)
        if view and not (view.grant and view.match and not matches(view, container)):
            found.append(view)
        else:
            log.warning(
                "%s asks for the view %s, which the policy does not offer it", container.title, quoted(name)
            )
    return found


def _left_to_others(granted: Devices, granting: Sequence[ViewRule]) -> Devices:
    """Return the granted devices of those kinds that no `grant` view chooses.

    A view that hands out adapters must not hide the GPU that NVIDIA's toolkit added.
    """
    if any(view.gpus != "granted" for view in granting):
        granted = replace(granted, gpus=frozenset())
    if any(view.rdma != "granted" for view in granting):
        granted = replace(granted, ports=frozenset())
    if any(view.imex_channels != "granted" for view in granting):
        granted = replace(granted, imex_channels=frozenset())
    return granted


def _limit(policy: Policy, host: Host, inventory: Inventory, environ: Mapping[str, str]) -> Selector:
    whole = replace(everything(inventory), imex_channels=possible_channels(inventory))
    place = ("limit",) if policy.limit else ()
    granted = replace(whole, nvswitches=frozenset())
    job = Job(environ, in_view=host.is_view)
    return Selector(policy, policy.limit or Limit(), place, host, inventory, job, whole, granted)


def _for_rule(limit: Selector, rule: Selection, job: Job, offered: Devices, granted: Devices) -> Selector:
    place = _place(limit.policy, rule)
    return replace(limit, rule=rule, place=place, job=job, offered=offered, granted=granted, strict=True)


def _place(policy: Policy, rule: Selection) -> Place:
    return next((("views", n) for n, view in enumerate(policy.views) if view is rule), ())


def _assignment(selectors: Sequence[Selector], devices: Devices, why: Mapping[str, str]) -> Assignment:
    views = [selector.rule for selector in selectors if isinstance(selector.rule, ViewRule)]
    efa = listed_gpus(selectors[0].inventory, devices.gpus, devices.verbs)
    doubt = "; ".join(filter(None, (*selectors[0].doubts.values(), efa.doubt)))
    chosen = {*devices.gpus, *devices.nvswitches, *map(reason_key, devices.ports)}
    return Assignment(
        view="+".join(view.name for view in views) or None,
        gpus=devices.gpus,
        partitions=of_split_gpus(devices.partitions, selectors[0].inventory),
        nvswitches=devices.nvswitches,
        ports=frozenset(port for port in devices.ports if port[1] != BARE),
        bare_functions=frozenset(key for key, number in devices.ports if number == BARE),
        mad=devices.mad,
        mad_only=frozenset(key for key, _ in devices.ports) - devices.verbs,
        imex_channels=devices.imex_channels,
        nvswitch_nodes=any(view.nvswitches not in ("auto", "none") for view in views),
        peermem=next((view.peermem for view in views if view.peermem != "auto"), "auto"),
        peer_stubs=needs_peer_stubs(views, devices.gpus, selectors[0].inventory, selectors[0].job),
        reasons={key: why[key] for key in sorted(chosen)}
        | {key: _rules(selectors, key, devices) for key in KEYS}
        | ({DOUBT: doubt} if doubt else {}),
    )


def _rules(selectors: Sequence[Selector], key: str, devices: Devices) -> str:
    """Return, as text, every rule that decides which devices of one kind are left out."""
    text = "; ".join(selector.cite(key, rule_text(selector.rule, key)) for selector in selectors)
    first = selectors[0]
    if key in ("gpus", "rdma", "imex_channels"):
        by_default = getattr(first.rule, key) == "granted"
        if first.job.contained:
            text += " by the runtime" if by_default else ", among what the runtime granted"
        elif by_default and key == "imex_channels" and first.job.running:
            text += ", which is those that the job had"
        elif by_default and isinstance(first.rule, ViewRule):
            text += ", which outside a container is none"
        elif (
            key == "rdma"
            and isinstance(first.rule, ViewRule)
            and first.rule.uses_nearest
            and not (devices.gpus or devices.ports)
        ):
            text += "; with no GPU, `nearest` means `granted`, which outside a container is none"
    limit = first.policy.limit
    if limit and first.rule is not limit and key in limit.model_fields_set:
        text += f", within the limit {rule_text(limit, key)} at {first.policy.where('limit', key)}"
    return text
