"""The worker's parts under faults, with no mount and on a virtual clock. See also test_chaos.py."""

import fcntl
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.daemon.test_lifecycle import LATE, POLICY, Rig
from tests.support.wait import wait_for
from vsysfs.base.channel import close_all
from vsysfs.base.errors import Exhausted, Failure
from vsysfs.base.memory_files import StateFiles
from vsysfs.base.progress import STOPPED_SECONDS, descendants, is_stopped
from vsysfs.base.protocol import Drop, Keep, MountJob
from vsysfs.daemon import keeper_link as links
from vsysfs.daemon.follower import SCAN_SECONDS
from vsysfs.daemon.keeper_link import KeeperLink, MounterGone, MounterLink, mounters_answer
from vsysfs.daemon.kept_files import KeptFiles
from vsysfs.daemon.policies import READ_SECONDS, Policies
from vsysfs.daemon.problems import INCIDENT_SECONDS, RETRY_SECONDS, Faults
from vsysfs.daemon.refusing_views import RefusingViews
from vsysfs.fs import invalidate
from vsysfs.host.tree import Tree
from vsysfs.oci.container import Container
from vsysfs.policy.assignment import Assignment

pytestmark = pytest.mark.usefixtures("mock_clock")


@pytest.fixture
def rig(tmp_path, h100, nursery):
    with Rig(tmp_path, h100, nursery) as rig:
        yield rig


async def tick(clock, seconds):
    for _ in range(seconds):
        await wait_all_tasks_blocked()
        clock.jump(1)
    await wait_all_tasks_blocked()


async def nothing():
    pass


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: is_stopped(pid))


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


# The policy


async def test_a_read_of_the_policy_that_blocks_is_reported_and_swallows_no_later_reload(rig, mock_clock):
    path = rig.folder / "policy.yaml"
    path.unlink()
    os.mkfifo(path)
    writer = os.open(path, os.O_RDWR)
    rig.callback(os.close, writer)
    rig.nursery.start_soon(rig.policies.reload, nothing)
    await tick(mock_clock, READ_SECONDS - 1)
    assert rig.status.problems() == []
    await tick(mock_clock, 1)
    problem = f"the old policy stays in force: reading {path} has not ended in 10 s"
    assert rig.status.problems() == [problem]

    successor = Policies(str(path), str(rig.folder))
    successor.resume()
    await successor.prepare()
    assert (successor.problem, len(successor.current.views)) == (problem, 3)

    path.unlink()
    path.write_text("version: 1")
    await rig.policies.reload(nothing)
    assert (rig.status.problems(), rig.policies.current.views) == ([], ())


async def test_with_no_usable_policy_only_new_containers_fail_and_only_until_there_is_one(rig):
    await rig.lifecycle.attach(rig.request("old"))
    (rig.folder / "policy.json").write_text("{")
    (rig.folder / "policy.yaml").unlink()
    rig.policies = Policies(str(rig.folder / "policy.yaml"), str(rig.folder))
    rig.policies.resume()
    rig.start_worker(rig.kept())
    await rig.policies.prepare()
    assert (rig.ports(), rig.status.report()["degraded"]) == ({"old": ["mlx5_0:1"]}, True)
    with pytest.raises(Failure, match="no policy is in force: cannot read the policy"):
        await rig.lifecycle.attach(rig.request("new"))

    (rig.folder / "policy.yaml").write_text(POLICY)
    await rig.policies.prepare()
    assert await rig.lifecycle.attach(rig.request("new"))
    assert rig.status.problems() == []


