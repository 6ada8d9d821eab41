"""The worker's control socket, on which hooks, Slurm's plugin and commands call."""

import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import trio

from vsysfs.base.channel import Channel, Message, close_all, error_message
from vsysfs.base.control import REQUEST_LIMIT, check_peer, not_taken, peer_of
from vsysfs.base.errors import Failure, describe
from vsysfs.base.processes import mount_namespace, pid_of
from vsysfs.base.protocol import Attach, DetachRequest, Explain, Locate, Op, Step, decode
from vsysfs.daemon.admission import Admission, Request
from vsysfs.daemon.decider import Refused, in_thread, is_rootless
from vsysfs.daemon.detach import detach_each
from vsysfs.daemon.explain import explain_path
from vsysfs.daemon.keeper_link import receive
from vsysfs.daemon.naming import find_named, job_of
from vsysfs.daemon.problems import DAEMON
from vsysfs.daemon.record import BY_COMMAND
from vsysfs.daemon.status import WorkerStatus
from vsysfs.oci import spec
from vsysfs.oci.config_file import read_config
from vsysfs.oci.engine_names import engines_name
from vsysfs.view.present import node_mode

if TYPE_CHECKING:
    from vsysfs.frontends.slurm import Steps

log = logging.getLogger(__name__)

_REQUEST_SECONDS = 5
_MAX_CALLERS = 512
#: How long `status` waits for the daemon to look at the containers that have just changed.
_CATCH_UP_SECONDS = 3
#: Tells a hook to keep waiting. Sending it fails if the hook has given up, and its container has gone on.
_WORKING = {"working": True}


