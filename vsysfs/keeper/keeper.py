"""The keeper's decisions: when to start a worker, renew itself, hand over, give up or stop."""

import os
import signal
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from vsysfs.base import control, linux
from vsysfs.base.channel import Channel, Message, checked, error_message
from vsysfs.base.errors import Failure, describe
from vsysfs.base.memory_files import memory_file, read_whole
from vsysfs.base.processes import namespace
from vsysfs.base.progress import lack_of_descriptors
from vsysfs.base.protocol import Go, Op, decode
from vsysfs.base.version import code_stamp
from vsysfs.fs import connection, mounting
from vsysfs.keeper import folder, systemd
from vsysfs.keeper.callers import HEALTH, TRIAL, WORKER, Callers
from vsysfs.keeper.events import Events
from vsysfs.keeper.hand_over import Successor, take_over
from vsysfs.keeper.health import Health
from vsysfs.keeper.log import Log, let_go_of_caller
from vsysfs.keeper.renewal import Inheritance, Trial, exec_keeper
from vsysfs.keeper.store import CONNECTION, INIT, LOCK, OWNER, QUEUE, STARTER, Store
from vsysfs.keeper.supervisor import Supervisor
from vsysfs.keeper.worker_process import SIGNALS

#: Workers that fail to start are retried until this long after the last one served, because an upgrade may be
#: half-way. Then the connection is ended, as an error serves readers better than no answer.
GIVE_UP_SECONDS = 60
#: How long `--on-stop detach` may take.
DETACH_SECONDS = 300
_LONGEST_PAUSE = 2
_WATCHDOG_SECONDS = 2


