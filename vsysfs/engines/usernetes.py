"""Wires Usernetes, with a Compose override that runs vsysfs in the node. Paths start at its checkout.

Each pod mounts a sysfs of its own, which the kernel allows only if the node's was covered from the node's own
user namespace. The node keeps /etc, /opt and /var in volumes that outlive it, so ours is all in /usr/local.
"""

import importlib.metadata
import io
import os
import shlex
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

import vsysfs
from vsysfs.base.errors import BadInput, describe
from vsysfs.base.runtime_dir import SYSTEM
from vsysfs.engines.formats import ConfigFile, text_of
from vsysfs.engines.service import UNIT, command_line, serve_command, unit_text
from vsysfs.engines.wiring import HEADER, Setup
from vsysfs.policy.file.model import Policy
from vsysfs.policy.selection.sources import SOURCES

FOLDER = "/vsysfs.d"
RECORD = f"{FOLDER}/installed.json"
VENV = "/usr/local/lib/vsysfs/venv"
SOURCE = "/usr/local/lib/vsysfs/source"
UNITS = "/usr/local/lib/systemd/system"
_NODE = ("services", "node")
_DOCKERFILE = "/Dockerfile"
_BEGIN, _END = "\n# Added by `vsysfs install usernetes`, from here ...\n", "# ... to here.\n"
_UNIT_FILE, _DROP_IN = f"{FOLDER}/units/{UNIT}", f"{FOLDER}/units/containerd.service.d/vsysfs.conf"
_BUILD_TOOLS = "gcc libc6-dev libfuse3-dev pkg-config python3-dev"
# Compose reads only the first of these that exists.
_OVERRIDES = [f"/{name}.override.{end}" for name in ("compose", "docker-compose") for end in ("yml", "yaml")]


def wire(setup: Setup) -> None:
    files = setup.files
    dockerfile = text_of(files, _DOCKERFILE)
    if not dockerfile or _read_yaml(setup, "/docker-compose.yaml").get(dict, *_NODE) is None:
        raise BadInput(f"{files.root}: not a checkout of Usernetes; run this in one, or name it with --root")
    variables = _limit_variables(setup.policy)
    if not setup.policy.limit:
        setup.notes.append("With no `limit` in a --policy, the node itself sees all of the host's devices.")

    # Not in a file of our own: podman-compose 1.0 cannot merge an override's `build` with theirs.
    files.write(_DOCKERFILE, dockerfile.removesuffix("\n") + "\n" + _BEGIN + _image_step() + _END)
    files.write(_UNIT_FILE, _daemon_unit(setup, variables))
    files.write(_DROP_IN, _containerd_drop_in(setup))

    path = _override_path(setup)
    override = _read_yaml(setup, path)
    node = override.make(dict, *_NODE)
    if "build" in node:
        raise BadInput(f"{override.name}: it builds a node of its own; put those steps in Dockerfile")
    override.make(list, *_NODE, "volumes").extend(_volumes(setup))
    # With no value, Compose passes on the variable of whoever runs `make up`: the job.
    for name in variables:
        if not isinstance(node.get("environment"), list):
            override.make(dict, *_NODE, "environment").setdefault(name, None)
        elif not any(str(entry).partition("=")[0] == name for entry in node["environment"]):
            node["environment"].append(name)
    _write_yaml(setup, path, override)


def unwire(setup: Setup) -> None:
    files = setup.files
    files.write(_UNIT_FILE, None)
    files.write(_DROP_IN, None)
    above, begin, rest = text_of(files, _DOCKERFILE).partition(_BEGIN)
    if begin:
        if _END not in rest:
            raise BadInput(f"{files.shown(_DOCKERFILE)}: vsysfs's step has lost its last line; remove it")
        files.write(_DOCKERFILE, above + rest.partition(_END)[2])

    path = _override_path(setup)
    override = _read_yaml(setup, path)
    volumes = override.get(list, *_NODE, "volumes") or []
    if not (ours := [volume for volume in volumes if isinstance(volume, dict) and "x-vsysfs" in volume]):
        return
    for volume in ours:
        volumes.remove(volume)
    environment = override.make(dict, *_NODE).get("environment") or []
    for change in setup.earlier:
        for name in list(environment) if change.path == path else ():
            if str(name) in (change.after or "") and str(name) not in (change.before or ""):
                del environment[environment.index(name) if isinstance(environment, list) else name]
    for key in ("volumes", "environment"):
        override.drop_empty(*_NODE, key)
    _write_yaml(setup, path, override)


