"""All that the daemon knows of one container, Slurm step or command, and how that is saved."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from vsysfs.base.nodes import NodeFile
from vsysfs.base.processes import ProcessId, namespace
from vsysfs.daemon import saved
from vsysfs.daemon.kept_files import SAVED
from vsysfs.daemon.problems import Problem, fault
from vsysfs.host.kinds import KIND_NAMED
from vsysfs.oci.container import Container
from vsysfs.policy.assignment import Assignment

VERSION = 2
#: The `reason` of a container that was detached for good, and of one that is detached only until the next
#: daemon starts.
BY_COMMAND = "by `vsysfs detach`"
ON_STOP = "by `serve --on-stop detach`"
LATE = "it got its view late, and may have seen the whole host; restart it"
_FILE_NAME = re.compile(rf"{re.escape(SAVED)}(\d+-[0-9a-f]+)\.(json|detached)")

Outcome = Literal[
    "announced",  # NRI has told of its creation, and it has not started yet
    "attached",  # it has its view, or is about to
    "skipped",  # it is left alone
    "audited",  # it is left alone by an audit, and `would_get` says what it would have had
    "missed",  # it ran without its view, though it may have that by now
    "stranded",  # it has the view of a dead daemon, whose records were lost
    "detached",  # its view was taken away, and is served only for the files that are still open
]
#: What a view was made for: "command" is `run`'s, "node" that of `serve --node`, and "folder" `mount`'s.
Origin = Literal["container", "step", "command", "node", "folder"]


@dataclass(frozen=True)
class Announcement:
    """What NRI has told of a container. A hook learns no labels, and few annotations."""

    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    views: tuple[str, ...] = ()


@dataclass(frozen=True)
class SlurmStep:
    """The facts that decide which other Slurm steps may enter a step's mount namespace."""

    uid: int
    began: int  # in nanoseconds, on the monotonic clock
    runtime_dir: str = ""  # its XDG_RUNTIME_DIR, where rootless Podman keeps its files
    container: str = ""  # the name under which pyxis lets other steps join its container


@dataclass(frozen=True)
class SavedView:
    """All that is needed to serve and mount a view. A new field needs a default that suits a running view."""

    assignment: Assignment
    origin: Origin = "container"
    born: int = 0  # in nanoseconds: the time of all its files
    #: The names of the kinds of device that `assignment` was decided for.
    kinds: tuple[str, ...] = tuple(KIND_NAMED)
    #: Whether it has been mounted at least once. Until then, its job may have seen the whole host.
    mounted: bool = False
    #: The mount namespace that it was made for, while that has a process. Any other is one within the job.
    namespace: int | None = None
    #: While the process has this mount as its root, it is still starting, and only its front end may mount.
    first_root: int | None = None
    masked: tuple[str, ...] = ()
    #: The paths below /sys that something is mounted on.
    mount_points: tuple[str, ...] = ()
    #: What the runtime makes read-only, of /sys and below.
    read_only: tuple[str, ...] = ("/sys",)
    own_dev: bool = False
    #: The managed nodes that it had in its own /dev, for `detach` to give back.
    dev_nodes: tuple[NodeFile, ...] = ()
    renumbered: bool = False  # its variables count only the view's GPUs, so `detach` must not add others
    #: Its record was lost or damaged, so nothing says which devices the job has a right to.
    is_unknown: bool = False


@dataclass(frozen=True)
class Record:
    #: "SLOT-TOKEN". It names the record's file, and its view's folder in the FUSE mount of every daemon.
    key: str
    id: str
    outcome: Outcome
    #: A process of the job. When that exits, any other that has the view takes its place.
    process: ProcessId | None = None
    name: str = ""
    #: Why it has this outcome. For one that was audited, why it would be refused.
    reason: str = ""
    announced: Announcement | None = None
    would_get: Assignment | None = None
    view: SavedView | None = None
    step: SlurmStep | None = None

    @property
    def slot(self) -> int:
        """The number of its view's range of inodes."""
        return int(self.key.partition("-")[0])

    @property
    def title(self) -> str:
        return Container(self.id, self.name).title

    @property
    def has_view(self) -> bool:
        """Whether a view is in force for it."""
        return self.view is not None and self.outcome in ("attached", "missed")

    @property
    def is_detached_for_good(self) -> bool:
        return self.outcome == "detached" and self.reason != ON_STOP

    @property
    def problem(self) -> Problem | None:
        """What `status` has to say of this outcome."""
        if self.outcome == "missed":
            return Problem(f"container {self.title} was missed: {self.reason}")
        if self.outcome == "stranded":
            return fault(self.reason)
        if self.has_view and self.view and self.view.is_unknown:
            return Problem(f"container {self.title}: {self.reason}: its view shows no device; restart it")
        return None

    @property
    def file_name(self) -> str:
        return file_name(self.key, detached=self.is_detached_for_good)

    def pack(self) -> bytes:
        return saved.pack(self, VERSION)


def file_name(key: str, *, detached: bool) -> str:
    """Return the name of a record's file.

    The name alone marks a container as detached. So `vsysfs detach` can tell a daemon that does not answer,
    or the next one, by renaming the file, which needs no room in the folder.
    """
    return f"{SAVED}{key}.{'detached' if detached else 'json'}"


def key_in(name: str) -> str | None:
    """Return the key in the name of a record's file, or None for any other file."""
    return match[1] if (match := _FILE_NAME.fullmatch(name)) else None


def unpack_record(name: str, data: bytes, runtime_dir: str) -> Record:
    """Return the record in a file. Raises Failure."""
    record = saved.unpack(data, Record, VERSION, f"{runtime_dir}/{name}")
    return as_detached(record) if name != record.file_name and name.endswith(".detached") else record


def as_detached(record: Record, reason: str = BY_COMMAND) -> Record:
    return replace(record, outcome="detached", reason=reason)


def folder_mark(runtime_dir: str) -> str:
    """Return the prefix of the tokens in this runtime folder's keys, which sets them apart from others'."""
    place = f"{namespace('self', 'pid')} {os.path.realpath(runtime_dir)}"
    return f"{zlib.crc32(os.fsencode(place)):08x}"


def new_key(slot: int, mark: str) -> str:
    """Return a key that nobody can guess."""
    return f"{slot}-{mark}{os.urandom(8).hex()}"
