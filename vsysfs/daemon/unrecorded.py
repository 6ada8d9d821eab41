"""Stands in for the records of dead views whose runtime folder was lost, so that they can be detached."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from vsysfs.base.mountinfo import FUSE_TYPE, read_mounts
from vsysfs.base.processes import mount_namespace
from vsysfs.base.text import say
from vsysfs.daemon.records import USUAL_MASKS, Record
from vsysfs.daemon.stranded import find_stranded
from vsysfs.mounts.unbind import LINKED_NODES
from vsysfs.policy.assignment import Assignment

_SEARCH_SECONDS = 10


def unrecorded_views(known: Collection[Record]) -> Iterator[Record]:
    """Yield what the mount table tells of each. One that an earlier detach has mended is left out."""
    namespaces = {mount_namespace(record.pid) for record in known}
    recorded = {record.folder for record in known}
    while found := _search(lambda namespace, folder: namespace in namespaces or folder in recorded):
        pid, started = min((int(key.split("-")[0]), int(key.split("-")[1])) for key in found)
        namespaces.add(mount_namespace(pid))
        mounts = []
        with suppress(OSError):
            mounts = read_mounts(f"/proc/{pid}/mountinfo")
        folders = [
            m.root.split("/")[1] for m in mounts if m.kind == FUSE_TYPE and m.point.startswith("/sys/")
        ]
        if not folders or any(mount.point.startswith(LINKED_NODES) for mount in mounts):  # that is `run`'s
            continue
        slot, _, token = folders[-1].partition("-")
        is_masked = any(mount.root == "/null" for mount in mounts)
        yield Record(
            *(int(slot), token, pid, started, f"pid-{pid}", Assignment()),
            masked=USUAL_MASKS if is_masked else (),
            is_container=False,
            renumbered=not is_masked,  # it may be a Slurm step
        )


def _search(is_known: Callable[[int, str], bool]) -> dict[str, str]:
    """Search in a thread, because the view of a job that is suspended does not answer."""
    found: dict[str, str] = {}
    thread = threading.Thread(target=lambda: found.update(find_stranded(is_known)), daemon=True)
    thread.start()
    thread.join(_SEARCH_SECONDS)
    if thread.is_alive():
        say("warning: another daemon's view does not answer, so dead views with no record were not sought")
    return dict(found)
