"""The messages on the daemon's sockets, and between a keeper and its worker.

On the wire, each is a JSON object with its "op", its fields and "protocol", the version. A reader passes over
fields that it does not know. A reply is a plain object; see `error_message` in channel.py for a failure's.

A keeper and its worker always run the same release. These messages cross releases, and must not change:
`HAND_OVER`, `Keep`, `Go` and `DONE` between two keepers, and `Step` from a plugin that was compiled earlier.
"""

from enum import StrEnum
from typing import Any, NamedTuple, get_args

VERSION = 1


class Op(StrEnum):
    """The messages that have no fields."""

    STATUS = "status"  # from a command to the worker or the keeper
    RESTART = "restart"  # from a command or the worker to the keeper: run the installed code
    GRANT = "grant"  # from the hook to the worker, with the descriptor of a container's config
    WARM = "warm"  # from a worker to its keeper: it has loaded its code, and waits for `Keep`s and `Go`
    READY = "ready"  # from a worker to its keeper: it is serving
    QUIET = "quiet"  # from a worker to its keeper: the command has exited, so close its standard error
    FINISHED = "finished"  # from a worker to its keeper: there is nothing left to serve
    UNMOUNTED = "unmounted"  # from a worker to its keeper: the kernel has ended the FUSE connection
    STOPPING = "stopping"  # from a keeper to its worker: detach every container, and say `FINISHED`
    HAND_OVER = "hand-over"  # from a new keeper to the old one: it waits for `Keep`s and `Go`
    DONE = "done"  # from a new keeper to the old one: its worker is serving


class Attach(NamedTuple):  # the hook to the worker, with descriptors of the container's process and config
    id: str
    bundle: str
    view: str | None = None


class Step(NamedTuple):  # Slurm's plugin to the worker, with a pidfd and two files: see frontends/slurm.py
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


class DetachRequest(NamedTuple):  # `detach` to the worker, which answers with the "results"
    names: list  # type: ignore[type-arg]  # of containers; empty for all


class Keep(NamedTuple):  # to or from a keeper, with the descriptor that it stores under this name
    name: str


class Drop(NamedTuple):  # a worker to its keeper
    name: str


class Go(NamedTuple):  # a keeper to its worker or its successor, after the last `Keep`
    init: str  # the kernel's INIT request, in hex. A successor reads nothing else
    answered: bool = True  # whether the kernel's INIT request has been answered
    first: bool = False  # no worker of this daemon has been ready yet
    stopping: bool = False  # `STOPPING` was meant for this worker too
    keeper_pid: int = 0
    replacements: int = 0
    lock_inode: int = 0  # tells this daemon's runtime folder from a later one at the same path
    code_stamp: int = 0  # `code_stamp()` of the code that the keeper runs
    incident: str = ""  # a fault that the keeper has just mended, for `status`


Typed = Op | Attach | Step | Explain | Locate | DetachRequest | Keep | Drop | Go
_BY_OP = {kind.__name__.lower(): kind for kind in get_args(Typed) if kind is not Op}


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
