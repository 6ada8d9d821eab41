"""Answers `vsysfs status` and `vsysfs explain` for the user of a Slurm job. It changes nothing.

Any process of the node may call. The caller's mounts say which step it is in, and it is told of no other.
"""

import json
import socket
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import trio

from vsysfs.base.channel import Message, error_message
from vsysfs.base.control import peer_of
from vsysfs.base.errors import BadInput, Failure, describe
from vsysfs.base.job_socket import ADDRESS
from vsysfs.base.mountinfo import read_mounts
from vsysfs.base.processes import mount_namespace
from vsysfs.daemon.admission import Admission
from vsysfs.daemon.explain import explain_path
from vsysfs.daemon.naming import job_of
from vsysfs.daemon.problems import DAEMON, Problem
from vsysfs.daemon.record import Record
from vsysfs.daemon.status import WorkerStatus
from vsysfs.mounts.our_mounts import view_of
from vsysfs.policy.selection.locate import path_of_device

_MAX_REQUEST, _MAX_CALLERS_PER_USER = 8192, 16
_ANSWER_SECONDS = 35
#: A daemon that is being taken over from keeps the name for a moment.
_BIND_SECONDS, _QUIET_TRIES = 0.2, 100
_NO_STEP = (
    "this process is in no Slurm step that has asked for a view; in a job, run this under `srun`, "
    "and for the whole node, run it as root"
)


@dataclass
class JobSocket:
    _admission: Admission
    _status: WorkerStatus
    _callers: Counter[int] = field(default_factory=Counter)
    _threads: trio.CapacityLimiter = field(default_factory=lambda: trio.CapacityLimiter(2))

    async def serve(self) -> None:
        with socket.socket(socket.AF_UNIX) as listener:
            await self._bind(listener)
            listener.listen(128)
            await trio.serve_listeners(
                self._answer, [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
            )

    async def _bind(self, listener: socket.socket) -> None:
        problems, tries = self._admission.problems, 0
        while True:
            try:
                listener.bind(ADDRESS)
                return problems.set(DAEMON, "job socket", None)
            except OSError as error:
                if (tries := tries + 1) == _QUIET_TRIES:
                    text = f"users cannot ask about their jobs: @{ADDRESS[1:]}: {describe(error)}"
                    problems.set(DAEMON, "job socket", Problem(text))
                await trio.sleep(_BIND_SECONDS)

    async def _answer(self, stream: trio.SocketStream) -> None:
        pid, uid = peer_of(stream.socket)
        self._callers[uid] += 1
        try:
            with trio.move_on_after(_ANSWER_SECONDS), suppress(trio.BrokenResourceError):
                if self._callers[uid] <= _MAX_CALLERS_PER_USER:
                    try:
                        reply = await self._reply(pid, await _receive(stream))
                    except (Failure, OSError) as error:
                        reply = error_message(error)
                    await stream.send_all(json.dumps(reply).encode())
        finally:
            self._callers -= Counter([uid])

    async def _reply(self, pid: int, request: Message) -> Message:
        steps = [record for record in self._admission.records if job_of(record)]
        record = await trio.to_thread.run_sync(
            _step_of, pid, steps, abandon_on_cancel=True, limiter=self._threads
        )
        if record is None:
            raise Failure(_NO_STEP)
        match request:
            case {"op": "status"}:
                return self._status.about() | self._status.containers([record])
            case {"op": "explain", "path": str(path)} if path.isprintable():
                return await explain_path(self._admission, record, path)
            case {"op": "locate", "device": str(device)}:
                return {"path": path_of_device(device, self._admission.decider.machine.inventory)}
        raise BadInput("this is no request that a job may make")


async def _receive(stream: trio.SocketStream) -> Message:
    data = b""
    while len(data) <= _MAX_REQUEST and (more := await stream.receive_some(_MAX_REQUEST)):
        data += more
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError, RecursionError):
        raise BadInput("the request is garbled or too long") from None


def _step_of(pid: int, steps: list[Record]) -> Record | None:
    """Return the step whose mount namespace a process is in or, for a container in it, whose view it has."""
    own, covers = mount_namespace(pid), _covers(pid)
    pids = [(step, step.process.pid) for step in steps if step.process]
    same_namespace = (step for step, other in pids if own and mount_namespace(other) == own)
    # A user can give a mount of their own any name, but not the device number of the daemon's.
    keys = {key for _, key in covers}
    same_view = (step for step, other in pids if step.key in keys and covers & _covers(other))
    return next(same_view, None) or next(same_namespace, None)


def _covers(pid: int) -> set[tuple[int, str]]:
    mounts = read_mounts(f"/proc/{pid}/mountinfo")
    return {(mount.device, key) for mount in mounts if (key := view_of(mount))}
