"""What `verify` found."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from vsysfs.policy.file.wording import counted, listed


@dataclass(frozen=True)
class Check:
    """One program in one view."""

    view: str
    program: str
    result: Literal["same", "differs", "skipped"]
    detail: str  # what was compared, the first difference, or why it was skipped


@dataclass(frozen=True)
class Report:
    views: dict[str, list[str]]  # the names of each view's devices
    checks: Sequence[Check]
    #: The GPUs and adapters whose kind no program has opened through its driver, so nothing is proved for
    #: them.
    unproved: Sequence[str]
    host: Literal["live", "replayed", "view"]  # the last if `verify` itself ran in a view

    @property
    def passed(self) -> bool:
        results = {check.result for check in self.checks} - {"skipped"}
        return results == {"same"} and not (self.unproved and self.host != "replayed")

    @property
    def never_compared(self) -> list[str]:
        """The programs that were skipped in every view."""
        compared = {check.program for check in self.checks if check.result != "skipped"}
        return [name for name in self._programs("skipped") if name not in compared]

    @property
    def summary(self) -> str:
        """Say in one line what was proved, and what was not."""
        differing = self._programs("differs")
        same = [name for name in self._programs("same") if name not in differing]
        doubts = [f"{listed(self.never_compared)} (skipped)"] if self.never_compared else []
        if self.host == "replayed":
            doubts.append("anything about real devices, as the host is replayed")
        elif self.unproved:
            doubts.append(
                f"that jobs can use {listed(self.unproved, 4)}, as no vendor's program could be compared"
            )
        if not any(self.views.values()):
            doubts.append("anything about GPUs or adapters, as no view has one")
        if self.host == "view":
            doubts.append("anything about the whole host, as this ran inside a view")
        views = counted(len(self.views), "view")
        sentences = [
            f"DIFFERS: {listed(differing)}." if differing else "",
            f"Proved the same in {views} as without: {listed(same)}." if same else "Nothing was proved.",
            f"Not proved: {'; '.join([*doubts, 'traffic between nodes'])}.",
        ]
        return " ".join(filter(None, sentences))

    def _programs(self, result: str) -> list[str]:
        return list(dict.fromkeys(check.program for check in self.checks if check.result == result))

    def as_data(self) -> dict[str, Any]:
        """Return the keys of `--json`."""
        views = [{"name": name, "devices": devices} for name, devices in self.views.items()]
        checks = [asdict(check) for check in self.checks]
        facts = {"passed": self.passed, "summary": self.summary, "unproved": list(self.unproved)}
        return facts | {"views": views, "checks": checks}
