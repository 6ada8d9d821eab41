"""The link to a real mounter that is stopped or dies. A socket stands for the FUSE connection."""

import os
import signal
import socket
from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.support.wait import wait_for
from vsysfs.base.progress import STOPPED_SECONDS, descendants, is_stopped
from vsysfs.daemon.mounter_link import Mounter
from vsysfs.fs.connection import invalidation
from vsysfs.fs.invalidate import Invalidator
from vsysfs.mounts.plan import INVALIDATION_SECONDS

FIRST, SECOND = (invalidation(5, name) for name in (b"mlx5_0", b"mlx5_1"))


@pytest.fixture
def stopped():
    """A link whose mounter takes no job, and that mounter's pid."""
    mounter, others = Mounter(None, None), set(descendants(os.getpid()))
    mounter.start()
    [pid] = set(descendants(os.getpid())) - others
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: is_stopped(pid))
    yield mounter, pid
    mounter.stop()


@pytest.fixture
def connection():
    kernel, ours = socket.socketpair()
    with kernel, ours:
        yield kernel, ours.fileno()


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # on a busy machine, a mounter outlasts `stop`
async def test_a_mounter_that_takes_no_job_is_killed_and_another_does_it(stopped, connection, mock_clock):
    (mounter, _), (kernel, fd) = stopped, connection
    async with trio.open_nursery() as nursery:
        nursery.start_soon(mounter.invalidate, fd, FIRST)
        await wait_all_tasks_blocked()
        for _ in range(STOPPED_SECONDS + 1):
            assert not mounter.end_if_stuck()
            mock_clock.jump(1)
        assert mounter.end_if_stuck()
    assert kernel.recv(4096) == FIRST


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_invalidations_that_were_not_sent_in_time_go_with_the_next(stopped, connection, mock_clock):
    (mounter, pid), (kernel, fd) = stopped, connection
    invalidator = Invalidator(partial(mounter.invalidate, fd))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(invalidator.notify, [(5, "mlx5_0")])
        await wait_all_tasks_blocked()
        mock_clock.jump(INVALIDATION_SECONDS)
    assert str(invalidator.error) == "the process that mounts views died or took too long"

    os.kill(pid, signal.SIGKILL)
    await invalidator.notify([(5, "mlx5_1")])

    assert invalidator.error is None
    assert kernel.recv(4096) == FIRST + SECOND
