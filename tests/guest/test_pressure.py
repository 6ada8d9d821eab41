"""One container, attribute or caller behaves badly, and the others go on.

These press on the kernel as well as on the daemon, so they run only in a guest.
"""

import contextlib
import json
import shlex

import pytest

from tests.guest.hardware import recent_kernels

pytestmark = [pytest.mark.guest, recent_kernels]

# zram holds a disk's lock while it opens the backing file, and a lease makes that open wait.
BLOCKED = "/sys/block/zram0/mm_stat"
HOLD_A_LEASE = """
import fcntl, os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
fcntl.fcntl(os.open("/run/leased", os.O_RDONLY | os.O_CREAT), fcntl.F_SETLEASE, fcntl.F_RDLCK)
print("leased", flush=True)
signal.sigwait([signal.SIGIO])
print("an open waits", flush=True)
signal.pause()
"""

MANY_READERS = """
import os, sys, threading
threading.stack_size(1 << 16)
def read(fd):
    try:
        os.read(fd, 4096)
    except BlockingIOError:  # more wait than a view allows
        print("some are refused", flush=True)
threads = [threading.Thread(target=read, args=[os.open(sys.argv[1], os.O_RDONLY)]) for _ in range(1500)]
for thread in threads:
    thread.start()
print("all have started", flush=True)
for thread in threads:
    thread.join()
"""

FLOOD = """
import os, sys
print("flooding", flush=True)
for number in range(int(sys.argv[2])):
    os.path.lexists(f"/sys/class/infiniband/{sys.argv[1]}-{number:0240}")
held = [os.open("/sys/class/infiniband/rxe0/node_guid", os.O_RDONLY) for _ in range(270)]
for fd in held:
    os.read(fd, 1)
"""

BAD_CALLERS = """
import json, os, socket, sys
def call(data, fds=()):
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(f"/run/vsysfs/{sys.argv[1]}")
    socket.send_fds(sock, [data], fds)
    return sock
def framed(body):
    return len(body).to_bytes(4, "big") + body
messages = [b"not json", b"[]", b"\\xff", b"[" * 30000, b"{}", b'{"op": 7}', b'{"op": "attach", "id": 1}']
attach = framed(b'{"op": "attach", "id": "x", "bundle": "/"}')
stalled = [call(b"\\0\\0\\0\\x10{") for _ in range(30)]
callers = [*(call(framed(body)) for body in messages), call(b"GET / HTTP/1.1\\r\\n"), call(attach, [0, 1])]
callers += [call(attach, [0] * 200), call(attach, [os.pidfd_open(os.getpid()), 0])]
call(b"\\0\\0").close()
last = []
for sock in [*callers, *stalled]:
    sock.settimeout(60)
    file = sock.makefile("rb")
    while "working" in (reply := json.loads(file.read(int.from_bytes(file.read(4), "big")))):
        pass
    last.append(reply)
print(json.dumps(last))
"""


def python(code, *args):
    return f"exec /usr/bin/python3 -ISc {shlex.quote(code)} {' '.join(args)}"


def state_in(container, ibdev):
    """The port's state, after a read that the daemon must answer."""
    return container.run(
        f"cd /sys/class/infiniband/{ibdev}; cat node_guid >/dev/null; cat ports/1/state"
    ).stdout


@contextlib.contextmanager
def blocking(guest):
    """Meanwhile a read of BLOCKED waits in the driver."""
    guest.run("echo 600 >/proc/sys/fs/lease-break-time")
    lease = guest.start(python(HOLD_A_LEASE)).wait_for_output("leased")
    try:
        guest.start("echo /run/leased >/sys/block/zram0/backing_dev")
        lease.wait_for_output("an open waits")
        yield
    finally:
        lease.stop()


def test_an_attribute_that_blocks_holds_up_only_its_readers(guest, daemon, rails, container):
    daemon.serve_disks(rails[0])
    worker, value = daemon.worker, guest.run(f"cat {BLOCKED}").stdout
    with blocking(guest):
        readers = rails[0].start(f"for n in $(seq 40); do cat {BLOCKED} & done; echo started >&2; wait")
        readers.wait_for_output("started")
        guest.eventually(f"grep -qs mm_stat_show /proc/{worker}/task/*/stack")

        for place, ibdev in ((rails[1], "rxe1"), (rails[0], "rxe0"), (container("rxe1"), "rxe1")):
            assert state_in(place, ibdev) == "4: ACTIVE\n"
        assert json.loads(guest.run("vsysfs status --json").stdout)["healthy"]
        assert len(guest.run(f"ls /proc/{worker}/task").stdout.split()) < 20
        assert readers.stdout == ""
    assert readers.wait().stdout == value * 40
    assert daemon.worker == worker


@pytest.mark.on_request
def test_blocked_readers_cost_little_memory_with_huge_pages_on(guest, daemon, container):
    """libfuse gives each a buffer of 1 MiB. Huge pages would make most of that real."""
    place, worker = container("rxe0"), daemon.worker
    daemon.serve_disks(place)
    peak = f"awk '/VmHWM/ {{print $2}}' /proc/{worker}/status"
    before = int(guest.run(f"echo always >/sys/kernel/mm/transparent_hugepage/enabled; {peak}").stdout)
    with blocking(guest):
        readers = place.start("ulimit -n 2000; " + python(MANY_READERS, BLOCKED))
        readers.wait_for_output("some are refused").wait_for_output("all have started")
    readers.wait()
    grown = int(guest.run(peak).stdout) - before
    print(f"the worker grew by {grown >> 10} MiB")
    assert grown < 64 << 10 and daemon.worker == worker


def test_a_flood_of_lookups_starves_no_one_and_memory_levels_off(guest, daemon, rails, container):
    worker, flooder = daemon.worker, container("rxe0")
    sizes = []
    for name, count in (("a", "2100"), ("b", "1500")):  # the first is enough to reach the daemon's limits
        flood = flooder.start(python(FLOOD, name, count)).wait_for_output("flooding")
        assert state_in(rails[1], "rxe1") == "4: ACTIVE\n"
        assert flood.returncode is None
        flood.wait()
        journals = f"$(find /proc/{worker}/fd -lname '/memfd:*')"
        script = f"awk '/RssAnon/ {{print $2}}' /proc/{worker}/status; du -Lk {journals} | cut -f1"
        sizes.append(sum(map(int, guest.run(script).stdout.split())))
    assert sizes[1] - sizes[0] < 256  # to remember the names would take over 700 KiB
    assert daemon.worker == worker


def test_bad_callers_are_refused_and_leave_nothing(guest, daemon, container):
    worker = daemon.worker
    counts = {pid: f"$(ls /proc/{pid}/fd | wc -l)" for pid in (worker, daemon.keeper)}
    before = {count: int(guest.run(f"echo {count}").stdout) for count in counts.values()}
    for job in [guest.start(python(BAD_CALLERS, name)) for name in ("control.sock", "keeper.sock")]:
        assert [reply for reply in json.loads(job.wait().stdout) if "error" not in reply] == []
    for count, most in before.items():
        guest.eventually(f"[ {count} -le {most} ]")
    assert container("rxe0").ls("/sys/class/infiniband") == [{"rxe0"}]
    assert daemon.worker == worker
