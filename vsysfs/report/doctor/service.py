"""Checks whether containers reach a healthy daemon. `root` is the folder that holds etc/ and var/."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vsysfs.base.control import WORKER_SOCKET
from vsysfs.base.errors import Failure, describe
from vsysfs.engines import cdi
from vsysfs.engines.files import Files
from vsysfs.engines.supported import ENGINES, module_of
from vsysfs.engines.wiring import Setup, missing_program
from vsysfs.policy.file.model import Policy
from vsysfs.policy.file.wording import counted
from vsysfs.report.doctor.finding import Finding
from vsysfs.report.status import daemon_status
from vsysfs.report.survey import Survey

_PROGRAM_FOLDERS = ("/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin")


class EngineState(NamedTuple):
    engine: str
    wired: bool
    problem: str | None


def engine_states(root: Path) -> Iterator[EngineState]:
    """Yield each engine under `root` that is installed or has our hook. For a user, only Podman counts."""
    setup = Setup(Files(root), rootless=os.geteuid() != 0)
    for name, engine in ENGINES.items():
        if engine.program is None or (setup.rootless and name != "podman"):
            continue
        try:
            hooks, gaps = module_of(name).find(setup)
        except (Failure, OSError, ValueError) as error:
            yield EngineState(name, False, describe(error))
            continue
        gone = [f"its hook runs {path}, which is missing" for path in map(missing_program, hooks) if path]
        programs = (setup.files.shown(f"{folder}/{engine.program}") for folder in _PROGRAM_FOLDERS)
        if hooks or any(map(os.path.lexists, programs)):
            yield EngineState(name, bool(hooks), next(iter(gone + gaps), None))


def check_service(root: Path, runtime_dir: str) -> Iterator[Finding]:
    engines = list(engine_states(root))
    for engine, wired, problem in engines:
        install = f"vsysfs install {engine}"
        if problem:
            yield Finding("error" if wired else "warning", "hook", f"{engine}: {problem}", install)
        elif wired:
            yield Finding("ok", "hook", f"{engine} runs the hook.")
        else:
            yield Finding("note", "hook", f"{engine} does not run the hook.", install)
    if not engines:
        message = "No container engine was found."
        yield Finding("note", "hook", message, "`vsysfs run` and `vsysfs mount` need none.")
    yield from _daemon(runtime_dir, needed=any(state.wired for state in engines))


def _daemon(runtime_dir: str, *, needed: bool) -> Iterator[Finding]:
    status = daemon_status(Path(runtime_dir), own=False)
    if not status["serving"]:
        error = status["problems"].pop(0)
        remedy = "Read the daemon's log if it should be running, or name its folder with --runtime-dir."
        was_started = os.path.exists(f"{runtime_dir}/{WORKER_SOCKET}")
        if needed or was_started:
            yield Finding("error", "daemon", error, remedy)
        else:
            message = f"No daemon was found in {runtime_dir}. Only containers need one."
            yield Finding("note", "daemon", message, "vsysfs serve, or name its folder with --runtime-dir")
    for problem in status["problems"]:
        yield Finding("error", "daemon", problem, "See the daemon's log; then restart what the line names.")
    if status["serving"] and not status["problems"]:
        yield Finding(
            "ok", "daemon", f"The daemon answers, and serves {counted(len(status['views']), 'view')}."
        )


def check_cdi(root: Path, survey: Survey, policy: Policy | None) -> Iterator[Finding]:
    for path in cdi.specs_on_disk(root):
        if why := cdi.why_stale(path, survey.host, survey.inventory, policy):
            remedy = f"vsysfs cdi POLICY --output {shlex.quote(str(path))}"
            yield Finding("error", "cdi", f"{path} is stale: {why}", remedy)
        else:
            yield Finding("ok", "cdi", f"{path} is current.")
