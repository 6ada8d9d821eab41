"""Wires Docker. It has no setting for hooks, so its runtimes are started through a script that adds ours."""

import json
import os
import shlex
import sys
from urllib.parse import quote

from vsysfs.base.errors import BadInput
from vsysfs.engines import wrapper
from vsysfs.engines.formats import ConfigFile, read_json, write_json
from vsysfs.engines.wiring import HEADER, MISSING_WARNING, STAGE, UDEV_SETTING, Hook, Setup

CONFIG = "/etc/docker/daemon.json"
FOLDER = "/usr/local/libexec/vsysfs"
NAME = "vsysfs"
_BUILT_IN = ("runc", "io.containerd.runc.v2")
# The runtimes that get our hook. Others, such as gVisor and Kata, have a /sys of their own.
_LIKE_RUNC = ("runc", "crun", "youki", "nvidia-container-runtime", "amd-container-runtime")


def wire(setup: Setup) -> None:
    config = read_json(setup.files, CONFIG)
    runtimes = config.make(dict, "runtimes")
    default = config.get(str, "default-runtime") or "runc"
    if NAME in runtimes:
        raise BadInput(f"{config.name}: another runtime is already named {NAME}")
    runtimes[NAME] = {"path": "runc"}
    if default in _BUILT_IN:
        default = config.data["default-runtime"] = NAME
    others = [name for name in runtimes if not _is_like_runc(_program(config, name))]
    if default in others or default not in runtimes:
        raise BadInput(f"{config.name}: the default runtime, {default}, is not of runc's kind")
    for name in [name for name in runtimes if name not in others]:
        setup.files.write(_script_path(name), _script_text(setup, runtimes[name]["path"]), 0o755)
        runtimes[name]["path"] = _script_path(name)
    write_json(setup.files, CONFIG, config.data)
    if others:
        setup.notes.append(f"Left alone, as they are not of runc's kind: {', '.join(others)}.")
    setup.notes.append("A container that names `--runtime runc`, or was created with it, gets no view.")


def unwire(setup: Setup) -> None:
    config = read_json(setup.files, CONFIG)
    runtimes = config.get(dict, "runtimes") or {}
    for name in [name for name in runtimes if _is_our_script(_program(config, name))]:
        if name == NAME:
            del runtimes[name]
            config.drop_empty("runtimes")
        else:
            runtimes[name]["path"] = _real_runtime(setup, runtimes[name]["path"])
    spared = setup.files.read(_script_path(NAME)) is not None and not setup.earlier
    ours = [NAME, "runc"] if spared else [NAME]  # see `spare_containers`
    if config.data.get("default-runtime") in ours and NAME not in runtimes:
        del config.data["default-runtime"]
    if setup.files.read(CONFIG) is not None:
        write_json(setup.files, CONFIG, config.data)
    for path in setup.files.matching(_script_path("") + "*"):
        setup.files.write(path, None)


def spare_containers(setup: Setup) -> None:
    """After `unwire`, put back our scripts and runtime, without the hook, for containers that still exist.

    Docker stops and removes a container through the script that started it, and restarts it by its runtime's
    name. So those must stay as long as the container does.
    """
    files = setup.files
    config = read_json(files, CONFIG)
    containers = files.locate(config.get(str, "data-root") or "/var/lib/docker").glob("containers/*")
    dependents = [
        folder.name[:12]
        for folder in containers
        for settings in folder.glob("hostconfig.json")
        if f'"Runtime":"{NAME}"'.encode() in settings.read_bytes()
    ]
    if not dependents and not files.locate(config.get(str, "pidfile") or "/var/run/docker.pid").exists():
        return
    scripts = {c.path: c.before for c in files.changes() if _is_our_script(c.path) and c.before}
    if not scripts:
        return
    for path, script in scripts.items():
        files.write(path, f"#!/bin/sh\n{script.splitlines()[-1]}\n", 0o755)
    # On a reload Docker keeps the value of a key that is gone, and would find no runtime of that name.
    config.data.setdefault("default-runtime", "runc")
    if dependents:
        config.make(dict, "runtimes")[NAME] = {"path": _script_path(NAME)}
        setup.notes.append(f"The runtime {NAME} stays, as plain runc, for: {', '.join(sorted(dependents))}.")
    write_json(files, CONFIG, config.data)
    setup.steps.append(
        f"once the existing containers are removed and Docker is stopped: vsysfs uninstall docker "
        f"(until then the scripts in {FOLDER} only start the real runtime)"
    )


def find(setup: Setup) -> tuple[list[Hook], list[str]]:
    config = read_json(setup.files, CONFIG)
    hooks, gaps = [], []
    for name in config.get(dict, "runtimes") or ():
        program = _program(config, name)
        script = setup.files.read(program) if _is_our_script(program) else ""
        if script is None:
            gaps.append(f"its runtime {name} names {program}, which is missing")
        elif edits := [word for word in shlex.split(script, comments=True) if word.startswith("{")]:
            hooks.append(json.loads(edits[0])["hooks"][STAGE])
        elif _is_like_runc(program):
            gaps.append(f"its runtime {name} has no vsysfs hook")
    if (default := config.get(str, "default-runtime") or "runc") in _BUILT_IN:
        gaps.append(f"its default runtime, {default}, has no vsysfs hook")
    return hooks, [gap for gap in gaps if hooks or gap.endswith("missing")]


def _program(config: ConfigFile, name: str) -> str:
    return config.get(str, "runtimes", name, "path") or ""


def _script_path(name: str) -> str:
    return f"{FOLDER}/docker-{quote(name, safe='')}"


def _is_our_script(program: str) -> bool:
    return program.startswith(_script_path(""))


def _is_like_runc(program: str) -> bool:
    return os.path.basename(program).startswith(_LIKE_RUNC)


def _script_text(setup: Setup, runtime: str) -> str:
    """Return a script that adds our hook to a new container's config, and starts `runtime`.

    For other commands, such as `kill` and `delete`, it starts the runtime directly and needs no Python.
    """
    edits = json.dumps({"hooks": {STAGE: setup.hook(STAGE)}, "env": [UDEV_SETTING]})
    wrapped = shlex.join([sys.executable, "-I", "-S", wrapper.__file__, edits, runtime])
    start = f'exec {wrapped} "$@"'
    if setup.on_error == "skip":
        installed = f"[ -x {shlex.quote(sys.executable)} ] && [ -f {shlex.quote(wrapper.__file__)} ]"
        start = f"{installed} && {start}\n    {MISSING_WARNING} 2>/dev/null"  # its stderr is the container's
    return (
        f"#!/bin/sh\n{HEADER}"
        'case " $* " in *" create "* | *" run "* | *" restore "*)\n'
        f"    {start}\n"
        "esac\n"
        f'exec {shlex.quote(runtime)} "$@"\n'
    )


def _real_runtime(setup: Setup, path: str) -> str:
    """Return the runtime that one of our scripts starts, which its last line names."""
    script = setup.files.read(path)
    if not script:
        raise BadInput(f"{setup.files.shown(CONFIG)}: {path} is missing; name the real runtime there")
    return shlex.split(script.splitlines()[-1])[1]