class Control:
    def __init__(
        self, admission: Admission, status: WorkerStatus, look: Callable[[], None], *, takes_containers: bool
    ) -> None:
        """`look` brings the daemon's own problems up to date."""
        self._admission, self._status, self._look = admission, status, look
        self._takes_containers = takes_containers
        self._room = trio.Semaphore(_MAX_CALLERS)
        if takes_containers:
            with suppress(ImportError, OSError):  # only steps need it, and each tries again
                _ = self._steps

    @cached_property
    def _steps(self) -> "Steps":
        """Slurm's front end.

        It is imported late, because readers wait while a new worker imports its code.
        """
        from vsysfs.frontends.slurm import Steps

        return Steps(self._admission, self._status)

    async def serve_jobs(self) -> None:
        """Do what Slurm's running steps need."""
        await self._steps.run()

    async def serve(self, fd: int) -> None:
        """Answer callers. The keeper holds the socket, so they queue there while no worker runs.

        Those beyond our limit queue there too. `trio.serve_listeners` would accept them all.
        """
        listener = socket.socket(fileno=os.dup(fd))
        listener.setblocking(False)
        async with trio.open_nursery() as nursery:
            while True:
                await self._room.acquire()
                await trio.lowlevel.wait_readable(listener)
                try:
                    nursery.start_soon(self._answer, Channel(listener.accept()[0], REQUEST_LIMIT))
                except OSError:
                    self._room.release()
                    await trio.sleep(0.05)

    async def _answer(self, caller: Channel) -> None:
        fds: list[int] = []
        try:
            try:
                only_steps = self._check_caller(caller.socket)
                with trio.fail_after(_REQUEST_SECONDS):
                    message, fds = await receive(caller)
                if only_steps and not isinstance(decode(message), Step):
                    raise not_taken(message)
                reply = await self._dispatch(caller, message, fds)
            except EOFError:
                return
            except (Failure, OSError) as error:
                reply = {**error_message(error), "final": isinstance(error, Refused)}
            except Exception as error:  # one caller must not end the worker, and the hook would call again
                cause, is_bug = describe(error), not isinstance(error, ValueError | trio.TooSlowError)
                log.warning("refused a garbled, oversized or stalled request (%s)", cause, exc_info=is_bug)
                reply = {"error": f"bad request ({cause})", "exit_code": 2, "final": False}
            with suppress(OSError):
                if "views" in reply or "results" in reply:  # which may be more than the socket holds
                    await trio.to_thread.run_sync(caller.send, reply)
                else:
                    caller.send(reply)
        finally:
            close_all(fds)
            caller.close()
            self._room.release()

    def _check_caller(self, sock: socket.socket) -> bool:
        """Check a caller, and return whether it may ask for nothing but a step's view.

        That applies to slurmstepd in a job's own pid namespace, where Slurm 25.11 and later can start it. A
        caller that is refused raises Failure, and is listed in `status`.
        """
        try:
            if self._is_in_container(check_peer(sock)):
                raise Failure("refused: the caller is in a container")
        except Failure as refusal:
            from vsysfs.frontends.slurm import is_slurmstepd

            pid, uid = peer_of(sock)
            if uid == 0 and is_slurmstepd(pid):
                return True
            if self._admission.problems.note_mended(DAEMON, f"a request was {refusal}"):
                log.warning("a request of process %d was %s", pid, refusal)
            raise
        return False

    def _is_in_container(self, pid: int) -> bool:
        """Whether a process is in a container with a view. With the host's pids, it passes `check_peer`."""
        theirs, views = mount_namespace(pid), (record.view for record in self._admission.records)
        return theirs not in (None, mount_namespace("self")) and any(
            view and (view.origin, view.namespace) == ("container", theirs) for view in views
        )

    async def _dispatch(self, caller: Channel, message: Message, fds: list[int]) -> Message:
        admission, upkeep = self._admission, self._admission.upkeep
        match decode(message), fds:
            case Op.STATUS, _:
                await upkeep.catch_up(_CATCH_UP_SECONDS)
                self._look()
                return self._status.report()
            case Explain(name, path), _:
                known = [record for record in admission.records if record.process or record.view]
                # A job's id stands for its oldest step, which is its batch script if that runs here.
                record = next((r for r in known if job_of(r) == name), None) or find_named(name, known)
                return await explain_path(admission, record, path)
            case Locate(device), _:
                from vsysfs.policy.selection.locate import path_of_device

                return {"path": path_of_device(device, admission.decider.machine.inventory)}
            case DetachRequest(names), _:
                await upkeep.catch_up(_CATCH_UP_SECONDS)
                records = admission.records if self._takes_containers else ()
                results = await detach_each(records, [*map(str, names)], partial(upkeep.detach, BY_COMMAND))
                return {"results": [asdict(result) for result in results]}
            case Attach() as attach, [pidfd, config] if self._takes_containers:
                caller.send(_WORKING)
                with admission.harmless_in_audit():
                    with admission.noting_failure(attach.id):
                        request = await _inspect(attach, pidfd, config)
                    await admission.admit(request)
                return {}
            case Step() as step, [pidfd, reports, answer] if self._takes_containers:
                caller.send(_WORKING)
                await self._steps.answer(step, pidfd, reports, answer)
                return {}
            case Op.GRANT, [config] if self._takes_containers:
                caller.send(_WORKING)
                # The container's createRuntime hook will report the same error.
                with admission.harmless_in_audit():
                    return await self._grant(config)
                return {"audit": True}
        raise not_taken(message)

    async def _grant(self, config_fd: int) -> Message:
        config = await in_thread(partial(read_config, config_fd), "the container's config")
        container = spec.container_from_config("new", config, None)
        view, granted = await self._admission.decider.grant(container)
        if self._admission.auditing:
            return {"view": view, "audit": True}
        nodes = [
            {
                "path": f"/dev/{n.path}",
                "major": os.major(n.rdev),
                "minor": os.minor(n.rdev),
                "mode": node_mode(n) & 0o777,
            }
            for n in granted
        ]
        return {"view": view, "nodes": nodes, "rootless": is_rootless()}


async def _inspect(attach: Attach, pidfd: int, config_fd: int) -> Request:
    """Turn a hook's message into a request, by looking at the container's config and volumes."""
    pid, asked = pid_of(pidfd), [attach.view] if attach.view else []

    def inspect() -> Request:
        config = read_config(config_fd)
        rootfs = spec.rootfs_of(config, attach.bundle)
        container = spec.container_at_hook(attach.id, config, attach.bundle, pid, asked)
        container = replace(container, name=container.name or engines_name(attach.id, config, pid))
        return Request(container, pidfd, rootfs=rootfs, asks_again=rootfs != "/")

    return await in_thread(inspect, "the container's config, or one of its volumes,")
