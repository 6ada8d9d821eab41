"""Wires Usernetes, with a Compose override that runs vsysfs in the node. Paths start at its checkout.

The daemon must run inside the node. Each pod mounts a sysfs of its own, and the kernel allows that only if
the covers on the node's sysfs were mounted from the node's own user namespace. Our files all go in
/usr/local, because the node keeps /etc, /opt and /var in volumes that outlive it.

Some sites run a DRA driver as a second service, which shares kubelet's folder with the node. That driver must
offer only what the node has, so it runs under a daemon of its own, with the same limit.
"""

import os
import posixpath
import shlex
from typing import Any

import vsysfs
from vsysfs.base.errors import BadInput
from vsysfs.base.runtime_dir import SYSTEM
from vsysfs.engines.compose_file import literal, override_path, read_compose, volume_targets, write_compose
from vsysfs.engines.formats import ConfigFile, text_of
from vsysfs.engines.service import UNIT, command_line, serve_command, unit_text
from vsysfs.engines.usernetes_image import PYTHON, SOURCE, add_step, has_step, list_instruction, remove_step
from vsysfs.engines.wiring import HEADER, Setup
from vsysfs.policy.file.model import Policy
from vsysfs.policy.selection.limit_job import limit_variables
from vsysfs.policy.selection.sources import SOURCES

FOLDER = "/vsysfs.d"
RECORD = f"{FOLDER}/installed.json"
UNITS = "/usr/local/lib/systemd/system"
_NODE = "node"
_DOCKERFILE = "/Dockerfile"
_UNIT_FILE, _DROP_IN = f"{FOLDER}/units/{UNIT}", f"{FOLDER}/units/containerd.service.d/vsysfs.conf"
#: A tmpfs for a driver's daemon. Its /run may be the node's, where another daemon keeps its files.
_DRIVERS_STATE = "/usr/local/lib/vsysfs/run"
_OLD_IMAGE = "vsysfs: the image of this node was built before vsysfs was installed; build it again"


def wire(setup: Setup) -> None:
    files = setup.files
    compose = read_compose(files, "/docker-compose.yaml")
    if not text_of(files, _DOCKERFILE) or compose.get(dict, "services", _NODE) is None:
        raise BadInput(f"{files.root}: not a checkout of Usernetes; run this in one, or name it with --root")
    _check_sources(setup.policy)
    path = override_path(files)
    override = read_compose(files, path)
    if "build" in override.make(dict, "services", _NODE):
        raise BadInput(f"{override.name}: it builds a node of its own; put those steps in Dockerfile")

    variables = limit_variables(setup.policy)
    files.write(_UNIT_FILE, _daemon_unit(setup, variables))
    files.write(_DROP_IN, _containerd_drop_in(setup))
    _wire_image(setup, compose, _NODE, _DOCKERFILE)
    _wire_service(setup, override, _NODE, _bind(f".{FOLDER}/units", UNITS))
    if setup.policy.limit:
        for name in _drivers(compose):
            _wire_driver(setup, compose, override, name)
    else:
        setup.notes.append("With no `limit` in a --policy, the node itself sees all of the host's devices.")
    write_compose(files, path, override)

    if variables and files.matching("/service/*.service"):
        setup.notes.append(
            "The units in service/ do not get a job's variables. Before one starts, run this in the job, "
            f"on the same host: systemctl --user import-environment {' '.join(variables)}"
        )


def unwire(setup: Setup) -> None:
    files = setup.files
    files.write(_UNIT_FILE, None)
    files.write(_DROP_IN, None)
    for dockerfile in {_DOCKERFILE, *(change.path for change in setup.earlier)}:
        remove_step(files, dockerfile)

    path = override_path(files)
    override = read_compose(files, path)
    wired = [name for name in override.get(dict, "services") or () if _our_volumes(override, name)]
    for name in wired:
        _unwire_service(setup, override, name)
    if wired:
        write_compose(files, path, override)


def _check_sources(policy: Policy) -> None:
    """Raise BadInput if `limit` has a source that no variable can carry into the node."""
    sources = policy.limit.sources if policy.limit else {}
    if unusable := [source for key, source in sources.items() if not SOURCES[key][source].variables]:
        raise BadInput(
            f"{policy.where('limit')}: `from: {min(unusable)}` cannot tell the job's devices from inside "
            "a node; use slurm or flux, or name the devices"
        )


def _wire_image(setup: Setup, compose: ConfigFile, name: str, dockerfile: str) -> None:
    """Add our step to a service's Dockerfile, and tell the user to build it if `make up` will not."""
    add_step(setup.files, dockerfile)
    service = compose.get(dict, "services", name) or {}
    if "build" not in service and any(change.path == dockerfile for change in setup.files.changes()):
        build = ["podman", "build", "-f", dockerfile.lstrip("/"), "-t", str(service.get("image")), "."]
        setup.steps.append(f"{shlex.join(build)}  # or as your site builds it: `make up` does not")


def _wire_service(setup: Setup, override: ConfigFile, name: str, volume: dict[str, Any]) -> None:
    """Give a service `volume`, the package, the policy and the job's variables."""
    volumes = [volume, _bind(os.path.dirname(vsysfs.__file__), f"{SOURCE}/vsysfs")]
    # These keep their paths inside the service, so that messages name files that the user knows.
    for path in (setup.policy_path, setup.policy.topology and os.path.abspath(setup.policy.topology.path)):
        if path:
            volumes.append(_bind(path, path))
    override.make(list, "services", name, "volumes").extend(volumes)

    # With no value, Compose passes on the variable of whoever runs `make up`: the job.
    service = override.make(dict, "services", name)
    for variable in limit_variables(setup.policy):
        if not isinstance(service.get("environment"), list):
            override.make(dict, "services", name, "environment").setdefault(variable, None)
        elif not any(str(entry).partition("=")[0] == variable for entry in service["environment"]):
            service["environment"].append(variable)


