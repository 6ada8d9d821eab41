"""Walks a host and gathers what the allowlist names."""

import errno
import os
import queue
import re
import stat
from collections.abc import Callable
from dataclasses import dataclass, field

import outcome
import trio

from vsysfs.host.capture import allowlist
from vsysfs.host.config_space import config_header
from vsysfs.host.kinds.connectx import vpd_facts
from vsysfs.host.pci import find_functions
from vsysfs.host.privilege import CONFIG_BYTES, is_refused
from vsysfs.host.tree import READ_SIZE, Host, Tree
from vsysfs.host.vpd import VpdFacts

READ_SECONDS = 5.0
_PROC_BYTES = 8 << 20
_BUS = re.compile(r"/pci_bus/[0-9a-f]+:([0-9a-f]{2})$")


@dataclass
class Snapshot:
    """All that a capture saves of a host, held in memory. Paths start with `sys` or `proc`."""

    folders: list[str] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    writable: set[str] = field(default_factory=set)  # the files that root may write
    links: dict[str, str] = field(default_factory=dict)
    read_errors: dict[str, int] = field(default_factory=dict)
    dev_nodes: dict[str, int] = field(default_factory=dict)
    addressed: frozenset[str] = frozenset()
    true_modes: bool = True
    vpd: dict[str, VpdFacts] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.folders) + len(self.files) + len(self.links)


def collect(
    host: Host, progress: Callable[[], None] = lambda: None, read_seconds: float = READ_SECONDS
) -> Snapshot:
    """Return a snapshot of a host. `progress` is called for each entry that is looked at."""
    collector = _Collector(host, read_seconds, progress)
    collector.walk_sys()
    if host.proc:
        collector.read_proc(host.proc)
    snapshot = collector.snapshot
    functions = find_functions(host, (), frozenset()).values()
    snapshot.vpd = vpd_facts(host, (f for f in functions if f.path not in collector.asleep))
    for folder in allowlist.DEV_FOLDERS:
        nodes = {os.path.join(folder, name): rdev for name, rdev in sorted(host.dev_nodes(folder).items())}
        snapshot.dev_nodes |= {path: n for path, n in nodes.items() if allowlist.DEV_NODE.fullmatch(path)}
    return snapshot


def _read_within(seconds: float, tree: Tree, path: str, size: int) -> bytes:
    """Read a file, or raise TimeoutError. A read that is stuck in a driver cannot be stopped, only left."""
    results: queue.SimpleQueue[outcome.Outcome[bytes]] = queue.SimpleQueue()
    # Not an executor's thread: the interpreter would wait for that at exit.
    trio.lowlevel.start_thread_soon(lambda: tree.read(path, size, wait=True), results.put)
    try:
        return results.get(timeout=seconds).unwrap()
    except queue.Empty:
        raise TimeoutError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT), path) from None


