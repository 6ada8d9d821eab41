"""The running containers that have no view, and why. Each has a file, so the list outlasts the daemon."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vsysfs.base.errors import Failure
from vsysfs.base.memory_files import StateFiles
from vsysfs.base.processes import start_time
from vsysfs.base.typed_json import to_json
from vsysfs.daemon.records import read_saved, write_saved
from vsysfs.oci.container import Container
from vsysfs.policy.assignment import Assignment

Outcome = Literal["skipped", "audited", "detached"]
_NAME = re.compile(r"(\d+)-(\d+)\.(skipped|audited|detached)")


@dataclass(frozen=True)
class Entry:
    outcome: Outcome
    pid: int
    started: int  # the process's start time, which tells it from a later one with its pid
    id: str
    name: str = ""
    reason: str = ""  # for one that was audited, why it would be refused
    assignment: Assignment | None = None  # what one that was audited would get

    @property
    def title(self) -> str:
        return Container(self.id, self.name).title


class Roster:
    def __init__(self, runtime_dir: str | Path, files: StateFiles | None = None) -> None:
        self._folder, self._files = Path(runtime_dir, "roster"), files or StateFiles()

    def add(self, entry: Entry) -> None:
        path = self._path(entry.pid, entry.started, entry.outcome)
        try:
            write_saved(path, to_json(entry), files=self._files)
        except OSError:
            if entry.outcome != "detached":
                raise
            path.touch(0o600)  # the name alone keeps the view away, and fits into a full folder
        for earlier in {"skipped", "audited"} - {entry.outcome}:  # NRI may know better than a hook did
            self._files.remove(self._folder / f"{entry.pid}-{entry.started}.{earlier}")

    def has(self, pid: int, started: int, outcome: Outcome) -> bool:
        return self._files.exists(self._path(pid, started, outcome))

    def entries(self) -> list[Entry]:
        """Those whose process still runs, oldest first. It reads only the folder, so any thread may call."""
        found = []
        for match in self._names(StateFiles(), running=True):
            try:
                found.append(read_saved(self._folder / match[0], Entry))
            except Failure:
                if match[3] == "detached":
                    pid, started = int(match[1]), int(match[2])
                    found.append(
                        Entry("detached", pid, started, f"pid-{pid}", reason="with no details saved")
                    )
        return sorted(found, key=lambda entry: entry.started)

    def forget_exited(self) -> None:
        """Remove their files. Nobody waits for these processes, so a file stays until some later call."""
        with suppress(OSError):  # they can wait for the next call
            for match in self._names(self._files, running=False):
                self._files.remove(self._folder / match[0])

    def _path(self, pid: int, started: int, outcome: Outcome) -> Path:
        return self._folder / f"{pid}-{started}.{outcome}"

    def _names(self, files: StateFiles, *, running: bool) -> list[re.Match[str]]:
        matches = filter(None, map(_NAME.fullmatch, files.names(self._folder)))
        return [match for match in matches if _runs(int(match[1]), int(match[2])) == running]


def _runs(pid: int, started: int) -> bool:
    try:
        return start_time(pid) == started
    except OSError as error:  # in doubt, as for want of descriptors, it does
        return not isinstance(error, FileNotFoundError | ProcessLookupError)