def _unwire_service(setup: Setup, override: ConfigFile, name: str) -> None:
    service = override.make(dict, "services", name)
    for volume in _our_volumes(override, name):
        service["volumes"].remove(volume)
    if PYTHON in (service.get("entrypoint") or ()):
        del service["entrypoint"]
    if service.pop("x-vsysfs-command", None):
        service.pop("command", None)
    environment = service.get("environment") or []
    for change in setup.earlier:
        for entry in list(environment) if change.path == override_path(setup.files) else ():
            if str(entry) in (change.after or "") and str(entry) not in (change.before or ""):
                del environment[environment.index(entry) if isinstance(environment, list) else entry]
    for key in ("volumes", "environment"):
        override.drop_empty("services", name, key)


def _our_volumes(override: ConfigFile, name: str) -> list[dict[str, Any]]:
    volumes = override.get(list, "services", name, "volumes") or []
    return [volume for volume in volumes if isinstance(volume, dict) and "x-vsysfs" in volume]


def _bind(source: str, target: str) -> dict[str, Any]:
    paths = {"source": literal(source), "target": literal(target)}
    return {"type": "bind", **paths, "read_only": True, "x-vsysfs": True}


def _drivers(compose: ConfigFile) -> list[str]:
    """Return the other services that have the node's /var, and so can offer devices to its kubelet."""
    shared = {pair for pair in volume_targets(compose, _NODE) if pair[1] == "/var"}
    others = [name for name in compose.get(dict, "services") or () if name != _NODE]
    return [name for name in others if shared & volume_targets(compose, name)]


def _wire_driver(setup: Setup, compose: ConfigFile, override: ConfigFile, name: str) -> None:
    """Start a service's program under `serve --node`, or tell the user why that cannot be done."""
    files, service = setup.files, compose.get(dict, "services", name) or {}
    own = override.get(dict, "services", name) or {}
    dockerfile = _dockerfile_of(service)
    images_entrypoint = list_instruction(files, dockerfile, "ENTRYPOINT") or ()
    entrypoint = service.get("entrypoint") or list(map(literal, images_entrypoint))
    if "entrypoint" in own:
        obstacle = f"{override.name} gives it an entrypoint"
    elif not service.get("privileged"):
        obstacle = "it is not privileged"
    elif not text_of(files, dockerfile) or not entrypoint:
        obstacle = f"there is no {files.shown(dockerfile)} with an ENTRYPOINT in list form"
    else:
        if not has_step(files, dockerfile):  # another service may share it
            _wire_image(setup, compose, name, dockerfile)
        _wire_service(setup, override, name, {"type": "tmpfs", "target": _DRIVERS_STATE, "x-vsysfs": True})
        serve = serve_command(PYTHON, f"{_DRIVERS_STATE}/vsysfs", setup.policy_path, None)
        program = shlex.split(entrypoint) if isinstance(entrypoint, str) else entrypoint
        ours = override.make(dict, "services", name)
        ours["entrypoint"] = [*map(literal, serve), "--node", "--", *program]
        # Compose drops the image's CMD from a service that has an entrypoint.
        uses_cmd = not ({"entrypoint", "command"} & service.keys() or "command" in ours)
        if uses_cmd and (command := list_instruction(files, dockerfile, "CMD")):
            ours.update({"command": list(map(literal, command)), "x-vsysfs-command": True})
        return
    setup.notes.append(
        f"The service {name} still sees all of the host's devices, because {obstacle}. If it offers devices "
        "to pods, give it the node's view: see examples/usernetes/beside.yaml."
    )


def _dockerfile_of(service: dict[str, Any]) -> str:
    """Return the path of a service's Dockerfile.

    For a service with no `build`, guess from its image: usernetes_dra is built from Dockerfile.dra.
    """
    match service.get("build"):
        case dict(build):
            path = f"{build.get('context', '.')}/{build.get('dockerfile', 'Dockerfile')}"
        case str(context):
            path = f"{context}/Dockerfile"
        case _:
            path = f"Dockerfile.{str(service.get('image')).partition(':')[0].rpartition('_')[2]}"
    return posixpath.normpath(f"/{path}")


def _daemon_unit(setup: Setup, variables: list[str]) -> str:
    command = [*serve_command(PYTHON, SYSTEM, setup.policy_path, setup.metrics), "--node"]
    return unit_text(command, *(f"PassEnvironment={name}" for name in variables))


def _containerd_drop_in(setup: Setup) -> str:
    wire = [PYTHON, "-P", "-m", "vsysfs.engines.node", setup.on_error]
    wire += [setup.policy_path] if setup.policy_path else []
    script = f'[ -x "$0" ] && exec "$0" "$@"; echo "{_OLD_IMAGE}" >&2; exit {int(setup.on_error == "fail")}'
    start = command_line(["/bin/sh", "-c", script, *wire])
    return f"{HEADER}[Unit]\nWants={UNIT}\nAfter={UNIT}\n\n[Service]\nExecStartPre={start}\n"