def _limit_variables(policy: Policy) -> list[str]:
    """Return the variables that `limit` reads. Raises BadInput for a source that no variable can carry."""
    sources = policy.limit.sources if policy.limit else {}
    if unusable := [source for key, source in sources.items() if not SOURCES[key][source].variables]:
        raise BadInput(
            f"{policy.where('limit')}: `from: {min(unusable)}` cannot tell the job's devices from inside "
            "a node; use slurm or flux, or name the devices"
        )
    return [name for key, source in sources.items() for name in SOURCES[key][source].variables]


def _image_step() -> str:
    """Return the step that installs what vsysfs needs. The package is a volume, so it is the host's."""
    needs = [need for need in importlib.metadata.requires("vsysfs") or () if "extra ==" not in need]
    steps = [
        "apt-get update",
        f"apt-get install -y --no-install-recommends fuse3 libudev1 python3-venv {_BUILD_TOOLS}",
        f"python3 -m venv {VENV}",
        f"{VENV}/bin/pip install --no-cache-dir {shlex.join(needs)}",
        f'echo {SOURCE} >"$(echo {VENV}/lib/python3*/site-packages)/vsysfs.pth"',
        f"printf '#!/bin/sh\\nexec {VENV}/bin/python -P -m vsysfs \"$@\"\\n' >/usr/local/bin/vsysfs",
        "chmod 755 /usr/local/bin/vsysfs",
        f"apt-get purge -y --auto-remove {_BUILD_TOOLS}",
    ]
    return "RUN " + " \\\n  && ".join(steps) + "\n"


def _daemon_unit(setup: Setup, variables: list[str]) -> str:
    command = [*serve_command(f"{VENV}/bin/python", SYSTEM, setup.policy_path, setup.metrics), "--node"]
    return unit_text(command, *(f"PassEnvironment={name}" for name in variables))


def _containerd_drop_in(setup: Setup) -> str:
    wire = [f"{VENV}/bin/python", "-P", "-m", "vsysfs.engines.node", setup.on_error]
    start = command_line([*wire, *([setup.policy_path] if setup.policy_path else [])])
    return f"{HEADER}[Unit]\nWants={UNIT}\nAfter={UNIT}\n\n[Service]\nExecStartPre={start}\n"


def _volumes(setup: Setup) -> list[dict[str, Any]]:
    binds = {f".{FOLDER}/units": UNITS, os.path.dirname(vsysfs.__file__): f"{SOURCE}/vsysfs"}
    # Under their own paths, so that messages name files that the user knows.
    for path in (setup.policy_path, setup.policy.topology and os.path.abspath(setup.policy.topology.path)):
        if path:
            binds[path.replace("$", "$$")] = path.replace("$", "$$")
    return [
        {"type": "bind", "source": source, "target": target, "read_only": True, "x-vsysfs": True}
        for source, target in binds.items()
    ]


def _override_path(setup: Setup) -> str:
    return next((path for path in _OVERRIDES if setup.files.read(path) is not None), _OVERRIDES[-1])


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


def _read_yaml(setup: Setup, path: str) -> ConfigFile:
    name = setup.files.shown(path)
    try:
        data = _yaml().load(text_of(setup.files, path))
    except (YAMLError, RecursionError) as error:
        raise BadInput(f"{name}: not valid YAML: {' '.join(describe(error).split())}") from None
    return ConfigFile(name, {} if data is None else data)


def _write_yaml(setup: Setup, path: str, document: ConfigFile) -> None:
    text = io.StringIO()
    old = text_of(setup.files, path)
    if _yaml().load(old) is None and old.strip():  # only comments, which have no node to hang on
        print(old.rstrip(), file=text)
    _yaml().dump(document.data, text)
    setup.files.write(path, text.getvalue())