class Keeper:
    """Holds the store, and sees that a worker serves from it. Call `run`."""

    def __init__(self, inheritance: Inheritance, clock: Callable[[], float] = time.monotonic) -> None:
        self._settings, self._store, self._clock = inheritance.settings, Store(inheritance.store), clock
        self._code_stamp = code_stamp()
        self._log, self._events = Log(), Events()
        self._health = Health(self._settings.mountpoint, clock)
        self._supervisor = Supervisor(self._store, self._events, self._health, self, clock)
        self._callers = Callers(self._events, self._on_request, clock)
        self._callers.inherit(inheritance.callers or {})
        self._trial: Trial | None = None
        self._predecessor: Channel | None = None
        self._successor: Successor | None = None

        self._has_served = inheritance.is_renewed
        self._is_new_connection = INIT not in self._store and not self._settings.take_over
        self._replacements = inheritance.replacements
        self._unserved_since = self._start_at = self._watchdog_at = clock()
        self._wants_reload = False  # SIGHUP came while there was no worker
        self._incident = ""  # for the next worker to report
        self._detach_until: float | None = None  # set once the daemon is stopping
        self._exit_code: int | None = None

    def run(self) -> int:
        """Serve until the daemon ends, and return its exit code."""
        try:
            self.begin()
            while self._exit_code is None:
                try:
                    self.turn(1)
                except OSError as error:  # such as a lack of descriptors or memory, which may pass
                    if not self._has_served:
                        raise
                    self._log.complain(f"the daemon goes on after an error: {describe(error)}")
                    time.sleep(0.1)
        except (Failure, OSError) as error:
            self._exit_code = error.exit_code if isinstance(error, Failure) else 1
            self.shut_down(error)
        else:
            self.shut_down(None)
        return self._exit_code

    def begin(self) -> None:
        signals = linux.signalfd(set(SIGNALS))
        self._events.watch(signals, lambda: self.on_signal(struct.unpack_from("I", os.read(signals, 128))[0]))
        self._callers.listen(self._store.get(control.KEEPER_SOCKET))
        if self._is_new_connection:
            self._store.put(INIT, memory_file(connection.read_init(self._store[CONNECTION])))
        elif CONNECTION in self._store:  # from before a restart, or from a keeper that was killed
            self._share_with_systemd()
            self._supervisor.retire_queue()

    def turn(self, seconds: float) -> None:
        """Do what is due, and handle the events that come within `seconds`."""
        now = self._clock()
        self._log.flush()
        # We watch the worker ourselves. If systemd did, a slow one would cost every container a restart.
        if self._has_served and now >= self._watchdog_at:
            self._watchdog_at = now + _WATCHDOG_SECONDS
            systemd.notify("WATCHDOG=1")
        self._mend_folder()
        self._supervisor.check()
        self._go_on_with_trial()
        if self._needs_worker() and now >= self._start_at:
            self._start_worker()
        if self._successor and self._successor.is_overdue(now):
            self._successor.kill()
            self._end_hand_over("the new daemon got stuck as it took over, and was killed; this one goes on")
        if self._detach_until is not None and now > self._detach_until:
            self._log.say(f"detaching took over {DETACH_SECONDS} s; run `vsysfs detach --all` next")
            self._exit_code = 0
        self._callers.expire(lambda: self._status(healthy=False))
        if self._exit_code is None:
            self._events.handle(seconds / 10 if self._needs_worker() or self._callers else seconds)

    # Workers

    def _needs_worker(self) -> bool:
        is_idle = self._has_served and CONNECTION not in self._store  # another daemon has taken over
        return not (self._supervisor.worker or self._trial or self._successor or is_idle)

    def _start_worker(self) -> None:
        if self._has_served and code_stamp() != self._code_stamp:  # its worker would be of another release
            self._start_trial()
            return
        self._supervisor.start(self._settings)
        if self._wants_reload:
            self.on_signal(signal.SIGHUP)

    def before_serving(self) -> Go:
        if CONNECTION not in self._store:
            self._predecessor = take_over(self._settings.runtime_dir, self._store)
        self._renew_folder()
        return Go(
            read_whole(self._store[INIT]).hex(),
            answered=self._has_served or not self._is_new_connection,
            first=not self._has_served,
            stopping=self._detach_until is not None,
            keeper_pid=os.getpid(),
            replacements=self._replacements,
            lock_inode=os.fstat(self._store[LOCK]).st_ino,
            code_stamp=self._code_stamp,
            incident=self._incident,
        )

    def on_news(self, news: Op) -> None:
        if news is Op.READY:
            self._on_ready()
        elif news is Op.RESTART:
            self._start_trial()
        elif news is Op.QUIET:
            let_go_of_caller()
        elif news is Op.FINISHED:
            self._exit_code = 0
        elif news is Op.UNMOUNTED:
            self._say_why_stopping("the kernel has ended the FUSE connection")
            self._store.drop(QUEUE, CONNECTION)
            self._exit_code = 0

    def _on_ready(self) -> None:
        self._incident = ""
        self._callers.answer(WORKER, {"pid": self._status(healthy=True)["pid"]})
        if self._callers.waiting_for(HEALTH):
            self._health.ask(self._store)
        if self._has_served:
            return
        self._has_served = True
        if self._predecessor:
            with self._predecessor, suppress(OSError):
                self._predecessor.send(Op.DONE)
            self._predecessor = None
            self._callers.listen(self._store[control.KEEPER_SOCKET])
        self._settings = self._settings._replace(take_over=False)
        self._share_with_systemd()
        systemd.notify("READY=1" if OWNER in self._store else f"READY=1\nMAINPID={os.getpid()}")
        self._tell_starter({})
        if self._settings.greeting:
            with suppress(OSError):
                print(self._settings.greeting, flush=True)

    def _share_with_systemd(self) -> None:
        # A mount in the daemon's own namespace must go at a stop, which we cannot tell from a restart.
        if OWNER not in self._store and not self._settings.mountpoint:
            self._store.share_with_systemd()

    def _tell_starter(self, message: Message) -> None:
        if STARTER in self._store:
            with Channel.of(self._store.pop(STARTER)) as starter, suppress(OSError):
                starter.send(message)

    def on_loss(self, report: Message, *, was_ready: bool) -> None:
        if not self._has_served:
            checked(report)
        now = self._clock()
        if was_ready:
            self._unserved_since = now
        else:
            self._callers.answer(WORKER, report)
        if now - self._unserved_since >= GIVE_UP_SECONDS:
            self._store.drop(QUEUE, CONNECTION)
            raise Failure(f"{report['error']}; giving up, as no worker has served for {GIVE_UP_SECONDS} s")
        self._log.complain(f"{report['error']}; starting another")
        self._replacements += 1
        self._start_at = now + min((now - self._unserved_since) / 10, _LONGEST_PAUSE)

    def _stop_worker(self) -> None:
        """End a worker that has done nothing wrong."""
        if self._supervisor.worker and self._supervisor.worker.ready:
            self._unserved_since = self._clock()
        self._supervisor.stop(drain=True)

    # New code

    def _inheritance(self) -> Inheritance:
        return Inheritance(self._settings, dict(self._store), None, True, self._replacements)

    def _start_trial(self) -> None:
        if self._trial or self._successor:
            return
        try:
            self._trial = Trial(self._inheritance(), self._clock())
        except OSError as error:  # a job may be at its limit of processes
            self._on_failed_trial(error_message(error))

    def _go_on_with_trial(self) -> None:
        """Start a trial if a caller waits for one. Once a trial has passed, `exec` the code that it tried."""
        if self._has_served and self._callers.waiting_for(TRIAL):
            self._start_trial()
        if self._trial is None or (verdict := self._trial.verdict(self._clock())) is None:
            return
        self._end_trial()
        if verdict or self._detach_until is not None:
            self._on_failed_trial(verdict or {"error": "the daemon is stopping"})
            return
        self._stop_worker()
        self._health.end()
        self._log.flush()
        if self._wants_reload:
            os.kill(os.getpid(), signal.SIGHUP)  # it stays pending for the new code
        try:
            exec_keeper(self._inheritance()._replace(callers=self._callers.for_new_code()))
        except OSError as error:
            self._on_failed_trial(error_message(error))

    def _end_trial(self) -> None:
        if self._trial:
            self._trial.close()
            self._trial = None

    def _on_failed_trial(self, report: Message) -> None:
        self._callers.answer(TRIAL, report)
        if self._supervisor.worker:
            self._log.complain(f"{report['error']}; the old code goes on")
        else:
            self.on_loss(report, was_ready=False)

    # The runtime folder

    def _owns_folder(self) -> bool:
        return LOCK in self._store and self._predecessor is None and self._successor is None

    def _mend_folder(self) -> None:
        if self._renew_folder():
            self._stop_worker()  # the next one gets the new socket, and writes the files back

    def _renew_folder(self) -> bool:
        """Make the folder and its sockets again if they were deleted. Return whether they have been."""
        path = self._settings.runtime_dir
        if not self._owns_folder() or folder.is_whole(path, self._store):
            return False
        self._callers.listen(None)
        try:
            folder.take_again(path, self._store)
        except (Failure, OSError) as error:
            cause = describe(error)
            self._log.complain(f"the runtime folder {path} was deleted, and cannot be made again: {cause}")
            return False
        finally:
            self._callers.listen(self._store[control.KEEPER_SOCKET])
        self._report(f"the runtime folder {path} was deleted, or part of it, and has been made again")
        return True

    def _report(self, incident: str) -> None:
        self._log.say(incident)
        self._incident = incident

    # Signals, and the end

    def on_signal(self, number: int) -> None:
        worker = self._supervisor.worker
        if number == signal.SIGCHLD:
            if self._health.answered() and self._callers:
                self._callers.answer(HEALTH, self._status(healthy=True))
        elif number == signal.SIGHUP and self._settings.takes_containers:
            self._wants_reload = worker is None
            if worker:
                worker.signal(number)
        # A daemon that serves a command ignores signals: a batch system signals every process of a job, and
        # the command still needs its view. Any other daemon stops, except on a SIGHUP that `nohup` has us
        # ignore.
        elif OWNER not in self._store and (number != signal.SIGHUP or not _is_ignored(number)):
            self._say_why_stopping(f"on {signal.Signals(number).name}")
            self._stop()

    def _say_why_stopping(self, cause: str) -> None:
        if self._settings.takes_containers:
            self._log.say(f"stopping: {cause}")

    def _stop(self) -> None:
        if not (self._settings.detach_on_stop and self._owns_folder()):
            self._exit_code = 0
        elif self._detach_until is None:
            self._detach_until = self._clock() + DETACH_SECONDS
            self._supervisor.tell(Op.STOPPING)

    def shut_down(self, error: Exception | None) -> None:
        if error and STARTER not in self._store:
            self._log.say(describe(error))
        systemd.notify("STOPPING=1")
        self._end_trial()
        self._stop_worker()
        # If systemd has the store, this may be a restart, and callers wait for the next daemon.
        if self._owns_folder() and not self._store.is_in_systemd:
            if folder.is_held(self._settings.runtime_dir, self._store):
                folder.clean_up(self._settings)
            elif self._settings.mountpoint:
                mounting.unmount(self._settings.mountpoint)
        if error:
            self._tell_starter(error_message(error))
        self._store.is_in_systemd = False
        self._store.drop(*self._store)
        self._health.end()

    # The keeper's socket

    def _on_request(self, caller: Channel, request: Message) -> None:
        match decode(request):
            case Op.STATUS:
                self._callers.wait_for(HEALTH, caller)
                self._health.ask(self._store)
            case Op.RESTART:
                self._callers.wait_for(TRIAL, caller)
            case Op.HAND_OVER if self._settings.takes_containers and self._settings.mountpoint is None:
                self._hand_over(caller)
            case _:
                raise control.not_taken(request)

    def _status(self, *, healthy: bool) -> Message:
        worker = self._supervisor.worker
        # A worker with no descriptor left cannot say so itself.
        lack = worker and lack_of_descriptors(worker.pid, "worker")
        return {
            "healthy": healthy,
            "problems": [lack] if lack else [],
            "pid": worker.pid if worker else None,
            "keeper_pid": os.getpid(),
            "mount_namespace": namespace("self", "mnt"),
            "replacements": self._replacements,
        }

    def _hand_over(self, caller: Channel) -> None:
        if self._successor or not self._has_served:
            raise Failure("that daemon is still starting, or another is taking over from it")
        successor = Successor(caller, self._clock())
        queue = connection.new_queue(self._store[CONNECTION])
        self._end_trial()
        for awaited in (TRIAL, WORKER):
            self._callers.answer(awaited, {"error": "another daemon is taking over"})
        self._stop_worker()
        self._store.put(QUEUE, queue)  # for its worker: while we hold it, no request dies with that daemon
        self._successor, self._detach_until = successor, None
        self._callers.listen(None)
        self._events.watch(caller, lambda: self._on_successor(successor))
        successor.send(self._store)

    def _on_successor(self, successor: Successor) -> None:
        if not successor.has_succeeded():
            self._end_hand_over("the new daemon failed to take over; this one goes on")
            return
        self._end_hand_over(None)
        # We do not exit, because kubelet would restart us and we would take the connection back.
        self._log.say("a new daemon has taken over; this one idles until it is stopped")
        self._store.drop(*self._store.for_successor())

    def _end_hand_over(self, failure: str | None) -> None:
        if self._successor:
            self._events.unwatch(self._successor.channel)
            self._successor.channel.close()
            self._successor = None
        if failure:
            self._report(failure)
            self._unserved_since = self._clock()
            self._supervisor.retire_queue()
            self._callers.listen(self._store[control.KEEPER_SOCKET])


def _is_ignored(number: int) -> bool:
    return signal.getsignal(number) == signal.SIG_IGN
