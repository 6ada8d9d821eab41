"""One container, attribute or caller behaves badly, and the others go on."""

import json
import os
import shutil
import subprocess
import time

from tests.daemon.node import finish_reader
from tests.support.wait import wait_for

STUCK_READERS = """
import sys, threading
def read():
    with open(sys.argv[1]) as file:
        file.read()
threads = [threading.Thread(target=read) for _ in range(200)]
for thread in threads:
    thread.start()
print(flush=True)
"""

FLOOD = """
import os, sys
for line in sys.stdin:
    for number in range(20_000):
        os.path.lexists(f"/sys/class/infiniband/{line.strip()}-{number:0200}")
    held = [os.open("/sys/class/infiniband/mlx5_0/node_guid", os.O_RDONLY) for _ in range(900)]
    for fd in held:
        os.read(fd, 1)
        os.close(fd)
    print(flush=True)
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


def python_in(node, container, code, *args):
    argv = [*node.enter(container), "/usr/bin/python3", "-Sc", code, *args]
    return node.sandbox.popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_an_attribute_that_blocks_holds_up_only_its_readers(node):
    node.host = shutil.copytree(node.host, node.sandbox.folder / "host", symlinks=True)
    path = "sys/class/infiniband/mlx5_0/ports/1/counters/symbol_error"
    (node.host / path).unlink()
    os.mkfifo(node.host / path)
    (node.host / path).chmod(0o444)
    daemon = node.serve()
    stuck, other = node.start(0), node.start(1)
    readers = python_in(node, stuck, STUCK_READERS, f"/{path}")
    readers.stdout.readline()

    for container, rail in ((other, 1), (stuck, 0), (node.start(2), 2)):
        finish_reader(node.read_in(container, rail))
    status = daemon.status()
    assert (status["healthy"], status["replacements"], readers.poll()) == (True, 0, None)
    assert len(os.listdir(node.sandbox.path(f"/proc/{status['pid']}/task"))) < 20

    def answer():
        os.close(os.open(node.host / path, os.O_RDWR))  # a waiting reader gets an empty value
        return readers.poll() is not None

    deadline = time.monotonic() + 60
    while not answer():
        assert time.monotonic() < deadline
    assert readers.returncode == 0


def test_a_flood_of_lookups_starves_no_one_and_memory_levels_off(node):
    daemon = node.serve()
    flooder, other = python_in(node, node.start(0), FLOOD), node.start(1)
    pid = daemon.status()["pid"]
    sizes = []
    for name in "abc":
        print(name, file=flooder.stdin, flush=True)
        finish_reader(node.read_in(other, 1))
        flooder.stdout.readline()
        files = node.sandbox.path("/run/vsysfs/views").iterdir()
        sizes.append(node.memory(pid) + sum(path.stat().st_size for path in files) // 1024)
    print(sizes)
    assert sizes[2] - sizes[0] < 1024  # the names alone are 8,000 KiB
    assert daemon.status()["replacements"] == 0


def test_bad_callers_are_refused_and_leave_nothing(node):
    daemon = node.serve()
    before = daemon.status()

    def descriptors():
        return [
            len(os.listdir(node.sandbox.path(f"/proc/{before[key]}/fd"))) for key in ("pid", "keeper_pid")
        ]

    open_before = descriptors()
    for name in ("control.sock", "keeper.sock"):
        replies = json.loads(node.python(BAD_CALLERS, name))
        assert [reply for reply in replies if "error" not in reply] == []
    wait_for(lambda: all(map(int.__le__, descriptors(), open_before)), descriptors)
    assert daemon.status() == before
    assert node.has_its_view(node.start(0), 0)
