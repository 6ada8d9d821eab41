"""A program that describes /sys as its own process finds it. `compare` starts one on each side.

It takes a line of JSON with a request, and answers with a line that maps paths to their facts. Paths are
relative to /sys. It needs only the standard library, so that it starts wherever Python does.

It is harmless. It writes nothing, and tries write access by `open` alone, for which sysfs calls no driver. It
reads only the files that it is told to, each with a deadline, and never one whose read has an effect.
"""

import ctypes
import errno
import functools
import json
import os
import re
import select
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

Facts = dict[str, Any]

#: Reading one of these makes a device, touches hardware, or takes data away from another reader.
_NEVER_READ = re.compile(r"hot_add|resource\d+.*|rom|vpd|legacy_(io|mem)|trace_pipe.*")
_READ_SECONDS = 10
_READ_BYTES = 65536
#: Enough to pass the 64 bytes that anyone gets. Some cards misbehave if all of `config` is read.
_CONFIG_BYTES = 68
_OPEN = os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY


def _attempt(action: Callable[..., Any], *args: Any) -> Any:
    """Return what an action returns, or the name of its error."""
    try:
        return action(*args)
    except OSError as error:
        return errno.errorcode.get(error.errno or 0, "error")


def _opens(path: str, flags: int) -> bool:
    try:
        os.close(os.open(path, flags | _OPEN))
    except OSError:
        return False
    return True


def _read(fd: int, limit: int) -> str:
    data = b""
    while len(data) < limit and (chunk := os.read(fd, limit - len(data))):
        data += chunk
    return repr(data)


def _send(fd: int, limit: int) -> str:
    """Copy a file as busybox's `cat` does. A pipe holds all of it."""
    reader, writer = os.pipe()
    try:
        with open(writer, "wb"):
            while limit and (sent := os.sendfile(writer, fd, None, limit)):
                limit -= sent
        return _read(reader, _READ_BYTES)
    finally:
        os.close(reader)


def _poll(fd: int) -> int:
    poller = select.poll()
    poller.register(fd, select.POLLIN | select.POLLPRI)
    return sum(events for _, events in poller.poll(0))


def _contents(path: str) -> Facts:
    """Return what `poll`, `read` and `sendfile` give. Each that hangs gives "no answer"."""
    facts = dict.fromkeys(("poll", "read", "sendfile"), "no answer")
    limit = _CONFIG_BYTES if path.endswith("/config") else _READ_BYTES

    def work() -> None:
        with open(os.open(path, _OPEN), "rb") as file:
            # Poll before reading. sysfs counts a value that was never read as changed, so this need not wait.
            facts["poll"] = _attempt(_poll, file.fileno())
            facts["read"] = _attempt(_read, file.fileno(), limit)
        with open(os.open(path, _OPEN), "rb") as file:
            facts["sendfile"] = _attempt(_send, file.fileno(), limit)

    thread = threading.Thread(target=_attempt, args=[work], daemon=True)
    thread.start()
    thread.join(_READ_SECONDS)
    return dict(facts)


def _udev_devices() -> set[str] | None:
    """Return the folders of the devices that libudev lists, or None if it is not installed."""
    try:
        udev = ctypes.CDLL("libudev.so.1")
    except OSError:
        return None

    def call(name: str, *pointers: int, result: Any = ctypes.c_void_p) -> Any:
        function = getattr(udev, f"udev_{name}")
        function.restype = result
        return function(*map(ctypes.c_void_p, pointers))

    search, found = call("enumerate_new", call("new")), set()
    call("enumerate_scan_devices", search)
    entry = call("enumerate_get_list_entry", search)
    while entry:
        found.add(os.fsdecode(call("list_entry_get_name", entry, result=ctypes.c_char_p)))
        entry = call("list_entry_get_next", entry)
    return found


class _Walker:
    """Answers one request."""

    def __init__(self, to_read: list[str]) -> None:
        self._to_read = set(to_read)
        self._udev = functools.cache(_udev_devices)
        self._names = functools.cache(lambda folder: _attempt(os.listdir, f"/sys/{folder}"))
        #: The `st_dev` of vsysfs's own filesystems, and of the real sysfs.
        self._ours: set[int] = set()
        self._sysfs: set[int] = set()
        with open("/proc/self/mountinfo", errors="replace") as table:
            for line in table:
                device = os.makedev(*map(int, line.split(" ")[2].split(":")))
                kind, source = line.partition(" - ")[2].split(" ")[:2]
                if source.partition(":")[0] == "vsysfs":
                    self._ours.add(device)
                elif kind == "sysfs":
                    self._sysfs.add(device)
        # The last is a replayed host's. Others, such as cgroups and debugfs, are not entered.
        self._entered = {*self._ours, *self._sysfs, os.stat("/sys/devices/system").st_dev}

    def walk(self, path: str, skip: list[str]) -> Iterator[tuple[str, Facts]]:
        yield path, (facts := self.describe(path))
        for name in () if path in skip else facts.get("names", ()):
            yield from self.walk(f"{path}/{name}" if path else name, skip)

    def describe(self, path: str) -> Facts:
        full, (folder, _, name) = f"/sys/{path}", path.rpartition("/")
        status = _attempt(os.lstat, full)
        if isinstance(status, str):
            return {"missing": status}
        facts: Facts = {
            "served": status.st_dev in self._ours,
            "listed": not path or name in self._names(folder),
            "mode": stat.filemode(status.st_mode),
            "owner": f"{status.st_uid}:{status.st_gid}",
        }
        if status.st_dev not in self._entered:
            return facts
        if stat.S_ISLNK(status.st_mode):
            return facts | {"link": _attempt(os.readlink, full), "leads somewhere": os.path.exists(full)}
        if stat.S_ISDIR(status.st_mode):
            names = self._names(path)
            facts["lists"] = isinstance(names, list)
            facts["names"] = names if facts["lists"] else []
            facts["link count"] = status.st_nlink
            if (devices := self._udev()) is not None:
                facts["libudev"] = full in devices
        elif stat.S_ISREG(status.st_mode):
            facts["opens to read"] = _opens(full, os.O_RDONLY)
            # A replayed host's files are plain ones, with their values' sizes and their maker's access.
            if facts["served"] or status.st_dev in self._sysfs:
                facts["size"] = status.st_size
                facts["opens to write"] = _opens(full, os.O_WRONLY)
            is_harmless = not _NEVER_READ.fullmatch(name)
            if path in self._to_read and facts["opens to read"] and is_harmless:
                facts |= _contents(full)
        return facts


def main() -> None:
    """Answer each request. It has "paths", or null for all but those below "skip", and which to "read"."""
    os.environ.clear()  # libudev must manage as it does under sudo or systemd
    for line in sys.stdin:
        request = json.loads(line)
        walker, paths = _Walker(request["read"]), request["paths"]
        found = (
            dict(walker.walk("", request["skip"]))
            if paths is None
            else {path: walker.describe(path) for path in paths}
        )
        print(json.dumps(found), flush=True)
    os._exit(0)  # a read may still hang


if __name__ == "__main__":
    main()
