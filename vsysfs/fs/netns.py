"""Reads a file in the network namespace of the program that asked for it.

NVIDIA's OFED shows a RoCE GID only to a thread in the network namespace of the GID's netdev. Any other finds
zeros in `gids/N`, and EINVAL in `gid_attrs`. The upstream kernel gives every reader the same answer.
"""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import outcome

from vsysfs.base import linux
from vsysfs.base.errors import Failure, describe

log = logging.getLogger(__name__)


class ReaderNetworks:
    """Enters the network namespaces of one view's readers.

    `title` names the view in the log. `container_pid` stands in for a reader that cannot be found; a view
    that `mount` serves has none.
    """

    def __init__(self, title: str, container_pid: int | None) -> None:
        self._title = title
        self._container_pid = container_pid
        self._warned = False

    def read_as(self, reader: int | None, read: Callable[[], bytes]) -> bytes:
        """Call `read` in the network namespace of the thread `reader`, and wait for its result.

        If that namespace cannot be entered, call `read` in the daemon's own, and log a warning the first
        time.
        """
        try:
            namespace = self._open_namespace(reader)
            try:
                result = _call_in(namespace, read)
            finally:
                os.close(namespace)
        except (Failure, OSError, RuntimeError) as error:  # RuntimeError: no thread could be started
            self._warn_once(error)
            return read()
        return result.unwrap()

    def _open_namespace(self, reader: int | None) -> int:
        for pid in filter(None, (reader, self._container_pid)):
            try:
                return os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
            except (FileNotFoundError, ProcessLookupError):
                continue  # it has exited, and left the open file to another process
        raise Failure("whoever opened the file has exited, or is outside the daemon's pid namespace")

    def _warn_once(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "view of %s: cannot enter a reader's network namespace (%s), so it gets the GIDs that the"
                " daemon sees; under NVIDIA's OFED, those lack its own",
                self._title,
                describe(error),
            )


def _call_in(namespace: int, read: Callable[[], bytes]) -> outcome.Outcome[bytes]:
    """Return what `read` returns or raises in a network namespace. Raises only if it cannot enter."""
    if os.path.samestat(os.fstat(namespace), os.stat("/proc/self/ns/net")):
        return outcome.capture(read)

    def enter_and_read() -> outcome.Outcome[bytes]:
        linux.setns(namespace, linux.CLONE_NEWNET)
        return outcome.capture(read)

    # Use a thread that ends after this call. Under `podman unshare`, a thread may enter the namespace but
    # cannot return to the host's.
    with ThreadPoolExecutor(max_workers=1) as thread:
        return thread.submit(enter_and_read).result()
