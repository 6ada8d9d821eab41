"""The one table of containers. `status` and the metrics read only this and the table of problems."""

import random
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vsysfs.base.errors import Failure
from vsysfs.base.memory_files import MemoryFiles
from vsysfs.base.processes import ProcessId
from vsysfs.daemon.kept_files import KeptFiles
from vsysfs.daemon.problems import Problems
from vsysfs.daemon.record import Record, as_detached, file_name, folder_mark, key_in, new_key, unpack_record
from vsysfs.daemon.unknown_views import with_damaged_record
from vsysfs.fs.operations import SLOTS


def read_records(files: MemoryFiles, runtime_dir: str) -> list[Record]:
    """Return the saved records, oldest first. A view whose record is damaged gets one with no device."""
    found: dict[str, Record | None] = {}
    for name in sorted(files.fds, reverse=True):  # so that "KEY.detached" overrules "KEY.json"
        if key := key_in(name):
            try:
                found[key] = unpack_record(name, files.read(name), runtime_dir)
            except Failure as error:
                stand_in = with_damaged_record(key, str(error))
                found[key] = stand_in and (stand_in if name == stand_in.file_name else as_detached(stand_in))
    return sorted(filter(None, found.values()), key=lambda r: r.process.started if r.process else 0)


class Records:
    """The table of records. Any thread may read it.

    It saves each change, and keeps a record's entry in the table of problems in step with its outcome.
    """

    def __init__(self, files: KeptFiles, problems: Problems, runtime_dir: str) -> None:
        self._files, self._problems, self._runtime_dir = files, problems, runtime_dir
        self._by_key: dict[str, Record] = {}
        self._mark = folder_mark(runtime_dir)
        # Start at a random slot, because the kernel may still hold inodes of views that earlier workers
        # ended.
        self._last_slot = random.randrange(SLOTS)
        #: What has become of containers since this worker started, by the labels of the metrics.
        self.counts: Counter[str] = Counter()

    def load(self) -> None:
        """Take up the saved records."""
        for record in read_records(self._files, self._runtime_dir):
            self._enter(record)
        in_use = {record.file_name for record in self}
        for name in [name for name in self._files.fds if key_in(name) and name not in in_use]:
            self._files.remove(name)

    def __iter__(self) -> Iterator[Record]:
        return iter(list(self._by_key.values()))

    def __len__(self) -> int:
        return len(self._by_key)

    def get(self, key: str) -> Record | None:
        return self._by_key.get(key)

    def of_process(self, process: ProcessId) -> Record | None:
        return next((record for record in self if record.process == process), None)

    def with_id(self, id: str) -> Record | None:
        """Return the record with an id from NRI.

        Do not pass a hook's id, which another runtime may also use.
        """
        return next((record for record in self if record.id == id), None)

    def new_key(self) -> str:
        taken = {0, *(record.slot for record in self)}  # 0 is for a view that is the whole mount
        while (slot := (self._last_slot + 1) % SLOTS) in taken:
            self._last_slot = slot
        self._last_slot = slot
        return new_key(slot, self._mark)

    def put(self, record: Record) -> None:
        """Add or replace a record. Raises OSError, and then changes nothing."""
        old = self._by_key.get(record.key)
        if record == old:
            return
        if old and old.file_name != record.file_name:
            self._files.rename_copy(old.file_name, record.file_name)
        self._files.replace(record.file_name, record.pack())
        if old and old.file_name != record.file_name:
            self._files.remove(old.file_name)
        self._enter(record)

    def _enter(self, record: Record) -> None:
        self._by_key[record.key] = record
        self._problems.set(record.key, "outcome", record.problem)

    def update(self, key: str, **changes: Any) -> None:
        """Change fields of a record, unless it has ended meanwhile."""
        if record := self.get(key):
            self.put(replace(record, **changes))

    def update_view(self, key: str, **changes: Any) -> None:
        if (record := self.get(key)) and record.view:
            self.put(replace(record, view=replace(record.view, **changes)))

    def is_marked_as_detached(self, key: str) -> bool:
        """Return whether `vsysfs detach` has renamed its file while this daemon did not answer."""
        return self._files.has_copy(file_name(key, detached=True))

    def remove(self, key: str) -> None:
        with suppress(KeyError):
            del self._by_key[key]
        for detached in (False, True):
            self._files.remove(file_name(key, detached=detached))
        self._problems.forget(key)
