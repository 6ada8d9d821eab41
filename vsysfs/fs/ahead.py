"""Judges the paths that a new view is sure to be asked for, before it is asked.

In one loop that takes less than half as long as request by request, and often nobody waits for it. It changes
no answer. An error ends it in silence: the request will meet the same, and have it logged.
"""

import os
from contextlib import suppress
from itertools import accumulate

import trio

from vsysfs.fs.served import ServedView
from vsysfs.mounts.plan import Plan
from vsysfs.view.paths import join, link_target

#: Long enough for the daemon to tell the runtime that the view is in place.
_PAUSE_SECONDS = 0.005
#: What libpci and hwloc read of every PCI function.
_FIRST_FILES = ("vendor", "device", "class", "revision", "subsystem_vendor", "subsystem_device", "config")
#: Other views' readers wait meanwhile.
MAX_FUNCTIONS = 32


def judge_mount_points(served: ServedView, plan: Plan) -> None:
    """Prepare for the mounter, which looks up the way to each cover and bypass."""
    with suppress(Exception):
        for folder in (*(plan["served"] or ()), *plan["bypasses"]):
            for path in accumulate(["sys", *folder.split("/")], join):
                if not served.judge_ahead(path):
                    break


async def judge_pci_bus(served: ServedView, plan: Plan) -> None:
    """Prepare for the job's first scan of the PCI bus."""
    await trio.sleep(_PAUSE_SECONDS)
    if served.closed:
        return
    covers = tuple(f"sys/{folder}/" for folder in plan["served"] or ())
    bypasses = tuple(f"sys/{folder}/" for folder in plan["bypasses"])
    with suppress(Exception):
        links = await served.children("sys/bus/pci/devices")
        folders = (f"{link_target(i.path, os.fsdecode(i.entry.data or b''))}/" for i in links if i.entry)
        ours = [folder for folder in folders if folder.startswith(covers) and not folder.startswith(bypasses)]
        for folder in ours[:MAX_FUNCTIONS]:
            for name in _FIRST_FILES:
                served.judge_ahead(folder + name)
