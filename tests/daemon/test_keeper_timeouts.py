"""The keeper on a clock that the test moves. Its sockets are real; its workers and its probe are played."""

import fcntl
import itertools
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support.wait import wait_for
from vsysfs.base import control
from vsysfs.base.channel import Channel
from vsysfs.base.errors import Failure
from vsysfs.base.progress import STOPPED_SECONDS, is_runnable, is_stopped
from vsysfs.base.protocol import Drop, Keep, Op
from vsysfs.keeper import main as process
from vsysfs.keeper.hand_over import TAKE_OVER_SECONDS
from vsysfs.keeper.settings import Settings
from vsysfs.launch import userns


class PlayedWorker:
    """Stands in for `WorkerProcess`. The test speaks for it through `own_end`."""

    def __init__(self, pid, since):
        self.pid, self.since, self.signals = pid, since, []
        self.channel, self.own_end = Channel.pair()
        self.ready, self.error, self.exit_code = False, None, None

    def signal(self, number):
        self.signals.append(number)

    def wait(self, seconds):
        pass

    def stop(self, *, drain):
        if self.exit_code is None:
            self.exit_code = 0 if drain else -9


class Rig(ExitStack):
    def __init__(self, folder, monkeypatch):
        super().__init__()
        self.folder, self.now, self.workers = str(folder), 1000.0, []
        monkeypatch.delenv("NOTIFY_SOCKET", raising=False)
        monkeypatch.setattr(process, "WorkerProcess", self._new_worker)
        monkeypatch.setattr(process.connection, "new_queue", os.dup)
        monkeypatch.setattr(process.mounting, "start_probe", self._probe_that_gets_no_answer)
        store = {
            "connection": [os.open(os.devnull, os.O_RDWR)],
            control.KEEPER_SOCKET: [control.listen(self.folder, control.KEEPER_SOCKET)],
        }
        settings = Settings("serve", self.folder, mountpoint=f"{folder}/mount")
        self.keeper = process.Keeper(settings, store, lambda: self.now)
        self.callback(self.keeper._shut_down)
        self.settle()

    def _new_worker(self, settings, since, *, unhurried):
        self.workers.append(PlayedWorker(self.idle_process(), since))
        self.enter_context(self.workers[-1].own_end)
        return self.workers[-1]

    def idle_process(self, *argv):
        """Return the pid of a process for the keeper to look at, once it sleeps."""
        child = self.enter_context(subprocess.Popen(argv or ["cat"], stdin=subprocess.PIPE))
        self.callback(child.kill)
        wait_for(lambda: not is_runnable(child.pid))
        return child.pid

    def stop(self, pid):
        os.kill(pid, signal.SIGSTOP)
        wait_for(lambda: is_stopped(pid))

    def tick(self, seconds):
        for _ in range(seconds):
            self.advance(1)

    def _probe_that_gets_no_answer(self, path, namespace):
        pid = os.posix_spawnp("sleep", ["sleep", "300"], os.environ)
        wait_for(lambda: not is_runnable(pid))
        return pid

    def settle(self):
        for _ in range(3):  # a caller is accepted, read and answered in a turn each
            self.keeper.turn(0)

    def advance(self, seconds):
        self.now += seconds
        self.settle()

    def say(self, message, fds=()):
        self.workers[-1].own_end.send(message, fds)
        self.settle()

    def bring_up(self):
        """Play the newest worker's start. Return the names that it was given, and its `Go`."""
        self.say(Op.WARM)
        store = {}
        go = control.receive_store(self.workers[-1].own_end, store, 5)
        for fd in (fd for fds in store.values() for fd in fds):
            os.close(fd)
        self.say(Op.READY)
        return set(store), go

    def crash(self, exit_code):
        self.workers[-1].exit_code = exit_code
        self.workers[-1].own_end.close()
        self.settle()

    def call(self, message=None):
        caller = self.enter_context(control.connect(self.folder, control.KEEPER_SOCKET))
        if message:
            caller.send(message)
        self.settle()
        return caller


@pytest.fixture
def rig(tmp_path, monkeypatch):
    with Rig(tmp_path, monkeypatch) as rig:
        yield rig


def test_a_first_worker_that_does_not_start_in_three_minutes_ends_the_daemon(rig):
    rig.advance(180)
    with pytest.raises(Failure, match=r"worker \d+ did not start in time"):
        rig.advance(1)


def test_a_worker_is_replaced_when_a_probe_has_waited_eight_seconds(rig, capsys):
    rig.bring_up()
    for _ in range(8):
        rig.advance(1)
    assert [worker.exit_code for worker in rig.workers] == [None]
    rig.advance(1)
    assert [worker.exit_code for worker in rig.workers] == [-9, None]
    assert f"worker {rig.workers[0].pid} does not answer" in capsys.readouterr().err


def test_time_in_which_the_keeper_was_stopped_is_not_held_against_the_worker(rig):
    rig.bring_up()
    rig.advance(3600)
    assert [worker.exit_code for worker in rig.workers] == [None]


def test_the_next_worker_starts_at_once_and_gets_what_the_last_one_kept(rig):
    _, go = rig.bring_up()
    assert (go.first, go.answered, go.replacements) == (True, False, 0)
    for message in (Keep("a"), Keep("b"), Drop("a"), {"op": "of a later release"}):
        rig.say(message)
    rig.crash(-9)
    names, go = rig.bring_up()
    assert names == {"connection", "queue", "b"}
    assert (go.first, go.answered, go.replacements) == (False, True, 1)


