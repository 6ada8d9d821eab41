"""The FUSE handlers, called as the kernel would call them, with no mount."""

import errno
import os
import stat
import threading
from types import SimpleNamespace

import pyfuse3
import pytest
import trio

from tests.support.small_node import SmallNode
from vsysfs.fs.inodes import ROOT
from vsysfs.fs.netns import ReaderNetworks
from vsysfs.fs.operations import Filesystem
from vsysfs.fs.served import ServedView
from vsysfs.fs.values import Openers, RecentValues

GPU = "sys/devices/pci0000:00/0000:00:00.0/0000:01:00.0/0000:02:00.0/0000:03:00.0"
PORT = "sys/devices/pci0000:00/0000:00:02.0/0000:09:00.0/infiniband/mlx5_2/ports/1"
COUNTER = f"{PORT}/counters/port_rcv_data"
CALLER = SimpleNamespace(pid=os.getpid())


class Worker:
    """A `Filesystem` with one view. A second worker on the same node finds the first one's files."""

    def __init__(self, node):
        self.node = node
        self.keys = "gpus: [0], rdma: [mlx5_2]"
        folder = node.folder
        self.fs = Filesystem(RecentValues(f"{folder}/values"), Openers(f"{folder}/openers"), lambda _: None)
        self.served = self.fs.views[1] = ServedView(
            1, "1-view", 1, "inodes", lambda: node.view(self.keys), ReaderNetworks("view", None), node.files
        )
        node.callback(self.served.close)

    async def lookup(self, path):
        found = await self.fs.lookup(ROOT, b"1-view", CALLER)
        for name in path.split("/"):
            found = await self.fs.lookup(found.st_ino, name.encode(), CALLER)
        return found

    async def open(self, path, flags=os.O_RDONLY):
        return await self.fs.open((await self.lookup(path)).st_ino, flags, CALLER)

    async def opendir(self, path):
        return await self.fs.opendir((await self.lookup(path)).st_ino, CALLER)

    async def readdir(self, handle, start=0, room=1000):
        """Each name, with the place from which a listing goes on after it."""
        reply = SimpleNamespace(room=room, places={})
        await self.fs.readdir(handle, start, reply)
        return reply.places


def add_to_reply(reply, name, attributes, place):
    if len(reply.places) == reply.room:
        return False
    reply.places[name.decode()] = place
    return True


@pytest.fixture
def worker(tmp_path, monkeypatch):
    monkeypatch.setattr(pyfuse3, "readdir_reply", add_to_reply)  # the real one needs a kernel's request
    with SmallNode(tmp_path, live=True) as node:
        yield Worker(node)


async def error_of(call):
    with pytest.raises(pyfuse3.FUSEError) as caught:
        await call
    return caught.value.errno


async def test_the_top_folder_gives_no_view_away(worker):
    assert await error_of(worker.fs.opendir(ROOT, CALLER)) == errno.EACCES
    for name in (b"1", b"1-guess", b"2-view", b"sys"):
        assert await error_of(worker.fs.lookup(ROOT, name, CALLER)) == errno.ENOENT


async def test_the_kernel_may_keep_only_what_changes_with_an_event(worker):
    assert (await worker.lookup(GPU)).entry_timeout > 1e6
    assert (await worker.lookup("sys/class/net/lo")).entry_timeout == 0
    absent = await worker.lookup(f"{GPU}/missing")
    assert (absent.st_ino, absent.entry_timeout) == (0, 60)
    assert await error_of(worker.lookup("sys/class/infiniband/mlx5_0")) == errno.ENOENT
    identity, counter = await worker.open(f"{GPU}/vendor"), await worker.open(COUNTER)
    assert (identity.keep_cache, identity.direct_io) == (True, False)
    assert (counter.keep_cache, counter.direct_io) == (False, True)
    assert await worker.fs.read(identity.fh, 2, 4096) == b"10de\n"


async def test_a_links_size_is_its_length(worker):
    link = await worker.lookup("sys/class/net/enp9s0")
    text = await worker.fs.readlink(link.st_ino, CALLER)
    assert text == os.readlink(worker.node.sys / "class/net/enp9s0").encode()
    assert stat.S_ISLNK(link.st_mode) and link.st_size == len(text)


async def test_errors_come_when_the_kernel_would_give_them(worker):
    assert await error_of(worker.open(f"{GPU}/resource0")) == errno.EACCES
    assert await error_of(worker.open(COUNTER, os.O_RDWR)) == errno.EACCES
    assert await error_of(worker.lookup(f"{GPU}/{'x' * 256}")) == errno.ENAMETOOLONG
    unused = await worker.open(f"{PORT}/gid_attrs/types/7")
    assert await error_of(worker.fs.read(unused.fh, 0, 4096)) == errno.EINVAL


async def test_a_fault_in_a_view_is_logged_and_answers_eio(worker, caplog):
    worker.keys = "no: policy"
    assert await error_of(worker.lookup("sys")) == errno.EIO
    assert "lookup" in caplog.text


async def test_a_value_is_read_whole_at_its_start_even_across_workers(worker):
    real, handle = worker.node.folder / COUNTER, (await worker.open(COUNTER)).fh
    real.write_text("999\n")
    assert await worker.fs.read(handle, 0, 2) == b"99"
    real.write_text("1000\n")
    assert await worker.fs.read(handle, 2, 4096) == b"9\n"
    successor = Worker(worker.node)
    assert await successor.fs.read(handle, 4, 4096) == b""
    assert await successor.fs.read(handle, 0, 4096) == b"1000\n"


