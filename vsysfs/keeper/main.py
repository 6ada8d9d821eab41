"""The process that holds the kernel's connection and replaces the worker.

Small, so that it has no reason to crash. It also keeps every other descriptor that must outlive a worker, by
name, and can hand them all to a new daemon.
"""

import json
import os
import selectors
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from vsysfs.base import control, linux
from vsysfs.base.channel import Channel, Message, bare_python, checked, close_all, error_message
from vsysfs.base.control import Store
from vsysfs.base.errors import Failure, describe
from vsysfs.base.log_stream import LogStream
from vsysfs.base.progress import Patience, lack_of_descriptors
from vsysfs.base.protocol import KEEPS_FILES, Drop, Go, Keep, Op, decode
from vsysfs.base.text import printable
from vsysfs.fs import connection, mounting
from vsysfs.keeper import folder, systemd
from vsysfs.keeper.callers import CALLER_SECONDS, Callers
from vsysfs.keeper.hand_over import Successor
from vsysfs.keeper.health import Health
from vsysfs.keeper.settings import Settings
from vsysfs.keeper.worker_process import SIGNALS, WorkerProcess
from vsysfs.launch.command import Command

_START_SECONDS = 180
#: Workers in a row that may fail to start, which takes about a minute: an upgrade may be half-way.
_MAX_FAILURES = 30
_LONGEST_PAUSE = 2
_WATCHDOG_SECONDS = 2
_RENEW_SECONDS = 10
_DETACH_SECONDS = 300
_LOG = LogStream()


def say(text: str) -> None:
    _LOG.write(f"vsysfs: {printable(text)}\n")


def clean_up(settings: Settings) -> None:
    if settings.mountpoint:
        mounting.unmount(settings.mountpoint)
    folder.clear(settings.runtime_dir, keep_views=settings.mode == "serve")
    if settings.temporary:
        shutil.rmtree(settings.runtime_dir, ignore_errors=True)


