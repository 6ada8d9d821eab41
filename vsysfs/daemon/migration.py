"""Reads saved state of version 1, and saves it in the current format.

Version 1 lies directly in the runtime folder: views/ has a record and an inode journal for each view, roster/
and skipped/ the containers with no view, and problems.json those that were missed. A keeper of that version
hands the same files over under the same names.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from vsysfs.base.errors import Failure
from vsysfs.base.memory_files import MemoryFiles
from vsysfs.base.nodes import NodeFile
from vsysfs.base.processes import ProcessId, mount_namespace
from vsysfs.daemon import saved
from vsysfs.daemon.policies import POLICY_FILE, SavedPolicy
from vsysfs.daemon.record import LATE, Announcement, Origin, Record, SavedView, as_detached
from vsysfs.daemon.records import read_records
from vsysfs.daemon.unknown_views import with_damaged_record
from vsysfs.daemon.views import journal_name, sysfs_name
from vsysfs.policy.assignment import Assignment

_VIEW = re.compile(r"views/(\d+-[0-9a-f]{16})-\d+-\d+\.json")
_JOURNAL = re.compile(r"views/(\d+-[0-9a-f]{16})\.inodes")
_ROSTER = re.compile(r"roster/(\d+)-(\d+)\.(skipped|audited|detached)")
_SKIPPED = re.compile(r"skipped/([0-9a-f]{64})")
_POLICY, _PROBLEMS = "policy.json", "problems.json"
_SUBFOLDERS = ("views", "roster", "skipped")


@dataclass(frozen=True)
class _View:
    slot: int
    token: str
    pid: int
    started: int
    id: str
    assignment: Assignment
    name: str = ""
    born: int = 0
    masked: tuple[str, ...] = ()
    mount_points: tuple[str, ...] = ()
    own_dev: bool = False
    is_container: bool = True
    starting: bool = False
    first_root: int | None = None
    applied: int | None = None  # None until it was mounted
    dead_folder: str | None = None  # the name that its covers still have, if they are a dead daemon's
    damaged: bool = False
    late: bool = False
    for_step: bool = False
    renumbered: bool = False
    dev_nodes: tuple[NodeFile, ...] | None = None
    kinds: tuple[str, ...] = ("nvidia", "drm", "nvswitch", "imex", "verbs")
    read_only: tuple[str, ...] = ("/sys",)


@dataclass(frozen=True)
class _RosterEntry:
    outcome: Literal["skipped", "audited", "detached"]
    id: str
    name: str = ""
    reason: str = ""
    assignment: Assignment | None = None


@dataclass(frozen=True)
class _Problems:
    """The content of problems.json. Its "stranded" is not read, as a worker finds those by their mounts."""

    incidents: dict[str, float] = field(default_factory=dict)
    missed: dict[str, str] = field(default_factory=dict)


def old_files(runtime_dir: str | Path) -> list[str]:
    """Return the files of version 1 in a folder. A user's own file with a like name is not among them."""
    names = [f"{sub}/{path.name}" for sub in _SUBFOLDERS for path in Path(runtime_dir, sub).glob("*")]
    found = [name for name in names if _is_in_subfolder(name) and Path(runtime_dir, name).is_file()]
    found = [name for name in found if not (_SKIPPED.match(name) and Path(runtime_dir, name).stat().st_size)]
    for name, kind in ((_POLICY, SavedPolicy), (_PROBLEMS, _Problems)):
        with suppress(OSError, Failure):
            if (path := Path(runtime_dir, name)).is_file() and saved.unpack(path.read_bytes(), kind, 1, name):
                found.append(name)
    return found


def _is_in_subfolder(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_VIEW, _JOURNAL, _ROSTER, _SKIPPED))


