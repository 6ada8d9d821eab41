"""Checks each second on what the worker depends on: its keeper, mounter, folder, descriptors and log."""

import logging
import os
import signal
from contextlib import suppress
from dataclasses import dataclass

from vsysfs.base.log_stream import LogStream
from vsysfs.base.processes import descendants
from vsysfs.base.progress import is_stopped, lack_of_descriptors
from vsysfs.daemon.keeper_link import KeeperLink
from vsysfs.daemon.kept_files import KeptFiles
from vsysfs.daemon.mounter_link import Mounter
from vsysfs.daemon.problems import DAEMON, Problems, fault
from vsysfs.daemon.ticks import next_tick

log = logging.getLogger(__name__)

#: The topic of the problem that keeps the daemon from taking another view.
KEEPERS_DESCRIPTORS = "keeper's descriptors"
_EVERY_SECONDS = 1
_STUCK_KEEPER = "the keeper is stopped or stuck, so it would not replace a worker that dies: send it SIGCONT"
_BLOCKED_LOG = "nothing reads the daemon's standard error, so lines of its log may be lost"


@dataclass
class Watch:
    _problems: Problems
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
        self._set("descriptors", lack_of_descriptors(os.getpid(), "worker"))
        self._set(KEEPERS_DESCRIPTORS, lack_of_descriptors(self._keeper.pid, "keeper"))
        self._keeper.flush()
        self._set("keeper", _STUCK_KEEPER if self._keeper.is_stuck() else None)
        self._wake_mounter()
        if self._mounter.end_if_stuck():
            self._report("the mounter took no job, and was replaced")
        self._set("folder", self._files.repair())
        self._log.flush()
        self._set("log", _BLOCKED_LOG if self._log.is_blocked else None)

    def _set(self, topic: str, text: str | None) -> None:
        self._problems.set(DAEMON, topic, fault(text))

    def _wake_mounter(self) -> None:
        """Continue a mounter that was stopped. A kill could leave a container half mounted."""
        for pid in filter(is_stopped, descendants(os.getpid())):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
                self._report("the mounter was stopped, and was sent SIGCONT")

    def _report(self, mended: str) -> None:
        if self._problems.note_mended(DAEMON, mended):
            log.warning("%s", mended)
