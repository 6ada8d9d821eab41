"""The keeper's check that the filesystem answers."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from vsysfs.base.progress import Patience, is_runnable, is_stopped
from vsysfs.fs import mounting
from vsysfs.keeper.store import CONNECTION, HOME, Store

_EVERY_SECONDS = 2
HUNG_SECONDS = 8


class Health:
    """Checks the filesystem through a forked probe process, one at a time."""

    def __init__(self, mountpoint: str | None, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._mountpoint = mountpoint
        self._probe: int | None = None
        self._abandoned: list[int] = []
        self._asked = 0.0
        self._patience: Patience | None = None

    def ask(self, store: Store) -> None:
        if self._probe is None and CONNECTION in store:
            path = self._mountpoint or mounting.PRIVATE_PATH
            with suppress(OSError):  # a failed fork, as at a limit of processes, is not the worker's fault
                self._probe = mounting.start_probe(path, store.get(HOME))
            self._asked, self._patience = self._clock(), None

    def hung(self, store: Store, worker: int) -> bool:
        """Return whether a probe has waited too long. Call about once a second while a worker serves."""
        now = self._clock()
        if self._probe is None:
            if now - self._asked >= _EVERY_SECONDS:
                self.ask(store)
            return False
        self._patience = self._patience or Patience(worker, HUNG_SECONDS, self._asked)
        if not self._patience.has_run_out(now):
            return False
        # The probe itself was held up, so the worker is not to blame.
        if is_stopped(self._probe) or is_runnable(self._probe):
            self.reset()
            return False
        return True

    def answered(self) -> bool:
        """Return whether a probe has just come back with an answer. Call on SIGCHLD."""
        self._abandoned = [pid for pid in self._abandoned if not os.waitpid(pid, os.WNOHANG)[0]]
        if self._probe is None:
            return False
        pid, status = os.waitpid(self._probe, os.WNOHANG)
        if pid:
            self._probe = None
        return bool(pid) and status == 0

    def reset(self) -> None:
        """Kill the probe, so that its wait does not count against the next worker."""
        if self._probe is not None:
            os.kill(self._probe, signal.SIGKILL)
            self._abandoned.append(self._probe)
        self._probe, self._asked = None, 0

    def end(self) -> None:
        self.reset()
        deadline = time.monotonic() + 1
        while self._abandoned and time.monotonic() < deadline:
            signal.sigtimedwait({signal.SIGCHLD}, 0.01)
            self.answered()
