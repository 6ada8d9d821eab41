"""The FUSE connection to the kernel, which outlives every worker.

The keeper uses this module, so it imports only the standard library.
"""

import errno
import fcntl
import os
import select
import struct
from contextlib import suppress

from vsysfs.base.channel import readable
from vsysfs.base.errors import Failure

#: The largest request that libfuse agrees to, in pages. A page has 64 KiB on Grace and POWER.
_REQUEST_PAGES = 256
#: The kernel refuses a read whose buffer could not hold the largest request. The extra page is for headers.
REQUEST_BUFFER = (_REQUEST_PAGES + 1) * os.sysconf("SC_PAGE_SIZE")
_HEADER = struct.Struct("=IiQ")  # of a reply: length, error or notification code, request id
_NOTIFY_INVAL_ENTRY, _NOTIFY_RESEND = 3, 7
_IOC_CLONE = 0x4004E500 if os.uname().machine.startswith("ppc") else 0x8004E500
_SWEPT_REQUESTS = 20_000
#: The bit that is set in the id of an interrupt, the kernel's notice that a request's caller got a signal.
#: Interrupts are delivered ahead of other requests.
_INTERRUPT = 1


def open_device() -> int:
    try:
        return os.open("/dev/fuse", os.O_RDWR)
    except FileNotFoundError:
        remedy = "run `modprobe fuse`, or start this container with `--device /dev/fuse`"
        raise Failure(f"/dev/fuse is missing: {remedy}") from None
    except OSError as error:
        remedy = (
            "run `modprobe fuse` and `chmod 666 /dev/fuse` as root; a container needs `--device /dev/fuse`"
        )
        raise Failure(f"cannot open /dev/fuse ({error.strerror}): {remedy}") from None


def read_init(connection: int) -> bytes:
    """Read the kernel's first request, INIT. The kernel sends it only once, but every worker needs it."""
    return os.read(connection, REQUEST_BUFFER)


def new_queue(connection: int) -> int:
    """Return a clone of the connection for one worker to read requests from.

    Closing it fails the requests that were read from it, and no others.
    """
    queue = open_device()
    fcntl.ioctl(queue, _IOC_CLONE, struct.pack("I", connection))
    return queue


def resend(connection: int) -> bool:
    """Have the kernel queue a dead worker's requests again. Returns False before Linux 6.9, which cannot."""
    try:
        os.write(connection, _HEADER.pack(_HEADER.size, _NOTIFY_RESEND, 0))
    except OSError:
        return False
    return True


def ends_within(connection: int, seconds: float) -> bool:
    """Return whether the kernel ends the connection within this time."""
    poll = select.poll()
    poll.register(connection, select.POLLERR)
    return bool(poll.poll(seconds * 1000))


def fail_stale(queue: int) -> None:
    """Answer a dead worker's requests with ESTALE, which makes the kernel retry a lookup or an open.

    Only the dead worker knew their ids, but ids count up by two. So this reads the next request, which the
    caller must cause, and answers that id and the ones before it.
    """
    os.set_blocking(queue, False)
    with suppress(OSError):
        last = _INTERRUPT
        while last & _INTERRUPT:
            readable(queue, 2)
            last = _HEADER.unpack_from(os.read(queue, REQUEST_BUFFER))[2]
        for request in range(last, max(last - 2 * _SWEPT_REQUESTS, 0), -2):
            with suppress(FileNotFoundError):
                os.write(queue, _HEADER.pack(_HEADER.size, -errno.ESTALE, request))


def invalidation(parent: int, name: bytes) -> bytes:
    """Return the message that makes the kernel drop a name from its cache."""
    body = struct.pack("=QII", parent, len(name), 0) + name + b"\0"
    return _HEADER.pack(_HEADER.size + len(body), _NOTIFY_INVAL_ENTRY, 0) + body
