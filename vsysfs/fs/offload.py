"""Runs calls that may block, such as a read of a port's counters, in a limited number of threads."""

import errno
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

import outcome
import trio

_T = TypeVar("_T")

_DEADLINE = 60
_MAX_THREADS = 16
_MAX_WAITING = 1024


class Offloader:
    """Runs one view's blocking calls, one at a time for each key, which is a file's path.

    So a file that is stuck holds one thread, however many readers it has. A read that ends wakes only the
    next reader, because waking a thousand each time would starve other requests.
    """

    def __init__(self) -> None:
        #: For each key that is being read, the semaphore on which its other readers wait.
        self._turns: dict[str, trio.Semaphore] = {}
        self._threads = trio.Semaphore(_MAX_THREADS)
        self._waiting = 0

    async def run(self, key: str, work: Callable[[], _T]) -> _T:
        """Run `work` in a thread, after earlier work with the same key, and return its result.

        Raises the work's own OSError, or EAGAIN if too many calls are waiting, or ETIMEDOUT.
        """
        deadline = trio.current_time() + _DEADLINE
        await self._take(self._turns.setdefault(key, trio.Semaphore(1)), deadline)
        try:
            await self._take(self._threads, deadline)
        except BaseException:
            self._pass_turn(key)
            raise
        results: list[outcome.Outcome[_T]] = []
        finished = trio.Event()
        token = trio.lowlevel.current_trio_token()

        def finish() -> None:
            self._threads.release()
            self._pass_turn(key)
            finished.set()

        def deliver(result: outcome.Outcome[_T]) -> None:
            results.append(result)
            token.run_sync_soon(finish)  # even if the reader has given up

        try:
            trio.lowlevel.start_thread_soon(work, deliver)
        except (RuntimeError, MemoryError):  # a limit keeps us from starting a thread, so work in this one
            finish()
            return work()
        await _wait(finished.wait, deadline)
        return results[0].unwrap()

    async def _take(self, semaphore: trio.Semaphore, deadline: float) -> None:
        if semaphore.value:
            semaphore.acquire_nowait()
            return
        if self._waiting >= _MAX_WAITING:
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        self._waiting += 1
        try:
            await _wait(semaphore.acquire, deadline)
        finally:
            self._waiting -= 1

    def _pass_turn(self, key: str) -> None:
        self._turns[key].release()
        if self._turns[key].value:  # nobody waited for it
            del self._turns[key]


async def _wait(wait: Callable[[], Awaitable[None]], deadline: float) -> None:
    with trio.move_on_at(deadline):
        await wait()
        return
    raise OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT))
