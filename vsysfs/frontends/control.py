"""The worker's control socket."""

import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import trio

from vsysfs.base.channel import Channel, Message, close_all, error_message
from vsysfs.base.control import REQUEST_LIMIT, check_peer, not_taken
from vsysfs.base.errors import Failure, describe
from vsysfs.base.processes import mount_namespace, pid_of
from vsysfs.base.protocol import Attach, Detached, Explain, Locate, Op, Release, Step, decode
from vsysfs.daemon.admission import Lifecycle
from vsysfs.daemon.decider import Refused, in_thread, is_rootless
from vsysfs.daemon.keeper_link import receive
from vsysfs.daemon.views import FrontEnd, ViewRequest
from vsysfs.oci import spec
from vsysfs.oci.config_file import read_config
from vsysfs.oci.engine_names import engines_name
from vsysfs.view.present import node_mode

if TYPE_CHECKING:
    from vsysfs.frontends.slurm import Steps

log = logging.getLogger(__name__)

_REQUEST_SECONDS = 5
_MAX_CALLERS = 512
#: Tells a hook to wait on. Sending it fails if the hook has given up, and its container has gone on.
_WORKING = {"working": True}


class Control:
    def __init__(self, lifecycle: Lifecycle, look: Callable[[], None], *, takes_containers: bool) -> None:
        """`look` brings the daemon's faults up to date."""
        self._look = look
        self._lifecycle = lifecycle
        self._takes_containers = takes_containers
        self._room = trio.Semaphore(_MAX_CALLERS)
        if takes_containers:
            with suppress(ImportError, OSError):  # only steps need it, and each tries again
                _ = self._steps

    @cached_property
    def _steps(self) -> "Steps":
        """Slurm's front end. It loads late, as readers wait while a worker loads what is imported above."""
        from vsysfs.frontends.slurm import Steps

        return Steps(self._lifecycle)

    async def serve(self, fd: int) -> None:
        """Answer callers. The keeper holds the socket, so they queue there while no worker runs."""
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
                if self._is_in_container(check_peer(caller.socket)):
                    raise Failure("refused: the caller is in a container")
                with trio.fail_after(_REQUEST_SECONDS):
                    message, fds = await receive(caller)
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
                if "views" in reply:  # a status may be more than the socket holds
                    await trio.to_thread.run_sync(caller.send, reply)
                else:
                    caller.send(reply)
        finally:
            close_all(fds)
            caller.close()
            self._room.release()

    def _is_in_container(self, pid: int) -> bool:
        """Whether a process is in a container with a view. One with the host's pids passes other checks."""
        theirs, views = mount_namespace(pid), self._lifecycle.views.by_pid
        return theirs not in (None, mount_namespace("self")) and any(
            attached.record.is_container and mount_namespace(p) == theirs for p, attached in views.items()
        )

    async def _dispatch(self, caller: Channel, message: Message, fds: list[int]) -> Message:
        lifecycle = self._lifecycle
        match decode(message), fds:
            case Op.STATUS, _:
                self._look()
                lifecycle.views.roster.forget_exited()
                return lifecycle.status.report()
            case Explain(name, path), _:
                if would_be := lifecycle.unattached.audited_view(name):
                    verdict = await in_thread(partial(would_be.explain, path), "an adapter")
                    return verdict._replace(reason=f"audit only: {verdict.reason}").as_dict()
                served = lifecycle.views.find(name).served
                view = served.view
                return (await served.offloader.run(path, lambda: view.explain(path))).as_dict()
            case Locate(device), _:
                from vsysfs.policy.selection.locate import path_of_device

                return {"path": path_of_device(device, lifecycle.decider.machine.inventory)}
            case Detached(pid), _:
                self._look()  # which gives the keeper its file in the roster
                await lifecycle.note_detached(pid)
                return {}
            case Op.STOPPING, _:
                lifecycle.stopping = True
                return {}
            case Release(id, bundle), _ if self._takes_containers:
                lifecycle.release(id, bundle)
                return {}
            case Attach() as attach, [pidfd, config] if self._takes_containers:
                caller.send(_WORKING)
                with lifecycle.unattached.harmless_in_audit():
                    with lifecycle.status.noting_failure(attach.id):
                        request = await _inspect(attach, pidfd, config)
                    await lifecycle.attach(request)
                return {}
            case Step() as step, [pidfd, reports, answer] if self._takes_containers:
                caller.send(_WORKING)
                await self._steps.answer(step, pidfd, reports, answer)
                return {}
            case Op.GRANT, [config] if self._takes_containers:
                caller.send(_WORKING)
                with lifecycle.unattached.harmless_in_audit():  # its createRuntime will meet the same
                    return await self._grant(config)
                return {"audit": True}
        raise not_taken(message)

    async def _grant(self, config_fd: int) -> Message:
        config = await in_thread(partial(read_config, config_fd), "the container's config")
        container = spec.container_from_config("new", config, None)
        view, granted = await self._lifecycle.decider.grant(container)
        if self._lifecycle.unattached.auditing:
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


async def _inspect(attach: Attach, pidfd: int, config_fd: int) -> ViewRequest:
    """Turn a hook's message into a request, by looking at the container's config and volumes."""
    pid, asked = pid_of(pidfd), [attach.view] if attach.view else []

    def inspect() -> ViewRequest:
        config = read_config(config_fd)
        rootfs = spec.rootfs_of(config, attach.bundle)
        with spec.container_root(pid, rootfs) as root:
            container = spec.container_from_config(attach.id, config, root, asked, pid)
        container = replace(container, name=container.name or engines_name(attach.id, config, pid))
        return ViewRequest(FrontEnd.HOOK, container, pidfd, rootfs, attach.bundle)

    return await in_thread(inspect, "the container's config, or one of its volumes,")
