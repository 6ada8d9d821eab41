"""The worker's watch over what it depends on: its keeper and helpers, its folder, descriptors and log."""

import logging
import os
import signal
from contextlib import suppress
from dataclasses import dataclass

from vsysfs.base.log_stream import LogStream
from vsysfs.base.progress import descendants, is_stopped, lack_of_descriptors
from vsysfs.daemon import stranded
from vsysfs.daemon.keeper_link import KeeperLink, MounterLink
from vsysfs.daemon.kept_files import KeptFiles
from vsysfs.daemon.problems import KEEPERS_DESCRIPTORS, Faults
from vsysfs.daemon.ticks import next_tick
from vsysfs.keeper.settings import Settings

log = logging.getLogger(__name__)

_EVERY_SECONDS = 1
_STUCK_KEEPER = "the keeper is stopped or stuck, so it would not replace a worker that dies: send it SIGCONT"
_BLOCKED_LOG = "nothing reads the daemon's standard error, so lines of its log may be lost"


@dataclass
class Watch:
    _settings: Settings
    _faults: Faults
    _keeper: KeeperLink
    _mounter: Mounter
    _files: KeptFiles
    _log: LogStream

    async def run(self) -> None:
        while True:
            self.look()
            await next_tick(_EVERY_SECONDS)

    def look(self) -> None:
        """Mend what can be mended, and note the rest."""
        faults = self._faults
        faults.set("descriptors", lack_of_descriptors(os.getpid(), "worker"))
        faults.set(KEEPERS_DESCRIPTORS, lack_of_descriptors(self._keeper.pid, "keeper"))
        self._keeper.flush()
        if not self._settings.command_pid:  # or the keeper stops with its command, as on Ctrl-Z
            faults.set("keeper", _STUCK_KEEPER if self._keeper.is_stuck() else None)
        self._wake_helpers()
        if self._mounter.end_if_stuck():
            self._report("the mounter took no job, and was replaced")
        faults.set("folder", self._files.repair())
        self._log.flush()
        faults.set("log", _BLOCKED_LOG if self._log.is_blocked else None)
        stranded.forget_ended(faults)

    def _wake_helpers(self) -> None:
        """Continue a mounter or a notifier that was stopped. A kill could leave a container half mounted."""
        for pid in filter(is_stopped, descendants(os.getpid())):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
                self._report("a helper process (a mounter or a notifier) was stopped, and was sent SIGCONT")

    def _report(self, incident: str) -> None:
        if incident not in self._faults.incidents:
            log.warning("%s", incident)
        self._faults.note_incident(incident)
