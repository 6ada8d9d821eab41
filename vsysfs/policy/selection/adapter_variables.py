"""The variables in which a job names its adapters, and what a view makes of them.

If NCCL_IB_HCA selects no adapter that exists, NCCL falls back to TCP and the job still exits with 0. So
`nearest` keeps what such a variable needs, and a view that cannot do that has a warning.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence

from vsysfs.host.inventory import BARE, Inventory, Port, PortId
from vsysfs.host.pci import MELLANOX
from vsysfs.policy.file.wording import listed, quoted
from vsysfs.policy.selection.psm3 import PROVIDER_VARIABLES

#: Lists, as `NAME=VALUE NAME=VALUE`, what `vsysfs env --task-prolog` has set. A step inherits those values
#: from a batch script that may have run on another node, so they are not the user's choice.
SET_BY_PROLOG = "VSYSFS_PROLOG"
_ENROOT = "MELLANOX_VISIBLE_DEVICES"
#: A job's author writes the list, so we read only this many entries of it. NCCL reads no more either.
_MAX_ENTRIES = 32


def chosen_by_user(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables without those that are empty, or still as our TaskProlog has set them."""
    ours = set(env.get(SET_BY_PROLOG, "").split())
    return {name: value for name, value in env.items() if value and f"{name}={value}" not in ours}


def _for_nccl(value: str, ports: Sequence[Port]) -> list[Port]:
    """Return the ports that `[^][=]NAME[:PORT],...` selects. Without the `=`, each name is a prefix."""
    excludes, names = value.startswith("^"), value.removeprefix("^")
    entries = [word.split(":") for word in names.removeprefix("=").split(",", _MAX_ENTRIES) if word]

    def fits(port: Port, name: str, number: str = "", *_: str) -> bool:
        same = port.adapter.name == name if names.startswith("=") else port.adapter.name.startswith(name)
        return same and number in ("", str(port.number))

    return [port for port in ports if (not entries or any(fits(port, *e) for e in entries)) != excludes]


def _for_ucx(value: str, ports: Sequence[Port]) -> list[Port]:
    """Return the ports that `all` or `[^]NAME[:PORT],...` selects."""
    names = set(value.removeprefix("^").split(","))
    named = [p for p in ports if names & {"all", p.adapter.name, f"{p.adapter.name}:{p.number}"}]
    return [port for port in ports if port not in named] if value.startswith("^") else named


#: For each variable: how to read it, and what a job suffers if it selects nothing.
_LIBRARIES: Mapping[str, tuple[Callable[[str, Sequence[Port]], list[Port]], str]] = {
    "NCCL_IB_HCA": (_for_nccl, "NCCL falls back to TCP"),
    "UCX_NET_DEVICES": (_for_ucx, "UCX has no adapter"),
}
VARIABLES = (*_LIBRARIES, _ENROOT, SET_BY_PROLOG, *PROVIDER_VARIABLES)


def _unmet(env: Mapping[str, str], ports: Sequence[Port], kept: Collection[PortId]) -> dict[str, list[Port]]:
    """Return each variable that selects some of `ports` but none that is kept, with those that it selects."""
    usable = [p for p in ports if p.adapter.kind == "verbs" and p.adapter.uverbs and p.number != BARE]
    values = chosen_by_user(env)
    selected = {name: read(values[name], usable) for name, (read, _) in _LIBRARIES.items() if name in values}
    return {name: some for name, some in selected.items() if some and all(p.id not in kept for p in some)}


def needed_ports(
    env: Mapping[str, str], candidates: Sequence[Port], nearest: Collection[PortId]
) -> dict[PortId, str]:
    """Return the ports to add to the nearest so that each variable selects some, each with its reason."""
    unmet = _unmet(env, candidates, nearest)
    return {port.id: f"named in the job's {name}" for name, ports in unmet.items() for port in ports}


def conflict_with(
    env: Mapping[str, str], inventory: Inventory, had: Collection[PortId], kept: Collection[PortId]
) -> str:
    """Return a warning if a variable works with the ports that a job `had`, and not with those `kept`."""
    warnings = [
        f"{name}={quoted(env[name])} selects only adapters that the view lacks "
        f"({listed([port.label for port in ports], 4)}), so {_LIBRARIES[name][1]}"
        for name, ports in _unmet(env, [port for port in inventory.ports if port.id in had], kept).items()
    ]
    if had and (miscount := _miscount(env.get(_ENROOT, ""), inventory, kept)):
        warnings.append(f"{_ENROOT}={quoted(env[_ENROOT])} {miscount}")
    return "; ".join(warnings)


def _miscount(value: str, inventory: Inventory, kept: Collection[PortId]) -> str:
    """Say how enroot's Mellanox hook would go wrong. It numbers the adapters in /sys by PCI address."""
    if not value:
        return ""
    adapters = [a for a in inventory.adapters if a.uverbs and a.function and a.function.vendor == MELLANOX]
    on_host = sorted(adapter.key for adapter in adapters)
    in_view = [key for key in on_host if any(key == adapter for adapter, _ in kept)]
    if value == "all":
        return "fails in enroot, because the view has no adapter; use none" if on_host and not in_view else ""
    numbers = [int(word) for word in re.findall(r"(?<![^, ])[0-9]{1,4}(?![^, ])", value)]
    if all(on_host[number : number + 1] == in_view[number : number + 1] for number in numbers):
        return ""
    return f"counts the host's adapters, but enroot will count the view's, which has {len(in_view)}; use all"
