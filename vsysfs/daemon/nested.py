"""Polls for the containers and mount namespaces that a job makes for itself, as no event tells of them.

One that still has the view's covers is reconciled, in case it has mounted a sysfs of its own on them. One
that has none left shows the host's devices, as it would without vsysfs, and is named in the log. It gets no
covers, because it may be a namespace that the job has only entered, such as the host's.
"""

import logging
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import trio

from vsysfs.base.mountinfo import read_mounts
from vsysfs.base.processes import mount_namespace, stat_of
from vsysfs.daemon.ticks import next_tick
from vsysfs.daemon.upkeep import Upkeep
from vsysfs.mounts.our_mounts import view_folders

log = logging.getLogger(__name__)

_LOOK_SECONDS = 6


class _Namespace(NamedTuple):
    """A mount namespace. The kernel reuses its number, so one of its processes also identifies it."""

    number: int
    pid: int


class _Seen(NamedTuple):
    views: frozenset[str]
    sysfs_mounts: frozenset[int]


class _News(NamedTuple):
    #: The views in whose inner namespaces a sysfs has been mounted or unmounted.
    changed: set[str]
    #: Each namespace that has left a view: the view's key, and the pid and name of a process.
    unfiltered: list[tuple[str, int, str]]


async def watch_nested_namespaces(upkeep: Upkeep) -> None:
    """Look at all processes every few seconds, while there is a view."""
    known: dict[_Namespace, _Seen] = {}
    while True:
        await next_tick(_LOOK_SECONDS)
        if own := {r.view.namespace for r in upkeep.records if r.has_view and r.view}:
            known, news = await trio.to_thread.run_sync(_look, known, own, abandon_on_cancel=True)
            for key in news.changed:
                upkeep.reconcile_again(key)
            for key, pid, name in news.unfiltered:
                if (record := upkeep.records.get(key)) and record.has_view:
                    text = "container %s: its process %d (%s) has a /sys of its own, which is not filtered"
                    log.warning(text, record.title, pid, name)


def _look(
    known: dict[_Namespace, _Seen], own: Collection[int | None]
) -> tuple[dict[_Namespace, _Seen], _News]:
    """Return what each namespace has now, but for the views' `own`, and what is new since `known`."""
    members: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        if (number := mount_namespace(pid)) and number not in own:
            members.setdefault(number, []).append(pid)
    now, news = {}, _News(set(), [])
    for number, pids in members.items():
        namespace = _Namespace(number, pids[0])
        before = known.get(namespace)
        with suppress(OSError):  # it has just ended
            now[namespace] = seen = before if before and not before.views else _see(namespace.pid)
            if seen == before:
                continue
            news.changed.update(seen.views)
            if seen.sysfs_mounts and not seen.views:
                name = os.fsdecode(Path(f"/proc/{namespace.pid}/comm").read_bytes().strip())
                parents_views = _see(stat_of(namespace.pid).parent).views
                news.unfiltered.extend((key, namespace.pid, name) for key in parents_views)
    return now, news


def _see(pid: int) -> _Seen:
    mounts = read_mounts(f"/proc/{pid}/mountinfo")
    whole = frozenset(mount.id for mount in mounts if (mount.kind, mount.root) == ("sysfs", "/"))
    return _Seen(frozenset(view_folders(mounts)), whole)
