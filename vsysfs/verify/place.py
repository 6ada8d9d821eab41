"""Where programs run: in one view, or on the whole host."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from vsysfs.base.channel import readable
from vsysfs.base.errors import Failure
from vsysfs.verify import runner
from vsysfs.verify.program import Result

#: How long a view may take to start or to end, and the runner to answer after a command's deadline.
_SPARE_SECONDS = 120


class Place:
    """Runs commands behind `prefix`, such as `vsysfs run POLICY --`, until `close`.

    Every command gets `variables`, and `deadline` seconds. Raises Failure if the place does not start.
    """

    def __init__(
        self, name: str, prefix: Sequence[str], variables: Mapping[str, str | None], deadline: float
    ) -> None:
        self._name, self._variables, self._deadline = name, variables, deadline
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        command = [*prefix, sys.executable, "-I", "-S", runner.__file__]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors
        )
        try:
            self._answer(_SPARE_SECONDS)
        except BaseException:
            self.close()
            raise

    def run(self, command: Sequence[str], variables: Mapping[str, str]) -> Result:
        request = {
            "command": list(command),
            "variables": {**self._variables, **variables},
            "deadline": self._deadline,
        }
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        return Result(**self._answer(self._deadline + _SPARE_SECONDS))

    def _answer(self, seconds: float) -> Any:
        assert self._process.stdout
        if not readable(self._process.stdout.fileno(), seconds):
            raise Failure(f"{self._name} did not answer in {seconds:.0f} s")
        if line := self._process.stdout.readline():
            return json.loads(line)
        self._errors.seek(0)
        *_, last = "it ended early", *self._errors.read().decode(errors="replace").splitlines()
        raise Failure(f"cannot run programs in {self._name}: {last.removeprefix('vsysfs: ')}")

    def close(self) -> None:
        self._process.terminate()  # the runner then ends any command that still runs
        with self._errors:
            try:
                self._process.communicate(timeout=_SPARE_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()
