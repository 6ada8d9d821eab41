"""The one loop that attaches, updates, repairs and detaches a view: observe, decide, apply, and look again.

Each kind of mount has a module with its own `observe`, its pure `steps`, and the steps themselves. This one
joins them. No module remembers what an earlier visit did, so a mounter may be killed at any moment.
"""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vsysfs.base.errors import Failure
from vsysfs.base.mountinfo import Mount
from vsysfs.mounts import covers, detach, dev, host_dev, nvidia, proc, replayed, spares, unbind
from vsysfs.mounts.lay import Lay
from vsysfs.mounts.our_mounts import Table, view_folders, within
from vsysfs.mounts.plan import Detach, Outcome, Plan
from vsysfs.mounts.target import Step, Target

#: Some steps must see the result of others: a first mount takes up to five rounds.
MAX_ROUNDS = 12


class Found(NamedTuple):
    """All that `steps` needs to know of a mount namespace. It can be saved as JSON."""

    mounts: list[Mount]
    inner: bool
    sites: list[covers.SiteFound]
    #: The device number of the present FUSE mount. A cover of the view that has another is dead.
    view_device: int = 0
    in_dev: dev.DevFound | None = None
    in_host_dev: host_dev.HostDev | None = None
    in_proc: proc.ProcFound | None = None
    nvidia_params: str | None = None
    #: The plan has a replayed host's driver, and the namespace has none yet.
    awaits_driver: bool = False


def observe(target: Target, goal: Plan | Detach, *, inner: bool) -> Found:
    """Look at a namespace that we have entered. This changes no mount."""
    table = target.read_table()
    sys = None if inner else target.kernel_fs("sysfs", "/sys")
    sites = table.sites(target.folder, sys)
    if isinstance(goal, Detach):  # its daemon may not answer, so look up no path inside a cover
        found = Found(table.mounts, inner, [covers.SiteFound(site, {}, {}, [], [], []) for site in sites])
        in_proc = proc.ProcFound(path, {}) if (path := target.kernel_fs("proc", "/proc")) else None
        return found if inner else found._replace(in_dev=dev.observe(target), in_proc=in_proc)
    if goal.get("only_at_sys"):
        sites = [site for site in sites if within(site.point, sys or "/sys")]
    with target.at_view() as view:
        view_device = os.stat(view).st_dev  # a missing view must not pass for an empty one
    in_sys = [covers.observe(target, goal, site, view_device, inner=inner) for site in sites]
    # The table is read again, because a lookup makes the kernel drop the mounts on a folder that is gone.
    found = Found(target.read_table().mounts, inner, in_sys, view_device)
    if goal["rdma_nodes"] is not None:
        in_host_dev = None if goal["own_dev"] else host_dev.observe(target)
        in_dev = dev.observe(target) if in_host_dev or not inner else None
        if in_dev and goal["own_dev"] and dev.is_the_hosts(target, in_dev):
            in_dev = None  # the job has mounted it over the runtime's, and it stays as the job wants it
        found = found._replace(in_dev=in_dev, in_host_dev=in_host_dev)
    if inner:
        return found
    return found._replace(
        in_proc=proc.observe(target, goal),
        nvidia_params=nvidia.observe(goal),
        awaits_driver=bool(goal.get("replayed_driver")) and replayed.lacks_driver(),
    )


def steps(found: Found, goal: Plan | Detach) -> list[Step]:
    """Return the changes that bring a namespace nearer to its goal, in order. This is a pure function."""
    table = Table(found.mounts)
    if isinstance(goal, Detach):
        sites = [site.site for site in found.sites]
        return list(detach.steps(table, sites, found.in_dev, found.in_proc and found.in_proc.path, goal))
    sys, in_proc = next((s.site.point for s in found.sites if not s.site.folder), None), found.in_proc
    return [
        *(spares.steps(table, sys, in_proc and in_proc.path, goal) if sys and not found.inner else ()),
        *(
            s
            for site in found.sites
            for s in covers.steps(table, site, goal, found.view_device, inner=found.inner)
        ),
        *(_dev_steps(table, found, found.in_dev, goal) if found.in_dev else ()),
        *(proc.steps(found.in_proc, goal) if found.in_proc else ()),
    ]


def _dev_steps(table: Table, found: Found, in_dev: dev.DevFound, plan: Plan) -> Iterator[Step]:
    names, host, params = in_dev.names[in_dev.path], found.in_host_dev, found.nvidia_params
    if found.inner:  # which devices it has was settled in the namespace that it was made from
        yield from host_dev.steps(table, in_dev, host, plan) if host else ()
        return
    additions = list(nvidia.missing_nodes(params, [*names, *host.host], plan)) if params and host else []
    if found.awaits_driver and host and (driver := plan.get("replayed_driver")):
        nodes = {path: rdev for path, rdev in driver["nodes"].items() if not dev.is_hidden(rdev, plan)}
        additions += [replayed.AddNodes(nodes), replayed.BindProc(driver["proc"])]
    for step in dev.steps(table, in_dev, plan, adds_to_dev=bool(additions)):
        yield step
        if isinstance(step, dev.CopyFolder) and step.is_dev and host and "loop-control" in host.host:
            yield host_dev.AddLoopNodes(host.host["loop-control"])
    yield from additions
    if host is not None:
        yield from host_dev.steps(table, in_dev, host, plan)
    if plan["unbind_nodes"]:
        yield from unbind.steps(table, in_dev, plan)
    if params:
        yield from nvidia.steps(params, names, plan)


def apply(target: Target, todo: Iterable[Step]) -> None:
    for step in todo:
        target.let_go()
        step.apply(target)


def reconcile(target: Target, goal: Plan | Detach, *, inner: bool) -> Outcome:
    """Bring a namespace that we have entered to its goal. Raises Failure or OSError."""
    target.folder = goal.folder if isinstance(goal, Detach) else goal["folder"]
    target.label = target.read_table().selinux_label()
    if isinstance(goal, Detach) and not inner:
        detach.join_owner(target, goal)
    first = found = observe(target, goal, inner=inner)
    put_back: list[str] = []
    for _ in range(MAX_ROUNDS):
        if not (todo := steps(found, goal)):
            break
        apply(target, todo)
        put_back += [step.place for step in todo if isinstance(step, Lay) and step.was_missing]
        before, found = found, observe(target, goal, inner=inner)
        if found == before:  # only steps that may fail are left, such as making a node without root
            break
    else:
        raise Failure("its mounts keep changing")
    could_be_busy = isinstance(goal, Detach) and goal.daemon == "answers" and not inner
    changed = found != first or bool(put_back)  # someone may have unmounted those again already
    return Outcome(changed, put_back, could_be_busy and target.folder in view_folders(found.mounts))
