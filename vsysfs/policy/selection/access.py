"""Which devices this process may open. Under a batch system's device cgroup, those are the job's."""

import os
from collections.abc import Callable, Sequence

from vsysfs.host.inventory import Gpu, Node, Partition
from vsysfs.host.nodes import live_nodes

#: The type of `may_open`, and of functions that give its answer for another process.
MayOpen = Callable[[Node | None], bool | None]


def may_open(node: Node | None) -> bool | None:
    """Whether this process may open a node, or None if /dev lacks it.

    access(2) asks the device cgroup too, and unlike open(2) does not wake the device.
    """
    try:
        if node is None or os.stat(f"/dev/{node.path}").st_rdev != node.rdev:
            return None
    except OSError:
        return None
    return os.access(f"/dev/{node.path}", os.R_OK | os.W_OK)


def openable_in(folder: str) -> set[int]:
    """The numbers of the nodes in a folder of /dev that this process may open."""
    return {rdev for name, rdev in live_nodes(folder).items() if may_open(Node(f"{folder}/{name}", rdev))}


def may_use(gpu: Gpu, opens: MayOpen = may_open) -> bool | None:
    """Whether this process may compute on a GPU, or None if /dev lacks its node.

    Batch systems constrain the node that computes, and often leave a GPU's others open to all.
    """
    for prefix in ("nvidia", "dri/renderD", ""):
        if nodes := [n for n in gpu.nodes if n.path.startswith(prefix) and "_control" not in n.path]:
            answers = set(map(opens, nodes)) - {None}
            return any(answers) if answers else None
    return None


def usable_gpus(gpus: Sequence[Gpu], opens: MayOpen = may_open) -> list[Gpu]:
    """Return the GPUs that this process may use, or all if /dev has none of them, as on a replayed host."""
    answers = [may_use(gpu, opens) for gpu in gpus]
    if all(answer is None for answer in answers):
        return list(gpus)
    return [gpu for gpu, answer in zip(gpus, answers, strict=True) if answer]


def usable_partitions(gpu: Gpu, opens: MayOpen = may_open) -> list[Partition]:
    """Return the partitions of a GPU that this process may open, or all if it may open none."""
    return [part for part in gpu.partitions if opens(part.nodes[0])] or list(gpu.partitions)
