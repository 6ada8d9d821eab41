"""What a reader gets through the kernel."""

import errno
import os
import shutil
import threading
from contextlib import closing

import pytest

from tests.support.audit import audit, snapshot_of_folder, snapshot_of_view
from tests.support.mounted import Mounted
from tests.support.policies import Machine
from vsysfs.host.files import open_host
from vsysfs.view.view import View

KEYS = "gpus: [2, 3], rdma: [mlx5_2, mlx5_17], umad: true"
PORT = "sys/class/infiniband/mlx5_2/ports/1"


def test_the_mount_is_the_view_cold_and_from_the_cache(sandbox, h100, h100_inventory):
    with closing(open_host(str(h100))) as host, Mounted(sandbox, KEYS, host=h100) as view:
        assignment = Machine(host, h100_inventory).view(KEYS)
        expected = snapshot_of_view(View(host, h100_inventory, assignment))
        assert audit(expected, h100_inventory, assignment, host.addressed()) == []
        assert snapshot_of_folder(view.path) == expected
        assert snapshot_of_folder(view.path) == expected


def test_reads_that_race_listings_return_the_hosts_bytes(sandbox, h100, h100_inventory):
    folders = [f"sys/{h100_inventory.functions[a].path}" for a in ("0000:44:00.0", "0000:41:00.0")]
    names = ("vendor", "class", "modalias", "numa_node", "local_cpulist", "max_link_speed")
    expected = {f"{f}/{name}": (h100 / f / name).read_bytes() for f in folders for name in names}
    done = threading.Event()

    def list_folders():
        while not done.is_set():
            for folder in folders:
                for entry in os.scandir(view.path / folder):
                    entry.stat(follow_symlinks=False)

    with Mounted(sandbox, KEYS, host=h100) as view:
        listers = [threading.Thread(target=list_folders) for _ in range(2)]
        for thread in listers:
            thread.start()
        try:
            wrong = [p for _ in range(100) for p in expected if (view.path / p).read_bytes() != expected[p]]
        finally:
            done.set()
            for thread in listers:
                thread.join()
    assert wrong == []


def test_values_are_fresh_and_whole(sandbox, h100):
    host = shutil.copytree(h100, sandbox.folder / "host", symlinks=True)
    counter = f"{PORT}/counters/port_rcv_data"
    with Mounted(sandbox, KEYS, host=host) as view, open(view.path / counter, "rb", buffering=0) as file:
        for value in (b"999\n", b"1000\n", b"7\n"):
            (host / counter).write_bytes(value)
            assert (view.path / counter).read_bytes() == os.pread(file.fileno(), 4096, 0) == value
        (host / counter).write_bytes(b"999\n")
        start = file.read(2)
        (host / counter).write_bytes(b"1000\n")
        assert start + file.read() == b"999\n"


def test_config_space_is_fresh_at_any_offset(sandbox, h100):
    host = shutil.copytree(h100, sandbox.folder / "host", symlinks=True)
    config = "sys/bus/pci/devices/0000:44:00.0/config"
    with Mounted(sandbox, KEYS, host=host) as view, open(view.path / config, "rb", buffering=0) as file:
        for status in (b"\x10\x00", b"\x18\x40"):
            with open(host / config, "r+b") as real:
                os.pwrite(real.fileno(), status, 6)
            assert os.pread(file.fileno(), 2, 6) == status


def test_errors_are_the_kernels(sandbox, h100, h100_inventory):
    def error_of(call, *args):
        with pytest.raises(OSError) as caught:
            call(*args)
        return caught.value.errno

    gpu, hidden = (f"sys/bus/pci/devices/{h100_inventory.gpus[index].address}" for index in (2, 0))
    with Mounted(sandbox, KEYS, host=h100) as view:
        with open(view.path / PORT / "gid_attrs/types/7", "rb", buffering=0) as file:
            assert error_of(file.read) == errno.EINVAL
        assert error_of(os.lstat, view.path / hidden) == errno.ENOENT
        assert (
            error_of(os.lstat, view.path / "sys" / h100_inventory.functions["0000:0f:00.0"].path)
            == errno.ENOENT
        )
        assert error_of(os.open, view.path / gpu / "resource0", os.O_RDONLY) == errno.EACCES
        assert error_of(os.open, view.path / gpu / "numa_node", os.O_WRONLY) == errno.EROFS
        assert error_of(os.lstat, view.path / gpu / ("x" * 300)) == errno.ENAMETOOLONG
        assert error_of(os.lstat, os.fsencode(view.path / gpu) + b"/\xff\n") == errno.ENOENT
        assert len((view.path / gpu / "config").read_bytes()) == 64
