"""Finds the name that Podman, Docker or nerdctl gave a container. An OCI config has no field for it."""

import itertools
import json
import os
from contextlib import suppress
from pathlib import Path

from vsysfs.base.linux import closing_fd
from vsysfs.base.processes import stat_of
from vsysfs.oci.container import Config

_MAX_BYTES = 1 << 20
_MAX_LENGTH = 253
_ANCESTORS = 4  # conmon, the runtime, and room for scripts that wrap it


def engines_name(id: str, config: Config, pid: int) -> str:
    """Return the name of a container that is being made, or "". It serves for display only."""
    name = (config.get("annotations") or {}).get("nerdctl/name") or _dockers(id, config) or _podmans(id, pid)
    return str(name)[:_MAX_LENGTH]


def _dockers(id: str, config: Config) -> str:
    """Read the name from Docker's config.v2.json, which lies beside the file bound to /etc/hostname."""
    for mount in config.get("mounts") or ():
        folder = mount.get("source", "").removesuffix("/hostname")
        if mount.get("destination") == "/etc/hostname" and folder.endswith(f"/containers/{id}"):
            with (
                suppress(OSError, ValueError, KeyError, TypeError, RecursionError),
                closing_fd(os.open(f"{folder}/config.v2.json", os.O_RDONLY | os.O_NONBLOCK)) as fd,
            ):
                return str(json.loads(os.read(fd, _MAX_BYTES))["Name"]).lstrip("/")
    return ""


def _podmans(id: str, pid: int) -> str:
    """Read the name from `conmon -c ID -n NAME`, the command through which Podman starts a runtime."""
    with suppress(OSError):
        for _ in range(_ANCESTORS):
            pid = stat_of(pid).parent
            words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
            options = dict(itertools.pairwise(words))
            if options.get("-c") == id:
                return options.get("-n", "")
    return ""
