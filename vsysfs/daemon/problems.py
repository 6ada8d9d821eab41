"""What is wrong with the daemon itself, and the problems that must outlive a worker."""

import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import trio

from vsysfs.base.errors import Failure, describe
from vsysfs.base.memory_files import StateFiles
from vsysfs.base.typed_json import to_json
from vsysfs.daemon.records import read_saved, write_saved

log = logging.getLogger(__name__)

#: How long a mended fault stays listed, so that a scrape of the metrics finds it.
INCIDENT_SECONDS = 60
RETRY_SECONDS = 2
KEEPERS_DESCRIPTORS = "keeper's descriptors"


@dataclass
class SavedProblems:
    """problems.json: what a new worker could not find out for itself."""

    #: Faults that were mended, each with the monotonic time of that.
    incidents: dict[str, float] = field(default_factory=dict)
    #: The problems of containers that ran without their views, by id.
    missed: dict[str, str] = field(default_factory=dict)
    #: The problems of containers with a dead daemon's view, by the pid and start time of a process in each.
    stranded: dict[str, str] = field(default_factory=dict)


class Faults:
    """A fault keeps the daemon from part of its work. Once mended, some stay listed as incidents."""

    def __init__(
        self, runtime_dir: str, files: StateFiles, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._path, self._files, self._clock = Path(runtime_dir, "problems.json"), files, clock
        #: By the part that has it. Each worker finds these anew.
        self.current: dict[str, str] = {}
        self.saved = SavedProblems()
        with suppress(Failure):  # there is none until there has been a problem
            self.saved = read_saved(self._path, SavedProblems, files)

    def save(self) -> None:
        with suppress(OSError):  # for want of descriptors or memory; this worker still lists them
            write_saved(self._path, to_json(self.saved), files=self._files)

    def set(self, part: str, fault: str | None) -> None:
        """Note what is wrong with a part, or with None that nothing is. A change is logged."""
        previous = self.current.pop(part, None)
        if fault:
            self.current[part] = fault
        if fault and fault != previous:
            log.error("%s", fault)
        elif previous and not fault:
            log.info("this is over: %s", previous)

    def note_incident(self, text: str) -> None:
        recent = {incident: self.saved.incidents[incident] for incident in self.incidents}
        self.saved.incidents = recent | {text: self._clock()}
        self.save()

    @property
    def incidents(self) -> list[str]:
        return [
            text for text, when in self.saved.incidents.items() if self._clock() < when + INCIDENT_SECONDS
        ]

    async def keep_running(self, part: str, run: Callable[[], Awaitable[object]]) -> None:
        """Run a part of the worker, and again if it fails: its fault must not end the views."""
        while True:
            try:
                await run()
                return
            except Exception as error:
                cause: BaseException = error
                while isinstance(cause, BaseExceptionGroup):
                    cause = cause.exceptions[0]
                incident = f"{part} failed, and was started again: {describe(cause)}"
                if incident not in self.incidents:
                    log.error("%s", incident, exc_info=not isinstance(cause, Failure | OSError))
                self.note_incident(incident)
            await trio.sleep(RETRY_SECONDS)