@pytest.mark.parametrize(
    ("policy", "start"),
    [
        (POLICY, "view 'typo' refuses its containers"),
        ("views: [{name: far, gpus: [8]}]", "view 'far' refuses its containers"),
        ("limit: {rdma: [mlx5_99]}", "`limit` refuses every container that has a device"),
    ],
    ids=["adapter", "gpu", "limit"],
)
async def test_a_policy_that_names_what_the_host_lacks_is_a_fault_before_any_container_comes(
    rig, policy, start
):
    refusing = RefusingViews(rig.machine, rig.policies, rig.faults)
    for text, starts in ((policy, [start]), ("version: 1", [])):
        (rig.folder / "policy.yaml").write_text(text)
        await rig.policies.reload(refusing.check)
        assert [problem.partition(":")[0] for problem in rig.status.problems()] == starts


# The keeper and the runtime folder


async def test_a_keeper_that_reads_nothing_holds_up_no_change_and_gets_them_all_later(rig):
    keeper, expected = KeeperLink(rig.to_keeper, os.getpid()), {}
    rig.to_keeper.socket.setsockopt(
        socket.SOL_SOCKET, socket.SO_SNDBUF, 50_000
    )  # a user's daemon has little more
    for number in range(1000):
        keeper.send(Keep(f"view {number}"), [2])
        if number % 100:
            keeper.send(Drop(f"view {number}"))
        else:
            expected[f"view {number}"] = 1
    store = {}
    while rig.to_keeper.unread_share:
        store = rig.kept(store)
        keeper.flush()
    assert {name: len(fds) for name, fds in store.items()} == expected
    close_all([fd for fds in store.values() for fd in fds])


async def test_a_view_that_never_reached_the_keeper_is_mounted_anew_and_the_connection_stays(rig):
    await rig.lifecycle.attach(rig.request())
    rig.start_worker({}, same_connection=True)
    await rig.views.apply_all()
    assert rig.status.problems() == [LATE]


async def test_a_file_that_was_kept_in_memory_or_deleted_is_written_back(rig):
    folder = rig.folder / "run"
    folder.mkdir()
    (folder / "lock").touch()
    files = KeptFiles(str(folder), KeeperLink(rig.to_keeper, os.getpid()), {})
    (folder / "views").touch()  # in the way
    files.replace(folder / "views/1.json", b"kept")
    assert files.repair()
    (folder / "views").unlink()
    assert files.repair() is None
    assert (folder / "views/1.json").read_text() == "kept"

    os.utime(folder / "views", (1, 1))  # so that even a coarse clock tells the next change
    assert files.repair() is None
    (folder / "views/1.json").unlink()
    assert files.repair() is None
    assert (folder / "views/1.json").read_text() == "kept"


async def test_a_worker_writes_nothing_into_a_folder_that_another_daemon_has_taken(rig):
    folder, keeper = rig.folder / "run", KeeperLink(rig.to_keeper, os.getpid())
    folder.mkdir()
    lock = rig.enter_context((folder / "lock").open("w"))
    files = KeptFiles(str(folder), keeper, {}, os.fstat(lock.fileno()).st_ino)
    files.replace(folder / "policy.json", b"first")
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "lock").touch()
    files.replace(folder / "views/1.json", b"second")
    assert "another daemon has taken it" in files.repair()
    assert os.listdir(folder) == ["lock"]

    successor = KeptFiles(str(folder), keeper, rig.kept(), (folder / "lock").stat().st_ino)
    assert successor.repair() is None
    assert [(folder / name).read_text() for name in ("policy.json", "views/1.json")] == ["first", "second"]


# Helpers


async def test_a_mounter_that_takes_no_job_is_killed_and_its_jobs_end(mock_clock):
    mounter, others = MounterLink("/nonexistent", None), set(descendants(os.getpid()))
    mounter.start()
    [pid] = set(descendants(os.getpid())) - others
    stop(pid)
    with mounter.job(MountJob(1, "/", True, None), 2) as job:
        for _ in range(STOPPED_SECONDS + 1):
            assert not mounter.end_if_stuck()
            mock_clock.jump(1)
        assert mounter.end_if_stuck()
        with pytest.raises(MounterGone):
            await mounters_answer(job)


