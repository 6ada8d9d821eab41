"""Finds the processes that use a view: those of every mount namespace that has one of its covers.

A job makes such namespaces from its own, as enroot and Apptainer do, and any of its processes may outlive the
first. So only the mount tables can tell when a view is no longer needed.
"""

import os
import signal
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import trio

from vsysfs.base.errors import Exhausted, Failure, raise_if_exhausted
from vsysfs.base.linux import closing_fd
from vsysfs.base.mountinfo import read_mounts
from vsysfs.base.pidfd import pidfd_send_signal
from vsysfs.base.processes import ProcessId, mount_namespace
from vsysfs.mounts.our_mounts import view_folders

#: The names that Podman's pause process can have. Where a container's init can have the same name, the
#: command line must match too.
_PAUSES = {b"podman pause\n": None, b"catatonit\n": b"catatonit\0-P\0"}
_MAX_ROUNDS = 100
_SEARCH_SECONDS = 30


class User(NamedTuple):
    """A process that has a view in its mount namespace."""

    process: ProcessId
    namespace: int | None  # None if we may not look
    #: Rootless Podman's pause process only holds the namespaces of a user's first `podman` command.
    is_pause: bool = False

    @classmethod
    def of(cls, process: ProcessId) -> "User":
        return cls(process, mount_namespace(process.pid))


def find_users(texts: Collection[str]) -> dict[str, list[User]]:
    """Return the users of each view whose key contains one of `texts`. Raises Failure.

    Of a namespace's processes, only the oldest is listed, and those that are pause processes.
    """
    search, seen = _Search(texts), set[str]()
    for _ in range(_MAX_ROUNDS):
        pids = [pid for pid in os.listdir("/proc") if pid.isdecimal() and pid not in seen]
        seen.update(pids)
        # One that has exited since the listing may have left a child, which only the next listing has.
        exited = [pid for pid in pids if not search.look_at(pid)]
        if not exited:
            return {key: _one_of_each_namespace(users) for key, users in search.found.items()}
    raise Failure("processes come and go too quickly to tell which have a view")


class _Search:
    def __init__(self, texts: Collection[str]) -> None:
        self._texts = [text.encode() for text in texts]
        #: The views in each mount table, by its namespace and the root from which it is seen.
        self._tables: dict[tuple[int | str, str], set[str]] = {}
        self.found: dict[str, list[User]] = {}

    def look_at(self, pid: str) -> bool:
        """Note the views that a process has. Return False if it has exited."""
        try:
            namespace = mount_namespace(pid)
            table = (namespace, os.readlink(f"/proc/{pid}/root")) if namespace else (pid, "")
            if table not in self._tables:
                self._tables[table] = self._views_of(pid)
            if keys := self._tables[table]:
                user = User(ProcessId.of(int(pid)), namespace, is_pause(pid))
                for key in keys:
                    self.found.setdefault(key, []).append(user)
        except OSError as error:
            raise_if_exhausted(error)
            return isinstance(error, PermissionError)
        return True

    def _views_of(self, pid: str) -> set[str]:
        path = f"/proc/{pid}/mountinfo"
        table = Path(path).read_bytes()
        if not any(text in table for text in self._texts):  # this test is far quicker than parsing the table
            return set()
        return {key for key in view_folders(read_mounts(path)) if any(t in key.encode() for t in self._texts)}


def is_pause(pid: str) -> bool:
    """Return whether this is Podman's pause process. The command line is read last, as that can block."""
    name = Path(f"/proc/{pid}/comm").read_bytes()
    return name in _PAUSES and (
        not _PAUSES[name] or _PAUSES[name] == Path(f"/proc/{pid}/cmdline").read_bytes()
    )


def _one_of_each_namespace(users: list[User]) -> list[User]:
    oldest: dict[object, User] = {}
    for user in sorted(users, key=lambda user: (user.process.started, user.process.pid)):
        oldest.setdefault(user.process if user.is_pause else user.namespace or user.process, user)
    return list(oldest.values())


def end_pause_processes(users: list[User]) -> None:
    """Kill Podman's pause processes among `users`.

    Otherwise each later `podman` command would join a view that has ended. Podman simply starts another.
    """
    for user in users:
        with suppress(OSError, Exhausted):
            if user.is_pause and (pidfd := user.process.open()) is not None:
                with closing_fd(pidfd):
                    pidfd_send_signal(pidfd, signal.SIGKILL)


class UserSearch:
    """Runs `find_users` in a thread. Callers that arrive during one search share the next."""

    def __init__(self) -> None:
        self._lock = trio.Lock()
        #: The views that the next search is for, each with a place for its result.
        self._asked: dict[str, list[list[User]]] = {}

    async def users_of(self, key: str) -> list[User]:
        """Return the users of a view, as of some moment after this call. Raises Failure."""
        result = self._asked.setdefault(key, [])
        async with self._lock:
            if not result:
                asked, self._asked = self._asked | {key: result}, {}
                with trio.move_on_after(_SEARCH_SECONDS):
                    found = await trio.to_thread.run_sync(find_users, asked, abandon_on_cancel=True)
                    for other, place in asked.items():
                        place.append(found.get(other, []))
        if not result:
            raise Failure("the search for its processes did not finish")
        return result[0]