async def test_config_space_is_read_afresh_at_each_offset_and_ends_early(worker):
    handle = (await worker.open(f"{GPU}/config")).fh
    assert len(await worker.fs.read(handle, 0, 4096)) == 64
    (worker.node.folder / GPU / "config").write_bytes(bytes(range(256)))
    assert await worker.fs.read(handle, 62, 4096) == bytes([62, 63])
    assert await worker.fs.read(handle, 64, 4096) == b""


async def test_a_gid_is_read_for_whoever_opened_it_even_across_workers(worker, monkeypatch):
    readers = []
    monkeypatch.setattr(ReaderNetworks, "read_as", lambda _, reader, read: readers.append(reader) or read())
    handles = [(await worker.open(path)).fh for path in (f"{PORT}/gids/0", f"{PORT}/state")]
    successor = Worker(worker.node)
    gid, state = [await successor.fs.read(handle, 0, 4096) for handle in handles]
    assert (gid[:5], state, readers) == (b"fe80:", b"4: ACTIVE\n", [CALLER.pid])


async def test_a_listing_goes_on_where_another_worker_left_it(worker):
    handle = await worker.opendir("sys/class/infiniband_verbs")
    first = await worker.readdir(handle, room=3)
    rest = await Worker(worker.node).readdir(handle, start=max(first.values()))
    real = os.listdir(worker.node.sys / "class/infiniband_verbs")
    assert [*first, *rest] == [".", "..", *(name for name in real if name in ("abi_version", "uverbs0"))]


async def test_a_listing_has_the_real_order_whatever_was_looked_up_or_has_gone(worker):
    real = os.listdir(worker.node.folder / PORT / "counters")
    await worker.lookup(f"{PORT}/counters/{real[-1]}")
    handle = await worker.opendir(f"{PORT}/counters")
    first = await worker.readdir(handle, room=5)
    (worker.node.folder / PORT / "counters" / real[2]).unlink()
    rest = await Worker(worker.node).readdir(handle, start=first[real[2]])
    assert [*first, *rest] == [".", "..", *real]


async def test_a_live_file_is_a_new_node_with_the_same_number_unless_it_bears_a_mount(worker):
    nodes = {(await worker.lookup(COUNTER)).st_ino for _ in range(2)}
    assert len(nodes) == 2
    assert len({(await worker.fs.getattr(node, CALLER)).st_ino for node in nodes}) == 1

    worker.served.expect_bypasses([COUNTER.removeprefix("sys/")])
    assert (await worker.lookup(COUNTER)).st_ino == (await Worker(worker.node).lookup(COUNTER)).st_ino


async def test_a_folder_that_is_made_anew_is_another_node_so_that_its_bypass_goes(worker):
    real = worker.node.sys / "devices/virtual/net/lo"
    before = await worker.lookup("sys/devices/virtual/net/lo")
    real.chmod(0o555)
    assert (await worker.lookup("sys/devices/virtual/net/lo")).st_ino == before.st_ino
    real.rename(real.with_name("old"))
    real.mkdir()
    assert (await worker.lookup("sys/devices/virtual/net/lo")).st_ino != before.st_ino


async def test_a_stuck_attribute_holds_up_only_its_reader(worker):
    real = worker.node.folder / COUNTER
    real.unlink()
    os.mkfifo(real, 0o644)
    stuck, other = await worker.open(COUNTER), await worker.open(f"{PORT}/state")
    values = []

    async def read(file):
        values.append(await worker.fs.read(file.fh, 0, 4096))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(read, stuck)
        with await trio.to_thread.run_sync(real.open, "wb") as writer:  # which waits for the reader
            await read(other)
            writer.write(b"7\n")
    assert values == [b"4: ACTIVE\n", b"7\n"]


async def test_the_hosts_addresses_are_never_asked_for_in_the_event_loop(worker):
    threads = set()
    vars(worker.node.host)["addressed"] = lambda: threads.add(threading.current_thread()) or {"ibp8s0"}
    assert list(await worker.readdir(await worker.opendir("sys/devices/virtual/net")))[2:] == ["lo", "ibp8s0"]
    await worker.lookup("sys/class/net/ibp8s0")
    assert threads and threading.current_thread() not in threads


async def test_a_device_that_leaves_the_view_goes_stale_but_for_mount_points(worker):
    worker.served.expect_bypasses([f"{GPU}/numa_node".removeprefix("sys/")])
    numa_node, handle = await worker.lookup(f"{GPU}/numa_node"), (await worker.open(f"{GPU}/numa_node")).fh
    folder = await worker.lookup(GPU)
    worker.served.keep_mountpoints([GPU])
    worker.keys = "rdma: [mlx5_2]"
    worker.served.renew()
    stale = await worker.served.drop_stale(lambda inode: True)
    assert [(parent, inode.path) for parent, inode in stale] == [(folder.st_ino, f"{GPU}/numa_node")]
    assert await error_of(worker.fs.getattr(numa_node.st_ino, CALLER)) == errno.ESTALE
    assert await error_of(worker.fs.read(handle, 0, 4096)) == errno.ENODEV
    assert (await worker.lookup(GPU)).st_ino == folder.st_ino


async def test_a_slots_address_is_cached_until_it_is_found_to_differ(worker):
    address = "bus/pci/slots/1/address"
    opened = await worker.open(f"sys/{address}")
    assert opened.keep_cache
    assert await worker.fs.read(opened.fh, 0, 4096) == (worker.node.sys / address).read_bytes()

    (worker.node.sys / address).chmod(0o644)
    (worker.node.sys / address).write_text("0000:7f:00\n")
    assert [inode.path for _, inode in await worker.served.drop_stale(lambda inode: True)] == [
        f"sys/{address}"
    ]
