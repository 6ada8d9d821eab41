"""Messages between our processes: a four-byte length, a JSON object, and perhaps some descriptors."""

import fcntl
import json
import os
import select
import socket
import struct
import sys
import termios
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from vsysfs.base.errors import Failure, describe
from vsysfs.base.protocol import Typed, encode

Message = dict[str, Any]

_MAX_FDS = 16
_SO_SNDBUFFORCE = 32
_WIDE_BYTES = 16 << 20
_SEND_TIMEOUT = struct.pack("ll", 10, 0)


class Channel:
    """One end of a Unix stream. Descriptors that arrive belong to whoever takes the message."""

    def __init__(self, sock: socket.socket, limit: int = 1 << 26) -> None:
        self.socket = sock
        self._limit = limit
        self._data = b""
        self._fds: list[int] = []
        sock.setblocking(True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        one, other = socket.socketpair()
        return cls(one), cls(other)

    @classmethod
    def of(cls, fd: int) -> "Channel":
        os.set_inheritable(fd, False)
        return cls(socket.socket(fileno=fd))

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()
        close_all(self._fds)
        self._fds = []

    def widen(self) -> None:
        """Enlarge the send buffer to hold thousands of unread messages.

        Only root may exceed the system's limit. Other users get as much as that limit allows.
        """
        for option in (socket.SO_SNDBUF, _SO_SNDBUFFORCE):
            with suppress(PermissionError):
                self.socket.setsockopt(socket.SOL_SOCKET, option, _WIDE_BYTES)

    @property
    def unread_share(self) -> float:
        """The share of the send buffer that the other end has not read yet, from 0 to about 1."""
        [unread] = struct.unpack("i", fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)))
        return int(unread) / self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)

    def send(self, message: Message | Typed, fds: Sequence[int] = ()) -> None:
        body = json.dumps(message if isinstance(message, dict) else encode(message)).encode()
        data = len(body).to_bytes(4, "big") + body
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
        sent = self.socket.sendmsg([data], rights, socket.MSG_NOSIGNAL)
        if sent < len(data):
            self.socket.sendall(data[sent:], socket.MSG_NOSIGNAL)

    def pull(self) -> tuple[Message, list[int]] | None:
        """Return the next message and its descriptors, or None if not all of it has arrived yet.

        It never waits. Raises EOFError if the other end has closed, and ValueError for a garbled message.
        """
        while True:
            size = 4 + (int.from_bytes(self._data[:4], "big") if len(self._data) >= 4 else 0)
            if size > self._limit or len(self._fds) > _MAX_FDS:
                raise ValueError("the message is too large")
            if len(self._data) == size:
                break
            try:
                flags = socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
                data, rights, _, _ = self.socket.recvmsg(size - len(self._data), 4 * _MAX_FDS + 16, flags)
            except BlockingIOError:
                return None
            except ConnectionResetError:
                raise EOFError from None
            self._fds += [fd for _, _, packed in rights for (fd,) in struct.iter_unpack("i", packed)]
            if not data:
                raise EOFError
            self._data += data
        try:
            message = json.loads(self._data[4:])
        except RecursionError:
            message = None
        if not isinstance(message, dict):
            raise ValueError("the message is not a JSON object")
        fds, self._data, self._fds = self._fds, b"", []
        return message, fds

    def receive(self, timeout: float | None) -> tuple[Message, list[int]]:
        """Wait for the next message. Raises TimeoutError after `timeout` seconds, or what `pull` raises."""
        start = time.monotonic()
        while (pulled := self.pull()) is None:
            if not readable(self.fileno(), None if timeout is None else start + timeout - time.monotonic()):
                raise TimeoutError
        return pulled


def readable(fd: int, timeout: float | None = 0) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(None if timeout is None else max(timeout, 0) * 1000))


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)


def checked(message: Message) -> Message:
    """Return the message, or raise the error that it carries."""
    if "error" in message:
        failure = Failure(message["error"])
        failure.exit_code = message.get("exit_code", 1)
        raise failure
    return message


def error_message(error: BaseException) -> Message:
    """Return the message that carries an error to another process, where `checked` raises it."""
    return {"error": describe(error), "exit_code": error.exit_code if isinstance(error, Failure) else 1}


def finish_child(channel: Channel, work: Callable[[], Sequence[int]]) -> NoReturn:
    """Do the work of a forked child, send the parent its descriptors or its error, and exit."""
    try:
        try:
            channel.send({}, work())
        except Exception as error:
            channel.send(error_message(error))
    finally:
        os._exit(0)


def in_child(work: Callable[[], Sequence[int]]) -> list[int]:
    """Run `work` in a forked child, and return the descriptors that it made.

    This is for work that changes a process's namespaces in a way that cannot be undone.
    """
    ours, theirs = Channel.pair()
    pid = os.fork()
    if pid == 0:
        finish_child(theirs, work)
    theirs.close()
    with ours:
        message, fds = ours.receive(120)
    os.waitpid(pid, 0)
    checked(message)
    return fds


def bare_python(module: str, *args: str) -> list[str]:
    """Return the command that runs a module's `main` with only the standard library.

    Such a process starts quickly, uses little memory and ignores Python's environment variables.
    """
    packages = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    code = f"import sys; sys.path.append({packages!r}); from {module} import main; main()"
    return [sys.executable, "-I", "-S", "-c", code, *args]
