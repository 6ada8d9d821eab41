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
from vsysfs.base.channel import Channel, close_all
from vsysfs.base.errors import Failure
from vsysfs.base.processes import namespace
from vsysfs.base.progress import STOPPED_SECONDS, is_runnable, is_stopped
from vsysfs.base.protocol import Drop, Keep, Op
from vsysfs.fs import connection, mounting
from vsysfs.keeper import folder as runtime_folder
from vsysfs.keeper import keeper, renewal, supervisor, systemd
from vsysfs.keeper.hand_over import TAKE_OVER_SECONDS
from vsysfs.keeper.renewal import Inheritance
from vsysfs.keeper.settings import Settings
from vsysfs.keeper.store import CONNECTION, LOCK, METRICS, receive_table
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
    def __init__(self, folder, monkeypatch, **settings):
        super().__init__()
        self.folder, self.now, self.workers = str(folder), 1000.0, []
        monkeypatch.delenv("NOTIFY_SOCKET", raising=False)
        monkeypatch.setattr(supervisor, "WorkerProcess", self._new_worker)
        monkeypatch.setattr(connection, "new_queue", os.dup)
        monkeypatch.setattr(mounting, "start_probe", self._probe_that_gets_no_answer)
        store = {name: control.listen(self.folder, name) for name in runtime_folder.SOCKETS}
        store |= {CONNECTION: os.open(os.devnull, os.O_RDWR), LOCK: runtime_folder.lock(folder)}
        self.keeper = keeper.Keeper(Inheritance(Settings(self.folder, **settings), store), lambda: self.now)
        self.callback(self.keeper.shut_down, None)
        self.keeper.begin()
        self.settle()

    def _new_worker(self, settings, since):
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
        store, go = receive_table(self.workers[-1].own_end, 5)
        close_all(store.values())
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
    for message, fds in ((Keep("a"), [2]), (Keep("b"), [2]), (Drop("a"), [])):
        rig.say(message, fds)
    rig.crash(-9)
    names, go = rig.bring_up()
    assert names == {"connection", "queue", "init", "control.sock", "b"}
    assert (go.first, go.answered, go.replacements) == (False, True, 1)


@pytest.mark.parametrize("exit_code", [1, -9])
def test_workers_that_fail_to_start_are_replaced_for_a_minute(rig, exit_code):
    rig.bring_up()
    rig.crash(-9)
    for _ in range(keeper.GIVE_UP_SECONDS // 2):
        count = len(rig.workers)
        rig.crash(exit_code)
        rig.advance(2)
        assert len(rig.workers) == count + 1
    with pytest.raises(Failure, match=r"worker \d+ died \(.*\); giving up"):
        rig.crash(exit_code)


def test_a_worker_that_hangs_as_it_starts_is_the_last(rig):
    rig.bring_up()
    rig.crash(-9)
    rig.advance(180)
    with pytest.raises(Failure, match=r"did not start in time.*giving up"):
        rig.advance(1)


def test_a_trial_of_new_code_that_hangs_leaves_the_old_worker_serving(rig, monkeypatch):
    monkeypatch.setattr(renewal, "keeper_command", lambda *_: ["sleep", "300"])
    rig.bring_up()
    caller = rig.call(Op.RESTART)
    rig.advance(180)
    assert caller.pull() is None
    rig.advance(1)
    assert "did not load in time" in caller.pull()[0]["error"]
    assert [worker.exit_code for worker in rig.workers] == [None]


def test_on_stop_detach_reaches_a_second_worker_and_is_waited_for_only_so_long(tmp_path, monkeypatch, capsys):
    with Rig(tmp_path, monkeypatch, detach_on_stop=True) as rig:
        rig.bring_up()
        rig.keeper.on_signal(signal.SIGTERM)
        assert rig.workers[0].own_end.pull()[0]["op"] == Op.STOPPING
        rig.crash(-9)
        assert rig.bring_up()[1].stopping
        rig.advance(keeper.DETACH_SECONDS + 1)
    assert "run `vsysfs detach --all` next" in capsys.readouterr().err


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
    rig.tick(2)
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
    monkeypatch.setattr(systemd, "notify", notices.append)
    rig.bring_up()
    rig.crash(-9)
    notices.clear()
    rig.tick(60)
    assert notices == ["WATCHDOG=1"] * 30


def test_the_port_of_the_metrics_is_free_though_a_dead_worker_still_has_the_socket(rig):
    rig.bring_up()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        rig.say(Keep(METRICS), [listener.fileno()])
        rig.crash(-9)
        socket.create_server(address).close()
    assert METRICS not in rig.bring_up()[0]


def test_a_reload_between_two_workers_reaches_the_second(rig):
    rig.bring_up()
    rig.crash(-9)
    rig.advance(5)
    rig.crash(1)
    rig.keeper.on_signal(signal.SIGHUP)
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
    with open(tmp_path / f"userns-{namespace('self', 'user')}-{os.getegid()}", "w") as holders:
        fcntl.flock(holders, fcntl.LOCK_EX)
        with pytest.raises(Failure, match=r"has held .* for 120 s"):
            userns.shared_user_namespace(tmp_path)