class Keeper:
    def __init__(self, settings: Settings, store: Store, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._settings = settings
        self._store = store
        self._selector = selectors.PollSelector()
        self._health = Health(settings.mountpoint, clock)
        self._init = connection.read_init(store["connection"][0]).hex() if "connection" in store else ""
        self._started = False  # a worker of ours has been ready
        self._answered = settings.take_over  # the kernel has its answer to INIT
        self._replacements = 0
        self._failures = 0
        self._spawn_at: float | None = 0
        self._worker: WorkerProcess | None = None
        #: Loads its code while the old one still serves, so that a broken upgrade costs nothing.
        self._next: WorkerProcess | None = None
        self._starting: dict[WorkerProcess, Patience] = {}
        #: When to replace a worker that still has the socket of a folder that was deleted.
        self._renew_at: float | None = None
        self._watchdog_at = 0.0
        self._wants_reload = False  # SIGHUP came while there was no worker
        self._incident = ""  # for the next worker to report
        self._complaint = ""
        self._callers = Callers(self._selector, self._on_request, clock)
        self._restarters: list[Channel] = []
        self._predecessor: Channel | None = None
        self._successor: Successor | None = None
        self._handing_over = False
        self._command = Command(settings.command_pid, store.pop("start")[0]) if settings.command_pid else None
        self._exit_code: int | None = None
        self._listen()

    def run(self) -> int:
        self._watch(linux.signalfd(set(SIGNALS)), self._on_signal)
        try:
            while self._exit_code is None:
                try:
                    self.turn(1)
                except OSError as error:  # as for want of descriptors or memory, which may pass
                    if not self._started:
                        raise
                    self._complain(f"the keeper goes on after an error: {describe(error)}")
                    time.sleep(0.1)
        finally:
            self._shut_down()
        return self._exit_code

    def turn(self, seconds: float) -> None:
        """Do what is due, and handle the events that come within `seconds`."""
        self._on_time()
        soon = self._spawn_at is not None or self._callers
        for key, _ in self._selector.select(seconds / 10 if soon else seconds):
            if self._exit_code is None and self._selector.get_map().get(key.fd) is key:
                key.data(key.fileobj)

    def _complain(self, text: str) -> None:
        """Log a fault that lasts, but only once."""
        if text != self._complaint:
            say(text)
        self._complaint = text

    def _watch(self, source: int | Channel, handler: Callable[..., None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handler)

    def _unwatch(self, source: int | Channel) -> None:
        with suppress(KeyError, ValueError):
            self._selector.unregister(source)

    def _listen(self) -> None:
        for fd in self._store.get(control.KEEPER_SOCKET, ()):
            self._callers.listen(fd)

    def _shut_down(self) -> None:
        systemd.notify("STOPPING=1")
        self._discard_next()
        has_no_successor = self._owns_folder()
        # One that failed to start will be started again, and can then mend the views.
        if has_no_successor and self._settings.detach_on_stop and (self._started or self._exit_code == 0):
            self._detach_all()
        self._stop_worker(drain=True)
        if self._command:
            self._command.close()
        if has_no_successor:
            if folder.is_held(self._settings.runtime_dir, self._store["lock"][0]):
                clean_up(self._settings)
            elif self._settings.mountpoint:
                mounting.unmount(self._settings.mountpoint)
        self._drop(*self._store)
        self._health.end()

    def _detach_all(self) -> None:
        """Give every container the real /sys, while the worker still answers the reads that are under way."""
        if not folder.is_held(self._settings.runtime_dir, self._store["lock"][0]):
            say("cannot detach the containers: the runtime folder is lost; run `vsysfs detach --all` next")
            return
        state = "ANSWERS" if self._worker else "SILENT" if "connection" in self._store else "DEAD"
        try:
            command = bare_python("vsysfs.daemon.detach", self._settings.runtime_dir, state)
            command.remove("-S")  # it needs trio
            subprocess.run(command, timeout=_DETACH_SECONDS)
        except subprocess.TimeoutExpired:
            say(f"detaching took over {_DETACH_SECONDS} s, and was ended; run `vsysfs detach --all` next")
        except OSError as error:
            say(f"cannot detach the containers: {describe(error)}")

    def _drop(self, *names: str) -> None:
        for name in names:
            close_all(self._store.pop(name, ()))

    # The runtime folder

    def _owns_folder(self) -> bool:
        return "lock" in self._store and self._predecessor is None and not self._handing_over

    def _mend_folder(self) -> None:
        """Make a deleted folder again. A new worker then takes the new socket, and writes the files back."""
        path = self._settings.runtime_dir
        if not self._owns_folder() or folder.is_whole(path, self._store):
            return
        if self._worker and self._worker.ready and not self._worker.keeps_files:
            self._complain(f"the runtime folder {path} was deleted, and with it the state of the views")
            return
        self._unwatch(self._store[control.KEEPER_SOCKET][0])
        try:
            folder.take_again(path, self._store)
        except (Failure, OSError) as error:
            self._complain(
                f"the runtime folder {path} was deleted, and cannot be made again: {describe(error)}"
            )
        else:
            self._report(f"the runtime folder {path} was deleted, or part of it, and has been made again")
            self._renew_at = 0
        self._listen()

    def _report(self, incident: str) -> None:
        say(incident)
        self._incident, self._complaint = incident, ""

    # Workers

    def _on_time(self) -> None:
        now = self._clock()
        _LOG.flush()
        # We watch the worker ourselves. If systemd did, a slow one would cost every container its /sys.
        if self._started and now >= self._watchdog_at:
            self._watchdog_at = now + _WATCHDOG_SECONDS
            systemd.notify("WATCHDOG=1")
        self._mend_folder()
        if self._renew_at is not None and now >= self._renew_at and self._worker and self._worker.ready:
            self._renew_at, self._spawn_at = now + _RENEW_SECONDS, 0 if self._next is None else None
        if self._spawn_at is not None and now >= self._spawn_at and self._next is None:
            self._spawn_at = None
            self._spawn()
        for worker in (self._next, self._worker):
            if worker and not worker.ready and self._is_late(worker, now):
                self._lose(worker, "did not start in time")
        if self._worker and self._worker.ready and self._health.hung(self._store, self._worker.pid):
            self._lose(self._worker, "does not answer")
        if self._successor and self._successor.is_overdue(now):
            self._successor.kill()
            self._go_on("the new daemon got stuck as it took over, and was killed; this one goes on")
        self._callers.expire(lambda: self._status(healthy=False))

    def _is_late(self, worker: WorkerProcess, now: float) -> bool:
        if worker not in self._starting:
            self._starting = {w: patience for w, patience in self._starting.items() if w.exit_code is None}
            self._starting[worker] = Patience(worker.pid, _START_SECONDS, now)
        return self._starting[worker].has_run_out(now) or now - worker.since > _START_SECONDS

    def _spawn(self) -> None:
        try:
            self._next = WorkerProcess(self._settings, self._clock(), unhurried=self._worker is not None)
        except OSError as error:  # a job may be at its limit of processes
            if not self._started:
                raise
            self._end_restart(error_message(error))
            if self._worker is None:
                self._complain(f"cannot start a worker: {describe(error)}; trying again")
                self._spawn_at = self._clock() + 1
        else:
            self._settings = self._settings._replace(early_worker=None)
            self._watch(self._next.channel, partial(self._on_worker, self._next))
            if self._wants_reload:
                self._next.signal(signal.SIGHUP)
                self._wants_reload = False

    def _on_worker(self, worker: WorkerProcess, channel: Channel) -> None:
        try:
            while worker in (self._worker, self._next) and (pulled := channel.pull()):
                self._on_message(worker, *pulled)
        except (EOFError, BrokenPipeError, ConnectionResetError):
            worker.wait(1)  # for its own exit code
            self._lose(worker, "died")
        except (BlockingIOError, ValueError):
            self._lose(worker, "does not take the keeper's messages, or garbles its own")

    def _on_message(self, worker: WorkerProcess, message: Message, fds: list[int]) -> None:
        match decode(message):
            case Op.WARM:
                self._promote(worker)
            case Op.READY:
                worker.keeps_files = KEEPS_FILES in message
                self._on_ready(worker)
            case Op.UNMOUNTED:
                self._say_why_stopping("the kernel has ended the FUSE connection")
                self._exit_code = 0
            case _:
                self._note(worker, message, fds)

    def _note(self, worker: WorkerProcess, message: Message, fds: list[int]) -> None:
        if "error" in message:
            worker.error = message
        elif isinstance(change := decode(message), Keep | Drop):
            self._drop(change.name)
            if isinstance(change, Keep):
                self._store[change.name] = fds

    def _promote(self, worker: WorkerProcess) -> None:
        handed = None
        if self._settings.take_over and not self._store.get("connection"):
            self._take_over()
            handed = self._store.pop("queue", None)  # the first release hands none over
        try:
            queue = handed or [connection.new_queue(self._store["connection"][0])]
        except (Failure, OSError) as error:
            worker.error = error_message(error)
            self._lose(worker, "has no queue")
            return
        self._stop_worker(drain=True)
        self._retire_queue(served=True)  # that of a new daemon which failed, whose worker is gone by now
        self._worker, self._next = worker, None
        self._store["queue"] = queue
        self._mend_folder()
        self._send_store(worker.channel, "lock", control.KEEPER_SOCKET)
        self._renew_at = None

    def _send_store(self, receiver: Channel, *withheld: str) -> None:
        for name, fds in self._store.items():
            if name not in ("userns", *withheld):  # "userns" always stays with this keeper
                receiver.send(Keep(name), fds)
        lock_inode = os.fstat(self._store["lock"][0]).st_ino if "lock" in self._store else 0
        go = Go(self._init, self._answered, not self._started, os.getpid(), self._replacements)
        receiver.send(go._replace(lock_inode=lock_inode, frees_port=True, incident=self._incident))

    def _on_ready(self, worker: WorkerProcess) -> None:
        worker.ready = self._answered = True
        self._failures = 0
        if self._renew_at is None:
            self._incident = ""
        self._end_restart({"pid": worker.pid})
        if self._started:
            return
        self._started = True
        if self._predecessor:
            with self._predecessor, suppress(OSError):
                self._predecessor.send(Op.DONE)
            self._predecessor = None
            self._listen()
        systemd.notify(f"READY=1\nMAINPID={os.getpid()}")
        if self._command:
            self._command.start()
        if self._settings.mode == "mount":
            with suppress(OSError):
                print(f"The view is at {self._settings.mountpoint}. Ctrl-C unmounts it.", flush=True)

    def _discard_next(self) -> None:
        if worker := self._next:
            self._next = None
            self._unwatch(worker.channel)
            worker.stop(drain=False)
            worker.channel.close()

    def _stop_worker(self, *, drain: bool) -> None:
        """Ends the serving worker, and sees to the requests that it had read."""
        worker, self._worker = self._worker, None
        if worker is None:
            return
        self._unwatch(worker.channel)
        worker.stop(drain=drain)
        with worker.channel, suppress(EOFError):
            while pulled := worker.channel.pull():
                self._note(worker, *pulled)
        self._health.reset()
        # A worker that is left behind with a thread stuck in a driver would keep the port.
        for fd in self._store.pop(control.METRICS_SOCKET, ()):
            with suppress(OSError), socket.socket(fileno=fd) as listener:
                listener.shutdown(socket.SHUT_RDWR)
        if worker.exit_code == 0:
            self._drop("queue")
        self._retire_queue(served=worker.ready)

    def _retire_queue(self, *, served: bool) -> None:
        """Have the requests that a dead worker had read asked again."""
        queue = self._store.get("queue")
        if queue and not connection.resend(queue[0]) and served:
            self._health.ask(self._store)
            connection.fail_stale(queue[0])
            self._health.reset()
        self._drop("queue")

    def _lose(self, worker: WorkerProcess, what: str) -> None:
        if worker is self._next:
            self._discard_next()
        else:
            self._stop_worker(drain=False)
        code = worker.exit_code or 0
        how = f"signal {-code}" if code < 0 else f"exit code {code}"
        report = worker.error or {"error": f"worker {worker.pid} {what} ({how})"}
        if not self._started:
            checked(report)
        if not worker.ready:
            self._end_restart(report)
        if self._worker:
            say(f"{report['error']}; the old worker goes on")
            return
        self._failures += not worker.ready and code > 0
        if self._failures >= _MAX_FAILURES:
            self._give_up(f"{report['error']}; giving up")
            return
        say(f"{report['error']}; starting another")
        self._replacements += 1
        if self._next is None:
            self._spawn_at = self._clock() + min(0.5 * self._failures, _LONGEST_PAUSE)

    def _give_up(self, text: str) -> None:
        """Close the connection: readers are better off with an error than waiting for ever."""
        say(text)
        if self._command is None:  # a command may well finish without /sys
            self._exit_code = 1
        self._drop("connection")

    # Signals

    def _on_signal(self, fd: int) -> None:
        [number] = struct.unpack_from("I", os.read(fd, 128))
        if number == signal.SIGCHLD:
            self._on_child()
        elif number == signal.SIGHUP and self._settings.mode == "serve":
            for worker in filter(None, (self._worker, self._next)):
                worker.signal(number)
            self._wants_reload = not (self._worker or self._next)
        elif self._command and self._command.started:
            self._command.relay(number)
        elif number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            self._say_why_stopping(f"on {signal.Signals(number).name}")
            self._exit_code = 128 + number if self._command else 0

    def _say_why_stopping(self, cause: str) -> None:
        if self._settings.mode == "serve":
            say(f"stopping: {cause}")

    def _on_child(self) -> None:
        if self._command:
            self._exit_code = self._command.exit_code()
            if self._exit_code is not None and self._settings.mode == "run" and self._started:
                self._serve_survivors(self._command, self._exit_code)
        if self._health.answered() and self._callers:
            self._callers.tell_health(self._status(healthy=True))

    def _serve_survivors(self, command: Command, exit_code: int) -> None:
        """Goes on in the background if the command has left processes behind, as `nohup` and `tmux` do.

        Without our own mount, the kernel ends the connection as soon as the last of them has gone.
        """
        self._discard_next()
        self._stop_worker(drain=True)
        self._health.end()
        command.close()
        self._command = None
        self._drop("home")
        if "connection" not in self._store or connection.ends_within(self._store["connection"][0], 0.2):
            return
        with suppress(OSError):
            if os.fork():
                os._exit(exit_code)
            os.setsid()
            os.chdir("/")
            os.dup2(1, 2)  # the null device: the caller may wait for our output to close
            self._exit_code, self._spawn_at = None, 0

    # The keeper's socket

    def _on_request(self, caller: Channel, request: Message) -> None:
        match decode(request):
            case Op.STATUS:
                self._callers.await_health(caller)
                self._health.ask(self._store)
            case Op.RESTART:
                self._restarters.append(caller)
                self._spawn_at = 0 if self._next is None else None
            case Op.HAND_OVER if self._settings.mode == "serve" and self._settings.mountpoint is None:
                self._hand_over(caller)
            case _:
                raise control.not_taken(request)

    def _end_restart(self, message: Message) -> None:
        while self._restarters:
            self._callers.reply(self._restarters.pop(), message)

    def _status(self, *, healthy: bool) -> Message:
        # A worker with no descriptor left cannot say so itself.
        lack = self._worker and lack_of_descriptors(self._worker.pid, "worker")
        return {
            "healthy": healthy,
            "problems": [lack] if lack else [],
            "pid": self._worker.pid if self._worker else None,
            "keeper_pid": os.getpid(),
            "mount_namespace": control.namespace("self", "mnt"),
            "replacements": self._replacements,
        }

    # Passing the connection to a new daemon

    def _hand_over(self, caller: Channel) -> None:
        """Send a new keeper the store. It stays open here too, so that we can go on if that one fails."""
        if self._successor or "connection" not in self._store:
            raise Failure("another daemon is taking over, or has")
        successor = Successor(caller, self._clock())
        queue = connection.new_queue(self._store["connection"][0])
        self._discard_next()
        self._stop_worker(drain=True)
        self._retire_queue(served=True)
        self._store["queue"] = [queue]  # for its worker: while we hold it, no request dies with that daemon
        self._spawn_at, self._handing_over, self._successor = None, True, successor
        self._unwatch(self._store[control.KEEPER_SOCKET][0])
        self._watch(caller, self._on_successor)
        caller.widen()
        with suppress(OSError):
            self._send_store(caller)

    def _on_successor(self, caller: Channel) -> None:
        try:
            caller.receive(CALLER_SECONDS)
        except (EOFError, OSError, ValueError):
            self._go_on("the new daemon failed to take over; this one goes on")
            return
        self._forget_successor()
        # To exit would be to be restarted by kubelet, and to take the connection back.
        say("a new daemon has taken over; this one idles until it is stopped")
        self._drop(*self._store)

    def _go_on(self, incident: str) -> None:
        self._forget_successor()
        self._report(incident)
        self._spawn_at, self._handing_over = 0, False
        self._listen()

    def _forget_successor(self) -> None:
        if self._successor:
            self._unwatch(self._successor.channel)
            self._successor.channel.close()
            self._successor = None

    def _take_over(self) -> None:
        self._predecessor = control.connect(self._settings.runtime_dir, control.KEEPER_SOCKET)
        try:
            self._predecessor.send(Op.HAND_OVER)
            self._init = control.receive_store(self._predecessor, self._store, 30).init
        except (EOFError, OSError) as error:
            raise Failure(f"the running daemon did not hand over ({describe(error)})") from None


def main() -> None:
    store: Store = json.loads(sys.argv[-1])
    for fd in (fd for fds in store.values() for fd in fds):
        os.set_inheritable(fd, False)
    try:
        code = Keeper(Settings.from_arguments(sys.argv[1:]), store).run()
    except (Failure, OSError) as error:
        say(describe(error))
        code = error.exit_code if isinstance(error, Failure) else 1
    os._exit(code)  # the caller of `run` would wait for the interpreter's tear-down
