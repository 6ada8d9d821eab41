"""The session rests on how pyfuse3's loop works, and fails here if that changes."""

import json
import subprocess
import sys

REQUESTS = 100
# pyfuse3 serves one mount in a process's life. A socket plays the kernel, so this needs no privilege.
SERVE = f"""
import collections, json, os, socket, struct, pyfuse3, trio
from vsysfs.fs import session

calls = collections.Counter()

def counted(owner, name, key):
    original = getattr(owner, name)
    async def wrapper(*args):
        calls[key] += 1
        return await original(*args)
    setattr(owner, name, wrapper)

def request(opcode, number, body=b""):
    return struct.pack("=IIQQIIII", 40 + len(body), opcode, number, 1, 0, 0, 0, 0) + body

class Operations(pyfuse3.Operations):
    async def statfs(self, ctx):
        calls["answered"] += 1
        if calls["answered"] == {REQUESTS}:
            print(json.dumps(calls), flush=True)
            os._exit(0)
        return pyfuse3.StatvfsData()

counted(session._Turnstile, "__aenter__", "lock")
counted(session._Turnstile, "wait_readable", "our wait")
counted(trio.lowlevel, "wait_readable", "trio's wait")
session._BURST_SECONDS = 60
kernel, queue = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
for number in range({REQUESTS}):
    kernel.send(request(17, 4 + 2 * number))
init = request(26, 2, struct.pack("=IIII", 7, 31, 1 << 17, (1 << 22) - 1))
trio.run(session.Session(Operations(), queue.fileno(), init, None).run)
"""
CHANGED = "pyfuse3's loop does not take its lock and its wait from `pyfuse3.trio`: see vsysfs/fs/session.py"


def test_pyfuse3_waits_for_requests_through_our_stand_in():
    try:
        served = subprocess.run([sys.executable, "-c", SERVE], capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        raise AssertionError(CHANGED) from None
    assert served.stdout, f"{CHANGED}\n{served.stderr}"
    calls = json.loads(served.stdout)
    assert min(calls.get("lock", 0), calls.get("our wait", 0)) >= REQUESTS, CHANGED
    assert calls["trio's wait"] < 5, CHANGED
