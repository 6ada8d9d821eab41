"""The daemon's two sockets: the worker answers on one, and the keeper on the other."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from vsysfs.base.channel import Channel, Message, checked, close_all
from vsysfs.base.errors import Failure, describe
from vsysfs.base.processes import numbers_in
from vsysfs.base.protocol import Typed

WORKER_SOCKET = "control.sock"
KEEPER_SOCKET = "keeper.sock"
REQUEST_LIMIT = 65536


@contextmanager
def _address(folder: str | os.PathLike[str], name: str) -> Iterator[str]:
    """Yield a short path to a socket, because an address holds only 108 bytes."""
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{name}"
    finally:
        os.close(fd)


def remove_socket(folder: str, name: str) -> None:
    """Remove a socket that a daemon has left behind. A file of that name that is no socket stays."""
    if (path := Path(folder, name)).is_socket():
        path.unlink(missing_ok=True)


def listen(folder: str, name: str) -> int:
    """Return a new listening socket in the runtime folder. Raises OSError."""
    remove_socket(folder, name)
    with _address(folder, name) as path, socket.socket(socket.AF_UNIX) as sock:
        try:
            sock.bind(path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, f"{folder}/{name}") from None
        os.chmod(path, 0o600)
        sock.listen(1024)
        return sock.detach()


def connect(folder: str | os.PathLike[str], name: str) -> Channel:
    try:
        with _address(folder, name) as path, socket.socket(socket.AF_UNIX) as sock:
            sock.setblocking(False)
            sock.connect(path)
            return Channel(sock.dup())
    except OSError as error:
        raise Failure(f"no daemon answers in {folder} ({error.strerror}); start `vsysfs serve`") from None


def request(
    folder: str | os.PathLike[str],
    message: Message | Typed,
    *,
    name: str = WORKER_SOCKET,
    timeout: float = 15,
) -> Message:
    """Send one request to the daemon and return its reply. Raises Failure, also if the reply is an error."""
    with connect(folder, name) as channel:
        try:
            with suppress(BrokenPipeError):  # the daemon may have refused us and hung up; read why below
                channel.send(message)
            reply, fds = channel.receive(timeout)
        except TimeoutError:
            raise Failure(f"the daemon in {folder} did not answer within {timeout:g} s") from None
        except (EOFError, OSError, ValueError) as error:
            raise Failure(f"the daemon in {folder} hung up ({describe(error)})") from None
    close_all(fds)
    return checked(reply)


def not_taken(request: Message) -> Failure:
    return Failure(f"this daemon does not take the request {str(request.get('op'))[:40]!r}")


class _Socket(Protocol):
    """A socket of either the standard library or trio."""

    def getsockopt(self, level: int, option: int, size: int, /) -> bytes: ...


def peer_of(sock: _Socket) -> tuple[int, int]:
    """Return the pid and the uid of the process at the other end."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def check_peer(sock: socket.socket) -> int:
    """Return the caller's pid, or raise Failure if it may not use the daemon.

    It must be root or the daemon's user. Root in a container has uid 0 too, so the caller must also be in the
    daemon's pid namespace.
    """
    pid, uid = peer_of(sock)
    if uid not in (0, os.geteuid()):
        raise Failure(f"refused: user {uid} is neither root nor the daemon's user")
    if _pid_depth(pid) != _pid_depth("self"):
        raise Failure("refused: the caller is not in the daemon's pid namespace")
    return pid


def _pid_depth(pid: int | str) -> int:
    # Count the process's nested pid namespaces. Unlike reading ns/pid, this needs no right to trace it.
    try:
        return len(numbers_in(pid, "status", "NSpid"))
    except OSError:
        return 0
