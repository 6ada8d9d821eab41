"""The messages between our processes, which may be of different releases.

On the wire, each is a JSON object with its "op", its fields and "protocol", the version. A reader passes over
fields that it does not know, so a new field needs only a default. The version rises only for a message that
an earlier reader must not act on. One with no version, as the first release and hook.py send, is of the
first. A reply is a plain object; see `error_message` in channel.py for that of a failure.
"""

from enum import StrEnum
from typing import Any, NamedTuple

VERSION = 1
#: A field of READY. The keeper has this worker's state files, so the next worker needs no runtime folder.
KEEPS_FILES = "keeps_files"


class Op(StrEnum):
    """The messages that have no fields."""

    STATUS = "status"  # a command to the worker or the keeper
    RESTART = "restart"  # a command to the keeper
    GRANT = "grant"  # the hook to the worker, with the descriptor of a container's config
    STOPPING = "stopping"  # to the worker, before all is detached: leave new containers alone
    WARM = "warm"  # a worker to its keeper: it has loaded its code, and waits for `Keep`s and `Go`
    READY = "ready"  # ... it serves
    UNMOUNTED = "unmounted"  # ... the kernel has ended the connection
    HAND_OVER = "hand-over"  # a new keeper to the old one: it waits for `Keep`s and `Go`
    DONE = "done"  # ... its worker serves


class Attach(NamedTuple):  # the hook to the worker, with descriptors of the container's process and config
    id: str
    bundle: str
    view: str | None = None


class Release(NamedTuple):  # the hook to the worker
    id: str
    bundle: str


class Step(NamedTuple):  # Slurm's plugin to the worker, with a pidfd and two files: see worker/slurm.py
    job: int
    step: int
    uid: int
    tasks: int  # on this node; 0 in a first call, before they have reported
    config: str = ""  # the path of slurm.conf, if it is not the usual one


class Explain(NamedTuple):  # a command to the worker
    container: str
    path: str


class Locate(NamedTuple):  # a command to the worker, which answers with the "path" of a device
    device: str


class Detached(NamedTuple):  # `detach` to the worker, which answers once it has stopped mounting there
    pid: int


class Keep(NamedTuple):  # to or from a keeper, with the descriptors that it stores under this name
    name: str


class Drop(NamedTuple):  # a worker to its keeper
    name: str


class Go(NamedTuple):  # a keeper to its worker or its successor, after the last `Keep`
    init: str  # the kernel's INIT request, in hex
    answered: bool = True  # the kernel has its answer to that
    first: bool = False  # no worker of this keeper has been ready yet
    keeper_pid: int = 0
    replacements: int = 0
    lock_inode: int = 0  # tells this daemon's runtime folder from a later one at the same path
    frees_port: bool = False  # the keeper shuts the socket "metrics" in its store when the worker ends
    incident: str = ""  # a fault that the keeper has just mended, for `status`


Typed = Op | Attach | Release | Step | Explain | Locate | Detached | Keep | Drop | Go
_BY_OP = {
    kind.__name__.lower(): kind for kind in (Attach, Release, Step, Explain, Locate, Detached, Keep, Drop, Go)
}


def encode(message: Typed) -> dict[str, Any]:
    if isinstance(message, Op):
        return {"protocol": VERSION, "op": message.value}
    return {"protocol": VERSION, "op": type(message).__name__.lower(), **message._asdict()}


def decode(fields: dict[str, Any]) -> Typed | None:
    """Return the message, or None if it is unknown or too new, or lacks a field of the right type."""
    op = str(fields.get("op"))
    if fields.get("protocol", 1) not in range(1, VERSION + 1):
        return None
    if op not in _BY_OP:
        return Op(op) if op in list(Op) else None
    kind: Any = _BY_OP[op]
    values = {name: fields.get(name, kind._field_defaults.get(name)) for name in kind._fields}
    fits = all(isinstance(value, kind.__annotations__[name]) for name, value in values.items())
    return kind(**values) if fits else None
