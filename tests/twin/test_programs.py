"""What programs do with sysfs besides reading it, as they would without a view."""

import shutil
import sys

import pytest

from tests.containers.rig import LiveFunctions
from tests.support.mounted import Mounted, run_argv
from tests.support.needs import need_tool

COUNTER = "sys/class/infiniband/mlx5_0/ports/1/counters/port_rcv_data"
POLL = """
import os, select, sys
for path in sys.argv[1:]:
    poller = select.poll()
    poller.register(fd := os.open(path, os.O_RDONLY), select.POLLPRI)
    unread = poller.poll(0)
    os.read(fd, 4096)
    print(bool(unread), bool(poller.poll(0)))
"""


@pytest.fixture
def live(sandbox):
    return LiveFunctions(sandbox)


@pytest.fixture
def in_view(sandbox, live):
    """The neighbour of a hidden function lies in a folder that the daemon serves."""
    return run_argv(sandbox, "gpus: none, rdma: all", top=live.policy.removeprefix("version: 1\n"))


def test_busybox_copies_a_served_value_whole_when_it_grows_and_beside_a_lister(sandbox, h100):
    host = shutil.copytree(h100, sandbox.folder / "host", symlinks=True)
    with Mounted(sandbox, "rdma: [mlx5_0]", host=host) as view:
        served, cat = f"{view.inside}/{COUNTER}", f"{need_tool('busybox')} cat"
        script = f"""
            for value in 9 105000; do echo $value >{host}/{COUNTER}; {cat} {served}; done
            while :; do ls -l {served.rpartition("/")[0]}; {cat} {served}; done >/dev/null 2>&1 &
            {cat} {f"{served} " * 300}
            kill $!
        """
        assert sandbox.sh(script).split("\n") == ["9", *["105000"] * 301, ""]


def test_poll_tells_of_a_value_that_has_not_been_read(sandbox, live, in_view):
    """sysfs raises POLLPRI for a reader that has missed a change, and a new reader has missed the first."""
    argv = [*in_view, sys.executable, "-c", POLL, f"{live.shown}/vendor"]
    assert sandbox.run(argv).stdout == "True False\n"


def test_root_reads_all_of_config_and_opens_attributes_to_write_even_in_a_served_folder(
    sandbox, live, in_view
):
    script = f"""
        head -c 68 {live.shown}/config | wc -c; stat -fc %T {live.bus}
        ls -l {live.bus} >/dev/null; : >>{live.shown}/numa_node; : >>{live.bus}/uevent
    """
    size, kind = sandbox.run([*in_view, "sh", "-ec", script]).stdout.split()
    assert (size, kind[:4]) == ("68", "fuse")
