"""The one table of all that is wrong, which `status`, `doctor` and the metrics list.

To add a problem, call `Problems.set` where it is found, and again with None where it is found to be over.
"""

import json
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

import trio

from vsysfs.base.errors import Failure, describe
from vsysfs.base.memory_files import MemoryFiles

log = logging.getLogger(__name__)

#: The owner of the problems that are no container's. A container's are owned by its record's key.
DAEMON = "daemon"
#: How long a mended fault stays listed, so that a scrape of the metrics finds it.
MENDED_SECONDS = 60
RETRY_SECONDS = 2
_MENDED_FILE = "mended"


class Effect(IntEnum):
    """What a problem does to the daemon's health, from the gravest down."""

    DEGRADED = 0  # `status` says "degraded"
    NOT_READY = 1  # `status --own` fails, so that a rolling update waits
    NONE = 2


class Problem(NamedTuple):
    text: str
    effect: Effect = Effect.NONE
    expires: float | None = None  # on the monotonic clock


def fault(text: str | None) -> Problem | None:
    """Return a problem for which the daemon is degraded, or None if there is no text."""
    return Problem(text, Effect.DEGRADED) if text else None


class Problems:
    """Holds one problem for each owner and topic. Any thread may read it.

    A new worker finds lasting problems again by itself. It could not find those that were already mended, so
    these are saved in a file.
    """

    def __init__(self, files: MemoryFiles, clock: Callable[[], float] = time.monotonic) -> None:
        self._files, self._clock = files, clock
        self._table: dict[tuple[str, str], Problem] = {}
        for owner, text, when in json.loads(files.read(_MENDED_FILE)) if _MENDED_FILE in files else ():
            self._table[owner, text] = Problem(f"lately: {text}", expires=when + MENDED_SECONDS)

    def get(self, owner: str, topic: str) -> Problem | None:
        problem = self._table.get((owner, topic))
        return problem if problem and self._is_current(problem) else None

    def set(self, owner: str, topic: str, problem: Problem | None, *, quietly: bool = False) -> None:
        """Note what is wrong, or with None that nothing is. A change is logged, unless `quietly`."""
        previous = self._table.get((owner, topic))
        if problem:
            self._table[owner, topic] = problem
        elif previous:
            del self._table[owner, topic]
        if problem and problem != previous and not quietly:
            log.error("%s", problem.text)
        elif previous and not problem and not quietly:
            log.info("this is over: %s", previous.text)

    def note_mended(self, owner: str, text: str, when: float | None = None) -> bool:
        """List a fault that is already over, for `MENDED_SECONDS`. Return whether it is new, for logging."""
        is_news = self.get(owner, text) is None
        self._table = {key: problem for key, problem in self._table.items() if self._is_current(problem)}
        self._table[owner, text] = Problem(
            f"lately: {text}", expires=(when or self._clock()) + MENDED_SECONDS
        )
        self._keep_mended()
        return is_news

    def forget(self, owner: str) -> None:
        """Drop the problems of a container that has ended."""
        dropped = [self._table.pop(key) for key in list(self._table) if key[0] == owner]
        if any(problem.expires for problem in dropped):
            self._keep_mended()

    def current(self) -> list[Problem]:
        """Return all, the gravest first and the mended ones last."""
        found = filter(self._is_current, list(self._table.values()))
        return sorted(found, key=lambda problem: (problem.effect, problem.expires is not None))

    def _is_current(self, problem: Problem) -> bool:
        return problem.expires is None or self._clock() < problem.expires

    def _keep_mended(self) -> None:
        mended = [(*key, p.expires - MENDED_SECONDS) for key, p in self._table.items() if p.expires]
        with suppress(OSError):  # for want of descriptors or memory; this worker still lists them
            self._files.replace(_MENDED_FILE, json.dumps(mended).encode())

    async def keep_running(self, part: str, run: Callable[[], Awaitable[object]]) -> None:
        """Run a part of the worker, and start it again whenever it fails, so that the views go on."""
        while True:
            try:
                await run()
                return
            except Exception as error:
                cause: BaseException = error
                while isinstance(cause, BaseExceptionGroup):
                    cause = cause.exceptions[0]
                text = f"{part} failed, and was started again: {describe(cause)}"
                if self.note_mended(DAEMON, text):
                    log.error("%s", text, exc_info=not isinstance(cause, Failure | OSError))
            await trio.sleep(RETRY_SECONDS)