class Migration:
    """Reads version 1 from the folder and from `files`, and saves it there anew.

    The old files stay until `finish`, because a daemon that hands over goes on if this one fails to start.
    """

    def __init__(self, runtime_dir: str, files: MemoryFiles, new_key: Callable[[], str]) -> None:
        self._folder, self._files, self._new_key = runtime_dir, files, new_key
        self._on_disk = old_files(runtime_dir)
        self._handed = [name for name in files.fds if _is_in_subfolder(name) or name in (_POLICY, _PROBLEMS)]
        self._names = sorted({*self._on_disk, *self._handed})
        #: The faults that were mended lately, each with its time.
        self.mended: dict[str, float] = {}

    def _read(self, name: str) -> bytes:
        return self._files.read(name) if name in self._handed else Path(self._folder, name).read_bytes()

    def _matches(self, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
        return filter(None, map(pattern.fullmatch, self._names))

    def convert(self, store: dict[str, int]) -> None:
        """Save the records and the policy, and name each view's descriptors in `store` as a worker would."""
        if not self._names:
            return
        if _POLICY in self._names:
            self._files.replace(POLICY_FILE, self._read(_POLICY))
        known = read_records(self._files, self._folder)  # from a take-over that failed
        for record in self._with_problems(self._with_roster(list(self._views(store)))):
            twins = (r for r in known if (r.process, r.id) == (record.process, record.id) and not record.view)
            record = replace(record, key=next(twins, record).key)
            self._files.replace(record.file_name, record.pack())

    def _views(self, store: dict[str, int]) -> Iterator[Record]:
        for match in self._matches(_VIEW):
            key, old = match[1], None
            try:
                old = saved.unpack(self._read(match[0]), _View, 1, f"{self._folder}/{match[0]}")
                record: Record | None = _as_record(old)
            except Failure as error:
                record = with_damaged_record(key, str(error))
            if f"view {key}" in store and record and record.key == key:  # it is served on this connection
                if (journal := f"views/{key}.inodes") in self._handed:
                    self._files.adopt(journal_name(key), os.dup(self._files.fds[journal]))
                if old is None or old.applied is not None:
                    sysfs = store.get(f"view {key} 1")
                    fd = os.open(os.devnull, os.O_RDONLY) if sysfs is None else os.dup(sysfs)
                    self._files.adopt(sysfs_name(key), fd)
            yield from filter(None, [record])

    def _with_roster(self, records: list[Record]) -> list[Record]:
        by_process = {record.process: record for record in records}
        for match in self._matches(_ROSTER):
            process = ProcessId(int(match[1]), int(match[2]))
            try:
                entry = saved.unpack(self._read(match[0]), _RosterEntry, 1, match[0])
            except Failure:  # in a full folder, only the name was saved
                entry = _RosterEntry(
                    "detached" if match[3] == "detached" else "skipped", f"pid-{process.pid}"
                )
            record = by_process.get(process) or Record(
                self._new_key(), entry.id, entry.outcome, process, entry.name, entry.reason
            )
            if entry.outcome == "detached":
                record = as_detached(record, entry.reason) if entry.reason else as_detached(record)
            by_process[process] = replace(record, would_get=entry.assignment)
        return list(by_process.values())

    def _with_problems(self, records: list[Record]) -> list[Record]:
        """Add what is known only by a container's id: that NRI has judged it, or has missed it."""
        problems = _Problems()
        if _PROBLEMS in self._names:
            with suppress(Failure):
                problems = saved.unpack(self._read(_PROBLEMS), _Problems, 1, _PROBLEMS)
        self.mended = problems.incidents

        def change(id: str, unknown: Record, **changes: object) -> None:
            place = next((n for n, record in enumerate(records) if record.id == id), len(records))
            records[place : place + 1] = [replace([*records, unknown][place], **changes)]  # type: ignore[arg-type]

        for match in self._matches(_SKIPPED):
            change(match[1], Record(self._new_key(), match[1], "skipped"), announced=Announcement())
        for id, text in problems.missed.items():
            title, _, reason = text.removeprefix("container ").partition(" was missed: ")
            name = title.rpartition(" (")[0]
            change(id, Record(self._new_key(), id, "missed", name=name), outcome="missed", reason=reason)
        return records

    def finish(self) -> None:
        """Remove the old files. Call once no earlier daemon can need them."""
        for name in self._handed:
            self._files.remove(name)
        for name in ("values", "openers"):  # these go on under their old names, but need no place on disk
            with suppress(OSError, KeyError):
                if os.path.samestat(os.stat(f"{self._folder}/{name}"), os.fstat(self._files.fds[name])):
                    self._on_disk.append(name)
        for name in self._on_disk:
            with suppress(OSError):
                os.unlink(f"{self._folder}/{name}")
                if "/" in name:
                    os.rmdir(f"{self._folder}/{os.path.dirname(name)}")


def _as_record(old: _View) -> Record:
    origin: Origin = "container" if old.is_container else "step" if old.for_step else "node"
    view = SavedView(
        old.assignment,
        origin,
        old.born,
        old.kinds,
        mounted=old.applied is not None or old.dead_folder is not None,
        namespace=mount_namespace(old.pid),
        first_root=old.first_root if old.starting else None,
        masked=old.masked,
        mount_points=old.mount_points,
        read_only=old.read_only,
        own_dev=old.own_dev,
        dev_nodes=old.dev_nodes or (),
        renumbered=old.renumbered,
        is_unknown=old.damaged,
    )
    key, process = old.dead_folder or f"{old.slot}-{old.token}", ProcessId(old.pid, old.started)
    reason = LATE if old.late else "its state file was damaged" if old.damaged else ""
    return Record(key, old.id, "missed" if old.late else "attached", process, old.name, reason, view=view)
