"""`vsysfs detach`, and `serve --on-stop detach`. The latter needs only the standard library.

The caller changes the mounts itself, by the saved records, so this works with a dead daemon as with a live
one. The roster then keeps every daemon from mounting those views again.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import trio

from vsysfs.base import control
from vsysfs.base.channel import Message, checked, readable
from vsysfs.base.errors import Failure, describe
from vsysfs.base.linux import closing_fd
from vsysfs.base.mountinfo import read_mounts
from vsysfs.base.nodes import NodeFile
from vsysfs.base.processes import find_process, root_of
from vsysfs.base.protocol import Detached, Op, Release, Typed
from vsysfs.base.text import say
from vsysfs.daemon.naming import find_named
from vsysfs.daemon.records import Record, Records
from vsysfs.daemon.roster import Entry, Roster
from vsysfs.frontends.nri.skipped import SkippedContainers
from vsysfs.keeper import folder
from vsysfs.mounts.detach import Before, Daemon, detach, detach_inner_namespaces
from vsysfs.oci import spec
from vsysfs.oci.container import Container
from vsysfs.oci.node_files import nodes_in_bundle

_ANSWER_SECONDS = 10
#: How long to wait for one container to close the files of its view, and for all containers together.
_PATIENCE_SECONDS, _TOTAL_PATIENCE_SECONDS = 2, 30
_START_SECONDS = 10


class Daemon(Enum):
    ANSWERS = "answers"
    SILENT = "silent"
    DEAD = "dead"


@dataclass(frozen=True)
class Result:
    id: str
    name: str
    error: str | None = None
    #: It still has a file or folder of its view open, which works only while the daemon runs.
    in_use: bool = False

    def __str__(self) -> str:
        title = Container(self.id, self.name).title
        if self.error:
            return f"container {title}: not detached: {self.error}"
        note = "; what it has open in its view works until the daemon stops" if self.in_use else ""
        return f"container {title}: detached{note}"


class Detacher:
    """Detaches containers of the daemon of one runtime folder. Raises Failure if that refuses us."""

    def __init__(self, runtime_dir: str, reason: str, daemon: Daemon = Daemon.ANSWERS) -> None:
        self._folder, self._reason, self.daemon = runtime_dir, reason, daemon
        self._roster = Roster(runtime_dir)
        self._deadline = time.monotonic() + _TOTAL_PATIENCE_SECONDS
        if os.path.lexists(runtime_dir):
            folder.secure(Path(runtime_dir))
        #: The first release does not read the roster, and would mount a view again when the host changes.
        self._knows_roster = "detached" in (status := self.ask(Op.STATUS))
        self._served: list[Message] = status.get("views", [])

    def ask(self, message: Typed) -> Message:
        """Return the worker's answer, or nothing if there is none. `daemon` then says why."""
        if self.daemon is not Daemon.ANSWERS:
            return {}
        try:
            channel = control.connect(self._folder, control.WORKER_SOCKET)
        except Failure:
            self.daemon = Daemon.DEAD
            return {}
        with channel:
            try:
                with suppress(BrokenPipeError):  # a refusal may be waiting
                    channel.send(message)
                return checked(channel.receive(_ANSWER_SECONDS)[0])
            except (EOFError, OSError):
                self.daemon = Daemon.SILENT
                return {}

    def detach(self, names: Sequence[str] | None) -> Iterator[Result]:
        """Detach the containers with these names or, for None, all. An unknown name stops it at the start."""
        records = [
            record for record, _ in Records(self._folder).load() if record.pid and not record.for_command
        ]
        chosen: Sequence[Record | Entry]
        if names is None:
            yield from self._unsaved()
            chosen = [r for r in records if not self._roster.has(r.pid, r.started, "detached")]
        else:
            earlier = [entry for entry in self._roster.entries() if entry.outcome == "detached"]
            running = [record for record in records if root_of(record.pid) is not None]
            known: dict[int, Record | Entry] = {record.pid: record for record in running}
            known.update({entry.pid: entry for entry in earlier})
            chosen = list({(c := find_named(name, known.values())).pid: c for name in names}.values())
        for one in chosen:
            yield from [Result(one.id, one.name)] if isinstance(one, Entry) else self._try(one, self._detach)

    def detach_unrecorded(self) -> Iterator[Result]:
        """Detach the dead views that only the mount tables tell of. Their removed nodes stay away."""
        from vsysfs.daemon.unrecorded import unrecorded_views  # which needs libraries

        def uncover(record: Record, pidfd: int) -> bool:
            return _uncover(record, pidfd, Daemon.DEAD, 0)

        for record in unrecorded_views([record for record, _ in Records(self._folder).load()]):
            yield from self._try(record, uncover)

    def _try(self, record: Record, work: Callable[[Record, int], bool]) -> Iterator[Result]:
        """Yield how the work went, unless the container has exited."""
        if (pidfd := find_process(record.pid, record.started)) is not None:
            with closing_fd(pidfd):
                try:
                    yield Result(record.id, record.name, in_use=not work(record, pidfd))
                except (Failure, OSError) as error:
                    if not readable(pidfd):
                        yield Result(record.id, record.name, describe(error))

    def _unsaved(self) -> Iterator[Result]:
        """Yield a failure for each running container whose record the daemon has only in its memory."""
        saved = {record.pid for record, _ in Records(self._folder).load()}
        for view in self._served:
            if view["pid"] and view["pid"] not in saved and root_of(view["pid"]) is not None:
                yield Result(view["id"], view["name"], f"{self._folder} is full; make room, and try again")

    def _detach(self, record: Record, pidfd: int) -> bool:
        """Return whether the container uses its view no more."""
        _await_final_root(record, pidfd)
        patience = max(min(_PATIENCE_SECONDS, self._deadline - time.monotonic()), 0)
        # The mounts come first: if we are killed here, the container is still listed, for another try.
        idle = _uncover(record, pidfd, self.daemon, patience)
        self._roster.add(Entry("detached", record.pid, record.started, record.id, record.name, self._reason))
        if record.is_container and not record.bundle:  # it came through NRI
            SkippedContainers(self._folder).add(record.id)
        self.ask(Detached(record.pid) if self._knows_roster else Release(record.id, record.bundle))
        if self.daemon is Daemon.DEAD:
            Records(self._folder).remove(record)
        # The worker may have been mounting something meanwhile.
        return _uncover(record, pidfd, self.daemon, 0, inner_too=False) and idle


