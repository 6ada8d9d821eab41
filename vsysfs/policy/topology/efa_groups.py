"""Which hidden GPUs a view must list, so that aws-ofi-nccl finds as many rails in it as on the host.

That plugin joins EFAs into NCCL devices by hwloc's PCI tree. Each GPU claims the nearest place above it that
has an EFA, each EFA goes to the nearest claimed place, and a place's EFAs are split among its GPUs. A share
is one device, and its size is the device's number of rails. The plugin fails where those numbers differ.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from vsysfs.host.inventory import Function, Inventory, Role
from vsysfs.host.pci import AMD, NVIDIA, is_efa


class ListedGpus(NamedTuple):
    addresses: frozenset[str] = frozenset()  # of the hidden GPUs that `bus/pci/devices` must list
    doubt: str = ""  # why the plugin will still find other rails than on the host


class _Group(NamedTuple):
    gpus: list[Function]
    efas: list[Function]


def listed_gpus(inventory: Inventory, gpus: Collection[str], adapters: Collection[str]) -> ListedGpus:
    """Choose the fewest hidden GPUs for a view that holds the GPUs and adapters with these keys."""
    all_efas = [a.function for a in inventory.adapters if a.function and is_efa(a.function) and a.uverbs]
    efas = [efa for efa in all_efas if efa.address in adapters]
    if not efas:
        return ListedGpus()
    all_gpus = [f for f in inventory.functions.values() if f.role is Role.GPU and f.vendor in (NVIDIA, AMD)]
    own = [gpu for gpu in all_gpus if gpu.address in gpus]
    if not own:  # the plugin serves only GPUs
        return ListedGpus()

    listed = list(own)
    for group in _groups(all_gpus, all_efas):
        if held := sum(efa in efas for efa in group.efas):
            listed += _to_keep_ratio(group, held, own)
    on_host, in_view = _rails(all_gpus, all_efas), _rails(listed, efas)
    doubt = ""
    if any(not sizes <= on_host[address] for address, sizes in in_view.items()):
        without_view = _rails(all_gpus, efas)
        listed = listed if in_view == without_view else all_gpus
        doubt = _doubt(without_view.values(), [on_host[address] for address in in_view])
    return ListedGpus(frozenset(gpu.address for gpu in listed if gpu not in own), doubt)


def _to_keep_ratio(group: _Group, held: int, own: Sequence[Function]) -> list[Function]:
    """Return the fewest hidden GPUs to list, so that `held` EFAs of a group split as on the host.

    If no number of them does that, return them all.
    """
    hidden = [gpu for gpu in group.gpus if gpu not in own]
    shown, wanted = len(group.gpus) - len(hidden), _shares(len(group.efas), len(group.gpus))
    for added in range(0 if shown else 1, len(hidden)):
        if _shares(held, shown + added) <= wanted:
            return hidden[:added]
    return hidden


def _doubt(in_view: Collection[set[int]], on_host: Collection[set[int]]) -> str:
    found, usual = (" or ".join(map(str, sorted(set().union(*sizes)))) for sizes in (in_view, on_host))
    return (
        f"aws-ofi-nccl will make devices of {found} of these EFAs, where the whole host has {usual} in each, "
        "and fails if a job's devices differ; give each GPU its whole share of its switch's EFAs"
    )


def _rails(gpus: Sequence[Function], efas: Sequence[Function]) -> dict[str, set[int]]:
    """Return, by an EFA's address, the sizes of the shares into which its group is split."""
    groups = _groups(gpus, efas)
    return {efa.address: _shares(len(g.efas), len(g.gpus)) for g in groups for efa in g.efas}


def _shares(efas: int, gpus: int) -> set[int]:
    """Return the sizes of the shares. An EFA that no GPU claims is a share by itself."""
    if gpus == 0 or gpus >= efas:
        return {1}
    size, left_over = divmod(efas, gpus)
    return {size, size + 1} if left_over else {size}


def _groups(gpus: Sequence[Function], efas: Sequence[Function]) -> list[_Group]:
    with_efa = {place for efa in efas for place in _places_above(efa)}
    groups: dict[Hashable, _Group] = defaultdict(lambda: _Group([], []))
    for gpu in gpus:
        groups[next(place for place in _places_above(gpu) if place in with_efa)].gpus.append(gpu)
    for efa in efas:
        groups[next((place for place in _places_above(efa) if place in groups), efa.address)].efas.append(efa)
    return list(groups.values())


def _places_above(function: Function) -> list[Hashable]:
    """Return its bridges, its root bus, its NUMA node and the machine, nearest first."""
    numa = [] if function.numa is None else [function.numa]
    return [*reversed(function.ancestors), function.root, *numa, "machine"]
