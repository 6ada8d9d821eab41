"""The conversation with the runtime: connect, register, answer, and start again when it ends."""

import logging
import os
import socket
import struct
from typing import NoReturn

import trio
from google.protobuf.message import DecodeError

from vsysfs.base.errors import Failure, describe
from vsysfs.daemon.admission import Admission
from vsysfs.daemon.problems import DAEMON, Effect, Problem, Problems
from vsysfs.frontends.nri import messages, ttrpc
from vsysfs.frontends.nri.events import ContainerEvents
from vsysfs.frontends.nri.messages import Message, decode, encode

log = logging.getLogger(__name__)

# Plugins run in the order of their index, and each sees only the devices that earlier ones added.
NAME, INDEX = "vsysfs", "90"
RETRY_SECONDS = 0.25
GREETING_SECONDS = 30  # a starting runtime listens some time before it answers
DEFAULT_TIMEOUT_NANO = 2_000_000_000
PATIENCE = 0.6  # of the runtime's timeout, after which it would drop the plugin
UNKNOWN, UNIMPLEMENTED = 2, 12  # status codes

# NRI before 0.12 sends these as `StateChange` with a number, and later ones call them by name.
_EVENTS = {
    messages.CREATE_CONTAINER: "CreateContainer",
    messages.START_CONTAINER: "StartContainer",
    messages.POST_START_CONTAINER: "PostStartContainer",
    messages.REMOVE_CONTAINER: "RemoveContainer",
}


def note_not_connected(problems: Problems, text: str | None) -> None:
    problems.set(DAEMON, "nri", Problem(text, Effect.NOT_READY) if text else None, quietly=True)


async def run(admission: Admission, socket_path: str) -> NoReturn:
    problems = admission.problems
    note_not_connected(problems, f"not yet connected to NRI at {socket_path}")
    last_reason = None
    # Attaching goes on here, so that it never stops half-way because the runtime hung up.
    async with trio.open_nursery() as background:
        events = ContainerEvents(admission, background)
        while True:
            session = _Session(problems, events)
            try:
                async with await trio.open_unix_socket(socket_path) as stream:
                    _check_pid_namespace(stream)
                    await session.serve(ttrpc.Transport(stream))
            except (OSError, Failure, DecodeError) as error:
                reason = f"not connected to NRI at {socket_path}: {describe(error)}"
            if session.synchronized or reason != last_reason:
                log.warning("%s; containers that start now get their views late", reason)
                note_not_connected(problems, reason)
            last_reason = reason
            await trio.sleep(RETRY_SECONDS)
    raise AssertionError("unreachable")


def _check_pid_namespace(stream: trio.SocketStream) -> None:
    """The runtime names containers by its own process numbers."""
    pid, _, _ = struct.unpack("iII", stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if pid == 0 or not os.path.samefile(f"/proc/{pid}/ns/pid", "/proc/self/ns/pid"):
        raise Failure("the runtime is in another pid namespace (a pod needs hostPID: true)")


class _Session:
    def __init__(self, problems: Problems, events: ContainerEvents) -> None:
        self._problems = problems
        self._events = events
        self._runtime = "the runtime"
        self._pods: dict[str, Message] = {}
        self._containers: list[Message] = []
        self.synchronized = False

    async def serve(self, transport: ttrpc.Transport) -> NoReturn:
        hello = encode("Register", name=NAME, index=INDEX)
        call = encode(
            "Request", service="nri.pkg.api.v1alpha1.Runtime", method="RegisterPlugin", payload=hello
        )
        await transport.send(ttrpc.Frame(ttrpc.RUNTIME, 1, ttrpc.REQUEST, call))
        with trio.move_on_after(GREETING_SECONDS):
            while not self.synchronized:
                await self._exchange(transport)
        if not self.synchronized:
            raise Failure(f"the runtime did not finish its greeting in {GREETING_SECONDS} s")
        while True:
            await self._exchange(transport)

    async def _exchange(self, transport: ttrpc.Transport) -> None:
        """The runtime asks one thing at a time."""
        frame = await transport.receive()
        if (frame.connection, frame.kind) == (ttrpc.PLUGIN, ttrpc.REQUEST):
            response = await self._respond(decode("Request", frame.body))
            await transport.send(ttrpc.Frame(ttrpc.PLUGIN, frame.stream, ttrpc.RESPONSE, response))
        elif (frame.connection, frame.kind) == (ttrpc.RUNTIME, ttrpc.RESPONSE):
            status = decode("Response", frame.body).status
            if status.code:
                raise Failure(f"the runtime refused the plugin: {status.message}")

    async def _respond(self, request: Message) -> bytes:
        """An error in the reply stops the container. A broken connection would let it start unfiltered."""
        try:
            payload = await self._handle(request)
        except Exception as error:
            log.error("NRI %s: %s", request.method, describe(error), exc_info=not isinstance(error, Failure))
            text = f"vsysfs: {describe(error)}".encode(errors="backslashreplace")
            return encode("Response", status={"code": UNKNOWN, "message": text})
        if payload is None:
            return encode("Response", status={"code": UNIMPLEMENTED, "message": request.method})
        return encode("Response", status={}, payload=payload)

    async def _handle(self, request: Message) -> bytes | None:
        method = request.method
        if method == "Configure":
            runtime = decode("Configure", request.payload)
            self._runtime = f"{runtime.runtime} {runtime.version}"
            return encode("Configured", events=sum(1 << (event - 1) for event in _EVENTS))
        if method == "Synchronize":
            return self._synchronize(decode("Synchronize", request.payload))
        if method == "StateChange":
            event = decode("StateChange", request.payload)
            method = _EVENTS.get(event.event)
        elif method in _EVENTS.values():
            event = decode("Event", request.payload)
        else:
            return b"" if method == "Shutdown" else None

        patience = (request.timeout_nano or DEFAULT_TIMEOUT_NANO) / 1e9 * PATIENCE
        if method == "CreateContainer":
            return encode("Created", adjust=await self._events.create(event.pod, event.container, patience))
        if method == "StartContainer":
            await self._events.start(event.pod, event.container, patience)
        elif method == "PostStartContainer":
            self._events.after_start(event.pod, event.container)
        elif method == "RemoveContainer":
            self._events.remove(event.container.id)
        return b""

    def _synchronize(self, part: Message) -> bytes:
        self._pods |= {pod.id: pod for pod in part.pods}
        self._containers += part.containers
        if not part.more:
            unknown_pod = decode("Pod", b"")
            self._events.synchronize((self._pods.get(c.pod_id, unknown_pod), c) for c in self._containers)
            self._pods, self._containers = {}, []
            self.synchronized = True
            note_not_connected(self._problems, None)
            log.info("connected to %s through NRI", self._runtime)
        return encode("Synchronized", more=part.more)
