"""Wires Slurm: builds the SPANK plugin, and names it in plugstack.conf."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from vsysfs.base.errors import BadInput, Failure
from vsysfs.base.slurm_config import (
    CONFIG_FOLDERS,
    CONFIGLESS,
    config_candidates,
    config_lines,
    plugstack_path,
)
from vsysfs.engines.files import Files
from vsysfs.engines.policy_notes import no_view_for_steps
from vsysfs.engines.wiring import HEADER, Hook, Setup

PLUGIN = "/usr/local/lib/vsysfs/spank_vsysfs.so"
#: Our file that names the plugin. The site's plugstack.conf includes it by a glob, because Slurm before
#: 25.11.1 prints errors for an `optional` plugin that a machine lacks, but nothing for a glob with no match.
OWN_STACK = "/usr/local/lib/vsysfs/plugstack.conf"
INCLUDE = "include /usr/local/lib/vsysfs/*.conf"
SOURCE = Path(__file__).with_name("slurm_plugin.c")
#: Starts the daemon before slurmd. It is a drop-in, because a change to the unit itself would make every
#: upgrade ask for a restart of the daemon.
ORDER = "/etc/systemd/system/vsysfs.service.d/slurm.conf"
#: The compiled plugin, where packaging/bundle.py puts it.
PREBUILT = SOURCE.with_suffix(".bin")

_STAMP = re.compile(rb"(?<=stamped for Slurm )\d\d\.\d\d")
_RELEASE = re.compile(rb"(?<![\d.])(\d\d\.(?:02|05|08|11))\.\d")
_OLDEST = "21.08"
_OUR_LINE = re.compile(rf"^[ \t]*\w+[ \t]+{re.escape(PLUGIN)}(?!\S).*\n?", re.MULTILINE)
_OUR_INCLUDE = re.compile(rf"^[ \t]*{re.escape(INCLUDE)}(?!\S).*\n?", re.MULTILINE)
_PROGRAM_FOLDERS = ("/usr/sbin", "/usr/local/sbin", "/usr/bin")


def wire(setup: Setup) -> None:
    files = setup.files
    if re.search(r"[\s#]", setup.runtime_dir):
        raise BadInput(f"{setup.runtime_dir!r}: plugstack.conf cannot name a folder with a space or a #")
    release = installed_release(files)
    if release < _OLDEST:
        raise Failure(f"this is Slurm {release}, and the plugin needs {_OLDEST} or later")
    plugstack = _plugstack(files)
    files.write_binary(PLUGIN, _STAMP.sub(release.encode(), _plugin(setup)))
    files.write(ORDER, f"{HEADER}[Unit]\nBefore=slurmd.service\n")
    # `optional`, so that a plugin that cannot load never stops srun itself.
    line = f"optional {PLUGIN} runtime-dir={setup.runtime_dir} on-error={setup.on_error}"
    files.write(OWN_STACK, f"{HEADER}{line} # from {sys.executable}\n")
    text = files.read(plugstack) or ""
    if not plugstack.startswith(f"{CONFIGLESS}/"):
        files.write(plugstack, f"{INCLUDE}\n{text}")  # first, as pyxis takes the tasks into its container
    elif not _OUR_INCLUDE.search(text):
        place = "in place of the plugin's line" if _OUR_LINE.search(text) else "first"
        setup.steps += [
            f"put this {place} in the controller's plugstack.conf: {INCLUDE}",
            "scontrol reconfigure",
        ]
    setup.notes += no_view_for_steps(setup.policy)
    setup.notes.append(f"The plugin is for Slurm {release}. After an upgrade of Slurm, run this again.")


def unwire(setup: Setup) -> None:
    files = setup.files
    ours = (PLUGIN, OWN_STACK, ORDER)
    for path in ours:
        files.write(path, None)
    for path in {change.path for change in setup.earlier}.difference(ours) or _plugstacks(files):
        text = files.read(path) or ""
        rest = _OUR_INCLUDE.sub("", _OUR_LINE.sub("", text))
        if rest != text and not path.startswith(f"{CONFIGLESS}/"):
            files.write(path, rest)


def find(setup: Setup) -> tuple[list[Hook], list[str]]:
    files = setup.files
    lines = [line for path in _plugstacks(files) for line in _lines(files, path)]
    ours = [position for position, line in enumerate(lines) if _OUR_LINE.match(line)]
    if not ours:
        return [], [] if files.read(PLUGIN) is None else ["plugstack.conf does not name the plugin"]
    gaps = []
    if files.read(PLUGIN) is not None:
        stamp, release = _STAMP.search(files.locate(PLUGIN).read_bytes()), installed_release(files)
        if (stamped := stamp[0].decode() if stamp else "no release") != release:
            gaps.append(f"steps get no view, because the plugin is for {stamped} and Slurm is {release}")
    if any("pyxis" in line for line in lines[: ours[0]]):
        gaps.append("containers get no view, because plugstack.conf names pyxis before vsysfs")
    return [{"path": files.shown(PLUGIN)}], gaps


def _plugin(setup: Setup) -> bytes:
    """Return the plugin's binary: the package's, a newly compiled one, or else the installed one.

    Any build suits any release of Slurm, once `wire` has written that release's number into it.
    """
    if PREBUILT.exists():
        return PREBUILT.read_bytes()
    if compiler := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None):
        return compiled_plugin(compiler)
    there = setup.files.locate(PLUGIN)
    if there.is_file() and _STAMP.search(plugin := there.read_bytes()):
        setup.notes.append("PATH has no C compiler, so the installed plugin was only marked for this Slurm.")
        return plugin
    raise Failure(
        "Slurm's plugin needs a C compiler, and PATH has no cc, gcc or clang; install one, or copy "
        f"{PLUGIN} from a similar machine that has one, and run this again"
    )


def compiled_plugin(compiler: str) -> bytes:
    """Compile the plugin, which needs the C library's headers and none of Slurm's."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "plugin.so")
        command = [compiler, "-shared", "-fPIC", "-O2", "-s", "-o", output, SOURCE, "-ldl"]
        result = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
        if result.returncode:
            reason = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr)
            raise Failure(f"{compiler} cannot build Slurm's plugin: {' '.join(reason.split())}")
        return output.read_bytes()


def installed_release(files: Files) -> str:
    """Return Slurm's release, such as "24.05".

    It searches slurmd's binary and does not run it, because one under --root may not run on this machine.
    """
    folders = [*filter(None, os.environ.get("PATH", "").split(":")), *_PROGRAM_FOLDERS]
    for program in (files.locate(f"{folder}/slurmd") for folder in folders):
        if program.is_file():
            if found := _RELEASE.search(program.read_bytes()):
                return found[1].decode()
            raise Failure(
                f"{program} does not say which release of Slurm it is; put the real slurmd first in PATH"
            )
    raise Failure(f"no slurmd is in PATH or in {files.shown(_PROGRAM_FOLDERS[0])}; install Slurm first")


def _plugstack(files: Files) -> str:
    for path in _plugstacks(files):
        return path
    raise Failure(f"no slurm.conf is in {files.shown(CONFIG_FOLDERS[0])}; name it in the variable SLURM_CONF")


def _plugstacks(files: Files) -> list[str]:
    """Return the path of plugstack.conf, or nothing if there is no slurm.conf."""
    for config in config_candidates(os.environ.get("SLURM_CONF", "")):
        if files.read(config) is not None:
            return [plugstack_path(config, _lines(files, config))]
    return []


def _lines(files: Files, path: str) -> list[str]:
    return config_lines(path, files.read, files.matching)
