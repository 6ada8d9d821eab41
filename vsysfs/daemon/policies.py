"""The policy in force. It is saved with its topology, for a new worker, whatever becomes of the files."""

import base64
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from vsysfs.base.errors import Failure, describe
from vsysfs.base.memory_files import StateFiles
from vsysfs.base.typed_json import to_json
from vsysfs.daemon.records import read_saved, write_saved

if TYPE_CHECKING:
    from vsysfs.policy.file.model import Policy

log = logging.getLogger(__name__)

#: After this long, a read of the policy is reported. It still counts if it ends later.
READ_SECONDS = 10


@dataclass(frozen=True)
class _SavedPolicy:
    """policy.json. Every release passes over the fields in it that it does not know."""

    path: str
    text: str | None  # in base64
    extra_gpus: frozenset[tuple[int, int]]
    topology: str | None = None  # the text of its topology file, in base64
    problem: str | None = None  # why the file is not the policy in force
    audit: bool = False


def _encoded(text: bytes | None) -> str | None:
    return None if text is None else base64.b64encode(text).decode()


def _decoded(text: str | None) -> bytes | None:
    return None if text is None else base64.b64decode(text)


class Policies:
    """Only new containers need the policy, so a new worker serves its views before it imports the parser."""

    def __init__(self, path: str | None, runtime_dir: str, files: StateFiles | None = None) -> None:
        self._path = Path(path) if path else None
        self._saved_path, self._files = Path(runtime_dir, "policy.json"), files or StateFiles()
        self._saved: _SavedPolicy | None = None
        self._current: Policy | None = None
        self._reading = trio.CancelScope()
        self.extra_gpus: frozenset[tuple[int, int]] = frozenset()
        #: Why no policy is in force, so that no new container can be decided on.
        self.fault: str | None = None

    @property
    def current(self) -> "Policy":
        """The policy in force. Raises Failure if there is none."""
        if self.fault:
            raise Failure(self.fault)
        if self._current is None:
            self._current = self._parse_saved()[0]
        return self._current

    @property
    def loaded(self) -> "Policy | None":
        """The policy in force, if it is known with no wait."""
        return None if self.fault else self._current

    @property
    def auditing(self) -> bool:
        """Whether the policy only audits. That is known even while it cannot be parsed."""
        return self._current.audit if self._current else bool(self._saved and self._saved.audit)

    @property
    def problem(self) -> str | None:
        """Why the file is not the policy in force."""
        return self._saved.problem if self._saved else None

    def load(self) -> None:
        """Put the file in force, and save it. Raises Failure, and then changes nothing."""
        self._adopt(*self._parse_file())

    def resume(self) -> None:
        """Take up the saved policy. This neither parses it nor opens a file of the user's."""
        try:
            saved = read_saved(self._saved_path, _SavedPolicy, self._files)
        except Failure as error:
            log.error("%s; reading the policy again", describe(error))
            return
        if saved.path == str(self._path):  # or it was saved by a daemon that failed to take over
            self._saved, self.extra_gpus = saved, saved.extra_gpus

    def check_saved(self) -> None:
        """Raises Failure if a running daemon's policy is one that this release refuses."""
        if self._saved_path.exists():
            self.resume()
            self._parse_saved()

    async def prepare(self) -> None:
        """Parse the policy after `resume`. Until this or a reload has succeeded, `fault` says why not."""
        if self._current is not None:
            return
        self.fault = self.fault or "no policy is in force: it is still being read"
        try:
            found = await trio.to_thread.run_sync(self._parse_saved_or_file, abandon_on_cancel=True)
        except (Failure, ImportError) as error:
            self.fault = self.fault and f"no policy is in force: {describe(error)}"
        else:
            if self.fault:  # or a reload has come first
                self._adopt(*found)

    async def reload(self, then: Callable[[], Awaitable[None]]) -> None:
        """Read the file again, and call `then` if it is in force. A later call ends an earlier one's wait."""
        self._reading.cancel()
        found, reading = None, trio.CancelScope()
        with reading as self._reading:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._report_slow_read)
                try:
                    found = await trio.to_thread.run_sync(self._parse_file, abandon_on_cancel=True)
                except (Failure, ImportError) as error:
                    self._keep_old(describe(error))
                nursery.cancel_scope.cancel()
        if found and not reading.cancel_called:
            self._adopt(*found)
            await then()
            log.info("reloaded the policy; it applies to new containers")

    async def _report_slow_read(self) -> None:
        await trio.sleep(READ_SECONDS)
        self._keep_old(f"reading {self._path} has not ended in {READ_SECONDS} s")

    def _keep_old(self, cause: str) -> None:
        problem = f"the old policy stays in force: {cause}"
        if self._saved:
            self._save(replace(self._saved, problem=problem))
        log.error("%s", problem)

    def _adopt(self, policy: "Policy", saved: _SavedPolicy) -> None:
        self._current, self.extra_gpus, self.fault = policy, policy.extra_gpus, None
        if saved != self._saved:
            self._save(saved)

    def _save(self, saved: _SavedPolicy) -> None:
        self._saved = saved
        try:
            write_saved(self._saved_path, to_json(saved), files=self._files)
        except OSError as error:
            problem = f"the policy is in force, but a new worker would lack it: {describe(error)}"
            self._saved = replace(saved, problem=saved.problem or problem)
            log.error("%s", problem)

    # These change nothing, so a thread that is left behind in one does no harm.

    def _parse_file(self) -> tuple["Policy", _SavedPolicy]:
        from vsysfs.policy.file.load import read_policy

        return self._parse(read_policy(self._path) if self._path else None, None)

    def _parse_saved(self) -> tuple["Policy", _SavedPolicy]:
        if (saved := self._saved) is None:
            return self._parse_file()
        policy, again = self._parse(_decoded(saved.text), _decoded(saved.topology))
        return policy, replace(again, problem=saved.problem)

    def _parse_saved_or_file(self) -> tuple["Policy", _SavedPolicy]:
        with suppress(Failure):  # another release may have saved it
            return self._parse_saved()
        found = self._parse_file()
        log.warning("the saved policy cannot be used, so %s was read again", self._path)
        return found

    def _parse(self, text: bytes | None, topology: bytes | None) -> tuple["Policy", _SavedPolicy]:
        import vsysfs.policy.selection.decide  # noqa: F401 (or the first container would wait for it, and all readers)
        from vsysfs.policy.file.load import parse_policy
        from vsysfs.policy.file.model import Policy

        policy = Policy() if self._path is None or text is None else parse_policy(text, self._path, topology)
        topology = policy.topology.text if policy.topology else None
        saved = _SavedPolicy(str(self._path), _encoded(text), policy.extra_gpus, _encoded(topology))
        return policy, replace(saved, audit=policy.audit)