def _uncover(record: Record, pidfd: int, daemon: Daemon, patience: float, *, inner_too: bool = True) -> bool:
    masks = {*map(os.path.normpath, record.masked), *spec.masked_paths(record.pid)}
    goal = Detach(
        record.folder,
        sorted(masks),
        list(_granted_nodes(record)),
        not record.renumbered,
        daemon.value,
        patience,
    )
    mounter = Mounter(None, None)
    try:
        outcome = trio.run(mounter.reconcile, Place(record.pid, pidfd), goal)
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc") if inner_too else ())):
            with suppress(OSError), closing_fd(pidfd_open(pid)) as other:
                if shows_view(read_mounts(f"/proc/{pid}/mountinfo"), record.folder):
                    trio.run(mounter.reconcile, Place(pid, other, inner=True), goal)
    finally:
        mounter.stop()
    return not outcome.in_use


def _await_final_root(record: Record, pidfd: int) -> None:
    """Wait for a container whose hook has only just run. Until it pivots, its /sys is not at /sys."""
    deadline = time.monotonic() + _START_SECONDS
    while record.bundle and root_of(record.pid) == record.first_root and not readable(pidfd, 0.02):
        if time.monotonic() > deadline:
            raise Failure("it is still starting; try again")


def _granted_nodes(record: Record) -> Sequence[NodeFile]:
    if record.dev_nodes is not None or not record.own_dev:
        return record.dev_nodes or ()
    return nodes_in_bundle(record.bundle, record.id, record.pid)  # the first release saved none


def main() -> None:
    """Detach all, for a keeper that stops. The arguments are its folder and the name of a `Daemon`."""
    try:
        detacher = Detacher(sys.argv[1], "by `serve --on-stop detach`", Daemon[sys.argv[2]])
        with suppress(Failure):  # from an earlier release's worker
            detacher.ask(Op.STOPPING)
        for result in detacher.detach(None):
            if result.error or result.in_use or detacher.daemon is not Daemon.ANSWERS:  # or the worker has
                say(str(result))
    except (Failure, OSError) as error:
        say(f"cannot detach the containers: {describe(error)}")
