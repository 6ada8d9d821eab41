"""NRI's transport: two ttrpc connections on one stream, each cut into pieces that carry its number."""

import struct
from dataclasses import dataclass

import trio

from vsysfs.base.errors import Failure

PLUGIN, RUNTIME = 1, 2  # the connections, named for the side that serves them
REQUEST, RESPONSE = 1, 2
MAX_MESSAGE = 4 << 20  # ttrpc's own limit

_PIECE = struct.Struct(">II")  # connection, length
_FRAME = struct.Struct(">IIBx")  # length, stream, type
# The runtime drops a connection when a piece is larger than the buffer that it reads into.
_PIECE_SIZE = 4096


@dataclass(frozen=True)
class Frame:
    connection: int
    stream: int
    kind: int
    body: bytes


class Transport:
    """Whoever opened the stream closes it. A stream that ends or breaks the framing raises Failure."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream
        self._pending = {PLUGIN: bytearray(), RUNTIME: bytearray()}

    async def send(self, frame: Frame) -> None:
        data = _FRAME.pack(len(frame.body), frame.stream, frame.kind) + frame.body
        pieces = [data[start : start + _PIECE_SIZE] for start in range(0, len(data), _PIECE_SIZE)]
        try:
            await self._stream.send_all(b"".join(_PIECE.pack(frame.connection, len(p)) + p for p in pieces))
        except trio.BrokenResourceError as error:
            raise Failure("the runtime closed the connection") from error

    async def receive(self) -> Frame:
        while not (frame := self._complete_frame()):
            connection, length = _PIECE.unpack(await self._read(_PIECE.size))
            if connection not in self._pending:
                raise Failure(f"the peer does not speak NRI: it wrote to connection {connection}")
            _check_length(length - _FRAME.size)
            self._pending[connection] += await self._read(length)
        return frame

    def _complete_frame(self) -> Frame | None:
        for connection, data in self._pending.items():
            if len(data) >= _FRAME.size:
                length, stream, kind = _FRAME.unpack_from(data)
                _check_length(length)
                if len(data) >= (end := _FRAME.size + length):
                    body = bytes(data[_FRAME.size : end])
                    del data[:end]
                    return Frame(connection, stream, kind, body)
        return None

    async def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            try:
                part = await self._stream.receive_some(size - len(data))
            except trio.BrokenResourceError:
                part = b""
            if not part:
                raise Failure("the runtime closed the connection")
            data += part
        return data


def _check_length(length: int) -> None:
    if length > MAX_MESSAGE:
        raise Failure(f"the runtime announced a message of {length} bytes; the limit is {MAX_MESSAGE}")
