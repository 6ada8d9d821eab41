"""A program that runs commands where it is: in a view, or outside. `Place` starts it.

It takes a line of JSON for each command, and answers with one. So a view is made only once for all the
programs that are tried in it, and their times do not include making it. It needs only the standard library.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

_GRACE_SECONDS = 3
_KEPT_BYTES = 32 << 20
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(command: Sequence[str], variables: Mapping[str, str | None], deadline: float) -> dict[str, object]:
    """Return the fields of a `Result`. A variable whose value is None is unset."""
    environ = {name: value for name, value in {**os.environ, **variables}.items() if value is not None}
    # Files and not pipes, which a process that the command leaves behind would hold open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start, status = time.monotonic(), None
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, env=environ, process_group=0
            )
        except OSError as error:
            return {"status": 126, "output": "", "errors": f"{command[0]}: {error.strerror}", "seconds": 0}
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(deadline)
            seconds = time.monotonic() - start
        finally:
            _end(process)
        return {"status": status, "output": _text(output), "errors": _text(errors), "seconds": seconds}


def _end(process: subprocess.Popen[bytes]) -> None:
    """End what is left of a command. A launcher such as mpirun gets a moment to end its ranks."""
    # Ctrl-C reaches us twice, from the terminal and from `Place.close`. Neither may cut this short.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(_GRACE_SECONDS)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _text(file: IO[bytes]) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - _KEPT_BYTES, 0))
    return file.read().decode(errors="replace")


def _leave(number: int, _: object) -> None:
    for other in _ENDING_SIGNALS:
        signal.signal(other, signal.SIG_IGN)
    sys.exit(128 + number)


def main() -> None:
    for number in _ENDING_SIGNALS:
        # Under nohup or in a script's background, verify ignores some of them, and so must we.
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _leave)
    print("{}", flush=True)
    for line in sys.stdin:
        print(json.dumps(run(**json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
