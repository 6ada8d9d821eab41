"""Starts a worker, watches it, and sees to the requests of one that has died."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from vsysfs.base.channel import Message, close_all, error_message
from vsysfs.base.control import KEEPER_SOCKET
from vsysfs.base.errors import Failure
from vsysfs.base.progress import Patience
from vsysfs.base.protocol import Drop, Go, Keep, Op, decode
from vsysfs.fs import connection
from vsysfs.keeper.events import Events
from vsysfs.keeper.health import Health
from vsysfs.keeper.settings import Settings
from vsysfs.keeper.store import CONNECTION, LOCK, METRICS, QUEUE, STARTER, USERNS, Store, send_table
from vsysfs.keeper.worker_process import START_SECONDS, WorkerProcess, how_it_ended

_NOT_FOR_WORKERS = (LOCK, KEEPER_SOCKET, STARTER, USERNS)


class Listener(Protocol):
    """What a supervisor needs of its keeper."""

    def before_serving(self) -> Go:
        """Return the last message for a worker that has loaded its code."""

    def on_news(self, news: Op) -> None:
        """Handle a message from the worker, such as READY."""

    def on_loss(self, report: Message, *, was_ready: bool) -> None:
        """Handle the loss of a worker that has died, hung or failed to start."""


class Supervisor:
    """Runs at most one worker at a time, and starts one only when it is told to."""

    def __init__(
        self, store: Store, events: Events, health: Health, listener: Listener, clock: Callable[[], float]
    ) -> None:
        self._store, self._events, self._health = store, events, health
        self._listener, self._clock = listener, clock
        self.worker: WorkerProcess | None = None
        self._patience: Patience | None = None
        self._has_queue = False

    def start(self, settings: Settings) -> None:
        try:
            self.worker = worker = WorkerProcess(settings, self._clock())
        except OSError as error:  # a job may be at its limit of processes
            report = error_message(error)
            self._listener.on_loss({"error": f"cannot start a worker: {report['error']}"}, was_ready=False)
            return
        self._patience, self._has_queue = Patience(worker.pid, START_SECONDS, worker.since), False
        self._events.watch(worker.channel, lambda: self._read(worker))

    def check(self) -> None:
        """End a worker that has hung. Call about once a second."""
        worker, now = self.worker, self._clock()
        if worker is None or self._patience is None:
            return
        if worker.ready:
            if self._health.hung(self._store, worker.pid):
                self._lose(worker, "does not answer")
        elif self._patience.has_run_out(now) or now - worker.since > START_SECONDS:
            self._lose(worker, "did not start in time")

    def _read(self, worker: WorkerProcess) -> None:
        try:
            while worker is self.worker and (pulled := worker.channel.pull()):
                match decode(pulled[0]):
                    case Op.WARM:
                        self._let_it_serve(worker)
                    case Op() as news:
                        worker.ready |= news is Op.READY
                        self._listener.on_news(news)
                    case _:
                        self._note(worker, *pulled)
        except (EOFError, BrokenPipeError, ConnectionResetError):
            worker.wait(1)  # for its own exit code
            self._lose(worker, "died")
        except (BlockingIOError, ValueError):
            self._lose(worker, "does not take the keeper's messages, or garbles its own")

    def _note(self, worker: WorkerProcess, message: Message, fds: list[int]) -> None:
        """Take a change of the store, or the worker's own account of its failure."""
        match decode(message), fds:
            case Keep(name), [fd]:
                self._store.put(name, fd)
            case Drop(name), []:
                self._store.drop(name)
            case _:
                close_all(fds)
                worker.error = message if "error" in message else worker.error

    def _let_it_serve(self, worker: WorkerProcess) -> None:
        go = self._listener.before_serving()
        try:
            # A daemon that hands over holds the queue too, so that no request dies with this one.
            if QUEUE not in self._store:
                self._store.put(QUEUE, connection.new_queue(self._store[CONNECTION]))
        except (Failure, OSError) as error:
            worker.error = error_message(error)
            self._lose(worker, "has no queue")
            return
        self._has_queue = True
        table = {name: fd for name, fd in self._store.items() if name not in _NOT_FOR_WORKERS}
        send_table(worker.channel, table, go)

    def tell(self, news: Op) -> None:
        """Send a message to a worker that has been sent `Go`. Any other will learn the same from its `Go`."""
        if self.worker and self._has_queue:
            with suppress(OSError):  # we then find it dead
                self.worker.channel.send(news)

    def _lose(self, worker: WorkerProcess, what: str) -> None:
        self.stop(drain=False)
        report = {"error": f"worker {worker.pid} {what} ({how_it_ended(worker.exit_code or 0)})"}
        self._listener.on_loss(worker.error or report, was_ready=worker.ready)

    def stop(self, *, drain: bool) -> None:
        """End the worker, if there is one. With `drain`, it first answers the requests that it has read."""
        worker, self.worker = self.worker, None
        if worker is None:
            return
        self._events.unwatch(worker.channel)
        worker.stop(drain=drain and self._has_queue)
        with worker.channel, suppress(EOFError, ValueError):
            while pulled := worker.channel.pull():
                self._note(worker, *pulled)
        self._health.reset()
        if METRICS in self._store:  # a worker that is left behind would keep the port
            with suppress(OSError), socket.socket(fileno=self._store.pop(METRICS)) as listener:
                listener.shutdown(socket.SHUT_RDWR)
        if self._has_queue and worker.exit_code == 0:
            self._store.drop(QUEUE)
        elif self._has_queue:
            self.retire_queue()

    def retire_queue(self) -> None:
        """Have the kernel ask again for what a dead worker had read, and not answered."""
        if QUEUE in self._store and not connection.resend(self._store[QUEUE]):
            self._health.ask(self._store)
            connection.fail_stale(self._store[QUEUE])
            self._health.reset()
        self._store.drop(QUEUE)
