"""Joins pyfuse3 to a connection that the keeper made, and that an earlier worker may have served."""

import os
import select
import socket
import struct
import time
from types import SimpleNamespace

import pyfuse3
import trio

_INIT_FLAGS = 16 + 12  # where they are in the reply
_CACHE_SYMLINKS = 1 << 23
_MAX_TASKS = 1 << 16
_BURST_SECONDS = 0.005
_PATIENCE_MS = 1


class _Turnstile:
    """Replaces the lock and the wait in pyfuse3's main loop, in the way that its own asyncio mode does.

    It holds pyfuse3 back while INIT is replayed, and lets no new request in once the session is stopped.

    It also saves time. The originals take several passes through trio's scheduler for each request, which
    costs more than answering it. A program's next request follows within microseconds, so the task that
    answered the last one waits for it in `poll`, and lets the scheduler run between bursts.
    """

    def __init__(self, fd: int) -> None:
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)
        self._lock = trio.Lock()
        self._burst_ends = 0.0
        self._first = True
        self.opened = trio.Event()
        self.closed = False

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        pass

    async def wait_readable(self, fd: int) -> None:
        if time.monotonic() < self._burst_ends and not self.closed and self._poll.poll(_PATIENCE_MS):
            return
        if self._first:  # the replayed INIT, which is there already
            self._first = False
            return
        if not self.opened.is_set():
            await self.opened.wait()
        async with self._lock:
            while not self.closed:
                await trio.lowlevel.wait_readable(fd)
                # Another task may have taken the request. And once stopped, libfuse drops what it reads.
                if not self.closed and self._poll.poll(0):
                    self._burst_ends = time.monotonic() + _BURST_SECONDS
                    return
        raise trio.ClosedResourceError


class Session:
    def __init__(
        self, operations: pyfuse3.Operations, queue: int, init: bytes, connection: int | None
    ) -> None:
        """Prepare to serve the requests on `queue`.

        `connection` is given only if the kernel is still waiting there for the answer to `init`.
        """
        self._operations = operations
        self._queue = queue
        self._init = init
        self._connection = connection
        self._turnstile: _Turnstile | None = None

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Serve until the mount is gone, or until `stop` is called and all requests read are answered."""
        # libfuse serves nothing before it has seen an INIT, and the kernel sends only one. So we replay the
        # saved INIT through a socket, and then put the real queue in that socket's place.
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        fd = theirs.detach()
        self._turnstile = turnstile = _Turnstile(fd)
        lowlevel = SimpleNamespace(**{**vars(trio.lowlevel), "wait_readable": turnstile.wait_readable})
        vars(pyfuse3)["trio"] = SimpleNamespace(
            **{**vars(trio), "Lock": lambda: turnstile, "lowlevel": lowlevel}
        )
        pyfuse3.init(self._operations, f"/dev/fd/{fd}", set())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pyfuse3.main, 1, _MAX_TASKS)
            with ours:
                ours.send(self._init)
                await trio.lowlevel.wait_readable(ours)
                reply = bytearray(ours.recv(4096))
            os.dup2(self._queue, fd, inheritable=False)
            turnstile.opened.set()
            if self._connection is not None:
                flags = struct.unpack_from("I", reply, _INIT_FLAGS)[0]
                struct.pack_into("I", reply, _INIT_FLAGS, flags | _CACHE_SYMLINKS)
                os.write(self._connection, reply)
            task_status.started()

    def stop(self) -> None:
        if self._turnstile:
            self._turnstile.closed = True
            pyfuse3.terminate()
