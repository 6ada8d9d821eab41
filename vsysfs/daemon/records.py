"""What the daemon saves, so that a new worker or a new daemon can go on with running containers."""

import dataclasses
import json
import re
import zlib
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import TypeVar, cast

from vsysfs.base.errors import Exhausted, Failure, describe, raise_if_exhausted
from vsysfs.base.memory_files import StateFiles
from vsysfs.base.nodes import NodeFile
from vsysfs.base.typed_json import FIRST_RECORD, Fields, from_json, join, split, to_json
from vsysfs.policy.assignment import Assignment

_T = TypeVar("_T")

VERSION = 1
_NAME = re.compile(r"(\d+)-([0-9a-f]+)-(\d+)-(\d+)\.json")
#: What runtimes mask in the folders that a view covers.
USUAL_MASKS = ("/sys/dev/block", "/sys/devices/virtual/powercap")


class Phase(Enum):
    """How far a saved view has got. It follows from the record, so every release's records have one."""

    STARTING = auto()  # nothing is mounted for certain, and a hook holds the container back
    DECIDED = auto()  # likewise, but with no hook that would ask again
    SERVING = auto()  # its mounts are in place
    ORPHANED = auto()  # its mounts are those of a daemon that died


@dataclass(frozen=True)
class Record:
    """One view. The first four fields are also in its file's name, which outlasts damage to the file.

    Before you add a field here or to `Assignment`, read compatible.py.
    """

    slot: int
    token: str  # makes the view's folder unguessable
    pid: int  # 0 for `vsysfs mount`
    started: int  # the process's start time, which tells it from a later one with its pid
    id: str
    assignment: Assignment
    name: str = ""
    bundle: str = ""
    born: int = 0
    masked: tuple[str, ...] = ()
    #: Paths below /sys that something is mounted on.
    mount_points: tuple[str, ...] = ()
    own_dev: bool = False
    is_container: bool = True
    #: Its hook has not been answered, and may ask again until the process has left `first_root`.
    starting: bool = False
    first_root: int | None = None
    #: A checksum of the plan that was last applied; None until one is.
    applied: int | None = None
    #: The folder that it had under a daemon that died, whose covers are still to be replaced.
    dead_folder: str | None = None
    damaged: bool = False
    #: Its process ran before the view was mounted.
    late: bool = False
    #: The view of `vsysfs run`, which stays for the children that outlive its process.
    for_command: bool = False
    for_step: bool = False  # the view of a Slurm step
    renumbered: bool = False  # its variables count only the view's GPUs, so `detach` must not add others
    #: The managed nodes that it had in its own /dev, for `detach` to give back. None if not known.
    dev_nodes: tuple[NodeFile, ...] | None = None
    #: The names of the kinds of device that `assignment` was decided for. The default is the first release's.
    kinds: tuple[str, ...] = ("nvidia", "drm", "nvswitch", "imex", "verbs")
    #: What the runtime makes read-only, of /sys and below.
    read_only: tuple[str, ...] = ("/sys",)

    @property
    def phase(self) -> Phase:
        if self.applied is not None:
            return Phase.SERVING
        return Phase.STARTING if self.starting else Phase.ORPHANED if self.dead_folder else Phase.DECIDED

    @property
    def folder(self) -> str:
        return f"{self.slot}-{self.token}"

    @property
    def file_name(self) -> str:
        return f"{self.folder}-{self.pid}-{self.started}.json"


def checksum(value: object) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def write_saved(
    path: Path, content: Fields, added: Fields | None = None, files: StateFiles | None = None
) -> None:
    """Replace a state file in one step.

    `added` holds the fields that the first release must not see: it reads only "content".
    """
    saved = {"version": VERSION, "checksum": checksum(content), "content": content}
    if added:
        saved |= {"added_checksum": checksum(added), "added": added}
    (files or StateFiles()).replace(path, json.dumps(saved).encode())


def read_saved(path: Path, kind: type[_T], files: StateFiles | None = None) -> _T:
    """Return a state file as the dataclass `kind`. Raises Failure if it is damaged or does not fit."""
    try:
        saved = json.loads((files or StateFiles()).read(path))
        if saved["version"] != VERSION:
            raise Failure(
                f"the state file {path} has version {saved['version']}, and this release reads {VERSION}"
            )
        content, added = saved["content"], saved.get("added", {})
        if saved["checksum"] == checksum(content) and (
            not added or saved["added_checksum"] == checksum(added)
        ):
            return cast(_T, from_json(kind, join(content, added)))
    except OSError as error:
        raise_if_exhausted(error)
        raise Failure(describe(error)) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise Failure(f"the state file {path} is damaged")


class Records:
    def __init__(self, runtime_dir: str, files: StateFiles | None = None) -> None:
        self.runtime_dir = runtime_dir
        self._folder = Path(runtime_dir, "views")
        self.files = files or StateFiles()

    def journal(self, record: Record) -> str:
        return str(self._folder / f"{record.folder}.inodes")

    def save(self, record: Record) -> None:
        write_saved(self._folder / record.file_name, *split(to_json(record), FIRST_RECORD), self.files)

    def remove(self, record: Record) -> None:
        self.files.remove(self._folder / record.file_name)
        self.files.remove(Path(self.journal(record)))

    def load(self) -> list[tuple[Record, str | None]]:
        """Each record, with what is wrong with its file. A damaged one is a view with no device."""
        loaded: list[tuple[Record, str | None]] = []
        for match in filter(None, map(_NAME.fullmatch, self.files.names(self._folder))):
            try:
                record = read_saved(self._folder / match[0], Record, self.files)
                if record.id == "run" and not record.is_container:  # as the first release tells it
                    record = dataclasses.replace(record, for_command=True)
                loaded.append((record, None))
            except Exhausted:
                raise
            except Failure as error:
                slot, token, pid, started = int(match[1]), match[2], int(match[3]), int(match[4])
                blank = Record(slot, token, pid, started, f"pid-{pid}", Assignment(peermem="never"))
                loaded.append((dataclasses.replace(blank, masked=USUAL_MASKS, damaged=True), str(error)))
        return sorted(loaded, key=lambda pair: pair[0].slot)