async def test_a_container_gets_a_second_mounter_if_the_first_dies(rig, monkeypatch):
    answers = []

    async def first_one_dies(job):
        answers.append(job)
        if len(answers) == 1:
            raise MounterGone("the mounter did not finish")
        return await links.mounters_answer(job)

    monkeypatch.setattr("vsysfs.daemon.views.mounters_answer", first_one_dies)
    assert await rig.lifecycle.attach(rig.request())
    assert len(rig.mounter.jobs) == 2


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # a notifier that is killed is left behind
async def test_what_a_stopped_notifier_did_not_send_goes_with_the_next(nursery, mock_clock, monkeypatch):
    kernel, connection = Channel.pair()
    with kernel, connection:
        invalidator, others = invalidate.Invalidator(connection.fileno()), set(descendants(os.getpid()))
        with monkeypatch.context() as patch:  # a real one might finish before it is stopped
            patch.setattr(invalidate, "bare_python", lambda _: ["sleep", "300"])
            nursery.start_soon(invalidator.notify, [(5, "mlx5_0")])
            while not (found := set(descendants(os.getpid())) - others):
                await trio.lowlevel.checkpoint()
        stop(found.pop())
        await tick(mock_clock, STOPPED_SECONDS)
        assert invalidator.error is None
        await tick(mock_clock, 1)
        assert str(invalidator.error) == "the notifier did not finish"

        await invalidator.notify([(5, "mlx5_1")])
        assert invalidator.error is None
        sent = b"".join(invalidate.invalidation(5, name) for name in (b"mlx5_0", b"mlx5_1"))
        assert kernel.socket.recv(4096) == sent


async def test_a_scan_that_blocks_holds_its_callers_up_only_so_long(rig, mock_clock, monkeypatch):
    over = threading.Event()
    rig.callback(over.set)
    monkeypatch.setattr(rig.machine, "_scan", lambda: over.wait() and rig.machine.inventory)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(rig.follower.rescan)
        await tick(mock_clock, SCAN_SECONDS - 1)
        assert rig.status.problems() == []
        await tick(mock_clock, 1)
    assert "a driver does not answer" in rig.status.problems()[0]
    over.set()
    await rig.follower.rescan()
    assert rig.status.problems() == []


async def test_a_part_that_fails_is_started_again_and_listed_for_a_minute_by_any_worker(
    tmp_path, nursery, mock_clock
):
    faults, runs = Faults(str(tmp_path), StateFiles(), trio.current_time), []

    async def part():
        runs.append(trio.current_time())
        if len(runs) == 1:
            raise ExceptionGroup("of a nursery", [OSError("no memory")])

    nursery.start_soon(faults.keep_running, "the part", part)
    await tick(mock_clock, INCIDENT_SECONDS - 1)
    assert runs == [0, RETRY_SECONDS]
    successor = Faults(str(tmp_path), StateFiles(), trio.current_time)
    assert successor.incidents == ["the part failed, and was started again: no memory"]
    mock_clock.jump(1)
    assert successor.incidents == []


# Descriptors, the log, and what outlives a worker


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


async def test_the_last_descriptors_are_for_the_containers_that_run(rig):
    await rig.lifecycle.attach(rig.request("old"))
    request = rig.request("new")
    with pytest.raises(Failure, match="close to its limit"), descriptors_left(20):
        await rig.lifecycle.attach(request)
    assert list(rig.ports()) == ["old"]


async def test_the_problems_of_containers_outlive_a_worker(rig):
    rig.views.update(rig.views.create(rig.request(), Assignment()), starting=False)
    await rig.views.apply_all()
    rig.status.note_missed(Container("b"), "it runs with no view")
    problems = [LATE, "container b was missed: it runs with no view"]
    rig.start_worker(rig.kept())
    assert rig.status.problems() == problems
    rig.lifecycle.release("b")
    assert Faults(str(rig.folder), StateFiles()).saved.missed == {}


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
