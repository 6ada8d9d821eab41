"""The policy in force. It is saved with its topology, so it lasts even if their files change or vanish."""

import base64
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from vsysfs.base.errors import Failure, describe
from vsysfs.base.memory_files import MemoryFiles
from vsysfs.daemon import saved as envelope
from vsysfs.daemon.kept_files import SAVED
from vsysfs.daemon.problems import DAEMON, Problem, Problems, fault

if TYPE_CHECKING:
    from vsysfs.policy.file.model import Policy

log = logging.getLogger(__name__)

#: A read of the policy that takes longer is reported as a problem. Its result is still used if it ends.
READ_SECONDS = 10
POLICY_FILE = f"{SAVED}policy.json"
VERSION = 1


@dataclass(frozen=True)
class SavedPolicy:
    """The last good policy."""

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
    """Loads, saves and reloads the policy.

    Only new containers need the policy, so a new worker serves its views before it imports the parser.
    """

    def __init__(self, path: str | None, files: MemoryFiles, problems: Problems) -> None:
        """Take up the saved policy, if it is that of `path`. This parses nothing yet."""
        self._path, self._files, self._problems = Path(path) if path else None, files, problems
        self._saved: SavedPolicy | None = None
        self._current: Policy | None = None
        self._reading = trio.CancelScope()
        self.extra_gpus: frozenset[tuple[int, int]] = frozenset()
        try:
            if POLICY_FILE in files:
                saved = envelope.unpack(files.read(POLICY_FILE), SavedPolicy, VERSION, POLICY_FILE)
                if saved.path == str(self._path):
                    self._remember(saved)
        except Failure as error:
            log.error("%s; reading the policy again", describe(error))

    @property
    def fault(self) -> str | None:
        """Why no policy is in force, so that no new container can be decided on."""
        problem = self._problems.get(DAEMON, "no policy")
        return problem.text if problem else None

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
        """The policy in force if it has been parsed already, or else None."""
        return None if self.fault else self._current

    @property
    def auditing(self) -> bool:
        """Whether the policy only audits. That is known even while it cannot be parsed."""
        return self._current.audit if self._current else bool(self._saved and self._saved.audit)

    def load(self, *, has_containers: bool) -> None:
        """Put the file in force, as a new daemon does.

        A bad file must not cost running containers their views, nor keep new ones from starting. So this
        raises Failure only if there is neither a container nor a saved policy to go on with.
        """
        try:
            self._adopt(*self._parse_file())
        except Failure as error:
            if not (self._saved or has_containers):
                raise
            if self._saved:
                self._keep_old(describe(error))

    def check_saved(self) -> None:
        """Raise Failure if the saved policy is one that this release refuses."""
        if self._saved:
            self._parse_saved()

    async def prepare(self) -> None:
        """Parse the saved policy, or else the file. Until there is a policy, `fault` says why not."""
        if self._current is not None:
            return
        if not self.fault:
            self._set_fault("no policy is in force: it is still being read", quietly=True)
        try:
            found = await trio.to_thread.run_sync(self._parse_saved_or_file, abandon_on_cancel=True)
        except (Failure, ImportError) as error:
            self._set_fault(self.fault and f"no policy is in force: {describe(error)}")
        else:
            if self.fault:  # otherwise a reload has finished first
                self._adopt(*found)

    def _set_fault(self, text: str | None, *, quietly: bool = False) -> None:
        self._problems.set(DAEMON, "no policy", fault(text), quietly=quietly)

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

    def _adopt(self, policy: "Policy", saved: SavedPolicy) -> None:
        self._current = policy
        self._set_fault(None, quietly=True)
        if saved != self._saved:
            self._save(saved)

    def _save(self, saved: SavedPolicy) -> None:
        try:
            if self._path:
                self._files.replace(POLICY_FILE, envelope.pack(saved, VERSION))
            else:
                self._files.remove(POLICY_FILE)
        except OSError as error:
            problem = f"the policy is in force, but a new worker would lack it: {describe(error)}"
            saved = replace(saved, problem=saved.problem or problem)
            log.error("%s", problem)
        self._remember(saved)

    def _remember(self, saved: SavedPolicy) -> None:
        self._saved, self.extra_gpus = saved, saved.extra_gpus
        self._problems.set(DAEMON, "policy", Problem(saved.problem) if saved.problem else None, quietly=True)

    # The methods below change nothing, so it does no harm to abandon a thread that is stuck in one.

    def _parse_file(self) -> tuple["Policy", SavedPolicy]:
        from vsysfs.policy.file.load import read_policy

        return self._parse(read_policy(self._path) if self._path else None, None)

    def _parse_saved(self) -> tuple["Policy", SavedPolicy]:
        if (saved := self._saved) is None:
            return self._parse_file()
        policy, again = self._parse(_decoded(saved.text), _decoded(saved.topology))
        return policy, replace(again, problem=saved.problem)

    def _parse_saved_or_file(self) -> tuple["Policy", SavedPolicy]:
        with suppress(Failure):  # another release may have saved it
            return self._parse_saved()
        found = self._parse_file()
        log.warning("the saved policy cannot be used, so %s was read again", self._path)
        return found

    def _parse(self, text: bytes | None, topology: bytes | None) -> tuple["Policy", SavedPolicy]:
        import vsysfs.policy.selection.decide  # noqa: F401 (or the first container would wait for it, and all readers)
        from vsysfs.policy.file.load import parse_policy
        from vsysfs.policy.file.model import Policy

        policy = Policy() if self._path is None or text is None else parse_policy(text, self._path, topology)
        topology = policy.topology.text if policy.topology else None
        saved = SavedPolicy(str(self._path), _encoded(text), policy.extra_gpus, _encoded(topology))
        return policy, replace(saved, audit=policy.audit)