def test_workers_that_fail_to_start_come_ever_later_and_the_last_after_a_minute(rig, capsys):
    rig.bring_up()
    rig.crash(-9)
    for pause in (0.5, 1, 1.5, *[2] * 26):
        count = len(rig.workers)
        rig.crash(1)
        rig.advance(pause - 0.25)
        assert len(rig.workers) == count
        rig.advance(0.25)
        assert len(rig.workers) == count + 1
    rig.crash(1)
    rig.advance(60)
    assert len(rig.workers) == 31
    assert f"worker {rig.workers[-1].pid} died (exit code 1); giving up" in capsys.readouterr().err


def test_a_restart_that_hangs_leaves_the_old_worker_serving(rig):
    rig.bring_up()
    caller = rig.call(Op.RESTART)
    rig.advance(180)
    assert caller.pull() is None
    rig.advance(1)
    assert f"worker {rig.workers[1].pid} did not start in time" in caller.pull()[0]["error"]
    assert [worker.exit_code for worker in rig.workers] == [None, -9]


@pytest.mark.parametrize(
    ("message", "expected"), [(None, {"error": "the request stalled"}), (Op.STATUS, {"healthy": False})]
)
def test_a_caller_has_an_answer_after_five_seconds(rig, message, expected):
    rig.bring_up()
    caller = rig.call(message)
    rig.advance(5)
    assert caller.pull() is None
    rig.advance(0.5)
    assert caller.pull()[0].items() >= expected.items()


def test_a_worker_that_is_stopped_as_it_starts_is_replaced_after_eight_seconds(rig):
    rig.bring_up()
    rig.crash(-9)
    rig.stop(rig.workers[1].pid)
    rig.tick(STOPPED_SECONDS)
    assert len(rig.workers) == 2
    rig.tick(1)
    assert [worker.exit_code for worker in rig.workers] == [-9, -9, None]


def test_a_worker_that_only_waits_for_a_cpu_has_ten_times_as_long(rig, monkeypatch):
    rig.bring_up()
    monkeypatch.setattr("vsysfs.base.progress.is_runnable", lambda pid: True)
    rig.tick(79)
    assert len(rig.workers) == 1
    rig.tick(2)
    assert len(rig.workers) == 2


def test_systemd_hears_from_a_keeper_whose_worker_is_slow_to_start(rig, monkeypatch):
    notices = []
    monkeypatch.setattr(process.systemd, "notify", notices.append)
    rig.bring_up()
    rig.crash(-9)
    notices.clear()
    rig.tick(60)
    assert notices == ["WATCHDOG=1"] * 30


def test_the_port_of_the_metrics_is_free_though_a_dead_worker_still_has_the_socket(rig):
    rig.bring_up()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        rig.say(Keep(control.METRICS_SOCKET), [listener.fileno()])
        rig.crash(-9)
        socket.create_server(address).close()
    assert control.METRICS_SOCKET not in rig.bring_up()[0]


def test_a_reload_between_two_workers_reaches_the_second(rig):
    rig.bring_up()
    rig.crash(-9)
    rig.crash(1)
    theirs, ours = os.pipe()
    os.write(ours, signal.SIGHUP.to_bytes(4, sys.byteorder))
    rig.keeper._on_signal(theirs)
    os.close(ours), os.close(theirs)
    rig.advance(1)
    assert rig.workers[-1].signals == [signal.SIGHUP]


SUCCESSOR = """
import sys
from vsysfs.base import control, protocol
keeper = control.connect(sys.argv[1], control.KEEPER_SOCKET)
keeper.send(protocol.Op.HAND_OVER)
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(("stopped", "seconds"), [(True, STOPPED_SECONDS), (False, TAKE_OVER_SECONDS)])
def test_a_successor_that_gets_stuck_is_killed_and_the_old_daemon_goes_on(rig, stopped, seconds):
    rig.bring_up()
    rig.keeper._settings = Settings("serve", rig.folder)  # only a private mount is handed over
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    successor = rig.enter_context(subprocess.Popen([sys.executable, "-c", SUCCESSOR, rig.folder], **pipes))
    rig.callback(successor.kill)
    successor.stdout.readline()
    rig.stop(successor.pid) if stopped else wait_for(lambda: not is_runnable(successor.pid))
    rig.settle()
    rig.tick(seconds)
    assert ([worker.exit_code for worker in rig.workers], successor.poll()) == ([0], None)
    rig.tick(1)
    assert successor.wait(30) == -signal.SIGKILL
    assert "got stuck as it took over" in rig.bring_up()[1].incident


def test_a_run_waits_only_so_long_for_one_that_is_stopped_with_the_lock(tmp_path, monkeypatch):
    clock = itertools.count(step=10)
    monkeypatch.setattr(userns, "time", SimpleNamespace(monotonic=lambda: next(clock), sleep=lambda _: None))
    with open(tmp_path / f"userns-{control.namespace('self', 'user')}-{os.getegid()}", "w") as holders:
        fcntl.flock(holders, fcntl.LOCK_EX)
        with pytest.raises(Failure, match=r"has held .* for 120 s"):
            userns.shared_user_namespace(tmp_path)
