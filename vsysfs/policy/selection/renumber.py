"""Rewrites variables such as CUDA_VISIBLE_DEVICES, so that they name the same GPUs inside a view."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vsysfs.host.inventory import Gpu, Inventory
from vsysfs.host.pci import AMD, INTEL, NVIDIA
from vsysfs.policy.assignment import Assignment
from vsysfs.policy.selection.access import MayOpen, may_open, usable_gpus
from vsysfs.policy.selection.devices import gpus_named
from vsysfs.policy.selection.numbering import counted_gpus, counted_partitions

_CUDA, _ROCM = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_LEVEL_ZERO = "ZE_AFFINITY_MASK"
_AFTER_ROCM = ("HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
#: Whose GPUs each variable counts.
_VENDORS = {_CUDA: NVIDIA, _ROCM: AMD, **dict.fromkeys(_AFTER_ROCM, AMD), _LEVEL_ZERO: INTEL}


@dataclass(frozen=True)
class Renumbering:
    variables: dict[str, str]  # the variables that must change, with their new values
    warning: str  # empty if the command gets every GPU that they name


class _Unit(NamedTuple):
    """What a library counts as one GPU."""

    gpu: str
    partition: str | None = None
    tile: int = 0


def renumbered(
    environ: Mapping[str, str], inventory: Inventory, assignment: Assignment, opens: MayOpen = may_open
) -> Renumbering:
    """Return the new GPU variables of a command that is about to enter a view. Call it outside the view.

    CUDA and ROCm count only their own GPUs whose nodes they can open. So where Flux says "2,3", a view of
    just those two needs "0,1"; under Slurm's device cgroup the numbers already start at 0.
    """
    names = set(_VENDORS)
    if first := environ.get(_ROCM):
        # These count within what ROCm's own variable left, unless they repeat it: Slurm sets all alike.
        later = _AFTER_ROCM if any(gpu.minor is not None for gpu in inventory.gpus) else (*_AFTER_ROCM, _CUDA)
        names -= {name for name in later if environ.get(name) != first}
    held = _units([device for device in assignment.devices(inventory) if isinstance(device, Gpu)])
    changed, surprises = {}, dict[str, list[str]]()
    for name in sorted(names & environ.keys()):
        # A variable that repeats CUDA's is the batch system's, and not about another vendor's graphics.
        vendor = _VENDORS[_CUDA if environ[name] == environ.get(_CUDA) else name]
        counted = counted_partitions(usable_gpus(counted_gpus(inventory, vendor), opens), opens)
        by_tile = vendor == INTEL and _counts_tiles(environ)
        usable = [
            _Unit(gpu.key, part.key if part else None, tile)
            for gpu, part in counted
            for tile in range(gpu.tiles if by_tile else 1)
        ]
        shown = [unit for unit in usable if unit._replace(tile=0) in held]
        words = [word.strip() for word in environ[name].split(",")]
        meant = {word: gpu for word in words if (gpu := _unit_of(word, usable, shown, inventory))}
        lost = [word for word, gpu in meant.items() if gpu not in shown]
        surprise = ""
        if len(lost) < len(meant):
            changed[name] = ",".join(_inside(w, meant.get(w), shown) for w in words if w not in lost)
            if lost:
                surprise = f"becomes {changed[name]}, because the view lacks GPU {','.join(lost)}"
        elif lost or (usable and any(word.isdecimal() for word in words)):
            # Numbers of which none is in the view may have been meant as the view's own.
            own = f"numbers its GPUs 0-{len(shown) - 1}" if len(shown) > 1 else "numbers its GPU 0"
            surprise = (
                f"names no GPU of the view, and stays as it is; the view {own if shown else 'has none'}"
            )
        if surprise:
            surprises.setdefault(f"{environ[name]} {surprise}", []).append(name)
    return Renumbering(changed, "; ".join("=".join([*alike, text]) for text, alike in surprises.items()))


def _counts_tiles(environ: Mapping[str, str]) -> bool:
    """Whether Level Zero gives each tile a number. Only where it counts cards does `2.1` name a tile."""
    return environ.get("ZE_FLAT_DEVICE_HIERARCHY") != "COMPOSITE" and "." not in environ[_LEVEL_ZERO]


def _units(gpus: Sequence[Gpu]) -> set[_Unit]:
    return {_Unit(gpu.key, key) for gpu in gpus for key in (None, *(part.key for part in gpu.partitions))}


def _unit_of(
    word: str, usable: Sequence[_Unit], shown: Sequence[_Unit], inventory: Inventory
) -> _Unit | None:
    if word.startswith("GPU-"):  # a GPU's partitions share its UUID
        named = [gpu.key for gpu in gpus_named(word, inventory)]
        return next((unit for unit in (*shown, *map(_Unit, named)) if unit.gpu in named), None)
    number = word.partition(".")[0]  # Intel writes a GPU's tile as 2.1
    return next((unit for position, unit in enumerate(usable) if str(position) == number), None)


def _inside(word: str, gpu: _Unit | None, shown: Sequence[_Unit]) -> str:
    if gpu is None or word.startswith("GPU-"):
        return word
    return "".join([str(shown.index(gpu)), *word.partition(".")[1:]])


def renumbers(found: Renumbering, environ: Mapping[str, str]) -> bool:
    """Whether a job's new variables would name other GPUs, were the hidden ones to return."""
    return any(value != environ.get(name) for name, value in found.variables.items() if name in _VENDORS)
