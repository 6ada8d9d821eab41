"""What the modules that wire an engine up are given, and what each of them provides."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from vsysfs.attach.hook_entry import UDEV_VARIABLE, hook_entry
from vsysfs.attach.runtime_dir import SYSTEM
from vsysfs.engines.files import Change, Files
from vsysfs.policy.model import Policy

STAGES = ("createRuntime", "poststop")
UDEV_SETTING = "=".join(UDEV_VARIABLE)
HEADER = "# Written by `vsysfs install`, which replaces it each time.\n"


@dataclass(frozen=True)
class Home:
    """A rootless user's folders."""

    config: str
    state: str

    @classmethod
    def of(cls, environ: Mapping[str, str]) -> "Home":
        home = environ.get("HOME") or Path.home()
        return cls(
            environ.get("XDG_CONFIG_HOME") or os.path.join(home, ".config"),
            environ.get("XDG_STATE_HOME") or os.path.join(home, ".local/state"),
        )


@dataclass
class Site:
    files: Files
    home: Home | None = None  # None: for the whole machine
    runtime_dir: str = SYSTEM
    on_error: str = "fail"
    policy_path: str | None = None
    policy: Policy = field(default_factory=Policy)
    #: What the last install of this engine did.
    earlier: list[Change] = field(default_factory=list)
    #: What the user must still do, and what they should know.
    steps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def config(self) -> str:
        return self.home.config if self.home else "/etc"

    def hook(self, stage: str) -> dict[str, Any]:
        return hook_entry(stage, self.runtime_dir, "--on-error", self.on_error)


@dataclass(frozen=True)
class Found:
    """How an engine is wired: our entries that it runs, and what gets round them."""

    hooks: list[dict[str, Any]]
    gaps: list[str] = field(default_factory=list)


class Part(Protocol):
    def wire(self, site: Site) -> None:
        """Adds vsysfs to files that are free of it."""

    def unwire(self, site: Site) -> None:
        """Takes vsysfs out of files that may have been edited since. Those that were not are restored."""
