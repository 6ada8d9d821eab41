"""The worker's deadlines and limits, on a virtual clock. test_chaos.py has a whole daemon's."""

import fcntl
import os
import resource
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from vsysfs.base.channel import Channel, close_all
from vsysfs.base.errors import Exhausted, Failure
from vsysfs.base.memory_files import MemoryFiles
from vsysfs.daemon.decider import STALL_SECONDS, in_thread
from vsysfs.daemon.keeper_link import KeeperLink
from vsysfs.daemon.policies import READ_SECONDS, Policies
from vsysfs.daemon.problems import MENDED_SECONDS, RETRY_SECONDS, Problems
from vsysfs.host.tree import Tree

pytestmark = pytest.mark.usefixtures("mock_clock")


@pytest.fixture
def files():
    files = MemoryFiles()
    yield files
    close_all(files.fds.values())


def texts(problems):
    return [problem.text for problem in problems.current()]


async def tick(clock, seconds):
    for _ in range(seconds):
        await wait_all_tasks_blocked()
        clock.jump(1)
    await wait_all_tasks_blocked()


async def nothing():
    pass


@contextmanager
def descriptors_left(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    lowest_free = os.dup(2)
    os.close(lowest_free)
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_a_read_of_the_policy_that_blocks_is_reported_and_swallows_no_later_reload(
    tmp_path, files, nursery, mock_clock
):
    path, problems = tmp_path / "policy.yaml", Problems(files)
    path.write_text("views: [{name: first}]")
    policies = Policies(str(path), files, problems)
    policies.load(has_containers=False)
    path.unlink()
    os.mkfifo(path)
    with open(os.open(path, os.O_RDWR), "wb"):
        nursery.start_soon(policies.reload, nothing)
        await tick(mock_clock, READ_SECONDS - 1)
        assert texts(problems) == []
        await tick(mock_clock, 1)
        assert texts(problems) == [f"the old policy stays in force: reading {path} has not ended in 10 s"]

        successor = Policies(str(path), files, later_problems := Problems(files))
        await successor.prepare()
        assert (texts(later_problems), successor.current.views[0].name) == (texts(problems), "first")

        path.unlink()
        path.write_text("version: 1")
        await policies.reload(nothing)
        assert (texts(problems), policies.current.views) == ([], ())


async def test_an_adapter_that_stalls_holds_its_container_up_only_so_long(nursery, mock_clock):
    over, errors = threading.Event(), []

    async def ask():
        with pytest.raises(Failure) as raised:
            await in_thread(over.wait, "an adapter")
        errors.append(str(raised.value))

    nursery.start_soon(ask)
    await tick(mock_clock, STALL_SECONDS - 1)
    assert errors == []
    await tick(mock_clock, 1)
    over.set()
    assert errors == ["an adapter does not answer"]


def test_a_keeper_that_reads_nothing_holds_up_no_change_and_gets_them_all_later():
    ours, theirs = Channel.pair()
    with ours, theirs:
        keeper, store = KeeperLink(ours, os.getpid()), set()
        ours.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 50_000)  # a user's daemon has little more
        for number in range(1000):
            keeper.keep(str(number), 2)
            if number % 100:
                keeper.drop(str(number))
        while pulled := theirs.pull():
            (store.add if pulled[1] else store.discard)(pulled[0]["name"])
            close_all(pulled[1])
            keeper.flush()
    assert store == set(map(str, range(0, 1000, 100)))


async def test_a_part_that_fails_is_started_again_and_listed_for_a_minute_by_any_worker(
    files, nursery, mock_clock
):
    runs = []

    async def part():
        runs.append(trio.current_time())
        if len(runs) == 1:
            raise ExceptionGroup("of a nursery", [OSError("no memory")])

    nursery.start_soon(Problems(files, trio.current_time).keep_running, "the part", part)
    await tick(mock_clock, MENDED_SECONDS - 1)
    assert runs == [0, RETRY_SECONDS]
    successor = Problems(files, trio.current_time)
    assert texts(successor) == ["lately: the part failed, and was started again: no memory"]
    mock_clock.jump(1)
    assert texts(successor) == []


async def test_a_lack_of_descriptors_never_passes_for_a_missing_file(h100):
    with closing(Tree.open(h100 / "sys")) as tree, tree.folder("devices/system/cpu") as folder:
        questions = [
            lambda: tree.exists("class"),
            lambda: tree.names("class"),
            lambda: tree.text("devices/system/cpu/online"),
            lambda: tree.resolve("class"),
            lambda: folder.text("online"),
            folder.names,
        ]
        for ask in questions:
            assert ask()
            with pytest.raises(Exhausted), descriptors_left(0):
                ask()


LOGGER = """
import sys
from vsysfs.base.log_stream import LogStream
log = LogStream()
for number in range(1000):
    log.write(f"line {number:<100}\\n")
print(log.is_blocked, flush=True)
sys.stdin.read()
while log.is_blocked:
    log.flush()
"""


def test_a_log_that_nobody_reads_holds_no_process_up():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", LOGGER], text=True, **pipes) as logger:
        assert fcntl.fcntl(logger.stderr, fcntl.F_GETPIPE_SZ) < 100_000
        assert logger.stdout.readline() == "True\n"
        assert logger.communicate("")[1].split()[1::2] == [str(number) for number in range(1000)]
