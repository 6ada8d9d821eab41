"""Runs what may block, such as a read of a port's counters, off the event loop and within limits."""

import errno
import os
import threading
from collections.abc import Callable
from typing import TypeVar

import outcome
import trio

_T = TypeVar("_T")

#: Nearly every read is done by then, and waiting for it here costs a quarter of a trip through the scheduler.
_BRIEF = 0.0005
_DEADLINE = 60
_MAX_THREADS = 16
_MAX_WAITING = 1024


class Offloader:
    """One for each view. A stuck attribute holds one thread, however many readers it has."""

    def __init__(self) -> None:
        self._running: set[str] = set()
        self._waiting = 0
        self._finished = trio.Event()

    async def run(self, key: str, work: Callable[[], _T]) -> _T:
        """Raises OSError: the work's own, EAGAIN if too many wait, or ETIMEDOUT."""
        deadline = trio.current_time() + _DEADLINE
        await self._until(lambda: key not in self._running and len(self._running) < _MAX_THREADS, deadline)
        results: list[outcome.Outcome[_T]] = []
        done, claim = threading.Lock(), threading.Lock()
        done.acquire()
        token = trio.lowlevel.current_trio_token()

        def deliver(result: outcome.Outcome[_T]) -> None:
            results.append(result)
            if claim.acquire(blocking=False):
                done.release()
            else:  # the loop has stopped waiting
                token.run_sync_soon(self._finish, key)

        try:
            trio.lowlevel.start_thread_soon(work, deliver)
        except RuntimeError:  # no thread is to be had: the job is at its limit of processes
            return work()
        if not done.acquire(timeout=_BRIEF) and claim.acquire(blocking=False):
            self._running.add(key)
            await self._until(lambda: bool(results), deadline)
        return results[0].unwrap()

    def _finish(self, key: str) -> None:
        self._running.remove(key)
        self._finished.set()
        self._finished = trio.Event()

    async def _until(self, condition: Callable[[], bool], deadline: float) -> None:
        while not condition():
            if self._waiting >= _MAX_WAITING:
                raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            self._waiting += 1
            try:
                with trio.move_on_at(deadline) as scope:
                    await self._finished.wait()
            finally:
                self._waiting -= 1
            if scope.cancelled_caught:
                raise OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT))