class _Collector:
    def __init__(self, host: Host, read_seconds: float, progress: Callable[[], None]) -> None:
        self.host = host
        self.read_seconds = read_seconds
        self.progress = progress
        self.snapshot = Snapshot(["sys"], addressed=host.addressed(), true_modes=host.true_modes)
        self.stuck: set[tuple[str, str]] = set()  # the folders in which a read did not return
        self.asleep: list[str] = []  # the folders of functions whose `config` was not read

    def walk_sys(self) -> None:
        sys, snapshot = self.host.sys, self.snapshot
        links = {}
        todo = sys.names("")[::-1]
        while todo:
            path = todo.pop()
            self.progress()
            try:
                status, text = sys.examine(path)
            except OSError:  # it has just gone
                continue
            if text:
                links[path] = text
            elif stat.S_ISDIR(status.st_mode):
                if not is_refused(self.host, path, status) and not allowlist.SKIPPED.fullmatch(path):
                    snapshot.folders.append(f"sys/{path}")
                    if allowlist.ENTERED.fullmatch(path):
                        todo += [f"{path}/{name}" for name in reversed(sys.names(path))]
            elif not is_refused(self.host, path, status):
                self._attribute(path, status)
        snapshot.folders += [f"sys/{path}" for path in allowlist.MOUNT_POINTS if sys.exists(path)]

        saved = {*snapshot.folders, *snapshot.files}
        for path, text in links.items():
            target = sys.follow(path)
            # A link that dangles in a replayed host stays. A live one dangles only while its device goes.
            if f"sys/{target}" in saved if target is not None else not self.host.live:
                snapshot.links[f"sys/{path}"] = text
        for function in self.asleep:
            snapshot.files[f"sys/{function}/config"] = self._header(function)

    def _attribute(self, path: str, status: os.stat_result) -> None:
        folder, name = os.path.split(path)
        data: bytes | None
        if allowlist.COUNTERS.fullmatch(path):
            data = b"0\n"
        elif not allowlist.READ.fullmatch(path):
            return
        elif allowlist.WAKING.fullmatch(path) and self._is_asleep(folder):
            if name == "config":
                self.asleep.append(folder)
            return
        else:
            data = self._read("sys", self.host.sys, path, CONFIG_BYTES if name == "config" else READ_SIZE)
        if data is None:
            return
        if name == "uevent":
            data = b"".join(filter(allowlist.UEVENT_LINE.match, data.splitlines(keepends=True)))
        self.snapshot.files[f"sys/{path}"] = data
        if status.st_mode & stat.S_IWUSR:
            self.snapshot.writable.add(f"sys/{path}")

    def _read(self, top: str, tree: Tree, path: str, size: int) -> bytes | None:
        """Return a file's content, or None if it has gone. A failed read is recorded, and gives b""."""
        # Once a read is stuck, its folder's other files are not tried: each would leave another thread stuck.
        device = top, os.path.dirname(path)
        code = errno.ETIMEDOUT
        if device not in self.stuck:
            try:
                return _read_within(self.read_seconds, tree, path, size)
            except OSError as error:
                code = error.errno or errno.EIO
        if not tree.exists(path):
            return None
        if code == errno.ETIMEDOUT and path not in tree.read_errors:
            self.stuck.add(device)
        self.snapshot.read_errors[f"{top}/{path}"] = code
        return b""

    def _is_asleep(self, function: str) -> bool:
        """Whether a function is suspended. The kernel answers this itself, without waking the device."""
        sys = self.host.sys
        suspended = sys.text(f"{function}/power/runtime_status") in ("suspended", "suspending")
        return suspended or sys.text(f"{function}/power_state") == "D3cold"

    def _header(self, function: str) -> bytes:
        """Make up a `config` for a suspended function, so that lspci and hwloc can place it."""

        def value(name: str, bits: int) -> int:
            return (self.host.sys.number(f"{function}/{name}", 16) or 0) % (1 << bits)

        folders = self.snapshot.folders
        inside = (path for path in folders if path.startswith(f"sys/{function}/"))
        below = [int(match[1], 16) for path in inside if (match := _BUS.search(path))]
        is_bridge = value("class", 24) >> 8 == 0x0604
        return config_header(
            (value("vendor", 16), value("device", 16)),
            (value("subsystem_vendor", 16), value("subsystem_device", 16)),
            value("class", 24),
            value("revision", 8),
            (int(function[-7:-5], 16), min(below), max(below)) if is_bridge and below else None,
            multifunction=any(f"sys/{function[:-1]}{n}" in folders for n in range(1, 8)),
        )

    def read_proc(self, proc: Tree) -> None:
        paths = list(allowlist.PROC_FILES)
        while globs := [path for path in paths if "/*/" in path]:
            paths = [path for path in paths if path not in globs]
            for folder, _, rest in (glob.partition("/*/") for glob in globs):
                paths += [f"{folder}/{name}/{rest}" for name in proc.names(folder)]
        for path in paths:
            self.progress()
            if data := self._read("proc", proc, path, _PROC_BYTES):
                self.snapshot.files[f"proc/{path}"] = data
