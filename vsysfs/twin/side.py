"""One side of a comparison: a walker, and the pipes to it."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress

from vsysfs.base.channel import readable
from vsysfs.base.errors import Failure
from vsysfs.twin import walker
from vsysfs.twin.walker import Facts

_SILENT_SECONDS = 300
_EXIT_SECONDS = 30


class Side:
    """Runs walker.py behind a command prefix, such as `vsysfs run POLICY --`, until `close`."""

    def __init__(self, prefix: Sequence[str]) -> None:
        self._command = [*map(str, prefix), sys.executable, "-I", "-S", walker.__file__]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors
        )

    def describe(
        self, paths: Collection[str] | None, read: Collection[str] = (), skip: Collection[str] = ()
    ) -> dict[str, Facts]:
        """Return the facts of these paths, or of all. Raises Failure if the walker does not answer."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests
        assert answers
        request = {"paths": None if paths is None else list(paths), "read": list(read), "skip": list(skip)}
        with suppress(BrokenPipeError):
            requests.write(json.dumps(request).encode() + b"\n")
            requests.flush()
        output = bytearray()
        while not output.endswith(b"}\n"):
            if not readable(answers.fileno(), _SILENT_SECONDS):
                raise self._failure(f"it gave no answer in {_SILENT_SECONDS} s")
            if not (chunk := os.read(answers.fileno(), 1 << 20)):
                self._errors.seek(0)
                lines = self._errors.read().decode(errors="replace").splitlines()
                raise self._failure(lines[-1] if lines else "it ended early")
            output += chunk
        found: dict[str, Facts] = json.loads(output.splitlines()[-1])  # a job's prolog may print before it
        return found

    def _failure(self, cause: str) -> Failure:
        return Failure(f"`{shlex.join(self._command)}` could not walk /sys: {cause}")

    def close(self) -> None:
        with self._errors:
            try:
                self._process.communicate(timeout=_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()
