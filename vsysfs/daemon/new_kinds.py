"""Adds devices to a saved view that was decided before vsysfs managed their kind.

A saved view lists the kinds of device that it was decided for, and its assignment names no others. Without
this, a running job would lose its devices of any other kind.
"""

from contextlib import closing
from dataclasses import replace

from vsysfs.daemon.record import Record
from vsysfs.host.inventory import Inventory, Node
from vsysfs.host.kinds import KIND_NAMED
from vsysfs.host.tree import Host, Tree


def with_new_kinds(record: Record, host: Host, inventory: Inventory) -> Record:
    """Return the record with those devices of newer kinds added whose nodes its job has."""
    view, process = record.view, record.process
    new = {address for address, kind in inventory.kinds.items() if view and kind not in view.kinds}
    if not (new and view and process) or view.is_unknown:
        return record
    from vsysfs.policy.selection.devices import of_split_gpus  # these load slowly, and readers are waiting
    from vsysfs.policy.selection.grants import granted_by

    nodes = [node for device in inventory.devices if device.address in new for node in device.nodes]
    # What is in /dev/infiniband was decided already, and may be a file of the view that is not served yet.
    nodes = [node for node in nodes if not node.path.startswith("infiniband/") and _has(process.pid, node)]
    had, old = granted_by({node.rdev for node in nodes}, host, inventory), view.assignment
    assignment = replace(
        old,
        gpus=old.gpus | had.gpus,
        partitions=old.partitions | of_split_gpus(had.partitions, inventory),
        ports=old.ports | had.ports,
    )
    return replace(record, view=replace(view, assignment=assignment, kinds=tuple(KIND_NAMED)))


def _has(pid: int, node: Node) -> bool:
    """Whether a process's /dev has a node, or a link in its place. True if we cannot look."""
    try:
        with closing(Tree.open(f"/proc/{pid}/root")) as root:
            return root.exists(f"dev/{node.path}")
    except OSError:
        return True
