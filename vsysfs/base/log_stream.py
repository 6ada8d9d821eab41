"""Standard error, for a process that must go on when nobody reads its log."""

import select
import sys
from collections import deque
from contextlib import suppress

#: A pipe that has any room takes this many characters without waiting, whatever their encoding.
_PIECE = select.PIPE_BUF // 4
_MAX_PIECES = 2000


class LogStream:
    """Writes to standard error without waiting.

    Text for which there is no room is queued. When the queue is full, its oldest text is dropped.
    """

    def __init__(self) -> None:
        self._held: deque[str] = deque(maxlen=_MAX_PIECES)

    @property
    def is_blocked(self) -> bool:
        return bool(self._held)

    def write(self, text: str) -> None:
        self._held.extend(text[at : at + _PIECE] for at in range(0, len(text), _PIECE))
        self.flush()

    def flush(self) -> None:
        """Write as much as there is room for."""
        poll = select.poll()
        poll.register(2, select.POLLOUT)
        while self._held and poll.poll(0):
            with suppress(OSError):
                print(self._held.popleft(), end="", file=sys.stderr, flush=True)
