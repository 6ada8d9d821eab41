"""Which engines a machine has, and whether they run our hook."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vsysfs.attach.errors import Failure, describe
from vsysfs.engines.containerd import Containerd
from vsysfs.engines.docker import Docker
from vsysfs.engines.files import Files
from vsysfs.engines.hooks_dir import Crio, Podman
from vsysfs.engines.site import Home, Site

_PROGRAM_FOLDERS = ("/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin")


@dataclass(frozen=True)
class Wiring:
    engine: str
    present: bool
    wired: bool
    problem: str | None = None


def survey(root: Path = Path("/")) -> list[Wiring]:
    """For root, the machine's engines; for anyone else, their own rootless Podman."""
    site = Site(Files(root), Home.of(os.environ) if os.geteuid() else None)
    found = [_look(site, "podman", "podman", Podman())]
    if not site.home:
        found += [
            _look(site, "crio", "crio", Crio()),
            _look(site, "containerd", "containerd", Containerd()),
            _look(site, "docker", "dockerd", Docker()),
        ]
    return found


def missing_program(hook: dict[str, Any]) -> str | None:
    """The interpreter or script of a hook entry of ours that is no longer there."""
    args = [str(word) for word in hook.get("args") or ()]
    needed = [str(hook.get("path"))]
    if "-S" in args[2:-1]:
        needed += [args[args.index("-S") - 2], args[args.index("-S") + 1]]
    return next((path for path in needed if not os.path.exists(path)), None)


def _look(site: Site, engine: str, program: str, part: Podman | Crio | Containerd | Docker) -> Wiring:
    present = any(os.path.lexists(site.files.shown(f"{folder}/{program}")) for folder in _PROGRAM_FOLDERS)
    try:
        found = part.find(site)
    except (Failure, OSError, ValueError) as error:
        return Wiring(engine, True, False, describe(error))
    gone = [f"its hook runs {path}, which is missing" for path in map(missing_program, found.hooks) if path]
    wired = bool(found.hooks)
    return Wiring(engine, present or wired, wired, next(iter(gone + found.gaps), None))
